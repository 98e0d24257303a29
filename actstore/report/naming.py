"""Makes the titles of runs and the file names of figures. An `entry` is a run's record in `Results.runs`."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import pandas as pd

from actstore.registry import analysis_named
from actstore.results.naming import date_of, describe_settings, unusual_extraction

_MOST_NAMED = 3
_LONGEST_SLUG = 150  # in bytes


def unusual_settings(entry: Mapping[str, Any]) -> str:
    """Describe the settings of a run, and of the extraction that it read, that are not the defaults."""
    defaults = {declared.name: declared.default for declared in fields(analysis_named(entry["analysis"]).settings_type)}
    own = describe_settings({name: value for name, value in entry["settings"].items() if value != defaults.get(name)})
    return "; ".join(filter(None, [own, unusual_extraction(entry)]))


def run_subject(entry: Mapping[str, Any], rows: pd.DataFrame) -> str:
    """Describe what a run's rows of results are about, such as `sample: mlp on gpt2 resid (max-steps 100)`."""
    probes = _name_or_count(rows, "probe")
    parts = [f"{probes} on" if probes else "", _name_or_count(rows, "model"), _name_or_count(rows, "component")]
    subject = f"{entry['corpus']['name']}: {' '.join(filter(None, parts))}"
    settings = unusual_settings(entry)
    return f"{subject} ({settings})" if settings else subject


def run_title(entry: Mapping[str, Any], rows: pd.DataFrame) -> str:
    """Return a run's heading, such as `Probes of sample: ridge on gpt2 resid`."""
    return f"{analysis_named(entry['analysis']).title} of {run_subject(entry, rows)}"


def distinct_titles(titles: Mapping[str, str], entries: Mapping[str, Any]) -> dict[str, str]:
    """Return the titles by run, adding the run's request, date and name to any title that several share."""
    counts = Counter(titles.values())
    distinct = dict(titles)
    for run, title in titles.items():
        if counts[title] > 1:
            parts = [title, entries[run].get("asked"), date_of(entries[run]), f"run {run}"]
            distinct[run] = ", ".join(filter(None, parts))
    return distinct


def slug(text: str) -> str:
    """Turn a text into part of a file's name, with only characters and a length that any file system takes."""
    return re.sub(r"[^\w.]+", "-", text).encode()[:_LONGEST_SLUG].decode(errors="ignore").strip("-.")


def _name_or_count(rows: pd.DataFrame, column: str) -> str:
    """List a column's different values, or count them if they are many, as in `5 models`. An absent one gives ""."""
    if column not in rows:
        return ""
    distinct = list(filter(None, dict.fromkeys(rows[column])))
    return ", ".join(distinct) if len(distinct) <= _MOST_NAMED else f"{len(distinct)} {column}s"
