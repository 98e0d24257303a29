"""The first screen of the report: for each task, the best layer and what stands against it."""

from typing import Any

import pandas as pd

from actstore.figures.curves import is_earlier_checkpoint, series_names, with_best_heads
from actstore.figures.listing import number
from actstore.figures.score_listings import chosen_cells
from actstore.results import Results
from actstore.results.audit import audit_lines

_MOST_ROWS_OF_A_TASK = 8


def answers_of(results: Results, run: str) -> list[dict[str, Any]]:
    """By task, as plain data. Each curve is given for its first seed."""
    summary, baselines = results.table("summary", run=run), results.table("baselines", run=run)
    lines = list(audit_lines(results.audit))
    shown = with_best_heads(summary[~is_earlier_checkpoint(summary)])
    shown = shown.assign(series=series_names(shown, ("probe", "model", "component", "head", "test")))
    answers = []
    for task, rows in shown.groupby("task", sort=False):
        rows = rows[rows["seed"] == rows.groupby("series")["seed"].transform("min")]
        some = rows.assign(**chosen_cells(rows)).head(_MOST_ROWS_OF_A_TASK)
        answers.append(
            {
                "task": task,
                "rows": [_row(row, baselines) for _, row in some.iterrows()],
                "left_out": int((summary["task"] == task).sum() - len(some)),
                "audit": [(line, is_finding) for of_task, line, is_finding in lines if of_task == task],
            }
        )
    return answers


def _row(row: pd.Series, baselines: pd.DataFrame) -> dict[str, str]:
    name = row["chosen_by"]
    own = baselines[(baselines[["task", "seed", "test"]] == row[["task", "seed", "test"]]).all(axis=1)]
    against = (
        {"majority": row["majority_accuracy"]} if name == "accuracy" else {"chance": 0.5} if name == "auroc" else {}
    )
    against |= dict(zip(own["baseline"], own.get(name, ()), strict=True))
    return {
        "probe": row["series"],
        "layer": f"{row['best_layer']}{'*' * (row['best_by'] == 'test')}",
        "tied": row["tied_layers"],
        "score": f"{row['measure']} {row['score']}",
        "interval": row["95% interval"],
        "selectivity": number(row["selectivity"]),
        "against": ", ".join(f"{rival} {number(score)}" for rival, score in against.items()),
        "examples": f"{row['n_test']:,}",
    }
