"""Runs and figures named in words, for what they show."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import pandas as pd

from actstore.registry import analysis_named
from actstore.results.naming import date_of, describe_settings, unusual_extraction

_MOST_NAMED, _LONGEST_SLUG = 3, 150


def unusual_settings(entry: Mapping[str, Any]) -> str:
    """Those of a run, and of the extraction that it read, that are not the defaults."""
    defaults = {declared.name: declared.default for declared in fields(analysis_named(entry["analysis"]).settings_type)}
    own = describe_settings({name: value for name, value in entry["settings"].items() if value != defaults.get(name)})
    return "; ".join(filter(None, [own, unusual_extraction(entry)]))


def run_subject(entry: Mapping[str, Any], rows: pd.DataFrame) -> str:
    """Such as `sample: mlp on gpt2 resid (max-steps 100)`."""

    def some(column: str) -> str:
        return _some(rows[column], column) if column in rows else ""

    probes, settings = some("probe"), unusual_settings(entry)
    site = " ".join(filter(None, [probes and f"{probes} on", some("model"), some("component")]))
    return f"{entry['corpus']['name']}: {site}" + (f" ({settings})" if settings else "")


def run_title(entry: Mapping[str, Any], rows: pd.DataFrame) -> str:
    return f"{analysis_named(entry['analysis']).title} of {run_subject(entry, rows)}"


def distinct_titles(titles: Mapping[str, str], entries: Mapping[str, Any]) -> dict[str, str]:
    """Add what it asked, its date and its name to the title of each run that shares it with another."""
    counts = Counter(titles.values())
    distinct = dict(titles)
    for run, title in titles.items():
        if counts[title] > 1:
            parts = [title, entries[run].get("asked"), date_of(entries[run]), f"run {run}"]
            distinct[run] = ", ".join(filter(None, parts))
    return distinct


def slug(text: str) -> str:
    """Part of a file's name, within what any file system takes."""
    return re.sub(r"[^\w.]+", "-", text).encode()[:_LONGEST_SLUG].decode(errors="ignore").strip("-.")


def _some(values: Iterable[str], kind: str) -> str:
    distinct = list(filter(None, dict.fromkeys(values)))
    return ", ".join(distinct) if len(distinct) <= _MOST_NAMED else f"{len(distinct)} {kind}s"
