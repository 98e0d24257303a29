"""Says in a few words what a run is, so that a user can tell it from the others."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import pandas as pd

from actstore.messages import ActstoreError

_NOT_SHOWN = ("save_probes", "head_predictions")
_USUAL_EXTRACTION = {"unit": "subword", "spacing": "natural"}


def describe_settings(settings: Mapping[str, Any]) -> str:
    """Spell settings as their flags, such as `alpha 3, no intercept`."""
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if value is None or name in _NOT_SHOWN or (value is False and name not in ("intercept", "standardise")):
            continue
        if isinstance(value, bool):
            words.append(flag if value else f"no {flag}")
        else:  # without the identity of a store that is tested on
            shown = " and ".join(map(str, value)) if isinstance(value, list) else str(value)
            words.append(f"{flag} {re.sub(r' [(][0-9a-f]{32}[)]', '', shown)}")
    return ", ".join(words)


def unusual_extraction(entry: Mapping[str, Any]) -> str:
    """Spell the settings of the extraction that a run read, where they are not the defaults."""
    unusual = {name: value for name, value in entry["extraction"].items() if value != _USUAL_EXTRACTION.get(name)}
    words = describe_settings(unusual)
    return words and f"extracted with {words}"


def description_of(entry: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Describe a run's entry by its analysis, its data and these of its settings."""
    subject = f"{entry['analysis']} on {entry['corpus']['name']}"
    if "corpus_state" in entry:
        subject += f" ({entry['corpus_state']['texts']:,} texts)"
    return "; ".join(
        filter(None, [subject, entry.get("asked"), describe_settings(settings), unusual_extraction(entry)])
    )


def date_of(entry: Mapping[str, Any]) -> str:
    """Give the time at which a run was begun, where it was begun. The first two releases did not record it."""
    if "created" not in entry:
        return ""
    return datetime.fromisoformat(entry["created"]).strftime("%Y-%m-%d %H:%M:%S")


def named_runs(entries: Mapping[str, Any], runs: Iterable[str]) -> list[str]:
    """Give each of these runs with its date and description."""
    chosen = {run: entries[run] for run in runs}
    lines = []
    for run, entry in chosen.items():
        # An earlier release's run has no description, so the settings that set it apart make one.
        differing = {
            name: value
            for name, value in entry["settings"].items()
            if any(other["settings"].get(name) != value for other in chosen.values())
        }
        description = entry.get("description") or description_of(entry, differing)
        lines.append(f"{run} ({date_of(entry) or 'undated'}): {description}")
    return lines


def require_one(rows: pd.DataFrame, columns: Iterable[str], entries: Mapping[str, Any], message: str) -> None:
    """Refuse rows that differ in one of these columns. `message` gets its `name`, and is followed by the choices."""
    for name in columns:
        if name in rows and rows[name].nunique() > 1:
            values = rows[name].astype(str).unique()
            if name == "run":
                choices = "".join(f"\n  {line}" for line in named_runs(entries, values))
            else:
                choices = f" {', '.join(values)}."
            raise ActstoreError(f"{message.format(name=name)}:{choices}")
