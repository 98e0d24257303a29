"""Finds the stored rows that each fold of a task trains, validates and is tested on.

A design splits a task's examples without knowing any model. An `Experiment` applies a design to one model's rows and
one kind of probe, and has a `Round` for each of the design's folds.
"""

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

_TEST_PREFIX = "test:"  # a test set's role is this and its name
# The rows of a task's examples in one store: one for each example or, with `--unit`, for each subword or word of it.
Rows = Subset | TextParts
# One model in the probed store, and then in each further store that tests or calibrates.
ModelCopies = Sequence[tuple[StoreSource, ModelPlan]]


@dataclass(frozen=True, eq=False)
class Round:
    """The examples and rows of one fold. Each dictionary is by role: train, validation, calibration or a test set."""

    positions: dict[str, np.ndarray]  # the examples, as indices into the design's arrays
    subsets: dict[str, Subset]  # their stored rows
    part_sizes: dict[str, np.ndarray]  # with `--unit`, how many rows (subwords or words) each example has; else empty
    refits: bool = False  # whether the probe, once tuned, is fitted again on its training and validation rows together

    @cached_property
    def digest(self) -> str:
        """Return a key that is equal for rounds with the same rows, which can therefore share their statistics."""
        rows = repr({role: subset.digest() for role, subset in self.subsets.items()})
        return f"{rows} refitted" if self.refits else rows

    @property
    def tests(self) -> dict[str, str]:
        """Map each test set's name to its role."""
        return {role.removeprefix(_TEST_PREFIX): role for role in self.positions if role.startswith(_TEST_PREFIX)}

    @property
    def fitted_on(self) -> np.ndarray:
        """Return the examples that the probe which is tested has been fitted on."""
        if self.refits:
            return np.concatenate([self.positions[TRAIN], self.positions[VALIDATION]])
        return self.positions[TRAIN]

    def row_labels(self, labels: np.ndarray, role: str) -> np.ndarray:
        """Return the label of each row of `role`, given the label of every example of the design."""
        role_labels = labels[self.positions[role]]
        return np.repeat(role_labels, self.part_sizes[role], axis=0) if self.part_sizes else role_labels

    def classes(self, labels: np.ndarray) -> np.ndarray:
        """Return the sorted labels that occur in train. A probe's class `i` is the label at index `i`."""
        return np.flatnonzero(np.bincount(labels[self.positions[TRAIN]])).astype(labels.dtype)


@dataclass(frozen=True, eq=False)
class Experiment:
    """A design, applied to one model's rows and one kind of probe. It is the same at every layer."""

    design: Design
    probe: Probe
    rounds: list[Round]  # one for each fold
    measure: str  # the metric that hyperparameters and the best layer are chosen by

    @classmethod
    def of(cls, design: Design, probe: Probe, rows: Sequence[Rows], settings: ProbeSettings) -> Experiment:
        """Build the experiment from the examples' `rows` in each store, and check that the probe can be trained."""
        probe.check_accepts(design.data, settings)
        needs_validation = _needs_validation(probe, settings)
        rounds = [_make_round(design, fold, rows, probe, needs_validation) for fold in design.folds]
        for fold_round in rounds:
            _check_trainable(design.data, fold_round)
        return cls(design, probe, rounds, choose_measure(design.data, settings))

    @cached_property
    def digest(self) -> str:
        """Hash the rows and examples that each fold uses, and the groups and tags that are recorded with them."""
        data = self.design.data
        row_digests = [fold.digest for fold in self.rounds]
        example_digests = []
        for fold in self.rounds:
            example_digests += [digest_of([role], examples) for role, examples in fold.positions.items()]
        upos_columns = []
        for sample in data.samples:
            upos_columns += sample.word_columns(lambda name: name == "upos")
        return digest_of([*row_digests, *self.probe.identity], example_digests, data.group_values, *upos_columns)

    def for_baselines(self, settings: ProbeSettings) -> Experiment:
        """Return the experiment for baselines that see only the text.

        Its rounds have every example of the design and no stored rows, so they depend on no model or probe.
        """
        needs_validation = _needs_validation(PROBES["ridge"], settings)
        rounds = []
        for fold in self.design.folds:
            validate_on_spare = needs_validation and not fold.validation.any()
            masks = _masks_by_role(self.design, fold, validate_on_spare)
            positions = {role: np.flatnonzero(mask) for role, mask in masks.items() if mask.any()}
            refits = validate_on_spare and self.design.data.labels.kind == "number" and not settings.unit
            rounds.append(Round(positions, subsets={}, part_sizes={}, refits=refits))
        return replace(self, rounds=rounds)

    def targets(self, fold: int, first: int, keep_weights: bool) -> list[Target]:
        """Return this fold's target for the task, and then that for its control task if it has one.

        `first` is the index that the task will have among a job's targets, by which the control refers to it.
        """
        design = self.design
        targets = [self._target(self.rounds[fold], design.data.labels.values, None, keep_weights)]
        if design.control is not None:
            targets.append(self._target(self.rounds[fold], design.control, control_of=first, keep_weights=False))
        return targets

    def _target(self, fold: Round, labels: np.ndarray, control_of: int | None, keep_weights: bool) -> Target:
        """Build a target from the label of every example, with classes renumbered over those that occur in train."""
        data = self.design.data
        n_outputs = len(data.labels.names) or 1
        positive = None
        if data.labels.kind == "class":
            classes = fold.classes(labels)
            class_of_label = np.full(len(data.labels.names), -1, np.int32)
            class_of_label[classes] = np.arange(len(classes))
            labels = class_of_label[labels]
            n_outputs = len(classes)
            if data.positive in classes:
                positive = int(class_of_label[data.positive])
        return Target(
            kind=data.labels.kind,
            n_outputs=n_outputs,
            train=fold.row_labels(labels, TRAIN),
            validation=fold.row_labels(labels, VALIDATION) if VALIDATION in fold.positions else None,
            positive=positive,
            seed=self.design.seed,
            control_of=control_of,
            keep_weights=keep_weights,
            measure=self.measure,
        )


