"""SentEval's probing sets: `tr`, `va` or `te`, a label and a sentence, between tabs and with no header."""

import csv
import re
from collections.abc import Sequence

import pandas as pd

from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.rows import UserTable

_SPLITS = {"tr": "train", "va": "dev", "te": "test"}
_OPENING = re.compile(r'(?P<quote>"?)(tr|va|te)"?(?P<separator>[\t,;])(?! )', re.IGNORECASE)


def looks_like_senteval(lines: Sequence[str]) -> bool:
    rows = [_cells(line) for line in lines[:20]]
    return bool(rows) and all(len(row) >= 3 and row[0].lower() in _SPLITS for row in rows)


def read_senteval(file: DataFile) -> UserTable:
    rows = {number: _cells(line) for number, line in file.lines() if line.strip()}
    width = max(len(next(iter(rows.values()), [])), 3)
    for number, row in rows.items():
        if len(row) != width or row[0].lower() not in _SPLITS:
            raise file.error(number, f"expected {width} cells: tr, va or te, a label, and last a sentence.")
        row[0] = _SPLITS[row[0].lower()]
    names = ["split", "label", *(f"column_{number}" for number in range(3, width)), "text"]
    return UserTable(
        str(file.path), "line", pd.DataFrame(list(rows.values()), list(rows), names, object), is_spelt=True
    )


def _cells(line: str) -> list[str]:
    """The published files never quote. A spreadsheet that saves one again may, and may put commas between."""
    opening = _OPENING.match(line := line.strip())
    if opening is None or (opening["separator"] == "\t" and not opening["quote"]):
        return [cell.strip() for cell in line.split("\t")]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=opening["separator"]))]
