"""Results as small tables of text, for the terminal and the page."""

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
    return "–" if pd.isna(value) else format(value, spec)


def format_intervals(low: pd.Series, high: pd.Series) -> pd.Series:
    return (low.map(number) + " to " + high.map(number)).where(low.notna(), "–")
