"""Lists the file formats, and detects which one a file has.

To add a format, write a module for it and put its reader in `READERS`. To have it detected, also give it a suffix or a
test of the first lines.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path

from actstore.corpus.datafile import DataFile
from actstore.corpus.formats import (
    columns,
    conllu,
    delimited,
    edges,
    plaintext,
    records,
    semeval,
    senteval,
    sheets,
    standoff,
    trees,
)
from actstore.corpus.formats.rows import UserTable
from actstore.corpus.tables import Corpus
from actstore.messages import ActstoreError

READERS: dict[str, Callable[[DataFile], Corpus | UserTable | Iterable[Corpus | UserTable] | standoff.StandOff]] = {
    "conllu": conllu.read_conllu,
    "conll": columns.read_columns,
    "trees": trees.read_trees,
    "semeval": semeval.read_semeval,
    "edges": edges.read_edges,
    "up": standoff.read_propositions,
    "spr": standoff.read_proto_roles,
    "csv": delimited.read_rows,
    "tsv": delimited.read_rows,
    "jsonl": records.read_json_lines,
    "json": records.read_json,
    "parquet": records.read_parquet,
    "arrow": records.read_arrow,
    "xlsx": sheets.read_workbook,
    "senteval": senteval.read_senteval,
    "text": plaintext.read_plain_text,
}
SUFFIXES = {
    ".conllu": "conllu",
    ".conllup": "conllu",
    ".conll": "conll",
    ".bio": "conll",
    ".iob": "conll",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
    ".trees": "trees",
    ".tree": "trees",
    ".ptb": "trees",
    ".mrg": "trees",
    ".txt": "text",
    ".text": "text",
    "": "text",
}
# Each test is given a file's first lines that are not blank. These decide whatever the suffix says.
_STRONG_TESTS: dict[str, Callable[[Sequence[str]], bool]] = {
    "up": standoff.looks_like_propositions,
    "spr": standoff.looks_like_proto_roles,
    "edges": edges.looks_like_edges,
    "senteval": senteval.looks_like_senteval,
    "jsonl": records.looks_like_json_lines,
}
# These decide unless the suffix is that of a table or of CoNLL-U.
_WEAK_TESTS: dict[str, Callable[[Sequence[str]], bool]] = {
    "conllu": conllu.looks_like_conllu,
    "semeval": semeval.looks_like_semeval,
    "trees": trees.looks_like_trees,
    "conll": columns.looks_like_columns,
    "tsv": delimited.looks_like_delimited,
}


def detect_format(file: DataFile) -> str:
    """Return the name of a file's format, judging by its suffix, its first lines and the settings that were given."""
    suffix = Path(file.plain_name).suffix
    by_suffix = SUFFIXES.get(suffix)
    if by_suffix in ("parquet", "arrow", "xlsx"):
        return by_suffix
    if suffix in (".xls", ".ods", ".numbers"):
        raise ActstoreError(f"{file.path} is a spreadsheet. Save it as .xlsx or CSV first.")
    settings = file.settings
    if settings.separator or settings.header_line is not None:
        return by_suffix if by_suffix in ("json", "jsonl", "conllu") else "csv"

    first_lines = list(islice((line for _, line in file.lines() if line.strip()), 200))
    tests = _STRONG_TESTS if by_suffix in ("csv", "tsv", "json", "jsonl", "conllu") else _STRONG_TESTS | _WEAK_TESTS
    found = next((name for name, looks_like in tests.items() if looks_like(first_lines)), by_suffix)
    if found is None:
        raise ActstoreError(f"Cannot tell the format of {file.path}. Name it with --format: {', '.join(READERS)}.")
    if found == "jsonl" and first_lines and first_lines[0].lstrip().startswith("["):
        return "json"
    if found == "text":
        if settings.text_column or settings.columns:
            return "csv"
        lines_with_tabs = [line for line in first_lines if "\t" in line.strip()]
        if len(lines_with_tabs) > len(first_lines) / 2:
            raise ActstoreError(
                f"{file.path} has columns between tabs. Name the one that holds the text with --text-column, or if "
                "there is no header, as in --header-line 0 --text-column column_2. "
                "--format text takes each line whole."
            )
    return found
