"""Resolves the models, layers, heads and rows that a user asks for against what a store holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from actstore.compute.arrays import Array
from actstore.groups import BLENDING_POOLS, POOLS, Groups
from actstore.messages import ActstoreError, require_choice, with_common_notices, without_repeated_notices
from actstore.options import Names, Numbers, format_numbers, parse_names, parse_numbers
from actstore.query.selecting.segments import SegmentTables, Tables, groups_for, may_pass
from actstore.query.selecting.units import STRING, UNITS, Columns, select_units, tokens_of_ranges
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.manifest import Needed

T = TypeVar("T")


@dataclass(frozen=True)
class StoredUnits:
    """Subwords, words or texts, each with the stored rows that `pool` makes its vector from."""

    items: np.ndarray
    rows: Groups
    pool: str

    @classmethod
    def joined(cls, parts: Sequence["StoredUnits"]) -> "StoredUnits":
        if len(parts) == 1:
            return parts[0]
        items = np.concatenate([part.items for part in parts])
        return cls(items, Groups.joined([part.rows for part in parts]), parts[0].pool)

    def __len__(self) -> int:
        return len(self.items)

    def with_rows(self) -> "StoredUnits":
        """Without the units that have no token."""
        kept = np.flatnonzero(self.rows.sizes)
        return self if len(kept) == len(self.items) else StoredUnits(self.items[kept], self.rows.take(kept), self.pool)


@dataclass(frozen=True)
class HeadChoice:
    """Some attention heads side by side, or the mean of all."""

    n_heads: int
    heads: tuple[int, ...] | None  # None for the mean

    def __str__(self) -> str:
        return "mean" if self.heads is None else ",".join(map(str, self.heads))

    def width(self, full_width: int) -> int:
        return full_width // self.n_heads * (1 if self.heads is None else len(self.heads))

    def apply(self, values: Array) -> Array:
        by_head = values.reshape(len(values), self.n_heads, values.shape[1] // self.n_heads)
        if self.heads is None:
            return by_head.mean(axis=1)
        return by_head[:, list(self.heads)].reshape(len(values), self.width(values.shape[1]))


def choose_models(source: StoreSource, model: Names | None) -> list[ModelPlan]:
    """The named models, or all of them with checkpoints in order of step. `name` stands for every `name@revision`."""
    labels = source.labels()
    if not labels:
        raise ActstoreError(f"{source.location} holds no model yet. Run `actstore extract`.")

    def in_order(chosen: list[str]) -> list[ModelPlan]:
        plans = [source.plan(label) for label in chosen]
        return sorted(plans, key=lambda plan: (plan.label.partition("@")[0], plan.step is None, plan.step or 0))

    plans: dict[str, ModelPlan] = {}
    for name in parse_names(model or []):
        label = name if name in labels else name.rstrip("/").rpartition("/")[2].lower()
        matches = [label] if label in labels else [other for other in labels if other.startswith(f"{label}@")]
        plans |= {plan.label: plan for plan in in_order(matches or [require_choice("model", name, labels)])}
    return list(plans.values()) or in_order(labels)


def choose_layers(plan: ModelPlan, component: str, layers: Numbers | None, *, skip_absent: bool = False) -> list[int]:
    stored = plan.components[require_choice(f"component of {plan.label}", component, plan.components)]
    if layers is None:
        return stored.layers
    wanted = parse_numbers("layers", layers)
    wanted = [layer for layer in wanted if layer != 0 or stored.first_layer == 0] or wanted
    absent = [layer for layer in wanted if layer not in stored.layers]
    if absent and not skip_absent:
        lacking = plan.provenance.absent_layers.get(component, ())
        extractable = all(stored.first_layer <= layer <= stored.last_layer and layer not in lacking for layer in absent)
        raise ActstoreError(
            f"{plan.label} has no {component} layer {format_numbers(absent)} in this store. "
            f"Valid choices: {format_numbers(stored.layers)}."
            + (f" Add it with `actstore extract --layers {format_numbers(absent)}`." if extractable else "")
        )
    return [layer for layer in wanted if layer in stored.layers]


def choose_layer(
    source: StoreSource, model: str | None, component: str, layer: Numbers | None, reader: str
) -> tuple[ModelPlan, int]:
    """For a `reader` that takes only one."""
    plans = choose_models(source, model)
    layers = choose_layers(plans[0], component, layer)
    if len(plans) > 1 or len(layers) > 1:
        choices = ", ".join(plan.label for plan in plans) if len(plans) > 1 else f"layers {format_numbers(layers)}"
        raise ActstoreError(f"{reader} reads one layer of one model. Choose among {choices}.")
    return plans[0], layers[0]


def choose_heads(plan: ModelPlan, component: str, heads: Numbers | None) -> HeadChoice | None:
    if heads is None:
        return None
    n_heads = plan.components[component].heads
    if n_heads is None:
        raise ActstoreError(f"{component} has no heads. Choose them with the component attn.")
    if isinstance(heads, str) and heads in ("mean", "each"):
        return HeadChoice(n_heads, None if heads == "mean" else tuple(range(n_heads)))
    chosen = [require_choice(f"head of {plan.label}", head, range(n_heads)) for head in parse_numbers("heads", heads)]
    return HeadChoice(n_heads, tuple(chosen))


def default_unit(plan: ModelPlan) -> str:
    return "text" if plan.recipe.unit == "text" else "word"


def choose_pool(plan: ModelPlan, pool: str | None) -> str:
    return require_choice("pool", pool or plan.recipe.pool or "last", POOLS)


@dataclass(frozen=True)
class UnitChoice:
    """The units of a model that pass both `where` and the extraction's own filter, found a group of segments at a time.

    It is small enough to send to a worker.
    """

    source: StoreSource
    plan: ModelPlan
    unit: str
    pool: str
    where: str | None

    @classmethod
    def of(cls, source: StoreSource, plan: ModelPlan, unit: str, pool: str | None, where: str | None) -> "UnitChoice":
        return cls(source, plan, require_choice("unit", unit, UNITS), choose_pool(plan, pool), where)

    def groups(self) -> list[range]:
        """List the groups of segments in which some text passes. The words and tokens of the others are not read."""
        where = parse_where(self.plan.recipe.where, self.where)
        groups = groups_for(self.source, self.plan)
        passes = list(with_common_notices(lambda group: may_pass(self.source, group, where), groups))
        # Where no text passes, one group is still read, so that a mistake in the rest of the filter is reported.
        return [group for group, passing in zip(groups, passes, strict=True) if passing] or groups[:1]

    def in_group(self, group: range) -> StoredUnits:
        tables = tables_for(self.source, group, self.plan, self.unit, self.where)
        return units_in(tables, self.plan, self.unit, self.pool, self.where)

    def by_group(self, function: Callable[[range], T]) -> list[T]:
        """Call a function for each group. Notices about the filter are given once."""
        with without_repeated_notices():
            return list(with_common_notices(function, self.groups()))


def choose_units(source: StoreSource, plan: ModelPlan, unit: str, pool: str | None, where: str | None) -> StoredUnits:
    """Find all the units of a store that pass, at once."""
    choice = UnitChoice.of(source, plan, unit, pool, where)
    return StoredUnits.joined(choice.by_group(choice.in_group))


def tables_for(source: StoreSource, group: range, plan: ModelPlan, unit: str, where: str | None) -> SegmentTables:
    """Take the tables of some segments, with the columns that it takes to find the rows of a unit or `span`."""
    parsed = parse_where(plan.recipe.where, where)
    names = set(parsed.names) if parsed else set()
    if unit == "span":
        names.add(STRING)  # which brings the range of each token
    return SegmentTables(source, group, names, Needed(words=["text"] if unit == "word" else ()))


def units_in(tables: Tables, plan: ModelPlan, unit: str, pool: str, where: str | None) -> StoredUnits:
    """Find the units of some tables that pass, numbered as in the store, if the stored rows give them exactly."""
    corpus = tables.corpus()
    alignment = tables.alignment(plan)
    recipe = plan.recipe
    units = select_units(corpus, alignment, unit, parse_where(recipe.where, where), pool)
    first_item = tables.first_item(plan, unit)
    items = units.items + first_item if first_item else units.items
    if not holds_pooled_rows(plan):
        return StoredUnits(items, rows_of_tokens(tables, plan, units.groups, unit, pool), pool)

    # Each stored row blends several tokens, so it answers only the question that made it.
    further = None if str(parse_where(where)) == recipe.where else parse_where(where)
    keeps_units_whole = Columns(corpus, alignment.tokens, unit).levels(further) <= {unit, "text"}
    stored_items = tables.table(plan, "rows")["item"].to_numpy()
    rows = np.searchsorted(stored_items, units.items)
    are_stored = np.array_equal(np.append(stored_items, -1)[rows], units.items)
    if (unit, pool) != (recipe.unit, recipe.pool) or not keeps_units_whole or not are_stored:
        raise _not_stored(plan, unit, pool)
    singles = Groups.of_singles(np.where(units.groups.sizes > 0, rows, -1))
    return StoredUnits(items, singles.shifted(tables.first_row(plan)), pool)


def choose_ranges(
    tables: Tables, plan: ModelPlan, pool: str, where: str | None, text: np.ndarray, start: np.ndarray, end: np.ndarray
) -> Groups:
    """The stored rows that `pool` makes each range's vector from."""
    if holds_pooled_rows(plan):
        raise _not_stored(plan, "span", pool)
    tokens = tokens_of_ranges(
        tables.corpus(), tables.alignment(plan), parse_where(plan.recipe.where, where), text, start, end
    )
    return rows_of_tokens(tables, plan, tokens, "span", pool)