def plan_experiments(
    stores: Stores, sites: Sequence[Site], tasks: Sequence[str], probes: Sequence[Probe], settings: ProbeSettings
) -> Iterator[tuple[Site, Experiment]]:
    """Yield each site with its experiment for every task, seed and probe.

    Models with the same extraction filter share their designs. Those that also tokenise alike share experiments.
    """
    designs_by_filter: dict[str | None, list[Design]] = {}
    experiments_by_layout: dict[str, list[Experiment]] = {}
    for site in sites:
        copies = stores.matching_plans(site.plan)
        _check_site(site, copies, probes)
        extraction_filter = site.plan.recipe.where
        if extraction_filter not in designs_by_filter:
            designs_by_filter[extraction_filter] = _make_designs(stores, site.plan, tasks, settings)
        tokens = [(plan.recipe, [segment.tables for segment in plan.segments]) for _, plan in copies]
        layout = repr([site.pool, tokens])
        if layout not in experiments_by_layout:
            designs = designs_by_filter[extraction_filter]
            experiments_by_layout[layout] = _make_experiments(designs, probes, copies, site.pool, settings)
        for experiment in experiments_by_layout[layout]:
            yield site, experiment


def _check_site(site: Site, copies: ModelCopies, probes: Sequence[Probe]) -> None:
    """Raise an error if a probe cannot take this site's heads, or if a layer that it needs cannot be opened."""
    for probe in probes:
        if site.each_head and (probe.mixes_layers or probe.reads_subwords):
            raise ActstoreError(f"{probe.name} takes heads side by side or their mean, not --heads each.")
    mixes_layers = any(probe.mixes_layers for probe in probes)
    site.features(copies, site.layers_up_to(max(site.layers)) if mixes_layers else site.layers)


def _make_designs(stores: Stores, plan: ModelPlan, tasks: Sequence[str], settings: ProbeSettings) -> list[Design]:
    """Return a design for each task and seed. Two names for one task count once."""
    data_by_task = {}
    for name in tasks:
        data = TaskData.of(stores, name, plan, settings)
        data_by_task[data.task.name] = data
    tasks_and_seeds = product(data_by_task.values(), settings.seed_list)
    return [Design.of(data, stores, settings, seed) for data, seed in tasks_and_seeds]


def _make_experiments(
    designs: Sequence[Design], probes: Sequence[Probe], copies: ModelCopies, pool: str | None, settings: ProbeSettings
) -> list[Experiment]:
    """Return an experiment for each design and probe. A task's rows are found once for each unit and pooling."""
    find_rows = cache(partial(_find_rows, copies=copies))
    experiments = []
    for design, probe in product(designs, probes):
        if probe.reads_subwords:
            # Mean pooling takes every subword, so it finds the rows that a sequence is read from.
            rows = find_rows(design.data, None, "mean")
        else:
            rows = find_rows(design.data, settings.unit, pool)
        experiments.append(Experiment.of(design, probe, rows, settings))
    return experiments


def _find_rows(data: TaskData, unit: str | None, pool: str | None, copies: ModelCopies) -> list[Rows]:
    """Return the rows of the task's examples in each store. Further stores are pooled as the probed one is."""
    if unit and data.shape != "text":
        raise ActstoreError(f"{data.task.name} labels {data.shape}s, and --unit is for labels of whole texts.")
    probed_source, probed_plan = copies[0]
    rows: list[Rows] = []
    if unit:
        pool = choose_pool(probed_plan, pool)
        for store, (source, plan) in enumerate(copies):
            rows.append(TextParts.of(data.samples[store], source, plan, unit, pool, store))
    else:
        probed_rows = data.samples[0].rows_in(probed_source, probed_plan, pool)
        rows.append(probed_rows)
        pools = [part.pool for part in probed_rows.parts]
        for store, (source, plan) in enumerate(copies[1:], start=1):
            rows.append(data.samples[store].rows_in(source, plan, pools, store))
    n_without_rows = sum(np.count_nonzero(~store_rows.has_rows) for store_rows in rows)
    if n_without_rows:
        is_filtered = data.samples[0].token_filter or probed_plan.recipe.where
        token = "token that passes the filter" if is_filtered else "token"
        notify(
            f"{data.task.name}: {n_without_rows:,} examples have no {token} in {probed_plan.label} and are left out."
        )
    return rows


