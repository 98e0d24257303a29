"""Runs and figures named in words, for what they show."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import pandas as pd

from actstore.registry import analysis_named

_NOT_SHOWN = ("save_probes", "head_predictions")
_USUAL_EXTRACTION = {"unit": "subword", "spacing": "natural"}
_MOST_NAMED, _LONGEST_SLUG = 3, 150


def spelt(settings: Mapping[str, Any]) -> str:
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


def unusual_settings(entry: Mapping[str, Any]) -> str:
    """Those of a run, and of the extraction that it read, that are not the defaults."""
    defaults = {declared.name: declared.default for declared in fields(analysis_named(entry["analysis"]).settings_type)}
    own = spelt({name: value for name, value in entry["settings"].items() if value != defaults.get(name)})
    extraction = spelt({name: v for name, v in entry["extraction"].items() if v != _USUAL_EXTRACTION.get(name)})
    return "; ".join(filter(None, [own, extraction and f"extracted with {extraction}"]))


def run_subject(entry: Mapping[str, Any], rows: pd.DataFrame) -> str:
    """Such as `sample: mlp on gpt2 resid (max-steps 100)`."""

    def some(column: str) -> str:
        return _some(rows[column], column) if column in rows else ""

    probes, settings = some("probe"), unusual_settings(entry)
    site = " ".join(filter(None, [probes and f"{probes} on", some("model"), some("component")]))
    return f"{entry['corpus']['name']}: {site}" + (f" ({settings})" if settings else "")


def run_title(entry: Mapping[str, Any], rows: pd.DataFrame) -> str:
    return f"{analysis_named(entry['analysis']).title} of {run_subject(entry, rows)}"


def slug(text: str) -> str:
    """Part of a file's name, within what any file system takes."""
    return re.sub(r"[^\w.]+", "-", text).encode()[:_LONGEST_SLUG].decode(errors="ignore").strip("-.")


def _some(values: Iterable[str], kind: str) -> str:
    distinct = list(filter(None, dict.fromkeys(values)))
    return ", ".join(distinct) if len(distinct) <= _MOST_NAMED else f"{len(distinct)} {kind}s"
