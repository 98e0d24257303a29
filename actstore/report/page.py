"""The report: one self-contained HTML page for a results folder."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import matplotlib
from filelock import FileLock
from markupsafe import Markup

from actstore.figures.comparisons import transfer_figures
from actstore.figures.drawing import STYLE, Plot, fix_layout
from actstore.figures.listing import Listing
from actstore.probes.analyses import ANALYSES, analysis_named
from actstore.report.html import template
from actstore.results import Results, open_results
from actstore.results.audit import audit_lines
from actstore.results.folder import REPORT
from actstore.results.tables import SUPERSEDED, file_of
from actstore.results.view import current_results
from actstore.store.durable import write_durably
from actstore.store.files import Location

FIGURES = "figures"
_NOT_SHOWN = ("save_probes", "head_predictions")
_MOST_LISTINGS = 200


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
    path = open_results(results.path if isinstance(results, Results) else results).path
    with FileLock(path / ".report.lock"):  # the last command to get it reads every other's results too
        return _write(open_results(path), full)


def _write(everything: Results, full: bool | None) -> Path:
    in_full = (everything.path / FIGURES).is_dir() if full is None else full

    def svg(plot: Plot, run: str) -> Markup:
        fix_layout(plot.figure)
        for suffix in ("pdf", "png") if in_full else ():
            write_durably(everything.path / FIGURES / f"{run or 'all'}-{plot.name}.{suffix}", [_rendered(plot, suffix)])
        drawing = _rendered(plot, "svg").decode()
        return Markup(drawing[drawing.index("<svg") :])  # matplotlib has escaped the text in it

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has fonts that matplotlib lacks
        sections, superseded = list(_sections(current_results(everything), in_full)), _superseded(everything)
        audit = list(audit_lines(current_results(everything).audit))
        page = template("report.html").render(
            sections=sections, superseded=superseded, audit=audit, svg=svg, in_full=in_full
        )
    write_durably(everything.path / REPORT, [page.encode()])
    return everything.path / REPORT


def _rendered(plot: Plot, kind: str) -> bytes:
    stream = io.BytesIO()
    undated = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type")), "pdf": {"CreationDate": None}, "png": {}}
    plot.figure.savefig(stream, format=kind, dpi=200, metadata=undated[kind])
    return stream.getvalue()


def _sections(results: Results, in_full: bool) -> Iterator[_Section]:
    for run, entry in results.runs.items():
        if entry["analysis"] not in ANALYSES:
            continue
        analysis = analysis_named(entry["analysis"])
        if len(rows := results.table(analysis.table, run=run)):
            items, details = (
                list(analysis.figures(results, run, in_full)),
                list(islice(analysis.listings(rows), _MOST_LISTINGS)),
            )
            yield _Section(run, f"{analysis.title}: {entry['corpus']['name']}", _facts(entry), items, details)
    if transfer := list(transfer_figures(results.summary)):
        yield _Section("", "Transfer between corpora", {}, [*transfer], [])


def _superseded(results: Results) -> dict[str, int]:
    """How many rows of each table the report leaves out."""
    tables = {analysis_named(name).table for name in ANALYSES.keys() & {e["analysis"] for e in results.runs.values()}}
    counts = {file_of(table): int(results.table(table)[SUPERSEDED].sum()) for table in sorted(tables)}
    return {file: count for file, count in counts.items() if count}


def _facts(entry: dict[str, Any]) -> dict[str, str]:
    return {
        **({"Texts in the store": f"{entry['corpus_state']['texts']:,}"} if "corpus_state" in entry else {}),
        "Models": ", ".join(entry["models"]),
        "Extraction": _spelt(entry["extraction"]),
        "Settings": _spelt(entry["settings"]),
    }


def _spelt(settings: dict[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if value is None or name in _NOT_SHOWN or (value is False and name != "intercept"):
            continue
        if isinstance(value, bool):
            words.append(flag if value else f"no {flag}")
        else:
            words.append(f"{flag} {value}")
    return ", ".join(words)
