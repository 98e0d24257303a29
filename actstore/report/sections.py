"""Draws the sections of the report, and caches each in the results folder until what it shows has changed."""

import base64
import io
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from actstore.figures.curves import heads_in_papers, names_in_papers
from actstore.figures.drawing import Plot
from actstore.figures.layout import fix_layout
from actstore.figures.listing import Listing
from actstore.messages import notify
from actstore.report.html import template
from actstore.report.naming import slug
from actstore.results.tables import as_csv, write_csv
from actstore.store.io.durable import write_durably

FIGURES = "figures"
_CACHE_FOLDER = ".report"
_PIXELS_PER_INCH = 130  # on the page, where a figure's text is then about as large as the page's own


@dataclass(frozen=True)
class Opening:
    """What the top of the report says about one run."""

    asked: str = ""  # its prompts, answers and edits, if it ran a model
    answers: list[dict[str, Any]] = field(default_factory=list)  # for probes, a table
    verdicts: list[str] = field(default_factory=list)  # for any other analysis
    remarks: list[tuple[str, str]] = field(default_factory=list)  # each with its kind: `failed`, `caveat` or `passed`


@dataclass(frozen=True)
class Content:
    """What a section shows, before it is drawn."""

    facts: dict[str, str]  # listed under its title
    items: Iterable[Plot | Listing]
    rows: pd.DataFrame  # the numbers of any figure that has none of its own
    details: Sequence[Listing] = ()  # folded away at its end
    opening: Opening = field(default_factory=Opening)


@dataclass(frozen=True)
class Section:
    """A section that has been drawn, as it is cached in JSON."""

    key: str  # a digest of all that it was drawn from
    run: str
    title: str
    html: str
    opening: dict[str, Any]  # the fields of `Opening`
    files: list[str]  # in `figures/`


class SectionCache:
    """The drawn sections of a results folder's report. With `in_full`, figures are also saved as files."""

    def __init__(self, folder: Path, in_full: bool) -> None:
        self._folder = folder
        self._in_full = in_full
        self._cached: dict[str, Section] = {}  # by run, as they were before this report
        for path in (folder / _CACHE_FOLDER).glob("*.json"):
            section = _read(path)
            if section:
                self._cached[path.stem] = section

    def get(self, run: str, title: str, subject: str, key: str, make_content: Callable[[], Content]) -> Section:
        """Return a run's cached section if it has this key and all its files. Otherwise draw it and cache it.

        `subject` goes into the names of its figures' files.
        """
        cached = self._cached.get(run)
        if cached and cached.key == key and all((self._folder / FIGURES / name).exists() for name in cached.files):
            return cached
        section = self._draw(run, title, subject, key, make_content())
        if cached and not self._in_full:
            section.files.extend(cached.files)  # which stay until they are drawn again
        write_durably(self._folder / _CACHE_FOLDER / f"{run}.json", [json.dumps(asdict(section)).encode()])
        return section

    def remove_outdated(self, current: Sequence[Section]) -> None:
        """Delete the files of earlier figures that no current section has, and the cache of runs that are gone."""
        names = {name for section in current for name in section.files}
        runs = {section.run for section in current}
        for run, section in self._cached.items():
            for name in set(section.files) - names:
                (self._folder / FIGURES / Path(name).name).unlink(missing_ok=True)
            if run not in runs:
                (self._folder / _CACHE_FOLDER / f"{run}.json").unlink()

    def _draw(self, run: str, title: str, subject: str, key: str, content: Content) -> Section:
        """Render a section as HTML with its figures inline. In a full report, also save each figure's files."""
        items: list[Any] = []
        folded: list[Listing] = []
        files: list[str] = []
        without_font: set[str] = set()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # said below
            for item in content.items:
                if not isinstance(item, Plot):
                    (folded if item.is_folded else items).append(item)
                    continue
                without_font |= fix_layout(item.figure)
                numbers = _as_table(content.rows if item.numbers is None else item.numbers)
                stem = "-".join(filter(None, [slug(f"{item.name} {subject}"), run]))
                if self._in_full:
                    if f"{stem}.pdf".lower() in map(str.lower, files):  # some file systems ignore case
                        stem += f"-{len(items)}"
                    files += self._save(item, stem, numbers)
                items.append(
                    {
                        "title": item.title,
                        "caption": f"{item.caption} {heads_in_papers(numbers) if 'in_papers' in numbers else ''}",
                        "svg": _inline_svg(item),
                        "pixels": round(item.figure.get_figwidth() * _PIXELS_PER_INCH),
                        "stem": stem,
                        "inline_csv": "" if self._in_full else base64.b64encode(as_csv(numbers)).decode(),
                    }
                )
        facts = dict(content.facts)
        if without_font and self._in_full:
            facts["Fonts"] = (
                f"No installed font has {' '.join(sorted(without_font)[:5])}, so the PDF and PNG files show boxes. "
                "Install the Noto font of that script (on Debian, fonts-noto-core or fonts-noto-cjk), delete "
                f"Matplotlib's fontlist cache and {FIGURES}/, and run `actstore report`."
            )
            notify(facts["Fonts"])
        opening = asdict(content.opening)
        details = [*folded, *content.details]
        html = template("section.html").render(
            run=run, title=title, facts=facts, items=items, details=details, **opening
        )
        return Section(key, run, title, html, opening, files)

    def _save(self, plot: Plot, stem: str, numbers: pd.DataFrame) -> list[str]:
        """Save a figure as PDF and PNG, and its numbers as CSV. Return the files' names."""
        for suffix in ("pdf", "png"):
            write_durably(self._folder / FIGURES / f"{stem}.{suffix}", [_rendered(plot, suffix)])
        write_csv(self._folder / FIGURES / f"{stem}.csv", numbers)
        return [f"{stem}.{suffix}" for suffix in ("pdf", "png", "csv")]


def _inline_svg(plot: Plot) -> Markup:
    """Return a figure as an `<svg>` element for the page, without the XML header."""
    document = _rendered(plot, "svg").decode()
    return Markup(document[document.index("<svg") :])  # Matplotlib has escaped the text in it


def _as_table(numbers: pd.DataFrame) -> pd.DataFrame:
    """Prepare a figure's numbers for CSV: categories become text, and single heads get their names in papers."""
    numbers = numbers.astype(dict.fromkeys(numbers.select_dtypes("category"), str)).reset_index(drop=True)
    if "head" not in numbers or "layer" not in numbers:
        return numbers
    numbers = numbers.assign(head=numbers["head"].fillna("").astype(str))
    names = names_in_papers(numbers)
    return numbers.assign(in_papers=names["in papers"]) if names else numbers


def _read(path: Path) -> Section | None:
    """Read a cached section, or return None if its file is damaged or has other fields."""
    try:
        return Section(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return None


def _rendered(plot: Plot, kind: str) -> bytes:
    """Return a figure's bytes as `svg`, `pdf` or `png`, without a date, so that equal figures give equal files."""
    stream = io.BytesIO()
    undated = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type")), "pdf": {"CreationDate": None}, "png": {}}
    plot.figure.savefig(stream, format=kind, dpi=200, metadata=undated[kind])
    return stream.getvalue()
