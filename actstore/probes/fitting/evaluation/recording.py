"""Turns probes' outcomes into rows of the results folder, as their jobs finish."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Output, PlannedResult, SavedArrays, table_with_key
from actstore.corpus.tables import PAIRS, as_strings, repeated, stack_tables
from actstore.probes.data.design import Design
from actstore.probes.data.sample import Sample
from actstore.probes.data.sites import describe_model
from actstore.probes.fitting.bases.supervised import Curve
from actstore.probes.fitting.evaluation.aggregating import over_texts
from actstore.probes.fitting.evaluation.checks import Checks
from actstore.probes.fitting.evaluation.scoring import TestSet
from actstore.probes.fitting.problem import TRAIN, FitResult
from actstore.probes.settings import ProbeSettings
from actstore.results.folder import ResultsFolder
from actstore.results.saved import probe_path

_MOST_WEIGHTS_SAVED = 2_000_000


class CurveRecorder:
    """A layer has its rows once every view, fold and control task of it is in."""

    def __init__(self, curve: Curve, missing: Mapping[int, PlannedResult[Curve]], settings: ProbeSettings) -> None:
        self.curve, self.missing, self._settings = curve, missing, settings
        self._site, self._experiment = curve.site, curve.experiment
        self._keeps_details = not curve.site.each_head or settings.head_predictions
        self._arrived: dict[int, dict[tuple[int, bool, int], FitResult]] = defaultdict(dict)

    def keeps_weights(self, width: int) -> bool:
        """A linear probe's size is known before it is fitted, which saves working out weights that are not kept."""
        experiment = self._experiment
        known_size = width * len(experiment.design.data.labels.names) if experiment.probe.is_linear else 0
        return self._is_small_enough(known_size) and self._keeps_details and len(experiment.rounds) == 1

    def receive(self, outcome: FitResult, fold: int, is_control: bool, output: Output) -> None:
        arrived, folds = self._arrived[outcome.layer], range(len(self._experiment.rounds))
        if (fit := self._experiment.rounds[fold]).part_sizes:
            of_texts = partial(
                over_texts, experiment=self._experiment, fit=fit, settings=self._settings, is_control=is_control
            )
            by_size = {size: of_texts(of_size) for size, of_size in outcome.by_size.items()}
            outcome = replace(of_texts(outcome), by_size=by_size)
        arrived[outcome.view, is_control, fold] = outcome
        keys, has_control = self.missing[outcome.layer].keys, self._experiment.design.control is not None
        if len(arrived) < len(keys) * len(folds) * (2 if has_control else 1):
            return
        del self._arrived[outcome.layer]
        for view, key in enumerate(keys):
            control = [arrived[view, True, fold] for fold in folds] if has_control else []
            self._record(key, [arrived[view, False, fold] for fold in folds], control, output)

    def _record(self, key: dict[str, Any], real: list[FitResult], control: list[FitResult], output: Output) -> None:
        plan, layer = self._site.plan, key["layer"]
        curve_key = {name: value for name, value in key.items() if name != "layer"}
        about_layer = {
            "depth": layer / (plan.components[self._site.component].last_layer or 1),
            "extraction_where": plan.recipe.where,
        }
        scores, checks = [], []
        for name, test in self._tests.items():
            test_key = {**curve_key, "test": name, "layer": layer}
            scores.append({**test_key, **test.scores(real, control), **about_layer})
            checks.append({**test_key, **self._checks[name].row(real, control)})
            if self._keeps_details:
                output.tables["predictions"].append(predictions_table(test_key, test, real))
            for size in real[0].by_size:
                of_size = [outcome.by_size[size] for outcome in real]
                dimensions = of_size[0].description["dimensions"] if len(real) == 1 else ""
                row = {**test_key, "k": size, **test.scores(of_size), "dimensions": dimensions}
                output.tables["sparsity"].append(pd.DataFrame([row]))
        output.tables["checks"].append(pd.DataFrame(checks).astype({"step": "Int64"}))
        output.tables["scores"].append(pd.DataFrame(scores))
        if real[0].mixing:
            shares = pd.DataFrame([outcome.mixing for outcome in real]).mean()
            output.tables["mixing"].append(
                table_with_key(key, {"mixed_layer": list(shares.index), "weight": list(shares)})
            )
        if real[0].weights and self._is_small_enough(sum(array.size for array in real[0].weights.values())):
            description = self._description(key, scores[0]) | real[0].description
            output.files.append(SavedArrays(probe_path(key), real[0].weights, description))

    def _is_small_enough(self, size: int) -> bool:
        return self._settings.save_probes == "all" or (
            self._settings.save_probes == "auto" and size <= _MOST_WEIGHTS_SAVED
        )

    @cached_property
    def _tests(self) -> dict[str, TestSet]:
        roles = self._experiment.rounds[0].tests
        return {name: TestSet(self._experiment, role, self._settings) for name, role in roles.items()}

    @cached_property
    def _checks(self) -> dict[str, Checks]:
        return {name: Checks(test, name) for name, test in self._tests.items()}

    def _description(self, key: dict[str, Any], scores: Mapping[str, Any]) -> dict[str, Any]:
        data, fit = self._experiment.design.data, self._experiment.rounds[0]
        names = data.labels.names
        layers = list(self._site.layers_up_to(key["layer"])) if self._experiment.probe.mixes_layers else [key["layer"]]
        return {
            **key,
            "context": "document" if "sentence" in data.samples[0].examples.corpus.words else "text",
            "pairs": PAIRS in data.samples[0].examples.corpus.spans,
            "word_rules": asdict(data.word_rules) if data.word_rules else None,
            "shape": data.shape,
            "kind": data.labels.kind,
            "labels": [names[code] for code in fit.classes(data.labels.values)]
            if data.labels.kind == "class"
            else names,
            "positive": scores["positive"] if data.positive is not None else None,
            "threshold": None if np.isnan(scores["threshold"]) else scores["threshold"],
            "pool": [part.pool for part in fit.subsets[TRAIN].parts],
            "layers": layers,
            "width": self._site.width,
            **data.samples[0].filters,
            **describe_model(self._site, layers),
        }


