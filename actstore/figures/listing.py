"""Defines the small tables of text that the terminal and the report show, and formats their numbers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Listing:
    """A table whose cells are already text. In one that only the report shows, a cell may be a `ScoredText`."""

    title: str
    caption: str
    table: pd.DataFrame
    is_folded: bool = False  # whether the report hides it at the end of its section


def number(value: Any, spec: str = ".3f") -> str:
    """Format a number, or return a dash if it is missing. One that rounds to zero loses its minus sign."""
    return "–" if pd.isna(value) else format(value, f"z{spec}")


def with_interval(row: pd.Series, name: str) -> str:
    """Format a row's measure for a sentence, with its interval if it has one."""
    if pd.isna(row[f"{name}_low"]):
        return number(row[name])
    return f"{number(row[name])} (95% interval {number(row[f'{name}_low'])} to {number(row[f'{name}_high'])})"


def cells_by_layer(rows: pd.DataFrame, measures: Iterable[str]) -> pd.DataFrame:
    """Return each row's layer, followed by each of these measures and its interval as text."""
    cells = {"layer": rows["layer"]}
    for measure in measures:
        cells[measure] = rows[measure].map(number)
        cells[f"{measure} 95%"] = format_intervals(rows[f"{measure}_low"], rows[f"{measure}_high"])
    return pd.DataFrame(cells)


def format_intervals(low: pd.Series, high: pd.Series) -> pd.Series:
    """Format each pair of bounds as `low to high`, or as a dash where there is none."""
    return (low.map(number) + " to " + high.map(number)).where(low.notna(), "–")
