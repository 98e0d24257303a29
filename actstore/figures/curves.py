"""Selects, averages and names rows of results for figures and listings.

A curve is one probe's scores over layers. Single attention heads and earlier checkpoints have too many curves for the
main figures, so they get figures of their own.
"""

from collections.abc import Sequence

import pandas as pd

from actstore.points import head_name
from actstore.results.summary import main_score
from actstore.results.tables import KEY

_FEWEST_HEADS_FOR_A_MAP = 2


def over_seeds(scores: pd.DataFrame) -> pd.DataFrame:
    """Average each numeric column of the scores over seeds.

    The result also has `score`, its interval's `low` and `high`, and `control`, which are of accuracy or else of R2.
    """
    table = scores.assign(
        score=main_score(scores),
        low=scores["accuracy_low"].fillna(scores["r2_low"]),
        high=scores["accuracy_high"].fillna(scores["r2_high"]),
        control=scores["control_accuracy"].fillna(scores["control_r2"]),
    )
    keys = [name for name in (*KEY, "layer") if name != "seed"]
    return table.groupby(keys, dropna=False, sort=False).mean(numeric_only=True).reset_index()


def is_per_head(table: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows that are of a single attention head, where their model and task have several such."""
    single_head = table["head"].where(table["head"].str.isdecimal())
    n_heads = single_head.groupby([table["model"], table["task"]]).transform("nunique")
    return single_head.notna() & (n_heads >= _FEWEST_HEADS_FOR_A_MAP)


def with_best_heads(summary: pd.DataFrame) -> pd.DataFrame:
    """Drop all of a summary's rows for single heads but the one that does best on validation examples."""
    heads = summary[is_per_head(summary)]
    validation_score = heads["validation_score"].fillna(main_score(heads)).fillna(float("-inf"))
    best = validation_score.groupby([heads[name] for name in KEY if name not in ("head", "step")]).idxmax()
    return summary.drop(index=heads.index.difference(best))


def name_in_papers(layer: int, head: str) -> str:
    """Return the name that papers give a single head, or "" if `head` is several, their mean, or all."""
    return head_name(layer, int(head)) if head.isdecimal() else ""


def names_in_papers(table: pd.DataFrame, layer: str = "layer") -> dict[str, pd.Series]:
    """Return a listing's column of the names that papers give the rows' single heads, or no column if none is one."""
    if not table["head"].str.isdecimal().any():
        return {}
    return {"in papers": pd.Series(map(name_in_papers, table[layer], table["head"]), table.index)}


def heads_in_papers(table: pd.DataFrame) -> str:
    """Say in a sentence what papers call the table's single heads, or return "" if it has none."""
    single = table[table["head"].astype(str).str.isdecimal()]
    if not len(single):
        return ""
    last = single.loc[single["layer"] == single["layer"].max()].iloc[0]
    name = head_name(int(last["layer"]), int(last["head"]))
    return f"Papers count blocks from 0, so head {last['head']} of layer {last['layer']} is their {name}."


def by_layer_in_papers(grid: pd.DataFrame) -> pd.DataFrame:
    """Label the layers of a grid of layers by heads so that they also give the heads' names in papers."""
    return grid.set_axis(pd.Index([f"{layer} ({layer - 1}.x)" for layer in grid.index], name="layer (in papers)"))


def plotted(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Return a figure's numbers: the columns that identify the table's rows, and those of `columns` with any value."""
    keys = [name for name in (*KEY, "layer") if name in table]
    return table[[*keys, *(name for name in columns if name in table and table[name].notna().any())]]


def head_in_words(layer: int, head: str) -> str:
    """Name the heads of a layer, as in `head 9 (9.9 in papers)` or `heads 0,3`."""
    name = name_in_papers(layer, head)
    return f"head {head} ({name} in papers)" if name else f"heads {head}"


def base_model(table: pd.DataFrame) -> pd.Series:
    """Return each row's model label without its `@revision` or `@random`."""
    return table["model"].str.replace("@.*", "", regex=True)


def is_earlier_checkpoint(table: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows whose model has a later training step in the table."""
    last_step = table["step"].groupby(base_model(table)).transform("max")
    return (table["step"] < last_step).fillna(False).astype(bool)


def main_curves(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows of single heads and of earlier checkpoints, which have figures of their own."""
    return table[~is_per_head(table) & ~is_earlier_checkpoint(table)]


def quantity(table: pd.DataFrame) -> str:
    """Return the name of the rows' main score, for the label of an axis."""
    if table["accuracy"].isna().all():
        return "R²"
    if table["accuracy"].notna().all():
        return "accuracy"
    return "accuracy or R²"


def series_names(
    table: pd.DataFrame, columns: Sequence[str] = ("model", "component", "head", "probe", "test")
) -> pd.Series:
    """Return a name for each row's curve, such as `gpt2, attn, head 3`.

    It is the row's value in the first of `columns`, and then in each other one that varies within the table. A head is
    always named.
    """
    names = table[columns[0]].astype(str)
    for column in columns[1:]:
        if column in table and (table[column].nunique() > 1 or column == "head"):
            prefix = {"head": "head ", "test": "on ", "seed": "seed "}.get(column, "")
            values = table[column].astype(str)
            names = names + (f", {prefix}" + values).where(values != "", "")
    return names
