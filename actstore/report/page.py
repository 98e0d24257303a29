"""Writes the report: one self-contained HTML page for a results folder, with a section for each run."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd

from actstore.corpus.tables import digest_of
from actstore.figures.comparisons import transfer_figures
from actstore.figures.drawing import STYLE
from actstore.figures.listing import Listing
from actstore.figures.styles import with_models
from actstore.options import format_numbers
from actstore.registry import ANALYSES, analysis_named
from actstore.report.answers import answers_of, audit_of
from actstore.report.figures import models_in_order
from actstore.report.html import template
from actstore.report.naming import distinct_titles, run_subject, run_title, unusual_settings
from actstore.report.sections import FIGURES, Content, Opening, Section, SectionCache
from actstore.results import Results, open_results
from actstore.results.folder import REPORT
from actstore.results.ledger import digest
from actstore.results.naming import date_of, describe_settings
from actstore.results.tables import SUPERSEDED, file_of
from actstore.results.view import current_results, results_of_run, without_superseded
from actstore.store.io.durable import write_durably
from actstore.store.io.files import Location
from actstore.store.io.locks import FolderLock
from actstore.version import VERSION

_MOST_LISTINGS = 200
_MOST_VERDICTS = 6


def write_report(results: Results | Location, *, full: bool | None = None) -> Path:
    """Write `report.html` for everything in a results folder, and return its path.

    Args:
        results: The folder, or results that were sent to it.
        full: Add the error analysis, and save each figure as PDF and PNG in `figures/`. That takes a few seconds,
            so by default it is done only where it has been done before.
    """
    path = open_results(results.path if isinstance(results, Results) else results).path
    with FolderLock(path, ".report.lock"):  # the last command to get it reads every other's results too
        return _write(open_results(path), full)


def _write(results: Results, full: bool | None) -> Path:
    """Write the report of a whole folder's results, drawing only the sections that changed, and return its path."""
    in_full = (results.path / FIGURES).is_dir() if full is None else full
    runs = {run: entry for run, entry in results.runs.items() if entry["analysis"] in ANALYSES}
    names = {analysis_named(entry["analysis"]).table for entry in runs.values()}
    tables = {name: results.table(name) for name in sorted({*names, "scores", "baselines"})}
    cache = SectionCache(results.path, in_full)
    models = models_in_order(results)
    with matplotlib.rc_context(STYLE), with_models(models):
        sections = list(_sections(current_results(results), runs, tables, cache, models, in_full))
    counts = {file_of(name): int(table[SUPERSEDED].sum()) for name, table in tables.items()}
    superseded = {file: count for file, count in counts.items() if count}
    page = template("report.html").render(sections=sections, superseded=superseded, in_full=in_full)
    write_durably(results.path / REPORT, [page.encode()])
    cache.remove_outdated(sections)
    return results.path / REPORT


def _sections(
    results: Results,
    runs: dict[str, Any],
    tables: dict[str, pd.DataFrame],
    cache: SectionCache,
    models: list[str],
    in_full: bool,
) -> Iterator[Section]:
    """Yield a section for each run that has current rows, and then one on transfer if any has several test sets.

    `tables` still have their superseded rows. `models` are all the folder's, in the order of their colours.
    """
    current = {name: without_superseded(table) for name, table in tables.items()}
    rows_by_run = {}
    for run, entry in runs.items():
        table = current[analysis_named(entry["analysis"]).table]
        if (table["run"] == run).any():
            rows_by_run[run] = table[table["run"] == run]
    titles = distinct_titles({run: run_title(runs[run], rows) for run, rows in rows_by_run.items()}, runs)
    for run, rows in rows_by_run.items():
        entry = runs[run]
        baselines = tables["baselines"][tables["baselines"]["run"] == run]
        other_rows_shown = current["scores"] if entry["analysis"] == "intervene" else baselines
        colours = [models.index(model) for model in entry["models"]]
        key = digest([VERSION, in_full, titles[run], entry, colours, _digest_of(rows), _digest_of(other_rows_shown)])
        make_content = partial(_content, results_of_run(results, run), run, entry, rows, in_full)
        yield cache.get(run, titles[run], run_subject(entry, rows), key, make_content)

    scores = current["scores"]
    transfer_scores = scores[scores.groupby("run")["test"].transform("nunique") > 1]
    if len(transfer_scores):
        settings = _distinct_settings({run: runs[run] for run in transfer_scores["run"].unique()})
        key = digest([VERSION, in_full, _digest_of(transfer_scores)])

        def make_transfer_content() -> Content:
            return Content({}, transfer_figures(results.summary, settings), transfer_scores)

        yield cache.get("all", "Transfer between corpora", "", key, make_transfer_content)


def _distinct_settings(runs: dict[str, Any]) -> dict[str, str]:
    """Describe each run's unusual settings in brackets, followed by its name if another run has the same."""
    settings = {run: f"({unusual_settings(entry)})" for run, entry in runs.items()}
    counts = Counter(settings.values())
    return {run: f"{words} {run}" if counts[words] > 1 else words for run, words in settings.items()}


def _content(results: Results, run: str, entry: dict[str, Any], rows: pd.DataFrame, in_full: bool) -> Content:
    """Gather what a run's section shows. `entry` is the run's record, and `rows` its part of its main table."""
    analysis = analysis_named(entry["analysis"])
    details = list(islice(analysis.listings(rows), _MOST_LISTINGS + 1))
    if len(details) > _MOST_LISTINGS:
        details[-1] = Listing("Further tables", f"{file_of(analysis.table)} has the rest.", pd.DataFrame())
    seeds = set(rows["seed"]) if "seed" in rows else set()
    facts = {
        "Run": run,
        "Begun": date_of(entry),
        "Asked": entry.get("asked", ""),
        "Texts in the store": f"{entry['corpus_state']['texts']:,}" if "corpus_state" in entry else "",
        "Models": ", ".join(rows["model"].unique()),
        "Extraction": describe_settings(entry["extraction"]),
        "Settings": describe_settings(entry["settings"]),
        "Seeds": f"{format_numbers(seeds)}. Curves and their tables are means over these." if len(seeds) > 1 else "",
    }
    return Content(facts, analysis.figures(results, run, in_full), rows, details, _opening(results, run, entry, rows))


def _opening(results: Results, run: str, entry: dict[str, Any], rows: pd.DataFrame) -> Opening:
    """Gather what the top of the report says about a run."""
    analysis = analysis_named(entry["analysis"])
    if analysis.table == "scores":
        return Opening(answers=answers_of(results, run), remarks=audit_of(results))
    verdicts = list(analysis.verdicts(rows))
    if len(verdicts) > _MOST_VERDICTS:
        verdicts[_MOST_VERDICTS - 1 :] = [f"Its section has {len(verdicts) - _MOST_VERDICTS + 1:,} more."]
    remarks = []
    for caveat in analysis.caveats(rows, entry["settings"]):
        kind = "failed" if caveat.startswith("Warning: ") else "caveat"
        remarks.append((caveat.removeprefix("Warning: "), kind))
    return Opening(entry.get("asked", ""), verdicts=verdicts, remarks=remarks)


def _digest_of(rows: pd.DataFrame) -> str:
    """Hash a table's values. Empty columns are left out, so that those which other runs add change nothing."""
    filled = rows.dropna(axis=1, how="all")
    return digest_of(pd.util.hash_pandas_object(filled, index=False).to_numpy().view("i8")) if len(rows) else ""
