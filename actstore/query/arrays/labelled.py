"""Builds the labelled array that `select` returns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from actstore.corpus.tables import same_values
from actstore.groups import Groups
from actstore.messages import ActstoreError, notify, require_choice
from actstore.models.edits import EDITED
from actstore.options import Names, Numbers, format_numbers, parse_numbers
from actstore.query.arrays.coordinates import head_coordinates, model_coordinates, token_coordinates
from actstore.query.arrays.lazy import ModelRows, Slab, StoredVariable, as_dask_array
from actstore.query.selecting.selection import (
    StoredUnits,
    choose_heads,
    choose_layers,
    choose_models,
    choose_units,
    default_unit,
)
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.tables import SegmentedTable

DIMS = ("model", "layer", "token", "dim")


@dataclass(frozen=True)
class Request:
    model: Names | None
    component: str
    layers: Numbers | None
    heads: Numbers | None
    unit: str | None
    pool: str | None
    where: str | None
    join: str


def select(source: StoreSource, request: Request) -> xr.DataArray:
    outer = require_choice("join", request.join, ("exact", "outer")) == "outer"
    plans = choose_models(source, request.model)
    layers_of = [choose_layers(plan, request.component, request.layers, skip_absent=outer) for plan in plans]
    layers = _layer_axis(plans, layers_of, request)
    heads = [choose_heads(plan, request.component, request.heads) for plan in plans]
    components = [plan.components[request.component] for plan in plans]
    widths = [head.width(c.width) if head else c.width for head, c in zip(heads, components, strict=True)]
    if not outer:
        advice = "Select them one at a time, or pass join='outer' to pad with NaN"
        _require_same("width", plans, widths, advice)
        _require_same("layers", plans, [format_numbers(of_model) for of_model in layers_of], advice)

    unit = request.unit or ("text" if any(default_unit(plan) == "text" for plan in plans) else "word")
    units = _choose_comparable_units(source, plans, unit, request)
    items = _union([of_model.items for of_model in units])
    if not len(items):
        notify(f"No {unit} passes where={request.where!r}.")

    models = []
    for plan, stored_layers, stored_units, head in zip(plans, layers_of, units, heads, strict=True):
        readers = source.readers(plan, request.component, stored_layers)
        models.append(
            ModelRows([readers.get(layer) for layer in layers], _spread(stored_units, items), units[0].pool, head)
        )
    shape = len(plans), len(layers), len(items), max(widths)
    coordinates = {
        **model_coordinates(plans),
        "layer": layers,
        **token_coordinates(source, plans[0], unit, items),
        **head_coordinates(components, heads[0]),
    }
    attributes = {
        "component": request.component,
        "unit": unit,
        "pool": None if unit == "subword" else units[0].pool,
        "where": request.where,
        "extraction_where": plans[0].recipe.where,
    }
    data = as_dask_array(Slab(models, max(widths), tuple(np.arange(size) for size in shape)))
    labelled = xr.DataArray(data, coordinates, DIMS)
    variable = StoredVariable(DIMS, data, {name: value for name, value in attributes.items() if value})
    # The usual constructor would make a plain variable of it.
    coordinates, indexes = dict(labelled.coords.variables), dict(labelled.xindexes)
    return xr.DataArray(variable, coordinates, name="activations", indexes=indexes, fastpath=True)


def _layer_axis(plans: list[ModelPlan], layers_of: list[list[int]], request: Request) -> list[int]:
    held = sorted({layer for of_model in layers_of for layer in of_model})
    if request.layers is None:
        return held
    wanted = parse_numbers("layers", request.layers)
    if not held or any(layer not in held for layer in wanted if layer):
        stored = {layer for plan in plans for layer in plan.components[request.component].layers}
        raise ActstoreError(
            f"Not all of the {request.component} layers {format_numbers(wanted)} are stored for any of these models. "
            f"Valid choices: {format_numbers(stored)}."
        )
    return [layer for layer in wanted if layer in held]


def _choose_comparable_units(
    source: StoreSource, plans: list[ModelPlan], unit: str, request: Request
) -> list[StoredUnits]:
    advice = "Select them one at a time"
    _require_same("extraction filter", plans, [plan.recipe.where for plan in plans], advice)
    if unit == "subword" and not all(_have_same_tokens(source, plans[0], plan) for plan in plans[1:]):
        raise ActstoreError(f"These models read the corpus as different subwords. {advice}, or with unit='word'.")
    pool = request.pool or next((plan.recipe.pool for plan in plans if plan.recipe.pool), None)
    return [choose_units(source, plan, unit, pool, request.where) for plan in plans]


def _have_same_tokens(source: StoreSource, one: ModelPlan, other: ModelPlan) -> bool:
    """Compare them in the segments that both have."""
    manifest = source.manifest()
    ours = one.table(manifest, "tokens")
    theirs = other.table(manifest, "tokens")

    def tokens(table: SegmentedTable, group: range) -> pd.DataFrame:
        return source.read_segments(table, group, None).drop(columns=EDITED, errors="ignore")

    for group in manifest.groups(range(min(len(one.segments), len(other.segments)))):
        are_same_files = all(one.segments[n].tables["tokens"] == other.segments[n].tables["tokens"] for n in group)
        if not (are_same_files or same_values(tokens(ours, group), tokens(theirs, group))):
            return False
    return True


def _require_same(what: str, plans: list[ModelPlan], values: list, advice: str) -> None:
    if len(set(values)) > 1:
        listed = "; ".join(f"{plan.label}: {value}" for plan, value in zip(plans, values, strict=True))
        raise ActstoreError(f"These models differ in {what} ({listed}). {advice}.")


def _union(items_of: list[np.ndarray]) -> np.ndarray:
    if all(np.array_equal(items, items_of[0]) for items in items_of[1:]):
        return items_of[0]
    return np.unique(np.concatenate(items_of))


def _spread(units: StoredUnits, items: np.ndarray) -> Groups:
    """A group for each of `items`: empty where a filter on subwords left this model none."""
    if len(items) == len(units.items):
        return units.rows
    sizes = np.zeros(len(items), np.int64)
    sizes[np.searchsorted(items, units.items)] = units.rows.sizes
    return Groups.of_sizes(sizes, units.rows.members)
