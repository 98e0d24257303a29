"""Lays out a text with scores on its tokens, words or spans, for the report, the scored page and the explorer.

A line breaks only between words. A word is a row of cells, and each cell has some characters with their scores beneath
them. A cell is one token wherever a script can be cut there. Elsewhere it has several, so that letters stay joined.
`report/templates/scored_text.html` draws the result.
"""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

_JOINER = "\u200d"
_VIRAMA = 9  # the combining class of a sign that joins two consonants of an Indic script
# Scripts that run from left to right and join their letters, and the letters that flags are made of.
_JOINING_RANGES = (("\u1800", "\u18af"), ("\ua840", "\ua87f"), ("\U0001f1e6", "\U0001f1ff"))
_SKIN_TONES = ("\U0001f3fb", "\U0001f3ff")


@dataclass(frozen=True)
class Mark:
    """A range of characters to colour, and the note to write beneath it."""

    start: int
    end: int
    colour: str  # a class of `scored_text.css`
    note: str = ""
    role: str = ""  # who speaks, if this opens a turn of a chat
    is_hit: bool = False  # whether a search led here


@dataclass
class Cell:
    """Characters that are drawn together, and the marks whose notes stand beneath them."""

    pieces: list[tuple[str, str]]  # each with its colour, or with "" if no mark covers it
    marks: list[tuple[str, Mark]]  # each with its own characters


@dataclass
class Word:
    """Cells that stay on one line. Text without marks has no cells, and is left to the browser."""

    text: str
    direction: str = ""  # `ltr` or `rtl` within the word, or "" to follow the line
    side: str = ""  # the direction that it counts as among its neighbours
    cells: list[Cell] = field(default_factory=list)
    is_sign: bool = False  # whether it only stands for a token of white space


@dataclass(frozen=True)
class ScoredText:
    """A text that has been laid out."""

    direction: str
    words: list[Word]

    @property
    def has_shared_cells(self) -> bool:
        """Tell whether some cell has several notes, which spread the text too far for easy reading."""
        return any(len(cell.marks) > 1 for word in self.words for cell in word.cells)


def lay_out(text: str, marks: Iterable[Mark]) -> ScoredText:
    """Divide a text into words and cells. Marks may share characters."""
    trimmed = [_without_spaces(text, mark) for mark in marks]
    trimmed.sort(key=lambda mark: mark.start)
    starts = [mark.start for mark in trimmed]
    inside_marks = {place for mark in trimmed for place in range(mark.start + 1, mark.end)}
    breaks = [place for place in range(1, len(text)) if _may_break(text, place) and place not in inside_marks]

    words = []
    last_direction = _direction_of(text) or "ltr"
    for start, end in pairwise([0, *breaks, len(text)]):
        stop = len(trimmed) if end == len(text) else bisect_left(starts, end)
        own = trimmed[bisect_left(starts, start) : stop]
        string = text[start:end]
        if not string.strip():
            words += _blank_words(string, [replace(mark, start=mark.start - start) for mark in own])
            continue
        word = Word(string)
        word.direction = word.side = _direction_of(string)
        if not word.direction and any(map(str.isdigit, string)):
            word.direction = "ltr"
            word.side = last_direction  # as in Unicode's algorithm, a number goes with the letters before it
        if own:
            word.cells = _cells(text, start, end, own, inside_marks)
        words.append(word)
        last_direction = _direction_of(string[::-1]) or last_direction
    return ScoredText(_direction_of(text) or "ltr", words)


def _without_spaces(text: str, mark: Mark) -> Mark:
    """Shrink a mark to leave out the spaces at its ends. One that has nothing else becomes empty."""
    string = text[mark.start : mark.end]
    if not string.strip():
        return replace(mark, end=mark.start)
    start = mark.end - len(string.lstrip())
    return replace(mark, start=start, end=start + len(string.strip()))


def _blank_words(spaces: str, marks: Sequence[Mark]) -> list[Word]:
    """Return some white space as it is, with a visible sign before each token that starts in it."""
    words = []
    place = 0
    for mark in marks:
        sign = {"\n": "↵", "\t": "⇥", "": "∅"}.get(spaces[mark.start : mark.start + 1], "␣")
        words.append(Word(spaces[place : mark.start]))
        words.append(Word(sign, cells=[Cell([(sign, mark.colour)], [(sign, mark)])], is_sign=True))
        place = mark.start
    return [*words, Word(spaces[place:])]


def _cells(text: str, start: int, end: int, marks: Sequence[Mark], inside_marks: set[int]) -> list[Cell]:
    """Cut one word into cells, at those edges of its marks where its script allows it."""
    edges = sorted({start, end, *(min(place, end) for mark in marks for place in (mark.start, mark.end))})
    cuts = []
    # Only the browser can join and order the letters of a word that runs from right to left, so that stays whole.
    if not any(_direction_of(character) == "rtl" for character in text[start:end]):
        cuts = [place for place in edges[1:-1] if _may_cut(text, place) and place not in inside_marks]
    cells = [Cell([], []) for _ in range(len(cuts) + 1)]
    for mark in marks:
        cells[bisect_right(cuts, mark.start)].marks.append((text[mark.start : mark.end] or "∅", mark))
    for first, stop in pairwise(edges):
        cell = cells[bisect_right(cuts, first)]
        colours = [mark.colour for _, mark in cell.marks if mark.start <= first < mark.end]
        cell.pieces.append((text[first:stop], colours[-1] if colours else ""))
    return cells


def _may_break(text: str, place: int) -> bool:
    """Tell whether a word ends before this character: at white space, or within Chinese or Japanese."""
    before = text[place - 1]
    after = text[place]
    if before.isspace() or after.isspace():
        return before.isspace() != after.isspace()
    is_wide = any(unicodedata.east_asian_width(character) in "WF" for character in (before, after))
    is_korean = unicodedata.name(after, "").startswith("HANGUL")  # which is wide, and has spaces between its words
    holds_on = unicodedata.category(after).startswith("P") or unicodedata.category(before) == "Ps"
    return is_wide and not is_korean and not holds_on and _may_cut(text, place)


def _may_cut(text: str, place: int) -> bool:
    """Tell whether the characters on either side of a place look the same when they are drawn apart."""
    before = text[place - 1]
    after = text[place]
    if _JOINER in (before, after) or unicodedata.combining(before) == _VIRAMA:
        return False
    if unicodedata.category(after).startswith("M") or _SKIN_TONES[0] <= after <= _SKIN_TONES[1]:
        return False
    return not any(first <= before <= last and first <= after <= last for first, last in _JOINING_RANGES)


def _direction_of(string: str) -> str:
    """Return `ltr` or `rtl` for the writing direction of a string's first letter, or "" if it has no letter."""
    for character in string:
        kind = unicodedata.bidirectional(character)
        if kind == "L":
            return "ltr"
        if kind in ("R", "AL"):
            return "rtl"
    return ""
