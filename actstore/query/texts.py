"""A store's texts as a table, and tables as files for people."""

from pathlib import Path

import numpy as np
import pandas as pd

from actstore.corpus.replies import prompt_and_reply
from actstore.corpus.tables import REPLY_ID, SOURCE_ADDITION, TOKEN_IDS, TURNS
from actstore.messages import ActstoreError
from actstore.query.selecting.segments import SegmentTables
from actstore.query.selecting.units import Columns
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.spreadsheet import as_text
from actstore.store.corpus.manifest import SPANS, Needed
from actstore.store.io.durable import write_durably

TEXT_ENDINGS = (".csv", ".tsv", ".jsonl")


def texts_of(source: StoreSource) -> pd.DataFrame:
    """Read every text with its columns. In a store that has grown, one of them says which append brought it."""
    manifest = source.manifest()
    has_replies = TOKEN_IDS in manifest.span_names
    columns = [*manifest.everything.texts, *([SOURCE_ADDITION] if len(manifest.additions) > 1 else [])]
    corpus = source.corpus(Needed(columns, spans=(TOKEN_IDS, TURNS) if has_replies else ()))
    return corpus.texts.assign(**prompt_and_reply(corpus) if has_replies else {})


def export_texts(source: StoreSource, path: Path, where: str | None) -> int:
    """Returns how many. Labels are added to such a file by hand, so none is written over."""
    if path.exists():
        raise ActstoreError(f"{path} exists, and may hold labels. Delete it, or choose another --out.")
    table = texts_of(source)
    parsed = parse_where(where)
    if parsed:
        segments = range(len(source.manifest().segments))
        columns = Columns(SegmentTables(source, segments, parsed.names).corpus(), None, "text")
        if columns.levels(parsed) != {"text"}:
            raise ActstoreError("Whole texts are written, so --where can name only their own columns.")
        table = table[columns.passing(parsed, text=np.arange(len(table)))]
    if SPANS + TOKEN_IDS in source.manifest().kinds:
        table = table[list(dict.fromkeys([REPLY_ID, "prompt", "reply", *table.columns.drop("text")]))]
    write_table(table, path)
    return len(table)


def write_table(table: pd.DataFrame, path: Path) -> None:
    """By its ending: one of `TEXT_ENDINGS`, or `.parquet`."""
    ending = path.suffix.lower()
    if ending == ".parquet":
        data = table.to_parquet(index=False)
    elif ending == ".jsonl":
        data = table.to_json(orient="records", lines=True, force_ascii=False).encode()
    else:
        words = table.select_dtypes(exclude=["number", "bool", "boolean"])
        cells = table.assign(**{name: as_text(column.astype("str")) for name, column in words.items()})
        data = cells.to_csv(index=False, sep="," if ending == ".csv" else "\t").encode()
    write_durably(path, [data])
