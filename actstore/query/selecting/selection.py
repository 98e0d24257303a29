"""Checks the models, layers, heads and units that a user asks for against a store, and finds their stored rows.

A unit is a subword, a word or a text. `units.py` finds each unit's tokens, and this module turns those into the numbers
of stored rows, or raises an error if the extraction did not keep the rows that they need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from actstore.compute.arrays import Array
from actstore.groups import BLENDING_POOLS, POOLS, Groups
from actstore.messages import (
    ActstoreError,
    require_choice,
    unknown_choice,
    with_common_notices,
    without_repeated_notices,
)
from actstore.options import Names, Numbers, counted_from_start, format_numbers, parse_names, parse_numbers
from actstore.points import DefaultComponent
from actstore.query.selecting.segments import SegmentTables, Tables, groups_for, may_pass, names_to_read
from actstore.query.selecting.units import STRING, UNITS, Columns, select_units, tokens_of_ranges
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.manifest import Needed

T = TypeVar("T")


@dataclass(frozen=True)
class StoredUnits:
    """Subwords, words or texts, each with the stored rows that `pool` makes its vector from."""

    items: np.ndarray  # each unit's number among the store's subwords, words or texts
    rows: Groups
    pool: str

    @classmethod
    def joined(cls, parts: Sequence["StoredUnits"]) -> "StoredUnits":
        """Concatenate parts that have the same pooling."""
        if len(parts) == 1:
            return parts[0]
        items = np.concatenate([part.items for part in parts])
        return cls(items, Groups.joined([part.rows for part in parts]), parts[0].pool)

    def __len__(self) -> int:
        return len(self.items)

    def with_rows(self) -> "StoredUnits":
        """Drop the units that have no stored row, because they have no token."""
        kept = np.flatnonzero(self.rows.sizes)
        if len(kept) == len(self.items):
            return self
        return StoredUnits(self.items[kept], self.rows.take(kept), self.pool)


@dataclass(frozen=True)
class HeadChoice:
    """Some attention heads side by side, or the mean of all."""

    n_heads: int
    heads: tuple[int, ...] | None  # None for the mean

    def __str__(self) -> str:
        return "mean" if self.heads is None else ",".join(map(str, self.heads))

    def width(self, full_width: int) -> int:
        """Return the width that a vector of all heads has after `apply`."""
        head_width = full_width // self.n_heads
        return head_width if self.heads is None else head_width * len(self.heads)

    def apply(self, values: Array) -> Array:
        """Keep the chosen heads' columns of a `(rows, n_heads * head_width)` array, or average over its heads."""
        by_head = values.reshape(len(values), self.n_heads, values.shape[1] // self.n_heads)
        if self.heads is None:
            return by_head.mean(axis=1)
        return by_head[:, list(self.heads)].reshape(len(values), self.width(values.shape[1]))


def choose_models(source: StoreSource, model: Names | None) -> list[ModelPlan]:
    """Return the plans of the named models, or of all. Checkpoints of one model come in order of training step."""
    labels = source.labels()
    if not labels:
        source.format_version()  # which refuses what is no store at all
        raise ActstoreError(f"{source.location} holds no model yet. Run `actstore extract`.")

    def sorted_plans(chosen: list[str]) -> list[ModelPlan]:
        plans = [source.plan(label) for label in chosen]
        return sorted(plans, key=_checkpoint_order)

    plans: dict[str, ModelPlan] = {}
    for name in parse_names(model or []):
        for plan in sorted_plans(_labels_matching(name, labels)):
            plans[plan.label] = plan
    return list(plans.values()) if plans else sorted_plans(labels)


def choose_models_with(source: StoreSource, model: Names | None, component: Names) -> tuple[list[ModelPlan], list[str]]:
    """Return the models and the components that a user means, if either was left out.

    With no model named, the models are those that have the components. With no component named and no `resid` stored,
    the component is the models' only one.
    """
    plans = choose_models(source, model)
    components = parse_names(component)
    if not components:
        raise ActstoreError("--component is empty. Name at least one, such as resid.")
    stored = {name for plan in plans for name in plan.components}
    if isinstance(component, DefaultComponent) and len(stored) == 1:
        components = list(stored)
    suitable = [plan for plan in plans if set(components) <= set(plan.components)]
    return (plans if model or not suitable else suitable), components


def choose_component(source: StoreSource, model: Names | None, component: Names) -> tuple[list[ModelPlan], str]:
    """Do as `choose_models_with` does, for a caller that reads one component."""
    plans, components = choose_models_with(source, model, component)
    if len(components) > 1:
        raise ActstoreError(f"Choose one component at a time, not {' and '.join(components)}.")
    return plans, components[0]


def _checkpoint_order(plan: ModelPlan) -> tuple[str, bool, int]:
    """Return a key that sorts by model name and then by step, with a model that has no step after its checkpoints."""
    name = plan.label.partition("@")[0]
    return name, plan.step is None, plan.step or 0


def _labels_matching(name: str, labels: list[str]) -> list[str]:
    """Return the stored labels that a user means by a name, or raise an error if there are none.

    A path or Hub id stands for its last part in lower case. A name that is no label stands for every `name@revision`.
    """
    if name in labels:
        return [name]
    short_name = name.rstrip("/").rpartition("/")[2].lower()
    if short_name in labels:
        return [short_name]
    revisions = [label for label in labels if label.startswith(f"{short_name}@")]
    if not revisions:
        raise unknown_choice("model", name, labels)
    return revisions


def choose_layers(plan: ModelPlan, component: str, layers: Numbers | None, *, skip_absent: bool = False) -> list[int]:
    """Return the requested layers of a component, or all stored ones.

    One that is not stored is an error, unless `skip_absent` is set.
    """
    stored = plan.components[require_choice(f"component of {plan.label}", component, plan.components)]
    if layers is None:
        return stored.layers
    requested = counted_from_start(parse_numbers("layers", layers), stored.last_layer)
    if stored.first_layer != 0 and any(layer != 0 for layer in requested):
        # A range such as 0-4 is also accepted for a component whose layers start at 1.
        requested = [layer for layer in requested if layer != 0]
    absent = [layer for layer in requested if layer not in stored.layers]
    if absent and not skip_absent:
        message = (
            f"{plan.label} has no {component} layer {format_numbers(absent)} in this store. "
            f"Valid choices: {format_numbers(stored.layers)}."
        )
        not_in_model = plan.provenance.absent_layers.get(component, ())
        in_model = [stored.first_layer <= layer <= stored.last_layer and layer not in not_in_model for layer in absent]
        if all(in_model) and plan.recipe.backend != "array":
            message += f" Add it with `actstore extract --layers {format_numbers(absent)}`."
        raise ActstoreError(message)
    return [layer for layer in requested if layer in stored.layers]


def choose_layer(
    source: StoreSource, model: str | None, component: str, layer: Numbers | None, caller: str
) -> tuple[ModelPlan, str, int]:
    """Return the one model, component and layer that are meant. Refuse several, in an error that names `caller`."""
    plans, component = choose_component(source, model, component)
    layers = choose_layers(plans[0], component, layer)
    if len(plans) > 1:
        choices = ", ".join(plan.label for plan in plans)
    elif len(layers) > 1:
        choices = f"layers {format_numbers(layers)}"
    else:
        return plans[0], component, layers[0]
    raise ActstoreError(f"{caller} reads one layer of one model. Choose among {choices}.")


def choose_heads(plan: ModelPlan, component: str, heads: Numbers | None) -> HeadChoice | None:
    """Parse head numbers, `mean`, or `each`, which chooses all heads. Return None if `heads` is None."""
    if heads is None:
        return None
    n_heads = plan.components[component].heads
    if n_heads is None:
        raise ActstoreError(f"{component} has no heads. Choose them with the component attn.")
    if isinstance(heads, str) and heads == "mean":
        return HeadChoice(n_heads, None)
    if isinstance(heads, str) and heads == "each":
        return HeadChoice(n_heads, tuple(range(n_heads)))
    chosen = [require_choice(f"head of {plan.label}", head, range(n_heads)) for head in parse_numbers("heads", heads)]
    return HeadChoice(n_heads, tuple(chosen))


def default_unit(plan: ModelPlan) -> str:
    """Return `word`, or `text` if the model was stored as one row for each text."""
    return "text" if plan.recipe.unit == "text" else "word"


def pool_for(plan: ModelPlan, component: str, pool: str | None) -> str | None:
    """Return the requested pooling, or else the one that the component calls for, or else None for the unit's default.

    The log-probability of a word or a text is the sum of its tokens'.
    """
    if pool is None and component == "logprob" and plan.recipe.unit == "subword":
        return "sum"
    return pool


def choose_pool(plan: ModelPlan, pool: str | None) -> str:
    """Return the requested pooling. The default is the one that the model was stored with, or else `last`."""
    return require_choice("pool", pool or plan.recipe.pool or "last", POOLS)


@dataclass(frozen=True)
class UnitChoice:
    """The units of a model that pass both `where` and the extraction's own filter, found a group of segments at a time.

    It holds no rows itself, so it is small enough to send to a worker.
    """

    source: StoreSource
    plan: ModelPlan
    unit: str
    pool: str
    where: str | None

    @classmethod
    def of(cls, source: StoreSource, plan: ModelPlan, unit: str, pool: str | None, where: str | None) -> "UnitChoice":
        """Make a choice from a user's arguments, checking the unit and filling in the default pooling."""
        return cls(source, plan, require_choice("unit", unit, UNITS), choose_pool(plan, pool), where)

    def groups(self) -> list[range]:
        """List the groups of segments in which some text passes. The words and tokens of the others are not read."""
        where = parse_where(self.plan.recipe.where, self.where)
        groups = groups_for(self.source, self.plan)
        passes = list(with_common_notices(lambda group: may_pass(self.source, group, where), groups))
        if not any(passes):
            return groups[:1]  # one is still read, so that a mistake in the rest of the filter is reported
        return [group for group, passing in zip(groups, passes, strict=True) if passing]

    def in_group(self, group: range) -> StoredUnits:
        """Find the units that pass in one group of segments."""
        tables = tables_for(self.source, group, self.plan, self.unit, self.where)
        return units_in(tables, self.plan, self.unit, self.pool, self.where)

    def map_groups(self, function: Callable[[range], T]) -> list[T]:
        """Call a function on each of `groups()`, and list the results. Notices about the filter are given once."""
        with without_repeated_notices():
            return list(with_common_notices(function, self.groups()))


def choose_units(source: StoreSource, plan: ModelPlan, unit: str, pool: str | None, where: str | None) -> StoredUnits:
    """Find the units that pass in the whole store, and hold them all in memory."""
    choice = UnitChoice.of(source, plan, unit, pool, where)
    return StoredUnits.joined(choice.map_groups(choice.in_group))


def tables_for(source: StoreSource, group: range, plan: ModelPlan, unit: str, where: str | None) -> SegmentTables:
    """Open a group of segments' tables, with the columns needed to filter a unit, or `span`, and to find its rows."""
    names = names_to_read(parse_where(plan.recipe.where, where))
    if unit == "span":
        names.add(STRING)  # which brings each token's range of characters
    word_columns = ["text"] if unit == "word" else []
    return SegmentTables(source, group, names, Needed(words=word_columns))


def units_in(tables: Tables, plan: ModelPlan, unit: str, pool: str, where: str | None) -> StoredUnits:
    """Find the units of some tables that pass, and their stored rows, both numbered as in the whole store.

    Raise an error if the stored rows cannot give those units' vectors exactly.
    """
    corpus = tables.corpus()
    alignment = tables.alignment(plan)
    recipe = plan.recipe
    units = select_units(corpus, alignment, unit, parse_where(recipe.where, where), pool)
    first_item = tables.first_item(plan, unit)
    items = units.items + first_item if first_item else units.items
    if not _holds_pooled_rows(plan):
        return StoredUnits(items, _rows_of_tokens(tables, plan, units.groups, unit, pool), pool)

    # Each stored row already blends several tokens. So the unit and the pooling must be those of the extraction, and a
    # further filter may choose among whole units, but not among their tokens.
    further_filter = parse_where(where)
    if str(further_filter) == recipe.where:
        further_filter = None
    keeps_units_whole = Columns(corpus, alignment.tokens, unit).levels(further_filter) <= {unit, "text"}
    is_same_pooling = unit == recipe.unit and pool == recipe.pool
    stored_items = tables.table(plan, "rows")["item"].to_numpy()
    rows = np.searchsorted(stored_items, units.items)
    are_stored = np.array_equal(np.append(stored_items, -1)[rows], units.items)  # -1 is for a row past the end
    if not (is_same_pooling and keeps_units_whole and are_stored):
        raise _not_stored_error(plan, unit, pool)
    singles = Groups.of_singles(np.where(units.groups.sizes > 0, rows, -1))
    return StoredUnits(items, singles.shifted(tables.first_row(plan)), pool)


def choose_ranges(
    tables: Tables, plan: ModelPlan, pool: str, where: str | None, text: np.ndarray, start: np.ndarray, end: np.ndarray
) -> Groups:
    """Return, for each range of characters in a text of `tables`, the stored rows that `pool` makes its vector from."""
    if _holds_pooled_rows(plan):
        raise _not_stored_error(plan, "span", pool)
    corpus = tables.corpus()
    alignment = tables.alignment(plan)
    tokens = tokens_of_ranges(corpus, alignment, parse_where(plan.recipe.where, where), text, start, end)
    return _rows_of_tokens(tables, plan, tokens, "span", pool)


def _holds_pooled_rows(plan: ModelPlan) -> bool:
    """Tell whether a model's rows stand for whole words or texts, as opposed to single tokens."""
    if plan.recipe.pool in BLENDING_POOLS:
        return True
    return plan.recipe.backend == "array" and plan.recipe.unit != "subword"


def _rows_of_tokens(tables: Tables, plan: ModelPlan, tokens: Groups, unit: str, pool: str) -> Groups:
    """Replace the tokens that `pool` needs by their stored rows, numbered as in the store. Each must have one."""
    tokens = tokens.needed_for(pool)
    if plan.recipe.unit == "subword" and plan.recipe.where is None:  # every token was stored, in order
        return tokens.shifted(tables.first_row(plan))
    token_of_row = tables.table(plan, "rows")["token"].to_numpy()
    has_token = token_of_row >= 0
    row_of_token = np.full(len(tables.table(plan, "tokens")), -1)
    row_of_token[token_of_row[has_token]] = np.flatnonzero(has_token)
    rows = row_of_token[tokens.members]
    if (rows < 0).any():
        raise _not_stored_error(plan, unit, pool)
    return Groups(tokens.offsets, rows + tables.first_row(plan))


def _not_stored_error(plan: ModelPlan, unit: str, pool: str) -> ActstoreError:
    """Make the error for a unit and a pooling that the model's stored rows cannot give."""
    recipe = plan.recipe
    flags = f"--unit {recipe.unit}"
    if recipe.pool:
        flags += f" --pool {recipe.pool}"
    if recipe.where:
        flags += f' --where "{recipe.where}"'
    requested = "subwords" if unit == "subword" else f"{unit}s pooled by {pool}"
    return ActstoreError(
        f"{plan.label} was extracted with {flags}, and its rows cannot give these {requested} exactly. "
        "Extract it again under another --name with --unit subword, which allows every pooling and filter."
    )
