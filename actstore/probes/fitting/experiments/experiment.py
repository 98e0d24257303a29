"""A design bound to one model and probe: the rows that each fold trains and is scored on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product

import numpy as np

from actstore.corpus.tables import digest_of
from actstore.messages import ActstoreError, notify
from actstore.probes.data.design import Design, TaskData
from actstore.probes.data.sites import Site
from actstore.probes.data.splits import Fold, random_for
from actstore.probes.data.stores import Stores
from actstore.probes.data.text_parts import TextParts
from actstore.probes.fitting.experiments.validation import choose_measure
from actstore.probes.fitting.kinds import PROBES, Probe
from actstore.probes.fitting.problem import CALIBRATION, TRAIN, VALIDATION, Target
from actstore.probes.settings import ProbeSettings
from actstore.query.reading.features import Subset
from actstore.query.selecting.selection import choose_pool
from actstore.query.sources.base import StoreSource
from actstore.results.audit import FEWEST_TO_VALIDATE
from actstore.store.activations.plan import ModelPlan

_TEST = "test:"
Rows = Subset | TextParts


@dataclass(frozen=True, eq=False)
class Round:
    """One fit. By role, its examples as positions in the design, and their rows."""

    positions: dict[str, np.ndarray]
    subsets: dict[str, Subset]
    part_sizes: dict[str, np.ndarray]  # where a subset's rows are subwords or words: how many each example has

    @cached_property
    def digest(self) -> str:
        """Equal for rounds whose statistics can be shared."""
        return repr({role: subset.digest() for role, subset in self.subsets.items()})

    @property
    def tests(self) -> dict[str, str]:
        """Each test set's name and role."""
        return {role.removeprefix(_TEST): role for role in self.positions if role.startswith(_TEST)}

    def of_rows(self, values: np.ndarray, role: str) -> np.ndarray:
        """From a value for every example of the design."""
        values = values[self.positions[role]]
        return np.repeat(values, self.part_sizes[role], axis=0) if self.part_sizes else values

    def classes(self, values: np.ndarray) -> np.ndarray:
        """The label of each of a probe's class numbers."""
        return np.flatnonzero(np.bincount(values[self.positions[TRAIN]])).astype(values.dtype)


@dataclass(frozen=True, eq=False)
class Experiment:
    design: Design
    probe: Probe
    rounds: list[Round]
    measure: str

    @classmethod
    def of(cls, design: Design, probe: Probe, rows: Sequence[Rows], settings: ProbeSettings) -> Experiment:
        """`rows` are the examples' rows in each store."""
        probe.check_takes(design.data, settings)
        validates = _validates(probe, settings)
        rounds = [_round(design, fold, rows, probe, validates) for fold in design.folds]
        for fit in rounds:
            _check_trainable(design.data, fit)
        return cls(design, probe, rounds, choose_measure(design.data, settings))

    @cached_property
    def digest(self) -> str:
        """Of the rows and examples that each fold really uses, and of what is recorded about them."""
        data = self.design.data
        positions = [digest_of([role], examples) for fold in self.rounds for role, examples in fold.positions.items()]
        tags = [column for sample in data.samples for column in sample.word_columns(lambda name: name == "upos")]
        return digest_of(
            [*(fold.digest for fold in self.rounds), *self.probe.identity], positions, data.group_values, *tags
        )

    def for_baselines(self, settings: ProbeSettings) -> Experiment:
        """With every example of the design as one row, so that it is the same whatever the model and the probe."""
        rounds, needs_validation = [], _validates(PROBES["ridge"], settings)
        for fold in self.design.folds:
            masks = _masks(self.design, fold, carves=needs_validation and not fold.validation.any())
            rounds.append(Round({role: np.flatnonzero(mask) for role, mask in masks.items() if mask.any()}, {}, {}))
        return replace(self, rounds=rounds)

    def targets(self, fold: int, first: int, keep_weights: bool) -> list[Target]:
        """The task, then its control. `first` is the position that the task will have among a job's targets."""
        labels, fit = self.design.data.labels, self.rounds[fold]

        def target(values: np.ndarray, is_control: bool) -> Target:
            n_outputs, positive = len(labels.names) or 1, None
            if labels.kind == "class":
                classes = fit.classes(values)
                numbers = np.full(len(labels.names), -1, np.int32)
                numbers[classes] = np.arange(len(classes))
                values, n_outputs = numbers[values], len(classes)
                if self.design.data.positive in classes:
                    positive = int(numbers[self.design.data.positive])
            return Target(
                kind=labels.kind,
                n_outputs=n_outputs,
                train=fit.of_rows(values, TRAIN),
                validation=fit.of_rows(values, VALIDATION) if VALIDATION in fit.positions else None,
                positive=positive,
                seed=self.design.seed,
                control_of=first if is_control else None,
                keep_weights=keep_weights and not is_control,
                measure=self.measure,
            )

        control = self.design.control
        return [target(labels.values, False), *([] if control is None else [target(control, True)])]


