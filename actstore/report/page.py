"""The report: one self-contained HTML page for a results folder."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup

from actstore.report.drawing import STYLE, Plot
from actstore.report.pca_figures import pca_figures
from actstore.report.probe_figures import probe_figures
from actstore.report.tables import Listing, dimensionality_listings, score_listings, summary_listing
from actstore.results import Results, open_results
from actstore.results.folder import REPORT
from actstore.store.files import Location, write_durably

FIGURES = "figures"
_MOST_LISTINGS = 200
_TITLES = {"probe": "Probes", "pca": "Dimensionality", "compare": "Similarity", "steer": "Steering"}


@dataclass(frozen=True)
class _Section:
    run: str
    title: str
    facts: dict[str, str]
    items: list[Plot | Listing]
    details: list[Listing]


def write_report(results: Results | Location, *, figures: bool | None = None) -> Path:
    """Write `report.html` for everything in a results folder, and return its path.

    Args:
        results: The folder, or results that were sent to it.
        figures: Also save each figure as PDF and PNG in `figures/`. Default: only if that folder is already there.
    """
    everything = open_results(results.path if isinstance(results, Results) else results)
    save_figures = (everything.path / FIGURES).is_dir() if figures is None else figures

    def svg(plot: Plot, run: str) -> Markup:
        for suffix in ("pdf", "png") if save_figures else ():
            write_durably(everything.path / FIGURES / f"{run}-{plot.name}.{suffix}", [_rendered(plot, suffix)])
        drawing = _rendered(plot, "svg").decode()
        return Markup(drawing[drawing.index("<svg") :])  # matplotlib has escaped the text in it

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has fonts that matplotlib lacks
        page = template("report.html").render(sections=list(_sections(everything)), svg=svg)
    write_durably(everything.path / REPORT, [page.encode()])
    return everything.path / REPORT


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("actstore.report")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(name)


def _rendered(plot: Plot, kind: str) -> bytes:
    stream = io.BytesIO()
    undated = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type")), "pdf": {"CreationDate": None}, "png": {}}
    plot.figure.savefig(stream, format=kind, dpi=200, metadata=undated[kind])
    return stream.getvalue()


def _sections(results: Results) -> Iterator[_Section]:
    for run, entry in results.runs.items():
        items: list[Plot | Listing] = []
        details: list[Listing] = []
        if entry["analysis"] == "probe" and len(scores := results.table("scores", run=run)):
            summary = results.table("summary", run=run)
            items = [summary_listing(summary), *probe_figures(scores, summary)]
            details = list(score_listings(scores))
        elif entry["analysis"] == "pca" and len(table := results.table("dimensionality", run=run)):
            items = [*pca_figures(table, results.table("variance", run=run))]
            details = list(dimensionality_listings(table))
        if items:
            title = f"{_TITLES[entry['analysis']]}: {entry['corpus']['name']}"
            yield _Section(run, title, _facts(entry), items, details[:_MOST_LISTINGS])


def _facts(entry: dict[str, Any]) -> dict[str, str]:
    def spelt(settings: dict[str, Any]) -> str:
        given = {name.replace("_", "-"): value for name, value in settings.items() if value is not None}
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
