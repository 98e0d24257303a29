"""Commands that write to a results folder."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from actstore.cli import options as o
from actstore.cli.options import given, option

if TYPE_CHECKING:
    from actstore.results import Results


def probe(
    store: o.StoreArgument,
    tasks: Annotated[list[str], option("Tasks or columns; `actstore info` lists them.", "A,B[:regression]")],
    model: o.Models = None,
    component: o.Component = None,
    layers: o.Layers = None,
    heads: o.Heads = None,
    where: o.Where = None,
    pool: o.Pool = None,
    probes: Annotated[
        list[str] | None,
        option("ridge (default), logistic, mean-diff, mlp, forest, mix, bilstm, bilstm-mix.", "A,B", "--probe"),
    ] = None,
    out: o.Out = "results",
    alpha: Annotated[str | None, option("The L2 penalty. Default: chosen on validation.", "auto|NUMBER")] = None,
    intercept: Annotated[bool | None, option("Whether ridge has one.", None, "--intercept/--no-intercept")] = None,
    control: Annotated[str | None, option("The control task.", "type|shuffle|none")] = None,
    min_count: o.MinCount = None,
    split_by: o.SplitBy = None,
    group_by: o.GroupBy = None,
    folds: Annotated[int | None, option("Cross-validate.", "K")] = None,
    seeds: o.Seeds = None,
    test: Annotated[list[str] | None, option("Test on this too; repeatable.", "SPLIT|STORE")] = None,
    calibrate: Annotated[str | None, option("Set the threshold here. Default: on validation.", "SPLIT|STORE")] = None,
    positive: Annotated[str | None, option("The class for AUROC and recall.", "LABEL")] = None,
    fpr: Annotated[float | None, option("The threshold's false positive rate. Default: 0.01.", "SHARE")] = None,
    save_probes: Annotated[
        str | None, option("auto saves those of up to two million weights.", "auto|all|none")
    ] = None,
    head_predictions: Annotated[
        bool | None, option("Keep each head's predictions.", None, "--head-predictions")
    ] = None,
    paper: o.Paper = None,
    hidden: Annotated[int | None, option("Hidden units of a trained probe.", "N")] = None,
    epochs: Annotated[int | None, option("The most passes over the training rows.", "N")] = None,
    max_steps: o.MaxSteps = None,
    batch_size: Annotated[int | None, option("Rows per batch.", "N")] = None,
    learning_rate: Annotated[float | None, option("Of Adam.", "RATE")] = None,
    weight_decay: Annotated[float | None, option("Of Adam.", "RATE")] = None,
    patience: Annotated[int | None, option("Stop after so many checks without a gain.", "N")] = None,
    standardise: Annotated[
        bool | None, option("A trained probe's inputs.", None, "--standardise/--no-standardise")
    ] = None,
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Fit probes and their control tasks on every layer."""
    arguments = given(locals())
    from actstore.probes import fit_probes

    _show(fit_probes(**arguments))


