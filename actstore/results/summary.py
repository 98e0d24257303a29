"""What follows from the scores of several layers, seeds or probes."""

from typing import Any

import numpy as np
import pandas as pd

from actstore.options import format_numbers
from actstore.results.tables import KEY, SUPERSEDED

NONLINEAR_PROBES = ("mlp", "forest")
_DEPTHS = np.arange(21) / 20
_AT_BEST_LAYER = [
    "accuracy",
    "accuracy_low",
    "accuracy_high",
    "selectivity",
    "macro_f1",
    "auroc",
    "recall",
    "r2",
    "spearman",
]


def metric_of(curve: pd.DataFrame) -> str:
    return "r2" if curve["accuracy"].isna().all() else "accuracy"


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


def summarise(scores: pd.DataFrame) -> pd.DataFrame:
    curves = scores.groupby(KEY, dropna=False, sort=False)
    return pd.DataFrame(
        [dict(zip(KEY, key, strict=True)) | _summarise(curve.sort_values("layer")) for key, curve in curves]
    )


def summarise_with_marks(scores: pd.DataFrame) -> pd.DataFrame:
    """A curve that is partly superseded is summarised from the rest."""
    is_all_superseded = scores.groupby(KEY, dropna=False)[SUPERSEDED].transform("all")
    kept = scores[is_all_superseded | ~scores[SUPERSEDED]]
    return summarise(kept).assign(
        **{SUPERSEDED: kept.groupby(KEY, dropna=False, sort=False)[SUPERSEDED].all().to_numpy()}
    )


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


def _summarise(curve: pd.DataFrame) -> dict[str, Any]:
    metric = metric_of(curve)
    by_validation = curve["validation_score"].notna().all()
    best = curve.iloc[int(np.argmax(curve["validation_score" if by_validation else metric].fillna(-np.inf)))]
    tied = curve["layer"][curve[metric] >= np.fmin(best[f"{metric}_low"], best[metric])]
    expected, center = depth_statistics(curve["layer"].to_numpy(), curve[metric].to_numpy(float))
    return {
        "metric": metric,
        "layers": format_numbers(curve["layer"]),
        "best_layer": best["layer"],
        "best_by": "validation" if by_validation else "test",
        "tied_layers": format_numbers(tied),
        "expected_layer": expected,
        "center_of_gravity": center,
        **best[_AT_BEST_LAYER],
        "extraction_where": best["extraction_where"],
    }
