"""Builds the labelled array that `Store.select` returns, from lazy values and their coordinates."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from actstore.corpus.tables import same_values
from actstore.groups import Groups
from actstore.messages import ActstoreError, notify, require_choice
from actstore.models.edits import EDITED
from actstore.options import Names, Numbers, counted_from_start, format_numbers, parse_numbers
from actstore.query.arrays.coordinates import head_coordinates, model_coordinates, token_coordinates
from actstore.query.arrays.lazy import LazyActivations, LazyVariable, ModelRows, as_dask_array
from actstore.query.selecting.selection import (
    StoredUnits,
    choose_component,
    choose_heads,
    choose_layers,
    choose_units,
    default_unit,
    pool_for,
)
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.tables import SegmentedTable

DIMS = ("model", "layer", "token", "dim")


@dataclass(frozen=True)
class SelectOptions:
    """The arguments of `Store.select`, which describes them."""

    model: Names | None
    component: str
    layers: Numbers | None
    heads: Numbers | None
    unit: str | None
    pool: str | None
    where: str | None
    join: str


def select(source: StoreSource, options: SelectOptions) -> xr.DataArray:
    """Return a lazy `(model, layer, token, dim)` array, after checking that the chosen models can share its axes."""
    is_outer = require_choice("join", options.join, ("exact", "outer")) == "outer"
    plans, component_name = choose_component(source, options.model, options.component)
    options = replace(options, component=component_name)
    layers_by_model = [choose_layers(plan, options.component, options.layers, skip_absent=is_outer) for plan in plans]
    layers = _layer_axis(plans, layers_by_model, options)
    heads_by_model = [choose_heads(plan, options.component, options.heads) for plan in plans]
    components = [plan.components[options.component] for plan in plans]
    widths = [
        heads.width(component.width) if heads else component.width
        for heads, component in zip(heads_by_model, components, strict=True)
    ]
    if not is_outer:
        advice = "Select them one at a time, or pass join='outer' to pad with NaN"
        _require_same("width", plans, widths, advice)
        _require_same("layers", plans, [format_numbers(own_layers) for own_layers in layers_by_model], advice)

    has_only_texts = any(default_unit(plan) == "text" for plan in plans)
    unit = options.unit or ("text" if has_only_texts else "word")
    units_by_model = _choose_comparable_units(source, plans, unit, options)
    pool = units_by_model[0].pool
    items = _union([units.items for units in units_by_model])
    if not len(items):
        notify(f"No {unit} passes where={options.where!r}.")

    models = []
    for plan, own_layers, units, heads in zip(plans, layers_by_model, units_by_model, heads_by_model, strict=True):
        readers = source.readers(plan, options.component, own_layers)
        readers_on_axis = [readers.get(layer) for layer in layers]
        models.append(ModelRows(readers_on_axis, _rows_for_items(units, items), pool, heads))
    shape = (len(plans), len(layers), len(items), max(widths))
    lazy = LazyActivations(models, max(widths), tuple(np.arange(size) for size in shape))
    coordinates = {
        **model_coordinates(plans),
        "layer": layers,
        **token_coordinates(source, plans[0], unit, items),
        **head_coordinates(components, heads_by_model[0]),
    }
    attributes = {
        "component": options.component,
        "unit": unit,
        "pool": None if unit == "subword" else pool,
        "where": options.where,
        "extraction_where": plans[0].recipe.where,
    }
    return _as_data_array(lazy, coordinates, {name: value for name, value in attributes.items() if value})


def _as_data_array(lazy: LazyActivations, coordinates: dict, attributes: dict[str, str]) -> xr.DataArray:
    """Wrap lazy activations in a `DataArray` whose variable is a `LazyVariable`.

    The usual constructor would make that a plain variable. So it only prepares the coordinates for the fast path.
    """
    data = as_dask_array(lazy)
    plain = xr.DataArray(data, coordinates, DIMS)
    variable = LazyVariable(DIMS, data, attributes)
    return xr.DataArray(
        variable, dict(plain.coords.variables), name="activations", indexes=dict(plain.xindexes), fastpath=True
    )


def _layer_axis(plans: list[ModelPlan], layers_by_model: list[list[int]], options: SelectOptions) -> list[int]:
    """List the layers that any model has, in the requested order. Refuse a requested layer, except 0, that none has."""
    available = sorted({layer for layers in layers_by_model for layer in layers})
    if options.layers is None:
        return available
    given = parse_numbers("layers", options.layers)
    last_layers = sorted({plan.components[options.component].last_layer for plan in plans})
    requested = list(dict.fromkeys(layer for last in last_layers for layer in counted_from_start(given, last)))
    if not available or any(layer not in available for layer in requested if layer != 0):
        stored = {layer for plan in plans for layer in plan.components[options.component].layers}
        raise ActstoreError(
            f"Not all of the {options.component} layers {format_numbers(requested)} are stored for any of these "
            f"models. Valid choices: {format_numbers(stored)}."
        )
    return [layer for layer in requested if layer in available]


def _choose_comparable_units(
    source: StoreSource, plans: list[ModelPlan], unit: str, options: SelectOptions
) -> list[StoredUnits]:
    """Find each model's units, all with one pooling. Refuse models whose units would not mean the same."""
    advice = "Select them one at a time"
    _require_same("extraction filter", plans, [plan.recipe.where for plan in plans], advice)
    if unit == "subword" and not all(_have_same_tokens(source, plans[0], plan) for plan in plans[1:]):
        raise ActstoreError(f"These models read the corpus as different subwords. {advice}, or with unit='word'.")
    stored_pools = (plan.recipe.pool for plan in plans if plan.recipe.pool)
    pool = pool_for(plans[0], options.component, options.pool or next(stored_pools, None))
    return [choose_units(source, plan, unit, pool, options.where) for plan in plans]


