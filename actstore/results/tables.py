"""The tables of a results folder: their files, the columns that identify a row, and how CSV is read and written."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError
from actstore.spreadsheet import as_text, from_text
from actstore.store.io.durable import write_durably

SITE = ["run", "corpus", "model", "step", "component", "head", "task"]
KEY = [*SITE, "probe", "seed", "test"]  # identifies a probe's curve over the layers
OTHER_SIDE = ["other_model", "other_component", "other_head", "other_layer"]  # the second of two layers that CKA takes
IDENTIFYING = [*KEY, "baseline", "layer", *OTHER_SIDE]  # every column that identifies a result in some table
SUPERSEDED = "superseded"

# These are so large that each is a folder of Parquet files, which a merge adds a file to.
APPENDED = ("predictions", "variance", "regression_targets")
# All other tables are CSV.
PARQUET = ("texts", "examples", "splits", "checks", "baseline_predictions", "lens_tokens", *APPENDED)
# The tables that any folder may have. Other analyses name their table in their run's entry in `runs.json`.
STANDARD_TABLES = (*PARQUET, "mixing", "scores", "summary", "dimensionality", "similarity", "analogies", "steering")
OPTIONAL_PROBE_TABLES = ("baselines", "sparsity")

_TEXT_COLUMNS = {
    *("run", "corpus", "model", "component", "head", "task", "probe", "test", "positive", "shape", "method"),
    *("extraction_where", "layers", "tied_layers", "best_by", "metric", "outlier_examples"),
    *("other_model", "other_component", "other_head", "a", "b", "c", "d"),
    *("edit", "control", "where", "token", "preferred", "p_by", "chosen_by", "baseline", "dimensions"),
    *("edit_id", "source", "source_run", "onto", "map", "likeliest"),
    *("heads", "name", "prompt", "reply", "stop_reason"),
}
_INTEGER_COLUMNS = re.compile(
    r"k|step|seed|position|(best_|other_|mixed_)?layer|n_.*|rank_.*|id[0-9]+.*|outlier_(test_)?rows|width"
)
_PANDAS_VERSION = tuple(map(int, pd.__version__.split(".")[:2]))
# From 3.1 on, pandas reads every float exactly, and is dropping the argument.
_EXACT_FLOATS = {"float_precision": "round_trip"} if _PANDAS_VERSION < (3, 1) else {}


def file_of(table: str) -> str:
    """Return the name of a table's file, such as `scores.csv`."""
    return f"{table}.parquet" if table in PARQUET else f"{table}.csv"


def key_columns(table: str, columns: Iterable[str]) -> list[str]:
    """Return the columns that a table is merged by: new rows replace all old rows that have the same values in them."""
    if table == "texts":
        return ["run", "corpus_identity"]
    present = set(columns)
    return [name for name in IDENTIFYING if name in present]


def with_standard_dtypes(table: pd.DataFrame) -> pd.DataFrame:
    """Return a copy in which text columns are strings, with "" where missing, and counts are integers.

    An integer column gets pandas' nullable type if it has missing values. `step` always does.
    """
    table = table.copy()
    for name, dtype in table.dtypes.items():
        if name in _TEXT_COLUMNS:
            if dtype != "str" or table[name].hasnans:
                table[name] = table[name].astype(object).fillna("").astype("str")
        elif name == "step":
            if dtype != "Int64":
                table[name] = table[name].astype("Int64")
        elif _INTEGER_COLUMNS.fullmatch(name) and dtype != np.int64:
            table[name] = table[name].astype("Int64" if table[name].hasnans else np.int64)
    return table


def read_csv(path: Path) -> pd.DataFrame:
    """Read a table that `write_csv` wrote. Only an empty cell is missing, so a label such as `NA` stays text."""
    try:
        text_dtypes = dict.fromkeys(_TEXT_COLUMNS, str)
        table = pd.read_csv(path, dtype=text_dtypes, keep_default_na=False, na_values=[""], **_EXACT_FLOATS)
        if "run" not in table:
            raise ValueError("it has no run column")
        table = with_standard_dtypes(table)
    except (ValueError, TypeError) as error:
        raise ActstoreError(
            f"Cannot read {path}, which may have been saved over by another program: {error}."
        ) from error
    unescaped = {name: from_text(table[name]) for name in _text_columns(table)}
    return table.assign(**unescaped)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table atomically, as `as_csv` spells it."""
    write_durably(path, [as_csv(table)])


def as_csv(table: pd.DataFrame) -> bytes:
    """Spell a table as CSV, and escape any text that a spreadsheet would run as a formula."""
    table = with_standard_dtypes(table)
    escaped = {name: as_text(table[name]) for name in _text_columns(table)}
    return table.assign(**escaped).to_csv(index=False).encode()


def _text_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that are known to be text, and any others that hold only strings."""
    return [name for name in table if name in _TEXT_COLUMNS or pd.api.types.is_string_dtype(table[name].dropna())]