def holds_pooled_rows(plan: ModelPlan) -> bool:
    """Whether rows stand for whole words or texts, as opposed to single tokens."""
    return plan.recipe.pool in BLENDING_POOLS or (plan.recipe.backend == "array" and plan.recipe.unit != "subword")


def rows_of_tokens(tables: Tables, plan: ModelPlan, tokens: Groups, unit: str, pool: str) -> Groups:
    """Find the stored rows, numbered as in the store, of the tokens that `pool` needs."""
    tokens = tokens.needed_for(pool)
    if plan.recipe.unit == "subword" and plan.recipe.where is None:
        return tokens.shifted(tables.first_row(plan))
    held = tables.table(plan, "rows")["token"].to_numpy()
    row_of_token = np.full(len(tables.table(plan, "tokens")), -1)
    row_of_token[held[held >= 0]] = np.flatnonzero(held >= 0)
    rows = row_of_token[tokens.members]
    if (rows < 0).any():
        raise _not_stored(plan, unit, pool)
    return Groups(tokens.offsets, rows + tables.first_row(plan))


def _not_stored(plan: ModelPlan, unit: str, pool: str) -> ActstoreError:
    recipe = plan.recipe
    flags = f"--unit {recipe.unit}"
    if recipe.pool:
        flags += f" --pool {recipe.pool}"
    if recipe.where:
        flags += f' --where "{recipe.where}"'
    wanted = "subwords" if unit == "subword" else f"{unit}s pooled by {pool}"
    return ActstoreError(
        f"{plan.label} was extracted with {flags}, and its rows cannot give these {wanted} exactly. "
        "Extract it again under another --name with --unit subword, which allows every pooling and filter."
    )
