"""The tables of a results folder: which columns identify a row, and how CSV files are read and written."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError
from actstore.spreadsheet import as_text, from_text
from actstore.store.io.durable import write_durably

SITE = ["run", "corpus", "model", "step", "component", "head", "task"]
KEY = [*SITE, "probe", "seed", "test"]
OTHER_SIDE = ["other_model", "other_component", "other_head", "other_layer"]
IDENTIFYING = [*KEY, "baseline", "layer", *OTHER_SIDE]
SUPERSEDED = "superseded"
APPENDED = ("predictions", "variance")  # so large that each is a folder of Parquet files, which only grows
PARQUET = ("texts", "examples", "splits", "checks", "baseline_predictions", *APPENDED)
FIRST_TABLES = (*PARQUET, "mixing", "scores", "summary", "dimensionality", "similarity", "analogies", "steering")
OF_PROBES = ("baselines", "sparsity")
_TEXT = {
    *("run", "corpus", "model", "component", "head", "task", "probe", "test", "positive", "shape", "method"),
    *("extraction_where", "layers", "tied_layers", "best_by", "metric", "outlier_examples"),
    *("other_model", "other_component", "other_head", "a", "b", "c", "d"),
    *("edit", "control", "where", "token", "preferred", "p_by", "chosen_by", "baseline", "dimensions"),
    *("edit_id", "source", "source_run"),
}
# From 3.1 on, pandas reads every float exactly, and is dropping the argument.
_EXACTLY = {"float_precision": "round_trip"} if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1) else {}
_WHOLE_NUMBERS = re.compile(
    r"k|step|seed|position|(best_|other_|mixed_)?layer|n_.*|rank_.*|id[0-9]+.*|outlier_(test_)?rows|width"
)


def file_of(table: str) -> str:
    return f"{table}.parquet" if table in PARQUET else f"{table}.csv"


def key_of(table: str, columns: Iterable[str]) -> list[str]:
    """New rows replace all the old ones that have their values in these columns."""
    present = set(columns)
    return ["run", "corpus_identity"] if table == "texts" else [name for name in IDENTIFYING if name in present]


def typed(table: pd.DataFrame) -> pd.DataFrame:
    """With text as text, and counts as whole numbers even where some are missing."""
    table = table.copy()
    for name, dtype in table.dtypes.items():
        if name in _TEXT and (dtype != "str" or table[name].hasnans):
            table[name] = table[name].astype(object).fillna("").astype("str")
        elif _WHOLE_NUMBERS.fullmatch(name) and dtype != ("Int64" if name == "step" else np.int64):
            table[name] = table[name].astype("Int64" if name == "step" or table[name].hasnans else np.int64)
    return table


def read_csv(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(_TEXT, str), keep_default_na=False, na_values=[""], **_EXACTLY)
        if "run" not in table:
            raise ValueError("it has no run column")
        table = typed(table)
    except (ValueError, TypeError) as error:
        raise ActstoreError(
            f"Cannot read {path}, which may have been saved over by another program: {error}."
        ) from error
    return table.assign(**{name: from_text(table[name]) for name in _text_columns(table)})


def write_csv(path: Path, table: pd.DataFrame) -> None:
    table = typed(table)
    table = table.assign(**{name: as_text(table[name]) for name in _text_columns(table)})
    write_durably(path, [table.to_csv(index=False).encode()])


def _text_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in table if name in _TEXT or pd.api.types.is_string_dtype(table[name].dropna())]
