"""What follows from the scores of several layers, seeds or probes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from actstore.options import format_numbers
from actstore.results.measures import SIGNIFICANCE
from actstore.results.tables import KEY, SUPERSEDED

NONLINEAR_PROBES = ("mlp", "forest")
_DEPTHS = np.arange(21) / 20
_AT_BEST_LAYER = [
    *("accuracy", "accuracy_low", "accuracy_high", "selectivity", "macro_f1", "auroc", "recall", "r2", "spearman"),
    *("balanced_accuracy", "average_precision", "auroc_low", "auroc_high", "recall_low", "recall_high"),
    *("r2_low", "r2_high", "validation_score", "majority_accuracy", "n_train", "n_test"),
]
Ties = Callable[[list[pd.DataFrame]], list[str]]  # from curves to their `tied_layers`


def measure_of(row: pd.Series) -> str:
    """What a row of scores was chosen by. Format 1 does not say, since it knew one for each kind of label."""
    return row.get("chosen_by") or ("r2" if pd.isna(row["accuracy"]) else "accuracy")


def best_row(curve: pd.DataFrame) -> pd.Series:
    """By validation where every row has any. Of equals, the lowest layer."""
    curve = curve.sort_values("layer", kind="stable")
    column = "validation_score" if curve["validation_score"].notna().all() else measure_of(curve.iloc[0])
    return curve.iloc[int(np.argmax(curve[column].fillna(-np.inf)))]


def is_at_chance(best: pd.Series, among: int) -> bool:
    """`among` counts the rows that it is the best of, which matters where the test examples chose it."""
    if pd.notna(p := best.get("p_chance", np.nan)):
        return bool(p * (among if pd.isna(best["validation_score"]) else 1) >= SIGNIFICANCE)
    name = measure_of(best)
    return name in ("r2", "accuracy") and best[f"{name}_low"] <= (0 if name == "r2" else best["majority_accuracy"])


def main_score(scores: pd.DataFrame) -> pd.Series:
    """Accuracy, or R2 for a regression."""
    return scores["accuracy"].fillna(scores["r2"])


def with_comparisons(scores: pd.DataFrame) -> pd.DataFrame:
    """With the spread over seeds, a nonlinear probe's lead over ridge, and the change from the layer before."""
    table = scores.assign(score=main_score(scores))
    table["ridge"] = table["score"].where(table["probe"] == "ridge")

    def across(column: str) -> Any:
        return table.groupby([name for name in (*KEY, "layer", SUPERSEDED) if name != column], dropna=False)

    gap = (table["score"] - across("probe")["ridge"].transform("max")).where(table["probe"].isin(NONLINEAR_PROBES))
    curves = table.sort_values("layer").groupby([*KEY, SUPERSEDED], dropna=False)
    delta = curves["score"].diff().where(curves["layer"].diff() == 1)
    return scores.assign(seed_sd=across("seed")["score"].transform("std"), separability_gap=gap, delta=delta)


def summarise(scores: pd.DataFrame, ties: Ties) -> pd.DataFrame:
    """A curve that is partly superseded is summarised from the rest."""
    is_all_superseded = scores.groupby(KEY, dropna=False)[SUPERSEDED].transform("all")
    kept = scores[is_all_superseded | ~scores[SUPERSEDED]]
    curves = [curve.sort_values("layer") for _, curve in kept.groupby(KEY, dropna=False, sort=False)]
    return pd.DataFrame([_summarise(curve, tied) for curve, tied in zip(curves, ties(curves), strict=True)])


def model_correlations(scores: pd.DataFrame) -> pd.DataFrame:
    """Curves are interpolated at every twentieth of a model's depth, and compared where both models have one."""
    alike = ["run", "component", "head", "probe", "test"]
    rows = []
    for key, comparable in scores.assign(score=main_score(scores)).groupby(alike, sort=False) if len(scores) else ():
        grids: dict[str, dict[Any, float]] = {}
        for (model, task), curve in comparable.groupby(["model", "task"], sort=False):
            mean = curve.groupby("depth")["score"].mean()
            values = np.interp(_DEPTHS, mean.index, mean, left=np.nan, right=np.nan)
            grids.setdefault(model, {}).update(
                {(task, depth): value for depth, value in zip(_DEPTHS, values, strict=True)}
            )
        for (model, other), r in pd.DataFrame(grids).corr(min_periods=3).stack().items():
            rows.append([*key, model, other, r])
    return pd.DataFrame(rows, columns=[*alike, "model", "other_model", "pearson"])


def depth_statistics(layers: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Expected layer and centre of gravity of the best-so-far curve. NaN for one that never rises."""
    best_so_far = np.maximum.accumulate(scores)
    gains, heights = np.diff(best_so_far), best_so_far - best_so_far[0]
    if not gains.sum() > 0:
        return np.nan, np.nan
    return float(layers[1:] @ gains / gains.sum()), float(layers @ heights / heights.sum())


def _summarise(curve: pd.DataFrame, tied: str) -> dict[str, Any]:
    best = best_row(curve)
    name, depths = measure_of(best), (np.nan, np.nan)
    if not is_at_chance(best, len(curve)):
        depths = depth_statistics(curve["layer"].to_numpy(), curve[name].to_numpy(float))
    return {
        **best[KEY],
        "metric": "r2" if name == "r2" else "accuracy",
        "layers": format_numbers(curve["layer"]),
        "best_layer": best["layer"],
        "best_by": "validation" if curve["validation_score"].notna().all() else "test",
        "tied_layers": tied,
        "expected_layer": depths[0],
        "center_of_gravity": depths[1],
        **best.reindex(list(dict.fromkeys([*_AT_BEST_LAYER, f"{name}_low", f"{name}_high"]))),
        "chosen_by": name,
        "extraction_where": best["extraction_where"],
        SUPERSEDED: best[SUPERSEDED],
    }
