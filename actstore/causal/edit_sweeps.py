"""What the two analyses of `intervene` share: how a list of edits is planned as results, and described in tables."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

from actstore.analysis.base import PlannedResult
from actstore.causal.session import Session
from actstore.models.editing import BoundEdit
from actstore.models.edits import Edit, parts_of
from actstore.options import format_numbers
from actstore.probes.data.splits import random_for
from actstore.results.ledger import digest

UNEDITED_COLUMNS = {
    "edit": "none",
    "layers": "",
    "heads": "",
    "where": "",
    "strength": 0.0,
    "edit_id": "",
    "source": "",
    "source_run": "",
}
_EDITS_NAMED = 3  # in a run's description

PlannedEdits = PlannedResult[list[BoundEdit]]


def plan_edits(
    session: Session, analysis: str, edits: Sequence[BoundEdit], settings: dict[str, Any], data_digest: str
) -> list[PlannedEdits]:
    """Plan a result for the unedited model, and one for each component, first layer and task of the edits.

    A result's subject is all the edits at its place. That of the unedited model is empty.
    """
    edits_by_location: dict[tuple[str, int | None, str], list[BoundEdit]] = {("", None, ""): []}
    for bound in edits:
        task = bound.edit.source.task if bound.edit.source else ""
        edits_by_location.setdefault((bound.edit.component, bound.edit.layers[0], task), []).append(bound)

    all_edits = [bound.edit for bound in edits]
    settings = settings | _edits_as_settings(all_edits)
    # A later call joins this run only if it makes the same edits, though it may make them at other layers.
    shared_with_run = {"sweep": digest(sorted({_digest_without_layer(edit) for edit in all_edits}))}
    description = _describe_edits(all_edits)

    planned = []
    for location, located in edits_by_location.items():
        edits_digest = digest([[bound.edit.name, bound.edit.for_the_record()] for bound in located])
        inputs = {"data": data_digest, f"edits {location}": edits_digest}
        cache_key = session.cache_key(analysis, settings, inputs, shared_with_run, description)
        planned.append(PlannedResult([session.place(*location)], cache_key, located, library=None))
    return planned


def controls_of(bound: BoundEdit, count: int) -> list[BoundEdit]:
    """Return `count` random controls of an edit, or none if it has no direction, heads or neurons to replace.

    The seed depends only on the layer. Every strength so gets the same directions, which makes their band smooth.
    """
    random = random_for(bound.edit.layers[0], "controls")
    controls = [bound.control(random) for _ in range(count)]
    return [control for control in controls if control]


def with_distinct_names(edits: Sequence[Edit]) -> list[Edit]:
    """Return copies of the edits, with a number after any name whose row could otherwise be taken for another's.

    Those are the repeats of a name at one component, layer and strength, and "none", which is the unedited model's.
    """
    counts = Counter[tuple[Any, ...]]()
    renamed = []
    for edit in map(copy.copy, edits):
        key = (edit.name, edit.component, edit.layers[0], edit.strength)
        counts[key] += 1
        if counts[key] > 1 or edit.name == "none":
            edit.name = f"{edit.name} {counts[key]}"
        renamed.append(edit)
    return renamed


def edit_columns(edit: Edit) -> dict[str, Any]:
    """Return the columns that describe an edit in the table. Its `source` is the probe or eraser that it came from."""
    return {
        "edit": edit.name,
        "layers": format_numbers(edit.layers),
        "heads": edit.head_names,
        "where": edit.where or "",
        "strength": edit.strength,
        "edit_id": _edit_id(edit),
        "source": edit.source.in_words if edit.source else "",
        "source_run": edit.source.run if edit.source else "",
    }


def _edit_id(edit: Edit) -> str:
    """Hash exactly what an edit does. The letter in front keeps a spreadsheet from reading it as a number."""
    return "e" + digest(edit.for_the_record())[:10]


def _digest_without_layer(edit: Edit) -> str:
    """Hash what an edit shares with the same edit at another layer, whose results may join it in one curve."""
    record = edit.for_the_record()
    record["layers"] = [layer - edit.layers[0] for layer in edit.layers]
    if edit.source and edit.source.run:  # one run's probes have other weights at each layer
        record["arrays"] = [edit.source.run, edit.source.model, edit.source.in_words]
    return digest([edit.name, record])


def _describe_edits(edits: Sequence[Edit]) -> str:
    """Name the first few edits, each with where its vectors came from, for the run's description."""
    names = []
    for edit in edits:
        if edit.source and not edit.source.task:
            names.append(f"{edit.name} to the {edit.source.in_words}")
        elif edit.source:
            names.append(f"{edit.name} along the {edit.source.in_words} {edit.source.run}".strip())
        elif any(part.arrays for part in edit.parts):
            names.append(f"{edit.name} with given values ({_edit_id(edit)})")
        else:
            names.append(f"{edit.name} {edit.component} to zero")
    distinct = list(dict.fromkeys(names))
    description = ", ".join(distinct[:_EDITS_NAMED])
    if len(distinct) > _EDITS_NAMED:
        description += f" and {len(distinct) - _EDITS_NAMED} more"
    return description


def _edits_as_settings(edits: Sequence[Edit]) -> dict[str, str]:
    """List the edits' names, sources, strengths and filters, as settings that tell their run from others."""
    sources = [part.source for part in parts_of(edits)]
    values_by_setting = {
        "edits": {edit.name for edit in edits},
        "from": {f"{source.probe or 'eraser'} of {source.task}" for source in sources if source and source.task},
        "strengths": {f"{edit.strength:g}" for edit in edits if edit.adds_vectors},
        "where": {edit.where for edit in edits if edit.where},
    }
    return {name: ", ".join(sorted(values)) for name, values in values_by_setting.items() if values}
