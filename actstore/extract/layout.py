"""Decides which rows a model stores, which tokens make each row, and how many rows make a partition."""

from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import Corpus
from actstore.groups import Groups
from actstore.query.selecting.units import select_units
from actstore.query.selecting.where import parse_where
from actstore.store.activations.plan import Recipe, power_of_two_below
from actstore.version import VERSION

_TARGET_PARTITION_BYTES = 512 << 20
_MAX_PARTITION_BYTES = 4 << 30
_MIN_TARGET_ROWS = 8192
_MAX_PARTITION_ROWS = 65536
MIN_PARTITION_ROWS = 64


@dataclass(frozen=True)
class RowLayout:
    """The rows that one segment stores, and the tables that describe them."""

    rows: Groups  # for each row, the tokens whose values it needs
    tables: dict[str, pd.DataFrame]  # `tokens`, `words` and `rows`

    @property
    def alignment(self) -> Alignment:
        return Alignment(self.tables["tokens"], self.tables["words"])


def lay_out_rows(corpus: Corpus, alignment: Alignment, recipe: Recipe) -> RowLayout:
    """Make a row of each token, word or text that passes the recipe's filter.

    In the `rows` table, `item` is the number of that token, word or text. `token` is the one token whose vector the
    row holds, or -1 if the row blends several.
    """
    units = select_units(corpus, alignment, recipe.unit, parse_where(recipe.where))
    if recipe.unit == "text":
        coordinates = pd.DataFrame({"text": units.items.astype(np.int32)})
    elif recipe.unit == "subword":
        coordinates = alignment.tokens.select_dtypes(["number", "bool"]).iloc[units.items].reset_index(drop=True)
    else:
        coordinates = corpus.words[["text", "start", "end"]].iloc[units.items].reset_index(drop=True)
    pool = recipe.pool or "last"
    token = units.groups.ends(pool) if pool in ("first", "last") else -1
    row_table = coordinates.assign(item=units.items, token=token)
    tables = {"tokens": alignment.tokens, "words": alignment.words, "rows": row_table}
    return RowLayout(units.groups.needed_for(pool), tables)


def partition_rows_for(row_bytes: int, max_bytes: int | None = None) -> int:
    """Choose the rows per partition, a power of two. `row_bytes` is the size of one row at all its points together.

    The aim is half a gigabyte, or more for wide models so that their files stay few, but no more than `max_bytes`.
    """
    if max_bytes is None or max_bytes > _MAX_PARTITION_BYTES:
        max_bytes = _MAX_PARTITION_BYTES
    target_rows = max(_TARGET_PARTITION_BYTES / row_bytes, _MIN_TARGET_ROWS)
    rows = min(target_rows, max_bytes / row_bytes, _MAX_PARTITION_ROWS)
    return max(power_of_two_below(rows), MIN_PARTITION_ROWS)


def storage_versions() -> dict[str, str]:
    """Return the versions of the libraries that write a store, for a model's provenance."""
    return {"actstore": VERSION, "numpy": version("numpy"), "zarr": version("zarr")}
