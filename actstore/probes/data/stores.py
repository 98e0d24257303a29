"""The store that is probed, and the splits and further stores that `--test` and `--calibrate` name."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from actstore.messages import ActstoreError, notify, unknown_choice
from actstore.models.settings import HOW_TEXT_IS_READ
from actstore.probes.data.sample import Sample
from actstore.probes.settings import ProbeSettings
from actstore.query.matching import same_model_in
from actstore.query.source import Source
from actstore.query.store import source_of
from actstore.store.plan import ModelPlan
from actstore.tasks.catalogue import Task, available_tasks, find_task, plain_task_name
from actstore.tasks.examples import Examples


@dataclass(frozen=True)
class HeldOut:
    name: str
    store: int  # 0 for a split of the probed store


@dataclass(frozen=True)
class OtherStore:
    name: str
    source: Source
    calibrates: bool

    def plan_like(self, plan: ModelPlan) -> ModelPlan:
        """The same model, read the same way: a probe means nothing on any other."""
        return same_model_in(self.source, plan, (*HOW_TEXT_IS_READ, "where"))

    def sample(self, task: Task, like: Examples, plan: ModelPlan, where: str | None, negative: str) -> Sample:
        """Its test split if it has one, or else all its examples."""
        corpus = self.source.corpus()
        tasks = available_tasks(corpus)
        if self.calibrates and like.shape in ("word", "text") and plain_task_name(task.untyped, tasks) not in tasks:
            notify(f"{self.name} has no {task.name}, so all its {like.shape}s count as negative for the threshold.")
            examples = Examples.of_every(corpus, like.shape, negative)
        else:
            try:
                examples = find_task(corpus, task.name).build()
            except ActstoreError as error:
                raise ActstoreError(f"In {self.source.location}: {error}") from error
        if examples.shape != like.shape:
            raise ActstoreError(f"{task.name} labels {like.shape}s, but in {self.source.location} {examples.shape}s.")
        in_test = np.flatnonzero(Sample(examples, None, {}).column("split") == "test")
        if len(in_test) and not self.calibrates:
            notify(f"Of {self.name}, only the test split is used.")
            examples = examples.take(in_test)
        return Sample.of(task.name, examples, self.source, self.plan_like(plan), where)


@dataclass(frozen=True)
class Stores:
    probed: Source
    others: list[OtherStore]
    tests: list[HeldOut]
    calibration: HeldOut | None

    @classmethod
    def of(cls, probed: Source, settings: ProbeSettings) -> Stores:
        splits = sorted(set(probed.corpus().texts["split"].unique()) - {""})
        others: list[OtherStore] = []

        def held_out(given: Any, calibrates: bool) -> HeldOut:
            if isinstance(given, str) and given in splits:
                return HeldOut(given, 0)
            if isinstance(given, str) and "://" not in given and not os.path.exists(given):
                raise unknown_choice("split", given, splits, "The path of another store works too.")
            source = source_of(given)
            taken = {"train", "dev", "test", *splits, *(other.name for other in others)}
            name = source.corpus().name
            name = f"{name}-{source.manifest().identity[:6]}" if name in taken or name == probed.corpus().name else name
            if name in taken:
                raise ActstoreError(f"{source.location} is given twice among --test and --calibrate.")
            others.append(OtherStore(name, source, calibrates))
            return HeldOut(name, len(others))

        tests = [held_out(given, False) for given in settings.tests]
        calibration = None if settings.calibrate is None else held_out(settings.calibrate, True)
        if calibration and (calibration in tests or calibration == HeldOut("test", 0)):
            raise ActstoreError(f"{calibration.name} cannot both set the threshold and test it.")
        return cls(probed, others, tests, calibration)

    def plans_like(self, plan: ModelPlan) -> list[tuple[Source, ModelPlan]]:
        return [(self.probed, plan), *((other.source, other.plan_like(plan)) for other in self.others)]

    def spelt_out(self) -> dict[str, Any]:
        """For the run's hash."""

        def spell(held: HeldOut) -> str:
            return (
                f"{held.name} ({self.others[held.store - 1].source.manifest().identity})" if held.store else held.name
            )

        spelt = {"test": sorted(map(spell, self.tests)), "calibrate": self.calibration and spell(self.calibration)}
        return {name: value for name, value in spelt.items() if value}
