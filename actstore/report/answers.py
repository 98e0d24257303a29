"""Prepares the table that opens the report: for each task, the best layer, its score and its baselines."""

from typing import Any

import pandas as pd

from actstore.figures.curves import is_earlier_checkpoint, series_names, with_best_heads
from actstore.figures.listing import number
from actstore.figures.score_listings import chosen_cells
from actstore.results import Results

_MOST_ROWS_OF_A_TASK = 8


def answers_of(results: Results, run: str) -> list[dict[str, Any]]:
    """Return an entry of the opening table for each of a run's tasks, as data that can be saved in JSON.

    An entry has a row for each of the first few curves, at its first seed, and the number of curves that are left out.
    """
    summary = results.table("summary", run=run)
    baselines = results.table("baselines", run=run)
    curves = with_best_heads(summary[~is_earlier_checkpoint(summary)])
    curves = curves.assign(series=series_names(curves, ("probe", "model", "component", "head", "test")))
    answers = []
    for task, rows in curves.groupby("task", sort=False):
        rows = rows[rows["seed"] == rows.groupby("series")["seed"].transform("min")]
        shown = rows.assign(**chosen_cells(rows)).head(_MOST_ROWS_OF_A_TASK)
        answers.append(
            {
                "task": task,
                "rows": [_format_row(row, baselines) for _, row in shown.iterrows()],
                "left_out": int((summary["task"] == task).sum() - len(shown)),
            }
        )
    return answers


def _format_row(row: pd.Series, baselines: pd.DataFrame) -> dict[str, str]:
    """Return the cells for one curve of the summary, with the baselines of its task, seed and test set."""
    measure = row["chosen_by"]
    key = ["task", "seed", "test"]
    matching = baselines[(baselines[key] == row[key]).all(axis=1)]
    baseline_scores = {}
    if measure == "accuracy":
        baseline_scores["majority"] = row["majority_accuracy"]
    elif measure == "auroc":
        baseline_scores["chance"] = 0.5
    baseline_scores |= dict(zip(matching["baseline"], matching.get(measure, ()), strict=True))
    chosen_on_test_mark = "*" if row["best_by"] == "test" else ""
    return {
        "probe": row["series"],
        "layer": f"{row['best_layer']}{chosen_on_test_mark}",
        "tied": row["tied_layers"],
        "score": f"{row['measure']} {row['score']}",
        "interval": row["95% interval"],
        "selectivity": number(row["selectivity"]),
        "against": ", ".join(f"{baseline} {number(score)}" for baseline, score in baseline_scores.items()),
        "examples": f"{row['n_test']:,}",
    }