def predictions_table(key: dict[str, Any], test: TestSet, outcomes: Sequence[FitResult]) -> pd.DataFrame:
    guesses = test.guesses(outcomes)
    spelt = test.experiment.design.data.labels.spell(guesses.predicted).remove_unused_categories()
    return table_with_key(key, {"example": test.positions, "predicted": spelt, "score": guesses.score})


def record_design(folder: ResultsFolder, run: str, design: Design, validates: np.ndarray, with_examples: bool) -> None:
    """`validates` is `(examples, folds)`."""
    data = design.data
    key, split = {"run": run, "task": data.task.name}, pd.Categorical(design.split)
    folds = repeated("", len(split))
    if len(design.folds) > 1:
        patterns, codes = np.unique(validates, axis=0, return_inverse=True)
        folds = pd.Categorical.from_codes(codes.ravel(), [",".join(map(str, np.flatnonzero(p))) for p in patterns])
    columns: dict[str, Any] = {"example": np.arange(len(split)), "split": split, "validates": validates.any(axis=1)}
    columns |= {"validates_in": folds, "group": design.resampled}
    tables = {"splits": table_with_key({**key, "seed": design.seed}, columns)}
    if with_examples:
        places = stack_tables([_places(sample) for sample in data.samples])
        columns = {"example": np.arange(len(split)), "split": split, "text": places.pop("text")}
        columns |= {"label": data.labels.spell(data.labels.values), "frequency": np.bincount(data.types)[data.types]}
        tables["examples"] = table_with_key(key, {**columns, **places})
        tables["texts"] = _texts(folder, run, data.samples)
    folder.add(**tables)


def _texts(folder: ResultsFolder, run: str, samples: Sequence[Sample]) -> pd.DataFrame:
    """List the texts that the examples are in. These rows replace the run's, so those of its other tasks are kept."""
    tables = [
        table_with_key(
            {"run": run, "corpus_identity": sample.corpus_identity},
            {"text": sample.text_numbers, "string": sample.examples.corpus.texts["text"]},
        )
        for sample in samples
    ]
    earlier = folder.read("texts", {"run": [run], "corpus_identity": [sample.corpus_identity for sample in samples]})
    texts = pd.concat([*tables, earlier] if len(earlier) else tables).drop_duplicates(["corpus_identity", "text"])
    return texts.sort_values(["corpus_identity", "text"], kind="stable")


def _places(sample: Sample) -> pd.DataFrame:
    examples, corpus = sample.examples, sample.examples.corpus
    columns = {"text": sample.texts, "corpus_identity": repeated(sample.corpus_identity, len(examples))}
    columns |= examples.offsets
    if examples.parts:
        columns["form"] = examples.forms()
    if examples.anchor is not None and "upos" in corpus.words:
        columns["upos"] = as_strings(corpus.words["upos"].array)[examples.anchor]
    return pd.DataFrame(columns)
