"""A section of the report, drawn once and kept until what it shows has changed."""

import io
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from actstore.figures.drawing import Plot
from actstore.figures.layout import fix_layout
from actstore.figures.listing import Listing
from actstore.messages import notify
from actstore.report.html import template
from actstore.report.naming import slug
from actstore.results.tables import write_csv
from actstore.store.io.durable import write_durably

FIGURES = "figures"
_KEPT = ".report"


@dataclass(frozen=True)
class Content:
    facts: dict[str, str]
    items: Iterable[Plot | Listing]
    rows: pd.DataFrame  # the numbers of any figure that has none of its own
    details: Sequence[Listing] = ()
    answers: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Section:
    key: str  # a digest of all that it was drawn from
    run: str
    title: str
    html: str
    answers: list[dict[str, Any]]
    files: list[str]  # in `figures/`


class Sections:
    def __init__(self, folder: Path, in_full: bool) -> None:
        self._folder, self._in_full = folder, in_full
        self._kept = {path.stem: section for path in (folder / _KEPT).glob("*.json") if (section := _read(path))}

    def get(self, run: str, title: str, subject: str, key: str, content: Callable[[], Content]) -> Section:
        kept = self._kept.get(run)
        if kept and kept.key == key and all((self._folder / FIGURES / name).exists() for name in kept.files):
            return kept
        section = self._draw(run, title, subject, key, content())
        if kept and not self._in_full:
            section.files.extend(kept.files)  # which stay until they are drawn again
        write_durably(self._folder / _KEPT / f"{run}.json", [json.dumps(asdict(section)).encode()])
        return section

    def remove_outdated(self, current: Sequence[Section]) -> None:
        """The figures of superseded results, and those whose names have changed with what they show."""
        names, runs = {name for section in current for name in section.files}, {section.run for section in current}
        for run, section in self._kept.items():
            for name in set(section.files) - names:
                (self._folder / FIGURES / Path(name).name).unlink(missing_ok=True)
            if run not in runs:
                (self._folder / _KEPT / f"{run}.json").unlink()

    def _draw(self, run: str, title: str, subject: str, key: str, content: Content) -> Section:
        items: list[Any] = []
        files, missing = list[str](), set[str]()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # said below
            for item in content.items:
                if isinstance(item, Plot):
                    missing |= fix_layout(item.figure)
                    stem = "-".join(filter(None, [slug(f"{item.name} {subject}"), run]))
                    stem += f"-{len(items)}" if f"{stem}.pdf".lower() in map(str.lower, files) else ""
                    files += self._save(item, stem, content.rows) if self._in_full else []
                    drawing = _rendered(item, "svg").decode()
                    svg = Markup(drawing[drawing.index("<svg") :])  # Matplotlib has escaped the text in it
                    items.append(
                        {"title": item.title, "caption": item.caption, "svg": svg, "stem": self._in_full and stem}
                    )
                else:
                    items.append(item)
        facts = dict(content.facts)
        if missing and self._in_full:
            facts["Fonts"] = (
                f"No installed font has {' '.join(sorted(missing)[:5])}, so the PDF and PNG files show boxes. "
                "Install the Noto font of that script (on Debian, fonts-noto-core or fonts-noto-cjk), delete "
                f"Matplotlib's fontlist cache and {FIGURES}/, and run `actstore report`."
            )
            notify(facts["Fonts"])
        html = template("section.html").render(run=run, title=title, facts=facts, items=items, details=content.details)
        return Section(key, run, title, html, content.answers, files)

    def _save(self, plot: Plot, stem: str, rows: pd.DataFrame) -> list[str]:
        for suffix in ("pdf", "png"):
            write_durably(self._folder / FIGURES / f"{stem}.{suffix}", [_rendered(plot, suffix)])
        write_csv(self._folder / FIGURES / f"{stem}.csv", rows if plot.numbers is None else _as_table(plot.numbers))
        return [f"{stem}.{suffix}" for suffix in ("pdf", "png", "csv")]


def _as_table(numbers: pd.DataFrame) -> pd.DataFrame:
    """The layer that confusions are parted at may lie between two."""
    numbers = numbers.astype(dict.fromkeys(numbers.select_dtypes("category"), str))
    is_between = "layer" in numbers and (numbers["layer"].astype(float) % 1).any()
    return numbers.rename(columns={"layer": "parted_at"}) if is_between else numbers


def _read(path: Path) -> Section | None:
    try:
        return Section(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return None


def _rendered(plot: Plot, kind: str) -> bytes:
    stream = io.BytesIO()
    undated = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type")), "pdf": {"CreationDate": None}, "png": {}}
    plot.figure.savefig(stream, format=kind, dpi=200, metadata=undated[kind])
    return stream.getvalue()
