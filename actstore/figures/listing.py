"""Defines the small tables of text that the terminal and the report show, and formats their numbers."""

from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Listing:
    """A table whose cells are already text."""

    title: str
    caption: str
    table: pd.DataFrame


def number(value: Any, spec: str = ".3f") -> str:
    """Format a number, or return a dash if it is missing."""
    return "–" if pd.isna(value) else format(value, spec)


def format_intervals(low: pd.Series, high: pd.Series) -> pd.Series:
    """Format each pair of bounds as `low to high`, or as a dash where there is none."""
    return (low.map(number) + " to " + high.map(number)).where(low.notna(), "–")
