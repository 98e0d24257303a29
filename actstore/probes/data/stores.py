"""Resolves `--test` and `--calibrate`, each of which names a split of the probed store or a further store."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from actstore.corpus.tables import Corpus
from actstore.messages import ActstoreError, notify, unknown_choice
from actstore.models.settings import HOW_TEXT_IS_READ
from actstore.probes.data.reading import has_test_split, read_sample, shape_in
from actstore.probes.data.sample import Sample, column_of
from actstore.probes.settings import ProbeSettings
from actstore.query.selecting.segments import column_by_group, outline_of
from actstore.query.sources.base import StoreSource
from actstore.query.sources.matching import same_model_in
from actstore.query.store import source_of
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.manifest import Manifest
from actstore.tasks.catalogue import Definition, Task, available_tasks, find_task, plain_task_name
from actstore.tasks.examples import Examples


@dataclass(frozen=True)
class HeldOut:
    """A set of examples that tests a probe or sets its threshold: a split, or a further store."""

    name: str
    store: int  # 0 for a split of the probed store, and otherwise one more than its index in `Stores.others`


@dataclass(frozen=True)
class OtherStore:
    """A further store, which is named by `--calibrate` if it `calibrates`, and otherwise by `--test`."""

    name: str
    source: StoreSource
    calibrates: bool

    def matching_plan(self, plan: ModelPlan) -> ModelPlan:
        """Find this store's plan of the same model, read the same way. A probe means nothing on any other."""
        return same_model_in(self.source, plan, (*HOW_TEXT_IS_READ, "where"))

    def sample(self, task: Task, like: Examples, plan: ModelPlan, settings: ProbeSettings, negative: str) -> Sample:
        """Read a task's examples from this store. They must have the shape of `like`, the probed store's examples.

        A store for testing gives only its test split, if it has one. A store for calibrating need not have the task,
        and then all its words or texts get the label `negative`.
        """
        source = self.source
        outline = outline_of(source)
        tasks = available_tasks(outline)
        if self.calibrates and like.shape in ("word", "text") and plain_task_name(task.untyped, tasks) not in tasks:
            notify(f"{self.name} has no {task.name}, so all its {like.shape}s count as negative for the threshold.")
            definition = Definition.of_every(like.shape, negative)
        else:
            try:
                definition = find_task(outline, task.name).definition
                shape = shape_in(source, definition)
            except ActstoreError as error:
                raise ActstoreError(f"In {source.location}: {error}") from error
            if shape != like.shape:
                raise ActstoreError(f"{task.name} labels {like.shape}s, but in {source.location} {shape}s.")
        if not self.calibrates and has_test_split(source, definition):
            notify(f"Of {self.name}, only the test split is used.")
            definition = replace(definition, build=partial(_build_test_split, definition))
        return read_sample(source, task.name, definition, self.matching_plan(plan), settings.where, settings.group_by)


@dataclass(frozen=True)
class Stores:
    """The probed store, any further stores, and which of their examples are held out."""

    probed: StoreSource
    others: list[OtherStore]
    tests: list[HeldOut]
    calibration: HeldOut | None

    @classmethod
    def of(cls, probed: StoreSource, settings: ProbeSettings) -> Stores:
        """Open the further stores that the settings name, and give each a name that no split or other store has."""
        arguments = list(settings.tests)
        if settings.calibrate is not None:
            arguments.append(settings.calibrate)
        splits = _split_names(probed) if arguments else []
        sources = [_open_unless_split(argument, splits) for argument in arguments]
        manifests = [source.manifest() for source in sources if source]
        others: list[OtherStore] = []
        held_out = []
        for index, (argument, source) in enumerate(zip(arguments, sources, strict=True)):
            if source is None:
                held_out.append(HeldOut(argument, 0))
                continue
            taken = {"train", "dev", "test", *splits, *(other.name for other in others)}
            name = source.manifest().name
            if name in taken or name == probed.manifest().name:
                name = f"{name}-{_short_identity(source.manifest(), manifests)}"
            if name in taken:
                raise ActstoreError(f"{source.location} is given twice among --test and --calibrate.")
            others.append(OtherStore(name, source, calibrates=index >= len(settings.tests)))
            held_out.append(HeldOut(name, len(others)))
        tests = held_out[: len(settings.tests)]
        calibration = None if settings.calibrate is None else held_out[-1]
        if calibration and (calibration in tests or calibration == HeldOut("test", 0)):
            raise ActstoreError(f"{calibration.name} cannot both set the threshold and test it.")
        return cls(probed, others, tests, calibration)

    def matching_plans(self, plan: ModelPlan) -> list[tuple[StoreSource, ModelPlan]]:
        """List every store, the probed one first, with its own plan of the model that `plan` describes."""
        return [(self.probed, plan), *((other.source, other.matching_plan(plan)) for other in self.others)]

    def spelt_out(self) -> dict[str, Any]:
        """Return the settings `test` and `calibrate` for the run's hash, with each store's identity for its path."""

        def describe(held_out: HeldOut) -> str:
            if held_out.store == 0:
                return held_out.name
            identity = self.others[held_out.store - 1].source.manifest().identity
            return f"{held_out.name} ({identity})"

        settings = {
            "test": sorted(map(describe, self.tests)),
            "calibrate": describe(self.calibration) if self.calibration else None,
        }
        return {name: value for name, value in settings.items() if value}


def _split_names(source: StoreSource) -> list[str]:
    """List the splits that a store's texts are in."""
    names = set()
    for splits in column_by_group(source, "text", "split"):
        names.update(splits.unique())
    return sorted(names - {""})


def _open_unless_split(argument: Any, splits: list[str]) -> StoreSource | None:
    """Open the store that a value of `--test` or `--calibrate` names, or return None if it names one of the splits."""
    if isinstance(argument, str) and argument in splits:
        return None
    if isinstance(argument, str) and "://" not in argument and not os.path.exists(argument):
        raise unknown_choice("split", argument, splits, "The path of another store works too.")
    return source_of(argument)


def _short_identity(manifest: Manifest, among: list[Manifest]) -> str:
    """Return a short hash that tells a store from the others.

    It is of the first segment, so that it stays as the store grows. If another store starts alike, it is of all texts.
    """
    shares_start = any(other.identity == manifest.identity and other.state != manifest.state for other in among)
    identity = manifest.state if shares_start else manifest.identity
    return identity[:6]


def _build_test_split(definition: Definition, corpus: Corpus) -> Examples:
    """Build a task's examples from a corpus, and keep those in the split `test`."""
    examples = definition.build(corpus)
    return examples.take(np.flatnonzero(column_of(examples, "split") == "test"))
