"""Sorts rows of results into the kinds that are shown in different ways."""

from collections.abc import Sequence

import pandas as pd

from actstore.results.summary import main_score
from actstore.results.tables import KEY

_FEWEST_HEADS_FOR_A_MAP = 2


def over_seeds(scores: pd.DataFrame) -> pd.DataFrame:
    """The mean of each number over seeds, with `score`, `low`, `high` and `control` for accuracy or R2."""
    table = scores.assign(
        score=main_score(scores),
        low=scores["accuracy_low"].fillna(scores["r2_low"]),
        high=scores["accuracy_high"].fillna(scores["r2_high"]),
        control=scores["control_accuracy"].fillna(scores["control_r2"]),
    )
    keys = [name for name in (*KEY, "layer") if name != "seed"]
    return table.groupby(keys, dropna=False, sort=False).mean(numeric_only=True).reset_index()


def is_per_head(table: pd.DataFrame) -> pd.Series:
    single = table["head"].where(table["head"].str.isdecimal())
    return single.notna() & (
        single.groupby([table["model"], table["task"]]).transform("nunique") >= _FEWEST_HEADS_FOR_A_MAP
    )


def with_best_heads(summary: pd.DataFrame) -> pd.DataFrame:
    """Of single heads, only the one that does best on validation."""
    heads = summary[is_per_head(summary)]
    merit = heads["validation_score"].fillna(main_score(heads)).fillna(float("-inf"))
    best = merit.groupby([heads[name] for name in KEY if name not in ("head", "step")]).idxmax()
    return summary.drop(index=heads.index.difference(best))


def base_model(table: pd.DataFrame) -> pd.Series:
    return table["model"].str.replace("@.*", "", regex=True)


def is_earlier_checkpoint(table: pd.DataFrame) -> pd.Series:
    return (table["step"] < table["step"].groupby(base_model(table)).transform("max")).fillna(False).astype(bool)


def main_curves(table: pd.DataFrame) -> pd.DataFrame:
    """Without single heads and earlier checkpoints, which have figures of their own."""
    return table[~is_per_head(table) & ~is_earlier_checkpoint(table)]


def quantity(table: pd.DataFrame) -> str:
    return (
        "R²" if table["accuracy"].isna().all() else "accuracy" if table["accuracy"].notna().all() else "accuracy or R²"
    )


def series_names(
    table: pd.DataFrame, columns: Sequence[str] = ("model", "component", "head", "probe", "test")
) -> pd.Series:
    """A name for each row's curve: its first column, and whatever else tells the table's curves apart."""
    names = table[columns[0]].astype(str)
    for column in columns[1:]:
        if column in table and (table[column].nunique() > 1 or column == "head"):
            prefix = {"head": "head ", "test": "on ", "seed": "seed "}.get(column, "")
            names = names + (f", {prefix}" + table[column].astype(str)).where(table[column].astype(str) != "", "")
    return names
