"""The commands that write to a results folder, or read one. `commands.py` lists them.

A function that returns a `Command` builds one whose flags come from classes of settings. The others are commands.
"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from actstore.cli.flags import (
    Command,
    ModelName,
    MoreData,
    Out,
    ProbeComponent,
    ProbeHead,
    ProbeKind,
    ProbeRun,
    ProbeSeed,
    ProbeTask,
    StoreArgument,
    all_data,
    option,
    with_flags,
)
from actstore.cli.help import WHICH_PROBE
from actstore.messages import ActstoreError
from actstore.registry import analyse, analysis_named

if TYPE_CHECKING:
    from actstore.results import Results

_PLACEMENT = ("workers", "gpus", "scheduler")
_WHAT_TO_SCORE = "What to score"
DryRun = Annotated[
    bool, option("Print the first text as read, and where its answer is read, and stop.", None, "--dry-run")
]


def store_analysis(name: str) -> Command:
    """Build the command of the analysis that has this name in `ANALYSES`, which must be one that reads a store."""

    def command(store: StoreArgument, out: Out = "results", **settings: Any) -> None:
        _show(analyse(name, store, out, **settings))

    analysis = analysis_named(name)
    return with_flags(command, analysis.settings_type, leave_out=analysis.not_flags)


def analogies() -> Command:
    """Build `actstore analogies`, which ranks word analogies in a model's input embeddings."""
    from actstore.extract.settings import ExtractSettings
    from actstore.workflows.analogies import BUNDLED, rank_analogies

    def command(
        model: ModelName,
        data: Annotated[
            str | None, option("Analogies, as four words a line. Default: 24 bundled English ones.", "FILE")
        ] = None,
        out: Out = "results",
        **settings: Any,
    ) -> None:
        _show(rank_analogies(model, data or BUNDLED, out=out, **settings))

    return with_flags(command, ExtractSettings, ("encoding", "trust_remote_code"))


def intervene() -> Command:
    """Build `actstore intervene`, which edits a running model with a saved edit, or along saved probes or erasers."""
    from actstore.causal.settings import InterventionSettings, SavedEditSettings
    from actstore.corpus.settings import FileSettings

    def command(
        data: Annotated[list[str], option("Texts, with any answer and distractor columns; repeatable.", "FILE")],
        results: Annotated[
            str | None,
            typer.Argument(metavar="RESULTS", help="A results folder with probes or erasers to edit along."),
        ] = None,
        edit: Annotated[
            str | None, option("Add or remove a probe's direction, or apply an eraser.", "add|remove|erase")
        ] = None,
        vector: Annotated[
            list[str] | None, option("A saved edit or a control vector, in place of RESULTS and --edit.", "FILE")
        ] = None,
        model: Annotated[
            str | None, option("The model to edit. With RESULTS: its label, or where its weights are now.", "NAME")
        ] = None,
        out: Annotated[str | None, option("The folder to add to. Default: RESULTS, or else results.", "DIR")] = None,
        dry_run: DryRun = False,
        **settings: Any,
    ) -> None:
        if edit:
            settings["edit"] = edit
        if not vector and not (results and edit):
            raise ActstoreError("Give a results folder and --edit, or else --vector and --model.")
        from actstore.causal import intervene
        from actstore.causal.saved import edits_from_file, edits_from_results

        if vector and len(vector) > 1:
            raise ActstoreError("Give one --vector a command. Each adds its rows to the same results folder.")
        if vector:
            weights, edits, settings = edits_from_file(vector[0], model, **settings)
        else:
            weights, edits, settings = edits_from_results(results or "", model, **settings)
        if dry_run:
            _show_first_prompt(weights, all_data(data, None), settings)
        else:
            _show(intervene(weights, all_data(data, None), edits, out=out or results or "results", **settings))

    model_flags = (
        "controls",
        "generate",
        "temperature",
        "top_p",
        "bos",
        "compute_dtype",
        "limit",
        "exact_answers",
        "template_options",
        "adapter",
        "batch_tokens",
        "max_memory",
        "trust_remote_code",
        *_PLACEMENT,
    )
    return with_flags(
        command,
        [SavedEditSettings, InterventionSettings],
        (*SavedEditSettings.names(), *FileSettings.names(), *model_flags),
        leave_out=["edit"],
    )