def pca(
    store: o.StoreArgument,
    model: o.Models = None,
    component: o.Component = None,
    layers: o.Layers = None,
    heads: o.Heads = None,
    where: o.Where = None,
    pool: o.Pool = None,
    task: o.RowsTask = None,
    out: o.Out = "results",
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Measure each layer's intrinsic dimensionality, and save its principal components."""
    arguments = given(locals())
    from actstore.probes import fit_pca

    _show(fit_pca(**arguments))


def compare(
    store: o.StoreArgument,
    task: o.RowsTask = None,
    sample: Annotated[int | None, option("Use so many random rows. Default: all.", "N")] = None,
    model: o.Models = None,
    component: o.Component = None,
    layers: o.Layers = None,
    heads: o.Heads = None,
    where: o.Where = None,
    pool: o.Pool = None,
    out: o.Out = "results",
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Measure linear CKA between layers and models."""
    arguments = given(locals())
    from actstore.probes import compare

    _show(compare(**arguments))


def steer(
    store: o.StoreArgument,
    task: Annotated[str, option("A task with up to 100 classes.", "NAME")],
    model: o.Models = None,
    component: o.Component = None,
    layers: o.Layers = None,
    heads: o.Heads = None,
    where: o.Where = None,
    pool: o.Pool = None,
    min_count: o.MinCount = None,
    split_by: o.SplitBy = None,
    group_by: o.GroupBy = None,
    seeds: o.Seeds = None,
    paper: o.Paper = None,
    max_steps: o.MaxSteps = None,
    out: o.Out = "results",
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Add class means to activations, and measure how a perceptron's predictions follow."""
    arguments = given(locals())
    from actstore.probes import steer

    _show(steer(**arguments))


def analogies(
    model: o.ModelName,
    data: Annotated[str | None, option("Four words a line. Default: 24 bundled English ones.", "FILE")] = None,
    encoding: o.Encoding = None,
    trust_remote_code: o.TrustRemoteCode = None,
    out: o.Out = "results",
) -> None:
    """Rank word analogies in a model's input embeddings."""
    arguments = given(locals())
    from actstore.workflows import rank_analogies

    _show(rank_analogies(**arguments))


def score(
    results: Annotated[str, typer.Argument(metavar="RESULTS", help="A results folder, or a saved probe's file.")],
    data: o.Data,
    out: Annotated[str, option("A .csv, .tsv, .jsonl, .parquet or .html.", "FILE")],
    more_data: o.MoreData = None,
    task: o.Choice = None,
    probe: o.Choice = None,
    layer: Annotated[str | None, option("Default: best.", "best|N")] = None,
    model: Annotated[str | None, option("The model's label, or where its weights are now.", "NAME")] = None,
    component: o.Choice = None,
    head: o.Choice = None,
    run: o.Choice = None,
    seed: o.Choice = None,
    unit: Annotated[str | None, option("Default: what the probe was fitted on.", "word|text")] = None,
    where: Annotated[str | None, option("Default: the filter that chose the training examples.", "EXPR")] = None,
    format: o.Format = None,
    encoding: o.Encoding = None,
    text_column: o.TextColumn = None,
    max_memory: o.MaxMemory = None,
    trust_remote_code: o.TrustRemoteCode = None,
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Apply a saved probe to new text."""
    arguments = given(locals(), "data", "more_data")
    from actstore.workflows import score

    print(f"Wrote {len(score(data=o.all_data(data, more_data), **arguments)):,} rows to {out}.")


def study(
    file: Annotated[str, typer.Argument(metavar="FILE.toml", help="The study.")],
    out: Annotated[str | None, option("Default: a folder named after the file.", "DIR")] = None,
    dry_run: Annotated[bool, option("Check the study, print its cost, and stop.", None, "--dry-run")] = False,
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Run corpora x models x analyses from one file, to one report."""
    arguments = given(locals())
    from actstore.workflows import run_study

    outcome = run_study(**arguments)
    print(outcome)
    if outcome.failures:
        raise typer.Exit(1)


def report(results: o.ResultsArgument) -> None:
    """Write report.html with the error analysis, and each of its figures as PDF and PNG."""
    from actstore.report import write_report

    page = write_report(results, full=True)
    print(f"Report: {page}\nFigures: {page.parent / 'figures'}")


def demo(out: Annotated[str, typer.Option(help="The folder to write to.", metavar="DIR")] = "actstore-demo") -> None:
    """Extract, probe and report GPT-2 on the bundled sample."""
    from actstore.workflows import run_demo

    _show(run_demo(out), full=True)


def _show(results: "Results", full: bool | None = None) -> None:
    from actstore.report import write_report
    from actstore.report.terminal import print_results

    print_results(results)
    print(f"Report: {write_report(results, full=full)}")


COMMANDS: list[Callable[..., None]] = [probe, pca, compare, steer, analogies, score, report, study, demo]
