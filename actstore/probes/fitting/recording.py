"""Collects outcomes as jobs finish, and writes what is complete to the results folder."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import as_strings, repeated, stack_tables
from actstore.probes.data.design import Design
from actstore.probes.data.sample import Sample
from actstore.probes.data.sites import Site, describe_model
from actstore.probes.fitting.experiment import Experiment
from actstore.probes.fitting.problem import TRAIN, Outcome
from actstore.probes.fitting.scoring import TestSet
from actstore.probes.settings import ProbeSettings
from actstore.results.folder import ResultsFolder
from actstore.results.saved import probe_path, save_arrays

_MOST_WEIGHTS_SAVED = 2_000_000
Rows = dict[str, list[pd.DataFrame]]  # by table


@dataclass(eq=False)
class Curve:
    """One experiment at one site: a result per layer and view, once every fold of it is in."""

    keys: list[dict[str, Any]]  # per view
    site: Site
    experiment: Experiment
    settings: ProbeSettings
    _arrived: dict[tuple[int, int], dict[tuple[bool, int], Outcome]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def keeps_details(self) -> bool:
        return not self.site.each_head or self.settings.head_predictions

    def keeps_weights(self, width: int) -> bool:
        """A linear probe's size is known before it is fitted, which saves working out weights that are not kept."""
        size = width * len(self.experiment.design.data.labels.names) * self.experiment.probe.is_linear
        return self._is_small_enough(size) and self.keeps_details and len(self.experiment.rounds) == 1

    def _is_small_enough(self, size: int) -> bool:
        return self.settings.save_probes == "all" or (
            self.settings.save_probes == "auto" and size <= _MOST_WEIGHTS_SAVED
        )

    def receive(self, folder: ResultsFolder, outcome: Outcome, fold: int, is_control: bool, rows: Rows) -> None:
        """Add to `rows` if this outcome was the last that its layer and view were waiting for."""
        arrived, folds = self._arrived[outcome.layer, outcome.view], range(len(self.experiment.rounds))
        arrived[is_control, fold] = outcome
        if len(arrived) < len(folds) * (1 if self.experiment.design.control is None else 2):
            return
        del self._arrived[outcome.layer, outcome.view]
        real, control = ([arrived[own, n] for n in folds if (own, n) in arrived] for own in (False, True))
        scores = []
        for name, test in self._tests.items():
            key = {**self.keys[outcome.view], "test": name, "layer": outcome.layer}
            depth = outcome.layer / (self.site.plan.components[self.site.component].last_layer or 1)
            scores.append(
                {**key, **test.scores(real, control), "depth": depth, "extraction_where": self.site.plan.recipe.where}
            )
            if self.keeps_details:
                predicted, score = test.predictions(real)
                spelt = self.experiment.design.data.labels.spell(predicted).remove_unused_categories()
                rows["predictions"].append(keyed(key, {"example": test.positions, "predicted": spelt, "score": score}))
        rows["scores"].append(pd.DataFrame(scores))
        if real[0].mixing:
            shares = (
                pd.DataFrame([own.mixing for own in real]).mean().rename_axis("mixed_layer").reset_index(name="weight")
            )
            rows["mixing"].append(keyed({**self.keys[outcome.view], "layer": outcome.layer}, shares.to_dict("list")))
        if real[0].weights and self._is_small_enough(sum(array.size for array in real[0].weights.values())):
            save_arrays(probe_path(folder.path, scores[0]), real[0].weights, self._description(scores[0]))

    @cached_property
    def _tests(self) -> dict[str, TestSet]:
        return {
            name: TestSet(self.experiment, role, self.settings)
            for name, role in self.experiment.rounds[0].tests.items()
        }

    def _description(self, row: Mapping[str, Any]) -> dict[str, Any]:
        data, own = self.experiment.design.data, self.experiment.rounds[0]
        names = data.labels.names
        return {
            **{name: row[name] for name in (*self.keys[0], "layer")},
            "context": "document" if "sentence" in data.samples[0].examples.corpus.words else "text",
            "shape": data.shape,
            "kind": data.labels.kind,
            "labels": [names[code] for code in own.classes(data.labels.values)]
            if data.labels.kind == "class"
            else names,
            "positive": row["positive"] if data.positive is not None else None,
            "threshold": None if np.isnan(row["threshold"]) else row["threshold"],
            "pool": [part.pool for part in own.subsets[TRAIN].parts],
            "layers": list(self.site.layers_up_to(row["layer"]))
            if self.experiment.probe.mixes_layers
            else [row["layer"]],
            **data.samples[0].filters,
            **describe_model(self.site),
        }


def keyed(key: Mapping[str, Any], columns: Mapping[str, Any]) -> pd.DataFrame:
    """A table whose every row starts with the same key."""
    count = len(next(iter(columns.values())))
    constants = {
        name: repeated(value, count) if isinstance(value, str) else pd.array([value], "Int64").repeat(count)
        for name, value in key.items()
    }
    return pd.DataFrame({**constants, **columns})


def record_design(folder: ResultsFolder, run: str, design: Design, with_examples: bool) -> None:
    data = design.data
    key, split = {"run": run, "task": data.task.name}, pd.Categorical(design.split)
    tables = {"splits": keyed({**key, "seed": design.seed}, {"example": np.arange(len(split)), "split": split})}
    if with_examples:
        own = stack_tables([_places(sample) for sample in data.samples])
        columns = {"example": np.arange(len(split)), "split": split, "text": own.pop("text")}
        columns |= {"label": data.labels.spell(data.labels.values), "frequency": np.bincount(data.types)[data.types]}
        tables["examples"] = keyed(key, {**columns, **own})
        corpora = {sample.examples.corpus.identity: sample.examples.corpus.texts["text"] for sample in data.samples}
        tables["texts"] = pd.concat(
            keyed({"run": run, "corpus_identity": identity}, {"text": np.arange(len(texts)), "string": texts})
            for identity, texts in corpora.items()
        )
    folder.add(**tables)


def _places(sample: Sample) -> pd.DataFrame:
    examples, corpus = sample.examples, sample.examples.corpus
    columns = {"text": examples.text, "corpus_identity": repeated(corpus.identity, len(examples))}
    for suffix, part in zip(("", "2"), examples.parts, strict=False):
        columns |= {f"start{suffix}": part.start, f"end{suffix}": part.end}
    if examples.parts:
        columns["form"] = examples.forms()
    if examples.anchor is not None and "upos" in corpus.words:
        columns["upos"] = as_strings(corpus.words["upos"].array)[examples.anchor]
    return pd.DataFrame(columns)
