"""The report: one self-contained HTML page for a results folder."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from markupsafe import Markup

from actstore.report import analysis_figures as figures
from actstore.report.drawing import STYLE, Plot, fix_layout
from actstore.report.error_figures import error_items
from actstore.report.html import template
from actstore.report.pca_figures import pca_figures
from actstore.report.probe_figures import probe_figures
from actstore.report.tables import LISTED, Listing, summary_listing
from actstore.results import Results, open_results
from actstore.results.folder import REPORT
from actstore.store.durable import write_durably
from actstore.store.files import Location

FIGURES = "figures"
_NOT_SHOWN = ("save_probes", "head_predictions")
_MOST_LISTINGS = 200
_ANALYSES = {  # the title of each, and its table
    "probe": ("Probes", "scores"),
    "pca": ("Dimensionality", "dimensionality"),
    "compare": ("Similarity", "similarity"),
    "steer": ("Steering", "steering"),
    "analogies": ("Analogies", "analogies"),
}


@dataclass(frozen=True)
class _Section:
    run: str
    title: str
    facts: dict[str, str]
    items: list[Plot | Listing]
    details: list[Listing]


def write_report(results: Results | Location, *, full: bool | None = None) -> Path:
    """Write `report.html` for everything in a results folder, and return its path.

    Args:
        results: The folder, or results that were sent to it.
        full: Add the error analysis, and save each figure as PDF and PNG in `figures/`. That takes a few seconds,
            so by default it is done only where it has been done before.
    """
    everything = open_results(results.path if isinstance(results, Results) else results)
    in_full = (everything.path / FIGURES).is_dir() if full is None else full

    def svg(plot: Plot, run: str) -> Markup:
        fix_layout(plot.figure)
        for suffix in ("pdf", "png") if in_full else ():
            write_durably(everything.path / FIGURES / f"{run or 'all'}-{plot.name}.{suffix}", [_rendered(plot, suffix)])
        drawing = _rendered(plot, "svg").decode()
        return Markup(drawing[drawing.index("<svg") :])  # matplotlib has escaped the text in it

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has fonts that matplotlib lacks
        page = template("report.html").render(sections=list(_sections(everything, in_full)), svg=svg, in_full=in_full)
    write_durably(everything.path / REPORT, [page.encode()])
    return everything.path / REPORT


def _rendered(plot: Plot, kind: str) -> bytes:
    stream = io.BytesIO()
    undated = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type")), "pdf": {"CreationDate": None}, "png": {}}
    plot.figure.savefig(stream, format=kind, dpi=200, metadata=undated[kind])
    return stream.getvalue()


def _sections(results: Results, in_full: bool) -> Iterator[_Section]:
    for run, entry in results.runs.items():
        title, table = _ANALYSES[entry["analysis"]]
        if len(rows := results.table(table, run=run)):
            items = list(_items(results, run, entry["analysis"], rows, in_full))
            details = list(islice(LISTED[table](rows), _MOST_LISTINGS))
            yield _Section(run, f"{title}: {entry['corpus']['name']}", _facts(entry), items, details)
    if transfer := list(figures.transfer_figures(results.summary)):
        yield _Section("", "Transfer between corpora", {}, [*transfer], [])


def _items(results: Results, run: str, analysis: str, rows: pd.DataFrame, in_full: bool) -> Iterator[Plot | Listing]:
    if analysis == "probe":
        summary = results.table("summary", run=run)
        yield summary_listing(summary)
        yield from probe_figures(rows, summary)
        yield from figures.mixing_figures(results.table("mixing", run=run), rows)
        yield from figures.correlation_figures(rows)
        yield from error_items(results, rows) if in_full else ()
    elif analysis == "pca":
        yield from pca_figures(rows, results.table("variance", run=run))
    else:
        yield from {
            "compare": figures.similarity_figures,
            "steer": figures.steering_figures,
            "analogies": figures.analogy_figures,
        }[analysis](rows)


def _facts(entry: dict[str, Any]) -> dict[str, str]:
    def spelt(settings: dict[str, Any]) -> str:
        given = {
            name.replace("_", "-"): value
            for name, value in settings.items()
            if value is not None and name not in _NOT_SHOWN and (value is not False or name == "intercept")
        }
        flags = (
            f"no {name}" if value is False else name if value is True else f"{name} {value}"
            for name, value in given.items()
        )
        return ", ".join(flags)

    return {
        "Models": ", ".join(entry["models"]),
        "Extraction": spelt(entry["extraction"]),
        "Settings": spelt(entry["settings"]),
    }
