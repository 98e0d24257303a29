"""Commands that write to a results folder, or read one."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from actstore.cli.flags import Choice, Command, ModelName, MoreData, Out, StoreArgument, all_data, option, with_flags
from actstore.registry import analyse, analysis_named

if TYPE_CHECKING:
    from actstore.results import Results

_PLACEMENT = ("workers", "gpus", "scheduler")


def of_store(name: str) -> Command:
    """The command of any analysis of a store."""

    def command(store: StoreArgument, out: Out = "results", **settings: Any) -> None:
        _show(analyse(name, store, out, **settings))

    analysis = analysis_named(name)
    return with_flags(command, analysis.settings_type, leave_out=analysis.not_flags)


def analogies() -> Command:
    from actstore.extract.settings import ExtractSettings
    from actstore.workflows.analogies import BUNDLED, rank_analogies

    def command(
        model: ModelName,
        data: Annotated[str | None, option("Four words a line. Default: 24 bundled English ones.", "FILE")] = None,
        out: Out = "results",
        **settings: Any,
    ) -> None:
        _show(rank_analogies(model, data or BUNDLED, out=out, **settings))

    return with_flags(command, ExtractSettings, ("encoding", "trust_remote_code"))


def intervene() -> Command:
    from actstore.causal.settings import InterventionSettings, SavedEditSettings
    from actstore.corpus.settings import FileSettings

    def command(
        results: Annotated[str, typer.Argument(metavar="RESULTS", help="A results folder, which is added to.")],
        data: Annotated[list[str], option("Texts, with any answer and distractor columns; repeatable.", "FILE")],
        model: Annotated[str | None, option("The model's label, or where its weights are now.", "NAME")] = None,
        **settings: Any,
    ) -> None:
        from actstore.causal.saved import intervene_with_saved

        _show(intervene_with_saved(results, all_data(data, None), model, **settings))

    of_model = ("controls", "limit", "adapter", "batch_tokens", "max_memory", "trust_remote_code", *_PLACEMENT)
    return with_flags(
        command,
        [SavedEditSettings, InterventionSettings],
        (*SavedEditSettings.names(), *FileSettings.names(), *of_model),
    )


def patch() -> Command:
    from actstore.causal.settings import NOT_FLAGS, PatchSettings

    def command(
        model: ModelName,
        data: Annotated[list[str], option("A table of text, corrupted, answer and distractor; repeatable.", "FILE")],
        out: Out = "results",
        **settings: Any,
    ) -> None:
        from actstore.causal import patch

        _show(patch(model, all_data(data, None), out=out, **settings))

    return with_flags(command, PatchSettings, leave_out=NOT_FLAGS)


def score() -> Command:
    from actstore.corpus.settings import FileSettings
    from actstore.extract.settings import ExtractSettings

    def command(
        results: Annotated[str, typer.Argument(metavar="RESULTS", help="A results folder, or a saved probe's file.")],
        data: Annotated[list[str], option("Files or folders, or a store that has the activations.", "[SPLIT=]FILE")],
        out: Annotated[str, option("A .csv, .tsv, .jsonl, .parquet or .html.", "FILE")],
        more_data: MoreData = None,
        task: Choice = None,
        probe: Choice = None,
        layer: Annotated[str, typer.Option(help="A number, or best as in summary.csv.", metavar="best|N")] = "best",
        model: Annotated[str | None, option("The model's label, or where its weights are now.", "NAME")] = None,
        component: Choice = None,
        head: Choice = None,
        run: Choice = None,
        seed: Choice = None,
        unit: Annotated[str | None, option("Default: what the probe was fitted on.", "subword|word|text")] = None,
        aggregate: Annotated[str | None, option("Make texts' scores from their tokens'.", "mean|max|window")] = None,
        where: Annotated[str | None, option("Default: the filter that chose the training examples.", "EXPR")] = None,
        **settings: Any,
    ) -> None:
        from actstore.workflows import score

        settings |= {"task": task, "probe": probe, "component": component, "head": head, "run": run, "seed": seed}
        settings |= {"model": model, "layer": layer, "unit": unit, "aggregate": aggregate, "where": where}
        given = all_data(data, more_data) or []
        table = score(results, given[0] if len(given) == 1 else given, out, **settings)
        print(f"Wrote {len(table):,} rows to {out}.")

    return with_flags(
        command, ExtractSettings, (*FileSettings.names(), "adapter", "max_memory", "trust_remote_code", *_PLACEMENT)
    )


def study() -> Command:
    from actstore.compute.placement import Placement

    def command(
        file: Annotated[str, typer.Argument(metavar="FILE.toml", help="The study.")],
        out: Annotated[str | None, option("Default: a folder named after the file.", "DIR")] = None,
        dry_run: Annotated[bool, option("Check the study, print its cost, and stop.", None, "--dry-run")] = False,
        **placement: Any,
    ) -> None:
        from actstore.workflows import run_study

        outcome = run_study(file, out, dry_run=dry_run, **placement)
        print(outcome)
        if outcome.failures:
            raise typer.Exit(1)

    return with_flags(command, Placement)


def report(results: Annotated[str, typer.Argument(metavar="RESULTS", help="A results folder.")]) -> None:
    from actstore.report import write_report

    page = write_report(results, full=True)
    print(f"Report: {page}\nFigures: {page.parent / 'figures'}")


def demo(out: Annotated[str, typer.Option(help="The folder to write to.", metavar="DIR")] = "actstore-demo") -> None:
    from actstore.workflows import run_demo

    _show(run_demo(out), full=True)
    folder = Path(out)
    program = sys.argv[0] if Path(sys.argv[0]).name == "actstore" and not shutil.which("actstore") else "actstore"
    command = shlex.join([program, "serve", str(folder / "activations.zarr"), "--results", str(folder / "results")])
    print(f"To open the explorer, run this and go to http://localhost:8000:\n  {command}")


def _show(results: "Results", full: bool | None = None) -> None:
    from actstore.report import write_report
    from actstore.report.terminal import print_results

    print_results(results)
    print(f"Report: {write_report(results, full=full)}")