def patch() -> Command:
    """Build `actstore patch`, which patches activations from clean texts into corrupted ones."""
    from actstore.causal.settings import NOT_FLAGS, PatchSettings

    def command(
        model: ModelName,
        data: Annotated[list[str], option("A table of text, corrupted, answer and distractor; repeatable.", "FILE")],
        out: Out = "results",
        dry_run: DryRun = False,
        **settings: Any,
    ) -> None:
        from actstore.causal import patch

        if dry_run:
            PatchSettings(**settings)  # so that a wrong flag is refused now
            _show_first_prompt(model, all_data(data, None), settings)
        else:
            _show(patch(model, all_data(data, None), out=out, **settings))

    return with_flags(command, PatchSettings, leave_out=NOT_FLAGS)


def score() -> Command:
    """Build `actstore score`, which applies a saved probe to new text or to a store."""
    from actstore.corpus.settings import FileSettings
    from actstore.extract.settings import ExtractSettings

    def command(
        results: Annotated[str, typer.Argument(metavar="RESULTS", help="A results folder, or a saved probe's file.")],
        data: Annotated[list[str], option("Files or folders, or a store that has the activations.", "[SPLIT=]FILE")],
        out: Annotated[str, option("The file to write: a .csv, .tsv, .jsonl, .parquet or .html.", "FILE")],
        more_data: MoreData = None,
        task: ProbeTask = None,
        probe: ProbeKind = None,
        layer: Annotated[
            str,
            typer.Option(
                help="A layer's number, or best as in summary.csv.", metavar="best|N", rich_help_panel=WHICH_PROBE
            ),
        ] = "best",
        model: Annotated[
            str | None, option("The model's label, or where its weights are now.", "NAME", group=WHICH_PROBE)
        ] = None,
        sae: Annotated[
            str | None, option("For a probe of features, where the autoencoder is now.", "FOLDER", group=WHICH_PROBE)
        ] = None,
        component: ProbeComponent = None,
        head: ProbeHead = None,
        run: ProbeRun = None,
        seed: ProbeSeed = None,
        unit: Annotated[
            str | None,
            option(
                "What gets a score. Default: what the probe was fitted on.", "subword|word|text", group=_WHAT_TO_SCORE
            ),
        ] = None,
        aggregate: Annotated[
            str | None,
            option("How to combine token scores into one score for the text.", "mean|max|window", group=_WHAT_TO_SCORE),
        ] = None,
        where: Annotated[
            str | None,
            option(
                "Score only what passes this filter. Default: the filter that chose the training examples.",
                "EXPR",
                group=_WHAT_TO_SCORE,
            ),
        ] = None,
        **settings: Any,
    ) -> None:
        from actstore.workflows import score

        settings |= {"task": task, "probe": probe, "component": component, "head": head, "run": run, "seed": seed}
        settings |= {"model": model, "layer": layer, "unit": unit, "aggregate": aggregate, "where": where, "sae": sae}
        given = all_data(data, more_data) or []
        source = given[0] if len(given) == 1 else given  # only a path on its own can be a store
        table = score(results, source, out, **settings)
        print(f"Wrote {len(table):,} rows to {out}.")

    return with_flags(
        command,
        ExtractSettings,
        (*FileSettings.names(), "template_options", "adapter", "max_memory", "trust_remote_code", *_PLACEMENT),
    )


def study() -> Command:
    """Build `actstore study`, which runs a study's file and exits with status 1 if any part of it failed."""
    from actstore.compute.placement import Placement

    def command(
        file: Annotated[str, typer.Argument(metavar="FILE.toml", help="The study.")],
        out: Annotated[str | None, option("The folder to write to. Default: one named after the file.", "DIR")] = None,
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
    """Write a results folder's full report, and print where it is."""
    from actstore.report import write_report

    page = write_report(results, full=True)
    print(f"Report: {page}\nFigures: {page.parent / 'figures'}")


def _show_first_prompt(model: Any, data: Any, settings: dict[str, Any]) -> None:
    """Print the first prompt as the model reads it. Settings that do not bear on that are ignored."""
    from actstore.causal import preview_prompts
    from actstore.causal.settings import CausalSettings

    reading = {name: value for name, value in settings.items() if name in CausalSettings.names()}
    print(preview_prompts(model, data, **reading))


def _show(results: "Results", full: bool | None = None) -> None:
    """Print the results' tables, write their report, and print its path. `full` is as for `write_report`."""
    from actstore.report import write_report
    from actstore.report.terminal import print_results

    print_results(results)
    print(f"Report: {write_report(results, full=full)}")
