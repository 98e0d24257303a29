"""Describes a run in a few words, so that a user can tell it from the others. An `entry` is a run's in `runs.json`."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import pandas as pd

from actstore.messages import ActstoreError

_NEVER_SHOWN = ("save_probes", "head_predictions")
_SHOWN_WHEN_FALSE = ("intercept", "standardise")
_DEFAULT_EXTRACTION = {"unit": "subword", "spacing": "natural"}
# A store that is tested on is recorded with its identity in brackets, which would mean nothing to a reader.
_STORE_IDENTITY = re.compile(r" [(][0-9a-f]{32}[)]")


def describe_settings(settings: Mapping[str, Any]) -> str:
    """List settings by the names of their flags, such as `alpha 3, no intercept`. Leave out those that are not set."""
    phrases = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if value is None or name in _NEVER_SHOWN:
            continue
        if value is True:
            phrases.append(flag)
        elif value is False:
            if name in _SHOWN_WHEN_FALSE:
                phrases.append(f"no {flag}")
        else:
            shown = " and ".join(map(str, value)) if isinstance(value, list) else str(value)
            phrases.append(f"{flag} {_STORE_IDENTITY.sub('', shown)}")
    return ", ".join(phrases)


def unusual_extraction(entry: Mapping[str, Any]) -> str:
    """Describe how a run's activations were extracted, or return "" if that was with the default settings."""
    unusual = {name: value for name, value in entry["extraction"].items() if value != _DEFAULT_EXTRACTION.get(name)}
    words = describe_settings(unusual)
    return f"extracted with {words}" if words else ""


def description_of(entry: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Describe a run by its analysis, its data and the given settings."""
    subject = f"{entry['analysis']} on {entry['corpus']['name']}"
    if "corpus_state" in entry:
        subject += f" ({entry['corpus_state']['texts']:,} texts)"
    parts = [subject, entry.get("asked"), describe_settings(settings), unusual_extraction(entry)]
    return "; ".join(part for part in parts if part)


def date_of(entry: Mapping[str, Any]) -> str:
    """Return when a run was created, in its own time zone. The first two releases did not record it, and give ""."""
    if "created" not in entry:
        return ""
    return datetime.fromisoformat(entry["created"]).strftime("%Y-%m-%d %H:%M:%S")


def named_runs(entries: Mapping[str, Any], runs: Iterable[str]) -> list[str]:
    """Return a line for each of these runs, with its name, date and description."""
    chosen = {run: entries[run] for run in runs}
    lines = []
    for run, entry in chosen.items():
        description = entry.get("description")
        if not description:  # an earlier release's run is described by the settings that set it apart
            differing = {}
            for name, value in entry["settings"].items():
                if any(other["settings"].get(name) != value for other in chosen.values()):
                    differing[name] = value
            description = description_of(entry, differing)
        for members in ("models", "tasks"):
            own = list(entry.get(members, ()))
            if own and any(list(other.get(members, ())) != own for other in chosen.values()):
                description += f"; {members} {', '.join(own)}"
        lines.append(f"{run} ({date_of(entry) or 'undated'}): {description}")
    return lines


def require_one(rows: pd.DataFrame, columns: Iterable[str], entries: Mapping[str, Any], message: str) -> None:
    """Raise an error if the rows have several values in any of these columns.

    The error is `message`, with the column in place of `{name}`, followed by the values that the user can choose from.
    """
    for name in columns:
        if name in rows and rows[name].nunique() > 1:
            values = rows[name].astype(str).unique()
            if name == "run":
                choices = "".join(f"\n  {line}" for line in named_runs(entries, values))
            else:
                choices = f" {', '.join(values)}."
            raise ActstoreError(f"{message.format(name=name)}:{choices}")
