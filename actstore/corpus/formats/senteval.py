"""Reads SentEval's probing sets. Each line has `tr`, `va` or `te`, a label and a sentence, with tabs between."""

import csv
import re
from collections.abc import Sequence

import pandas as pd

from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.rows import UserTable

_SPLITS = {"tr": "train", "va": "dev", "te": "test"}
_OPENING = re.compile(r'(?P<quote>"?)(tr|va|te)"?(?P<separator>[\t,;])(?! )', re.IGNORECASE)


def looks_like_senteval(lines: Sequence[str]) -> bool:
    """Tell whether each of a file's first lines starts with one of SentEval's splits, and has two more cells."""
    rows = [_cells(line) for line in lines[:20]]
    return bool(rows) and all(len(row) >= 3 and row[0].lower() in _SPLITS for row in rows)


def read_senteval(file: DataFile) -> UserTable:
    """Read a table of `split`, `label` and `text`. Any cells between the last two are `column_3` and so on."""
    rows = {number: _cells(line) for number, line in file.lines() if line.strip()}
    first_row = next(iter(rows.values()), [])
    width = max(len(first_row), 3)
    for number, row in rows.items():
        if len(row) != width or row[0].lower() not in _SPLITS:
            raise file.error(number, f"expected {width} cells: tr, va or te, a label, and last a sentence.")
        row[0] = _SPLITS[row[0].lower()]
    names = ["split", "label", *(f"column_{number}" for number in range(3, width)), "text"]
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=object)
    return UserTable(str(file.path), "line", table, all_strings=True)


def _cells(line: str) -> list[str]:
    """Split a line into cells, in the way that its first cell shows.

    The published files have tabs and never quote. A spreadsheet that saves one again may quote, and may use commas.
    """
    line = line.strip()
    opening = _OPENING.match(line)
    if opening is None or (opening["separator"] == "\t" and not opening["quote"]):
        cells = line.split("\t")
    else:
        cells = next(csv.reader([line], delimiter=opening["separator"]))
    return [cell.strip() for cell in cells]
