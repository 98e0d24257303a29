"""Prepares the table that opens the report: for each task, the best layer, its score and its baselines."""

from typing import Any

import pandas as pd

from actstore.figures.curves import is_earlier_checkpoint, name_in_papers, series_names, with_best_heads
from actstore.figures.listing import number
from actstore.figures.score_listings import chosen_cells
from actstore.results import Results
from actstore.results.audit import audit_lines

_MOST_ROWS_OF_A_TASK = 8
# Failing one of these weakens a result. Failing any other check undermines it.
_LESSER_CHECKS = ("convergence", "massive rows", "small validation", "small classes")
_SHORTCUTS = {"word": "one word", "length": "length"}  # the baselines that the audit measures, by their columns


def answers_of(results: Results, run: str) -> list[dict[str, Any]]:
    """Return an entry of the opening table for each of a run's tasks, as data that can be saved in JSON.

    An entry has a row for each of the first few curves, at its first seed, and the number of curves that are left out.
    """
    summary = results.table("summary", run=run)
    baselines = results.table("baselines", run=run)
    scores = results.table("scores", run=run)
    checks = results.table("checks", run=run)
    curves = with_best_heads(summary[~is_earlier_checkpoint(summary)])
    curves = curves.assign(series=series_names(curves, ("probe", "model", "component", "head", "test")))
    answers = []
    for task, rows in curves.groupby("task", sort=False):
        rows = rows[rows["seed"] == rows.groupby("series")["seed"].transform("min")]
        shown = rows.assign(**chosen_cells(rows)).head(_MOST_ROWS_OF_A_TASK)
        answers.append(
            {
                "task": task,
                "rows": [
                    _format_row(row, _baselines_of(row, baselines, scores, checks)) for _, row in shown.iterrows()
                ],
                "left_out": int((summary["task"] == task).sum() - len(shown)),
            }
        )
    return answers


def audit_of(results: Results) -> list[tuple[str, str]]:
    """Return the lines of the audit, each with its kind: `failed`, `caveat` or `passed`."""
    table = results.audit
    findings = table[~table["passed"].astype(bool)].drop_duplicates(["check", "remedy"])
    n_serious = (~findings["check"].isin(_LESSER_CHECKS)).sum()  # the audit gives those first
    lines = []
    for index, (line, is_finding) in enumerate(audit_lines(table)):
        kind = "failed" if index < n_serious else "caveat"
        lines.append((line, kind if is_finding else "passed"))
    return lines


def _baselines_of(row: pd.Series, baselines: pd.DataFrame, scores: pd.DataFrame, checks: pd.DataFrame) -> list[str]:
    """Name the baselines of one curve of the summary with their scores, the strongest first.

    Chance and the baselines that were asked for are always listed. Any other is only if it is the strongest.
    """
    measure = row["chosen_by"]
    key = ["task", "seed", "test"]
    matching = baselines[(baselines[key] == row[key]).all(axis=1)]
    listed = {"accuracy": {"majority": row["majority_accuracy"]}, "auroc": {"chance": 0.5}}.get(measure, {})
    listed |= dict(zip(matching["baseline"], matching.get(measure, ()), strict=True))

    further = {}
    if measure == "accuracy":
        further["each form's most frequent label"] = _at_best_layer(scores, row).get("type_accuracy")
    at_best = _at_best_layer(checks, row)
    further |= {title: at_best.get(column) for column, title in _SHORTCUTS.items()}
    known = {name: score for name, score in (listed | further | listed).items() if pd.notna(score)}
    ranked = sorted(known, key=lambda name: -known[name])
    return [f"{name} {number(known[name])}" for name in ranked if name in listed or name == ranked[0]]


def _at_best_layer(table: pd.DataFrame, row: pd.Series) -> pd.Series:
    """Return the table's row for a curve of the summary at its best layer, or an empty one if it has none."""
    key = ["model", "component", "head", "task", "probe", "seed", "test"]
    if not len(table):
        return pd.Series()
    matching = table[(table[key] == row[key]).all(axis=1) & (table["layer"] == row["best_layer"])]
    return matching.iloc[0] if len(matching) else pd.Series()


def _format_row(row: pd.Series, baselines: list[str]) -> dict[str, Any]:
    """Return the cells for one curve of the summary."""
    name = name_in_papers(row["best_layer"], row["head"])
    chosen_on_test_mark = "*" if row["best_by"] == "test" else ""
    return {
        "probe": row["series"],
        "layer": f"{row['best_layer']}{chosen_on_test_mark}" + (f" (head {name} in papers)" if name else ""),
        "tied": row["tied_layers"],
        "score": f"{row['measure']} {row['score']}",
        "interval": row["95% interval"],
        "selectivity": number(row["selectivity"]),
        "against": baselines,
        "examples": f"{row['n_test']:,}",
    }