def _make_round(design: Design, fold: Fold, rows: Sequence[Rows], probe: Probe, needs_validation: bool) -> Round:
    """Give each role of a fold its examples that have stored rows. Raise an error if a required role has none."""
    task = design.data.task.name
    has_rows = np.concatenate([store_rows.has_rows for store_rows in rows])
    validate_on_spare = needs_validation and not (fold.validation & has_rows).any()
    if validate_on_spare:
        notify("No dev split is free, so an eighth of train validates instead.")
    optional_roles = {CALIBRATION} if needs_validation else {CALIBRATION, VALIDATION}

    positions = {}
    subsets = {}
    part_sizes = {}
    for role, mask in _masks_by_role(design, fold, validate_on_spare).items():
        examples = np.flatnonzero(mask & has_rows)
        if not len(examples):
            if role in optional_roles:
                continue
            raise _no_examples_error(task, role, int(has_rows.sum()))
        if role == TRAIN and probe.most_rows:
            examples = _subsample_train(probe, examples, rows[0], design.seed)
        positions[role] = examples
        # All examples of a role are in one store. The design numbers them store after store.
        store = design.data.store[examples[0]]
        first_in_store = np.searchsorted(design.data.store, store)
        role_rows = rows[store].take(examples - first_in_store)
        if isinstance(role_rows, TextParts):
            part_sizes[role] = role_rows.items.sizes
            subsets[role] = role_rows.subset
        else:
            subsets[role] = role_rows

    n_validation = len(positions.get(VALIDATION, ()))
    if 0 < n_validation < FEWEST_TO_VALIDATE:
        notify(
            f"Warning: {task} is validated on only {n_validation} examples, so what is chosen on them "
            "(the best layer, a penalty, when to stop) is close to chance."
        )
    # A classifier's threshold is set on its validation rows, so it must never train on them.
    predicts_numbers = design.data.labels.kind == "number" and not part_sizes
    return Round(
        positions, subsets, part_sizes, refits=validate_on_spare and predicts_numbers and probe.name == "ridge"
    )


def _no_examples_error(task: str, role: str, n_examples: int) -> ActstoreError:
    advice = "Use more data or a wider filter, or draw the splits anew with --split-by or --folds."
    if role == VALIDATION:
        advice += " With a fixed --alpha, ridge and logistic need none."
    return ActstoreError(f"{task} has no {role.removeprefix(_TEST_PREFIX)} examples among its {n_examples:,}. {advice}")


def _needs_validation(probe: Probe, settings: ProbeSettings) -> bool:
    """Tell whether anything is tuned on validation rows: the probe, a threshold, the MDL code or a text's cutoff."""
    sets_threshold = settings.wants_threshold and settings.calibrate is None
    aggregates_scores = bool(settings.unit) and not probe.reads_subwords
    return probe.chooses(settings) or sets_threshold or settings.mdl or aggregates_scores


def _masks_by_role(design: Design, fold: Fold, validate_on_spare: bool) -> dict[str, np.ndarray]:
    """Return each role's mask over the examples. With `validate_on_spare`, train's spare eighth validates instead."""
    masks = {TRAIN: fold.train, VALIDATION: fold.validation, CALIBRATION: design.calibration}
    for name, mask in fold.tests.items():
        masks[_TEST_PREFIX + name] = mask
    if validate_on_spare:
        masks[TRAIN] = fold.train & ~fold.spare
        masks[VALIDATION] = fold.spare
    return masks


def _subsample_train(probe: Probe, train: np.ndarray, rows: Rows, seed: int) -> np.ndarray:
    """Draw training examples at random while their rows stay within `probe.most_rows`, but at least two examples."""
    shuffled = random_for(seed, "sample").permutation(train)
    rows_per_example = rows.items.sizes[shuffled] if isinstance(rows, TextParts) else np.ones(len(train), int)
    n_within_limit = np.count_nonzero(np.cumsum(rows_per_example) <= probe.most_rows)
    kept = shuffled[: max(n_within_limit, 2)]
    if len(kept) < len(train):
        notify(f"{probe.name} keeps train in memory, so it samples {len(kept):,} of {len(train):,}.")
    return np.sort(kept)


def _check_trainable(data: TaskData, fold: Round) -> None:
    """Raise an error if a classification task's training examples have only one class, or lack the positive one."""
    if data.labels.kind != "class":
        return
    classes = fold.classes(data.labels.values)
    if len(classes) < 2:
        raise ActstoreError(f"All training examples of {data.task.name} are {data.labels.names[classes[0]]!r}.")
    if data.positive is not None and data.positive not in classes:
        raise ActstoreError(f"No training example of {data.task.name} is {data.labels.names[data.positive]!r}.")
