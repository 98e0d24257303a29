"""The formats by name, and which one a file has. Adding one is a module and a row in each table."""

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
    **{
        f".{name}": name
        for name in ("conllu", "conll", "csv", "tsv", "jsonl", "json", "parquet", "arrow", "xlsx", "trees")
    },
    **{".conllup": "conllu", ".bio": "conll", ".iob": "conll", ".tab": "tsv", ".ndjson": "jsonl"},
    **{".ptb": "trees", ".mrg": "trees", ".tree": "trees", ".txt": "text", ".text": "text", "": "text"},
}
_SIGNS: dict[str, Callable[[Sequence[str]], bool]] = {  # these decide whatever the name says
    "up": standoff.looks_like_propositions,
    "spr": standoff.looks_like_proto_roles,
    "edges": edges.looks_like_edges,
    "senteval": senteval.looks_like_senteval,
    "jsonl": lambda lines: bool(lines) and lines[0].lstrip().startswith('{"') and lines[0].rstrip().endswith("}"),
}
_SIGNS_IN_TEXT: dict[str, Callable[[Sequence[str]], bool]] = {  # these decide unless the name says it is a table
    "conllu": conllu.looks_like_conllu,
    "semeval": semeval.looks_like_semeval,
    "trees": trees.looks_like_trees,
    "conll": columns.looks_like_columns,
    "tsv": delimited.looks_like_delimited,
}


def detect_format(file: DataFile) -> str:
    suffix = Path(file.plain_name).suffix
    named = SUFFIXES.get(suffix)
    if named in ("parquet", "arrow", "xlsx"):
        return named
    if suffix in (".xls", ".ods", ".numbers"):
        raise ActstoreError(f"{file.path} is a spreadsheet. Save it as .xlsx or CSV first.")
    settings = file.settings
    if settings.separator or settings.header_line is not None:
        return named if named in ("json", "jsonl", "conllu") else "csv"
    first_lines = list(islice((line for _, line in file.lines() if line.strip()), 200))
    signs = _SIGNS if named in ("csv", "tsv", "json", "jsonl", "conllu") else _SIGNS | _SIGNS_IN_TEXT
    found = next((name for name, shows in signs.items() if shows(first_lines)), named)
    if found is None:
        raise ActstoreError(f"Cannot tell the format of {file.path}. Name it with --format: {', '.join(READERS)}.")
    if found == "jsonl" and first_lines and first_lines[0].lstrip().startswith("["):
        return "json"
    if found == "text" and settings.text_column:
        return "csv"
    if found == "text" and first_lines and sum("\t" in line.strip() for line in first_lines) > len(first_lines) / 2:
        raise ActstoreError(
            f"{file.path} has columns between tabs. Name the one that holds the text with --text-column, or if "
            "there is no header, as in --header-line 0 --text-column column_2. "
            "--format text takes each line whole."
        )
    return found
