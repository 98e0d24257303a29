"""Computes `summary.csv`, and the other figures that compare the scores of several layers, seeds, probes or models.

A curve is the rows of `scores.csv` that differ only in their layer.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from actstore.options import format_numbers
from actstore.results.measures import SIGNIFICANCE
from actstore.results.tables import KEY, SUPERSEDED

NONLINEAR_PROBES = ("mlp", "forest")
_RELATIVE_DEPTHS = np.arange(21) / 20
# The columns that the summary copies from the best layer's scores.
_BEST_LAYER_COLUMNS = [
    *("accuracy", "accuracy_low", "accuracy_high", "selectivity", "macro_f1", "auroc", "recall", "r2", "spearman"),
    *("balanced_accuracy", "average_precision", "auroc_low", "auroc_high", "recall_low", "recall_high"),
    *("r2_low", "r2_high", "validation_score", "majority_accuracy", "n_train", "n_test"),
]


def measure_of(row: pd.Series) -> str:
    """Return the name of the metric that a row of scores was chosen by."""
    if row.get("chosen_by"):
        return row["chosen_by"]
    # Format 1 does not record it, because it had one metric for each kind of label.
    return "r2" if pd.isna(row["accuracy"]) else "accuracy"


def best_row(curve: pd.DataFrame) -> pd.Series:
    """Return the row with the best validation score or, if some row has none, the best test score.

    A tie goes to the lowest layer.
    """
    curve = curve.sort_values("layer", kind="stable")
    column = "validation_score" if curve["validation_score"].notna().all() else measure_of(curve.iloc[0])
    return curve.iloc[int(np.argmax(curve[column].fillna(-np.inf)))]


def was_chosen_on_test(best: pd.Series) -> bool:
    """Tell whether test examples helped to choose a best layer. Those that validate in one fold test in another."""
    return pd.isna(best["validation_score"]) or best["test"] == "folds"


def is_at_chance(best: pd.Series, n_candidates: int) -> bool:
    """Tell whether a row of scores, the best of `n_candidates`, fails to beat chance significantly."""
    p = best.get("p_chance", np.nan)
    if pd.notna(p):
        if was_chosen_on_test(best):
            p = p * n_candidates  # Bonferroni's correction
        return bool(p >= SIGNIFICANCE)
    if best.get("chosen_by"):  # the examples could not support a test
        return False
    # Format 1 has no p-value, so see whether the interval reaches down to chance.
    metric = measure_of(best)
    if metric == "r2":
        return best["r2_low"] <= 0
    if metric == "accuracy":
        return best["accuracy_low"] <= best["majority_accuracy"]
    return False


def main_score(scores: pd.DataFrame) -> pd.Series:
    """Return each row's accuracy, or its R² if it is a regression."""
    return scores["accuracy"].fillna(scores["r2"])


def with_comparisons(scores: pd.DataFrame) -> pd.DataFrame:
    """Add three columns that compare each row's accuracy or R² with that of other rows.

    `seed_sd` is the standard deviation over seeds. `separability_gap` is a nonlinear probe's score minus ridge's.
    `delta` is the change from the layer just before. Superseded rows are compared only with each other.
    """
    table = scores.assign(score=main_score(scores))
    table["ridge"] = table["score"].where(table["probe"] == "ridge")

    def differing_only_in(column: str) -> Any:
        """Group the rows that agree in every identifying column but this one."""
        return table.groupby([name for name in (*KEY, "layer", SUPERSEDED) if name != column], dropna=False)

    seed_sd = differing_only_in("seed")["score"].transform("std")
    ridge_score = differing_only_in("probe")["ridge"].transform("max")
    gap = (table["score"] - ridge_score).where(table["probe"].isin(NONLINEAR_PROBES))
    curves = table.sort_values("layer").groupby([*KEY, SUPERSEDED], dropna=False)
    delta = curves["score"].diff().where(curves["layer"].diff() == 1)
    return scores.assign(seed_sd=seed_sd, separability_gap=gap, delta=delta)


