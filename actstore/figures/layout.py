"""Makes room for users' names in a figure, and finds fonts for their scripts."""

from __future__ import annotations

import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LETTER, _LINE = 0.075, 0.17  # in inches
_LONGEST_LABEL, _LONGEST_TITLE = 48, 200


def inches(text: str) -> float:
    """About its width."""
    widths = (1.7 if unicodedata.east_asian_width(c) in "WF" else 1.25 if c.isupper() else 1 for c in text)
    return _LETTER * sum(widths)


def wrapped(text: str, width: float) -> str:
    text = shortened(text, _LONGEST_TITLE)
    return textwrap.fill(text, max(8, int(len(text) * width / inches(text)))) if inches(text) > width else text


def shortened(text: str, most: int = _LONGEST_LABEL) -> str:
    """In its middle, since names tend to differ at either end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def tick_labels(labels: Iterable[Any], most: int = _LONGEST_LABEL) -> list[str]:
    """Shortened, and numbered where that makes two alike."""
    spelt, seen = [shortened(" ".join(str(label).split()), most) for label in labels], Counter[str]()
    for index, label in enumerate(spelt):
        seen[label] += 1
        spelt[index] = label if seen[label] == 1 else f"{label} ({seen[label]})"
    return spelt


def fix_layout(figure: Figure) -> set[str]:
    """Lay a finished figure out once, since each save would do it again. Gives the characters that no font has."""
    if not (engine := figure.get_layout_engine()):
        return set()
    _make_room(figure)
    missing = _use_fallback_fonts(figure)
    engine.execute(figure)
    figure.set_layout_engine(None)
    return missing


def _make_room(figure: Figure) -> None:
    """Long titles are wrapped, and the figure grows by what they and long tick labels take from its panels."""
    panels = [(axes, spec) for axes in figure.axes if (spec := axes.get_subplotspec())]
    rows, columns, *_ = panels[0][1].get_geometry()
    width, height = figure.get_size_inches()
    wider = taller = 0.0
    for axes, _ in panels:
        room = width / columns - (1.4 if axes.images else 0.9)
        across, down = max(room, 1.5), max((height - 0.3) / rows - 0.9, 1.2)
        texts = wrapped(axes.get_title(), across), wrapped(axes.get_xlabel(), across), wrapped(axes.get_ylabel(), down)
        axes.set(title=texts[0], xlabel=texts[1], ylabel=texts[2])
        upright = [label for label in axes.get_xticklabels() if label.get_rotation()] if axes.images else []
        below, beside = (
            max((inches(line) for label in labels for line in label.get_text().splitlines()), default=0)
            for labels in (upright, axes.get_yticklabels())
        )
        wider = max(wider, max(beside - 0.7, 0) + _LINE * texts[2].count("\n"))
        taller = max(taller, max(below - 0.5, 0) + _LINE * (texts[0] + texts[1]).count("\n"))
    figure.set_size_inches(width + columns * wider, height + rows * taller)


def _use_fallback_fonts(figure: Figure) -> set[str]:
    from matplotlib.text import Text

    missing = set()
    for text in figure.findobj(Text) if _has_other_scripts(figure) else ():
        fonts = {character: _font_with(character) for character in text.get_text() if ord(character) > 0x17F}
        missing |= {character for character, font in fonts.items() if font is None}
        text.set_fontfamily(list(dict.fromkeys(["DejaVu Sans", *filter(None, fonts.values()), "sans-serif"])))
    return missing


def _has_other_scripts(figure: Figure) -> bool:
    """Quickly: finding every text of a figure makes all its ticks."""
    texts = [text for legend in figure.legends for text in legend.get_texts()]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.get_yticklabels()]
        texts += axes.get_xticklabels() if axes.images else []
        texts += legend.get_texts() if (legend := axes.get_legend()) else []
    return any(ord(c) > 0x17F and _font_with(c) != "DejaVu Sans" for text in texts for c in text.get_text())


@cache
def _font_with(character: str) -> str | None:
    from matplotlib.font_manager import fontManager, get_font

    upright = [font for font in fontManager.ttflist if font.style == "normal" and font.weight in (400, "normal")]
    for font in sorted(upright, key=lambda font: (font.name != "DejaVu Sans", "Sans" not in font.name, font.name)):
        if not font.name.startswith("Last Resort") and ord(character) in get_font(font.fname).get_charmap():
            return font.name
    return None
