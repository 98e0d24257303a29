"""Decides a model's rows and partitions."""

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

_USUAL_PARTITION_BYTES, _MOST_PARTITION_BYTES = 512 << 20, 4 << 30
_FEWEST_USUAL_ROWS, _MOST_ROWS = 8192, 65536
FEWEST_PARTITION_ROWS = 64


@dataclass(frozen=True)
class RowLayout:
    """The rows to store, each a group of tokens, and the tables that describe them."""

    rows: Groups
    tables: dict[str, pd.DataFrame]

    @property
    def alignment(self) -> Alignment:
        return Alignment(self.tables["tokens"], self.tables["words"])


def lay_out_rows(corpus: Corpus, alignment: Alignment, recipe: Recipe) -> RowLayout:
    units = select_units(corpus, alignment, recipe.unit, parse_where(recipe.where))
    pool = recipe.pool or "last"
    if recipe.unit == "text":
        labels = pd.DataFrame({"text": units.items.astype(np.int32)})
    else:
        table = alignment.tokens if recipe.unit == "subword" else corpus.words
        labels = (
            table.select_dtypes(["number", "bool"]) if recipe.unit == "subword" else table[["text", "start", "end"]]
        )
        labels = labels.iloc[units.items].reset_index(drop=True)
    rows = labels.assign(item=units.items, token=units.groups.ends(pool) if pool in ("first", "last") else -1)
    return RowLayout(
        units.groups.needed_for(pool), {"tokens": alignment.tokens, "words": alignment.words, "rows": rows}
    )


def partition_rows_for(row_bytes: int, most_bytes: int | None = None) -> int:
    """Half a gigabyte's worth of rows, or more for wide models so that their files stay few."""
    most_bytes = _MOST_PARTITION_BYTES if most_bytes is None else min(most_bytes, _MOST_PARTITION_BYTES)
    rows = min(max(_USUAL_PARTITION_BYTES / row_bytes, _FEWEST_USUAL_ROWS), most_bytes / row_bytes, _MOST_ROWS)
    return max(power_of_two_below(rows), FEWEST_PARTITION_ROWS)


def storage_versions() -> dict[str, str]:
    return {"actstore": VERSION, "numpy": version("numpy"), "zarr": version("zarr")}