def summarise(scores: pd.DataFrame, find_tied_layers: Callable[[list[pd.DataFrame]], list[str]]) -> pd.DataFrame:
    """Return a row of `summary.csv` for each curve. `find_tied_layers` gives the `tied_layers` of a list of curves.

    If only some of a curve's rows are superseded, those are left out.
    """
    is_all_superseded = scores.groupby(KEY, dropna=False)[SUPERSEDED].transform("all")
    kept = scores[is_all_superseded | ~scores[SUPERSEDED]]
    curves = [curve.sort_values("layer") for _, curve in kept.groupby(KEY, dropna=False, sort=False)]
    tied_layers = find_tied_layers(curves)
    return pd.DataFrame([_summarise_curve(curve, tied) for curve, tied in zip(curves, tied_layers, strict=True)])


def model_correlations(scores: pd.DataFrame) -> pd.DataFrame:
    """Return Pearson's r between every two models' scores, over the tasks and relative depths that both have."""
    shared_columns = ["run", "component", "head", "probe", "test"]
    rows = []
    if len(scores):
        for key, comparable in scores.assign(score=main_score(scores)).groupby(shared_columns, sort=False):
            correlations = _scores_by_relative_depth(comparable).corr(min_periods=3)
            for (model, other_model), r in correlations.stack().items():
                rows.append([*key, model, other_model, r])
    return pd.DataFrame(rows, columns=[*shared_columns, "model", "other_model", "pearson"])


def depth_statistics(layers: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Return a curve's expected layer and its centre of gravity, or NaNs if it never rises.

    Both are weighted means of the layers, and use the best score so far at each. The expected layer weights a layer by
    the gain at that layer. The centre of gravity weights it by the whole gain since the first layer.
    """
    best_so_far = np.maximum.accumulate(scores)
    gains = np.diff(best_so_far)
    heights = best_so_far - best_so_far[0]
    if not gains.sum() > 0:  # also where it is NaN
        return np.nan, np.nan
    expected_layer = float(layers[1:] @ gains / gains.sum())
    centre_of_gravity = float(layers @ heights / heights.sum())
    return expected_layer, centre_of_gravity


def _scores_by_relative_depth(scores: pd.DataFrame) -> pd.DataFrame:
    """Interpolate each model's curves at every twentieth of its depth, so that unlike models can be compared.

    The table has a column for each model, and a row for each task and depth. It is NaN beyond the probed layers.
    """
    columns: dict[str, dict[Any, float]] = {}
    for (model, task), curve in scores.groupby(["model", "task"], sort=False):
        mean = curve.groupby("depth")["score"].mean()
        values = np.interp(_RELATIVE_DEPTHS, mean.index, mean, left=np.nan, right=np.nan)
        column = columns.setdefault(model, {})
        for depth, value in zip(_RELATIVE_DEPTHS, values, strict=True):
            column[task, depth] = value
    return pd.DataFrame(columns)


def _summarise_curve(curve: pd.DataFrame, tied_layers: str) -> dict[str, Any]:
    """Return a curve's row of `summary.csv`. A curve that is at chance gets no depth statistics."""
    best = best_row(curve)
    metric = measure_of(best)
    expected_layer = centre_of_gravity = np.nan
    if not is_at_chance(best, len(curve)):
        expected_layer, centre_of_gravity = depth_statistics(curve["layer"].to_numpy(), curve[metric].to_numpy(float))
    copied_columns = list(dict.fromkeys([*_BEST_LAYER_COLUMNS, f"{metric}_low", f"{metric}_high"]))
    return {
        **best[KEY],
        "metric": "r2" if metric == "r2" else "accuracy",
        "layers": format_numbers(curve["layer"]),
        "best_layer": best["layer"],
        "best_by": "validation" if curve["validation_score"].notna().all() else "test",
        "tied_layers": tied_layers,
        "expected_layer": expected_layer,
        "center_of_gravity": centre_of_gravity,
        **best.reindex(copied_columns),
        "chosen_by": metric,
        "extraction_where": best["extraction_where"],
        SUPERSEDED: best[SUPERSEDED],
    }
