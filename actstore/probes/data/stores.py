"""The store that is probed, and the splits and further stores that `--test` and `--calibrate` name."""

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
from actstore.query.selecting.segments import in_pieces, outline_of
from actstore.query.sources.base import StoreSource
from actstore.query.sources.matching import same_model_in
from actstore.query.store import source_of
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.manifest import Manifest
from actstore.tasks.catalogue import Definition, Task, available_tasks, find_task, plain_task_name
from actstore.tasks.examples import Examples


@dataclass(frozen=True)
class HeldOut:
    name: str
    store: int  # 0 for a split of the probed store


@dataclass(frozen=True)
class OtherStore:
    name: str
    source: StoreSource
    calibrates: bool

    def plan_like(self, plan: ModelPlan) -> ModelPlan:
        """The same model, read the same way: a probe means nothing on any other."""
        return same_model_in(self.source, plan, (*HOW_TEXT_IS_READ, "where"))

    def sample(self, task: Task, like: Examples, plan: ModelPlan, settings: ProbeSettings, negative: str) -> Sample:
        """Read its test split if it has one, or else all its examples."""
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
            definition = replace(definition, build=partial(_test_split, definition))
        return read_sample(source, task.name, definition, self.plan_like(plan), settings.where, settings.group_by)


@dataclass(frozen=True)
class Stores:
    probed: StoreSource
    others: list[OtherStore]
    tests: list[HeldOut]
    calibration: HeldOut | None

    @classmethod
    def of(cls, probed: StoreSource, settings: ProbeSettings) -> Stores:
        named = [*settings.tests, *([] if settings.calibrate is None else [settings.calibrate])]
        splits = _splits_of(probed) if named else []
        sources = [_store_named(given, splits) for given in named]
        manifests = [source.manifest() for source in sources if source]
        others: list[OtherStore] = []
        held_out = []
        for index, (given, source) in enumerate(zip(named, sources, strict=True)):
            if source is None:
                held_out.append(HeldOut(given, 0))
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
        return [(self.probed, plan), *((other.source, other.plan_like(plan)) for other in self.others)]

    def spelt_out(self) -> dict[str, Any]:
        """For the run's hash."""

        def spell(held: HeldOut) -> str:
            return (
                f"{held.name} ({self.others[held.store - 1].source.manifest().identity})" if held.store else held.name
            )

        spelt = {"test": sorted(map(spell, self.tests)), "calibrate": self.calibration and spell(self.calibration)}
        return {name: value for name, value in spelt.items() if value}


def _splits_of(source: StoreSource) -> list[str]:
    return sorted({split for piece in in_pieces(source, "text", "split") for split in piece.unique()} - {""})


def _store_named(given: Any, splits: list[str]) -> StoreSource | None:
    """Open the store that `--test` or `--calibrate` names. None means that it names a split."""
    if isinstance(given, str) and given in splits:
        return None
    if isinstance(given, str) and "://" not in given and not os.path.exists(given):
        raise unknown_choice("split", given, splits, "The path of another store works too.")
    return source_of(given)


def _short_identity(manifest: Manifest, among: list[Manifest]) -> str:
    """Tell a store from others by its first segment, so that its name stays as it grows, or else by all its texts."""
    shares_start = any(other.identity == manifest.identity and other.state != manifest.state for other in among)
    return (manifest.state if shares_start else manifest.identity)[:6]


def _test_split(definition: Definition, corpus: Corpus) -> Examples:
    examples = definition.build(corpus)
    return examples.take(np.flatnonzero(column_of(examples, "split") == "test"))