def plan_experiments(
    stores: Stores, sites: Sequence[Site], tasks: Sequence[str], probes: Sequence[Probe], settings: ProbeSettings
) -> Iterator[tuple[Site, Experiment]]:
    """Models with one extraction filter share designs, and those that also tokenise alike share experiments."""
    designs: dict[str | None, list[Design]] = {}
    experiments: dict[str, list[Experiment]] = {}
    for site in sites:
        plan, copies = site.plan, stores.matching_plans(site.plan)
        if site.each_head and (
            unable := [probe.name for probe in probes if probe.mixes_layers or probe.reads_subwords]
        ):
            raise ActstoreError(f"{unable[0]} takes heads side by side or their mean, not --heads each.")
        site.features(
            copies, site.layers_up_to(max(site.layers)) if any(p.mixes_layers for p in probes) else site.layers
        )
        if plan.recipe.where not in designs:
            by_name = {data.task.name: data for data in (TaskData.of(stores, name, plan, settings) for name in tasks)}
            designs[plan.recipe.where] = [
                Design.of(data, stores, settings, seed) for data, seed in product(by_name.values(), settings.seed_list)
            ]
        layout = repr([(copy.recipe, [segment.tables for segment in copy.segments]) for _, copy in copies])
        if layout not in experiments:
            rows = cache(partial(_rows_of, copies=copies))
            experiments[layout] = [
                Experiment.of(design, probe, rows(design.data, *_unit_and_pool(probe, settings)), settings)
                for design, probe in product(designs[plan.recipe.where], probes)
            ]
        yield from ((site, experiment) for experiment in experiments[layout])


def _unit_and_pool(probe: Probe, settings: ProbeSettings) -> tuple[str | None, str | None]:
    """A mean needs every subword, so its rows are those that a sequence is read from."""
    return (None, "mean") if probe.reads_subwords else (settings.unit, settings.pool)


def _rows_of(
    data: TaskData, unit: str | None, pool: str | None, copies: Sequence[tuple[StoreSource, ModelPlan]]
) -> list[Rows]:
    """Each store's rows for a task. Further stores are pooled as the first is."""
    if unit and data.shape != "text":
        raise ActstoreError(f"{data.task.name} labels {data.shape}s, and --unit is for labels of whole texts.")
    if unit:
        pool = choose_pool(copies[0][1], pool)
        rows: list[Rows] = [TextParts.of(data.samples[n], *copy, unit, pool, n) for n, copy in enumerate(copies)]
    else:
        first = data.samples[0].rows_in(*copies[0], pool)
        pools = [part.pool for part in first.parts]
        rows = [first, *(data.samples[n].rows_in(*copies[n], pools, n) for n in range(1, len(copies)))]
    if lacking := sum(np.count_nonzero(~subset.has_rows) for subset in rows):
        plan = copies[0][1]
        token = "token that passes the filter" if data.samples[0].token_filter or plan.recipe.where else "token"
        notify(f"{data.task.name}: {lacking:,} examples have no {token} in {plan.label} and are left out.")
    return rows


def _round(design: Design, fold: Fold, rows: Sequence[Rows], probe: Probe, needs_validation: bool) -> Round:
    usable = np.concatenate([subset.has_rows for subset in rows])
    if carves := needs_validation and not (fold.validation & usable).any():
        notify("No dev split is free, so an eighth of train validates instead of training.")
    masks = _masks(design, fold, carves)
    optional = {CALIBRATION, *([] if needs_validation else [VALIDATION])}
    positions, subsets, part_sizes = {}, {}, {}
    for role, mask in masks.items():
        if len(examples := np.flatnonzero(mask & usable)):
            if role == TRAIN and probe.most_rows:
                examples = _at_most(probe, examples, rows[0], design.seed)
            store = design.data.store[examples[0]]
            positions[role] = examples
            taken = rows[store].take(examples - np.searchsorted(design.data.store, store))
            if isinstance(taken, TextParts):
                part_sizes[role] = taken.items.sizes
                taken = taken.subset
            subsets[role] = taken
        elif role not in optional:
            advice = "Use more data or a wider filter, or draw the splits anew with --split-by or --folds."
            if role == VALIDATION:
                advice += " With a fixed --alpha, ridge and logistic need none."
            lack = f"has no {role.removeprefix(_TEST)} examples among its {usable.sum():,}"
            raise ActstoreError(f"{design.data.task.name} {lack}. {advice}")
    if 0 < (count := len(positions.get(VALIDATION, ()))) < FEWEST_TO_VALIDATE:
        notify(
            f"Warning: {design.data.task.name} is validated on only {count} examples, so what is chosen on them "
            "(the best layer, a penalty, when to stop) is close to chance."
        )
    return Round(positions, subsets, part_sizes)


def _validates(probe: Probe, settings: ProbeSettings) -> bool:
    sets_threshold = settings.wants_threshold and settings.calibrate is None
    return probe.chooses(settings) or sets_threshold or settings.mdl or bool(settings.unit and not probe.reads_subwords)


def _masks(design: Design, fold: Fold, carves: bool) -> dict[str, np.ndarray]:
    masks = {TRAIN: fold.train, VALIDATION: fold.validation, CALIBRATION: design.calibration}
    masks |= {_TEST + name: mask for name, mask in fold.tests.items()}
    return masks | ({TRAIN: fold.train & ~fold.spare, VALIDATION: fold.spare} if carves else {})


def _at_most(probe: Probe, train: np.ndarray, rows: Rows, seed: int) -> np.ndarray:
    shuffled = random_for(seed, "sample").permutation(train)
    counts = np.cumsum(rows.items.sizes[shuffled] if isinstance(rows, TextParts) else np.ones(len(train), int))
    if len(kept := shuffled[: max(np.count_nonzero(counts <= probe.most_rows), 2)]) < len(train):
        notify(f"{probe.name} keeps train in memory, so it samples {len(kept):,} of {len(train):,}.")
    return np.sort(kept)


def _check_trainable(data: TaskData, fit: Round) -> None:
    if data.labels.kind != "class":
        return
    classes = fit.classes(data.labels.values)
    if len(classes) < 2:
        raise ActstoreError(f"All training examples of {data.task.name} are {data.labels.names[classes[0]]!r}.")
    if data.positive is not None and data.positive not in classes:
        raise ActstoreError(f"No training example of {data.task.name} is {data.labels.names[data.positive]!r}.")
