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
    from matplotlib.text import Text

PAGE_INCHES = 6.5  # the width of a paper's text, which a figure is drawn for
_NARROWEST_PANEL = 1.6  # in inches, without its labels
_LETTER_INCHES = 0.067  # the width of a lower-case letter
_LINE_INCHES = 0.15  # the height of a line
_LONGEST_LABEL = 48  # in characters
_LONGEST_TITLE = 200
_LAST_LATIN = 0x17F  # the default font has every character up to here


def inches(text: str) -> float:
    """Estimate the printed width of a text, in inches."""
    return _LETTER_INCHES * sum(map(_relative_width, text))


def _relative_width(character: str) -> float:
    """Estimate a character's width, as a multiple of a lower-case letter's."""
    if unicodedata.east_asian_width(character) in "WF":
        return 1.7
    return 1.25 if character.isupper() else 1


def wrapped(text: str, width: float) -> str:
    """Break a text into lines of about `width` inches, after shortening it if it is very long."""
    text = shortened(text, _LONGEST_TITLE)
    if inches(text) <= width:
        return text
    characters_per_line = max(8, int(len(text) * width / inches(text)))
    return textwrap.fill(text, characters_per_line)


def shortened(text: str, most: int = _LONGEST_LABEL) -> str:
    """Cut a text to `most` characters by removing its middle, since names tend to differ at either end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def tick_labels(labels: Iterable[Any], most: int = _LONGEST_LABEL) -> list[str]:
    """Shorten labels to one line of `most` characters, and number any that then repeat an earlier one."""
    seen = Counter[str]()
    texts = []
    for label in labels:
        text = shortened(" ".join(str(label).split()), most)
        seen[text] += 1
        texts.append(text if seen[text] == 1 else f"{text} ({seen[text]})")
    return texts


def fix_layout(figure: Figure) -> set[str]:
    """Lay a finished figure out once, since each save would do it again. Return the characters that no font has."""
    engine = figure.get_layout_engine()
    if not engine:
        return set()
    _make_room(figure)
    missing = _use_fallback_fonts(figure)
    engine.execute(figure)
    figure.set_layout_engine(None)
    return missing


def _make_room(figure: Figure) -> None:
    """Wrap long titles, and enlarge the figure where they and long tick labels leave its panels too little room."""
    panels = [axes for axes in figure.axes if axes.get_subplotspec()]  # which leaves out colour bars
    grid: Any = panels[0].get_subplotspec()
    rows, columns, *_ = grid.get_geometry()
    width, height = figure.get_size_inches()
    extra_width = 0.0  # for each panel, in inches
    extra_height = 0.0
    for axes in panels:
        beside = _longest_line(axes.get_yticklabels()) if _has_named_ticks(axes) else 0.3
        margin = beside + (0.9 if axes.images else 0.25)
        room_across = max(width / columns - margin, _NARROWEST_PANEL)
        room_down = max((height - 0.3) / rows - 0.9, 1.2)
        title = wrapped(axes.get_title(), 0.92 * room_across)  # a title has larger letters
        xlabel = wrapped(axes.get_xlabel(), room_across)
        ylabel = wrapped(axes.get_ylabel(), room_down)
        axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
        rotated = [label for label in axes.get_xticklabels() if label.get_rotation()] if axes.images else []
        below = _longest_line(rotated)
        needed = _NARROWEST_PANEL + margin + _LINE_INCHES * ylabel.count("\n")
        extra_width = max(extra_width, needed - width / columns)
        extra_height = max(extra_height, max(below - 0.5, 0) + _LINE_INCHES * (title + xlabel).count("\n"))
    figure.set_size_inches(width + columns * extra_width, height + rows * extra_height)


def _has_named_ticks(axes: Any) -> bool:
    """Tell whether a panel's rows have names, as those of a heatmap or of bars do, and not a scale of numbers."""
    from matplotlib.ticker import FixedLocator

    return isinstance(axes.yaxis.get_major_locator(), FixedLocator)


def width_beside(labels: Iterable[str]) -> float:
    """Return the width for panels whose rows have these names: half the page, or all of it if they are long."""
    longest = max(map(inches, labels), default=0)
    return PAGE_INCHES / 2 if longest + _NARROWEST_PANEL + 0.25 <= PAGE_INCHES / 2 else PAGE_INCHES


def _longest_line(labels: Iterable[Text]) -> float:
    """Estimate the length of the longest line in these labels, in inches."""
    return max((inches(line) for label in labels for line in label.get_text().splitlines()), default=0)


def _use_fallback_fonts(figure: Figure) -> set[str]:
    """Give each of a figure's texts the fonts that its characters need, and return the characters that no font has."""
    from matplotlib.text import Text

    if not _has_other_scripts(figure):
        return set()
    missing = set()
    for text in figure.findobj(Text):
        fonts = {character: _font_with(character) for character in text.get_text() if ord(character) > _LAST_LATIN}
        missing |= {character for character, font in fonts.items() if font is None}
        text.set_fontfamily(list(dict.fromkeys(["DejaVu Sans", *filter(None, fonts.values()), "sans-serif"])))
    return missing


def _has_other_scripts(figure: Figure) -> bool:
    """Tell whether a figure has a character that the default font lacks.

    It looks only where users' names can be, since finding every text of a figure makes all its ticks, which is slow.
    """
    texts = [text for legend in figure.legends for text in legend.get_texts()]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.get_yticklabels()]
        if axes.images:
            texts += axes.get_xticklabels()
        legend = axes.get_legend()
        if legend:
            texts += legend.get_texts()
    characters = "".join(text.get_text() for text in texts)
    return any(ord(character) > _LAST_LATIN and _font_with(character) != "DejaVu Sans" for character in characters)


@cache
def _font_with(character: str) -> str | None:
    """Return the name of an installed font that has a character, preferring sans-serif ones, or else None."""
    from matplotlib.font_manager import fontManager, get_font

    upright = [font for font in fontManager.ttflist if font.style == "normal" and font.weight in (400, "normal")]
    for font in sorted(upright, key=lambda font: (font.name != "DejaVu Sans", "Sans" not in font.name, font.name)):
        if not font.name.startswith("Last Resort") and ord(character) in get_font(font.fname).get_charmap():
            return font.name
    return None