def _have_same_tokens(source: StoreSource, one: ModelPlan, other: ModelPlan) -> bool:
    """Tell whether two models tokenised the segments that both have alike. Which tokens were edited does not count."""
    manifest = source.manifest()
    one_table = one.table(manifest, "tokens")
    other_table = other.table(manifest, "tokens")

    def read_tokens(table: SegmentedTable, group: range) -> pd.DataFrame:
        return source.read_segments(table, group, None).drop(columns=EDITED, errors="ignore")

    shared_segments = range(min(len(one.segments), len(other.segments)))
    for group in manifest.groups(shared_segments):
        if all(one.segments[index].tables["tokens"] == other.segments[index].tables["tokens"] for index in group):
            continue  # the files have the same checksums
        if not same_values(read_tokens(one_table, group), read_tokens(other_table, group)):
            return False
    return True


def _require_same(what: str, plans: list[ModelPlan], values: list, advice: str) -> None:
    """Raise an error that lists each model's value of `what`, unless all the values are equal."""
    if len(set(values)) > 1:
        listed = "; ".join(f"{plan.label}: {value}" for plan, value in zip(plans, values, strict=True))
        raise ActstoreError(f"These models differ in {what} ({listed}). {advice}.")


def _union(items_by_model: list[np.ndarray]) -> np.ndarray:
    """Return the sorted union of sorted arrays. They are usually all equal, and then nothing needs sorting."""
    first, *others = items_by_model
    if all(np.array_equal(items, first) for items in others):
        return first
    return np.unique(np.concatenate(items_by_model))


def _rows_for_items(units: StoredUnits, items: np.ndarray) -> Groups:
    """Return one model's stored rows for each of `items`, which include all its own units.

    An item gets no rows if a filter on subwords left it tokens only in other models.
    """
    if len(items) == len(units.items):
        return units.rows
    sizes = np.zeros(len(items), np.int64)
    sizes[np.searchsorted(items, units.items)] = units.rows.sizes
    return Groups.of_sizes(sizes, units.rows.members)
