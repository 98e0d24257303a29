"""Commands that write to a results folder."""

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
    min_count: Annotated[int | None, option("Keep forms and labels that occur this often.", "N")] = None,
    split_by: Annotated[
        str | None, option("Default: given where there are splits, or else text.", "given|text|example")
    ] = None,
    group_by: Annotated[str | None, option("Keep this column's groups together.", "COLUMN")] = None,
    folds: Annotated[int | None, option("Cross-validate.", "K")] = None,
    seeds: Annotated[str | None, option("Default: 0.", "0-4")] = None,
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
    task: Annotated[str | None, option("Use this task's examples. Default: every word.", "NAME")] = None,
    out: o.Out = "results",
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Measure each layer's intrinsic dimensionality, and save its principal components."""
    arguments = given(locals())
    from actstore.probes import fit_pca

    _show(fit_pca(**arguments))


def report(results: o.ResultsArgument) -> None:
    """Write report.html, and each of its figures as PDF and PNG."""
    from actstore.report import write_report

    page = write_report(results, figures=True)
    print(f"Report: {page}\nFigures: {page.parent / 'figures'}")


def demo(out: Annotated[str, typer.Option(help="The folder to write to.", metavar="DIR")] = "actstore-demo") -> None:
    """Extract, probe and report GPT-2 on the bundled sample."""
    from actstore.workflows import run_demo

    _show(run_demo(out))


def _show(results: "Results") -> None:
    from actstore.report import write_report
    from actstore.report.terminal import print_results

    print_results(results)
    print(f"Report: {write_report(results)}")


COMMANDS = [probe, pca, report, demo]
