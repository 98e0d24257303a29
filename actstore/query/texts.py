"""Reads a store's texts as a table, and writes tables in formats that people can open and label."""

from pathlib import Path

import numpy as np
import pandas as pd

from actstore.corpus.replies import prompt_and_reply
from actstore.corpus.tables import REPLY_ID, SOURCE_ADDITION, TOKEN_IDS, TURNS
from actstore.messages import ActstoreError
from actstore.query.selecting.segments import SegmentTables, names_to_read
from actstore.query.selecting.units import Columns
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.spreadsheet import as_text
from actstore.store.corpus.manifest import SPANS, Needed
from actstore.store.io.durable import write_durably

TEXT_ENDINGS = (".csv", ".tsv", ".jsonl")


def texts_of(source: StoreSource) -> pd.DataFrame:
    """Read every text with its columns.

    Generated texts also get `prompt` and `reply`. In a store that has grown, a column says which append brought each.
    """
    manifest = source.manifest()
    columns = list(manifest.everything.texts)
    if len(manifest.additions) > 1:
        columns.append(SOURCE_ADDITION)
    if TOKEN_IDS not in manifest.span_names:  # no model generated them
        return source.corpus(Needed(columns)).texts.copy(deep=False)
    corpus = source.corpus(Needed(columns, spans=(TOKEN_IDS, TURNS)))
    return corpus.texts.assign(**prompt_and_reply(corpus))


def export_texts(source: StoreSource, path: Path, where: str | None) -> int:
    """Write the texts that pass a filter to a new file, and return how many there are.

    People add labels to such a file by hand, so an existing one is never overwritten.
    """
    if path.exists():
        raise ActstoreError(f"{path} exists, and may hold labels. Delete it, or choose another --out.")
    table = texts_of(source)
    parsed = parse_where(where)
    if parsed:
        segments = range(len(source.manifest().segments))
        columns = Columns(SegmentTables(source, segments, names_to_read(parsed)).corpus(), None, "text")
        if columns.levels(parsed) != {"text"}:
            raise ActstoreError("Whole texts are written, so --where can name only their own columns.")
        table = table[columns.passing(parsed, text=np.arange(len(table)))]
    if SPANS + TOKEN_IDS in source.manifest().kinds:
        # For generated texts, the reply's id, the prompt and the reply come first, and replace the whole text.
        names = dict.fromkeys([REPLY_ID, "prompt", "reply", *table.columns.drop("text")])
        table = table[list(names)]
    write_table(table, path)
    return len(table)


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a table in the format that the path's ending names: `.parquet`, or one of `TEXT_ENDINGS`."""
    ending = path.suffix.lower()
    if ending == ".parquet":
        data = table.to_parquet(index=False)
    elif ending == ".jsonl":
        data = table.to_json(orient="records", lines=True, force_ascii=False).encode()
    else:
        # `as_text` keeps a spreadsheet from taking a cell for a formula.
        text_columns = table.select_dtypes(exclude=["number", "bool", "boolean"])
        escaped = {name: as_text(column.astype("str")) for name, column in text_columns.items()}
        separator = "," if ending == ".csv" else "\t"
        data = table.assign(**escaped).to_csv(index=False, sep=separator).encode()
    write_durably(path, [data])
