"""Turns fitted probes into the tables and saved probes of the results folder, as their jobs finish.

Below, a `key` is the columns that identify a result's rows, such as its run, model, task, probe and layer.
"""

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
from actstore.probes.fitting.evaluation.aggregating import aggregate_fit_result
from actstore.probes.fitting.evaluation.checks import Checks
from actstore.probes.fitting.evaluation.scoring import TestSet
from actstore.probes.fitting.problem import TRAIN, FitResult
from actstore.probes.settings import ProbeSettings
from actstore.results.folder import ResultsFolder
from actstore.results.saved import probe_path
from actstore.tasks.labels import type_of_labels

_MAX_WEIGHTS_SAVED = 2_000_000  # with `--save-probes auto`


class CurveRecorder:
    """Collects the fits of one experiment at one site, and records a layer once all of its fits have arrived.

    A layer has a fit for each view and fold, and as many again for the control task.
    """

    def __init__(self, curve: Curve, missing: Mapping[int, PlannedResult[Curve]], settings: ProbeSettings) -> None:
        self.curve = curve
        self.missing = missing  # the results to compute, by layer
        self._settings = settings
        self._site = curve.site
        self._experiment = curve.experiment
        self._keeps_predictions = not curve.site.each_head or settings.head_predictions
        # By layer, and then by view, whether it is of the control task, and fold.
        self._arrived: dict[int, dict[tuple[int, bool, int], FitResult]] = defaultdict(dict)

    def keeps_weights(self, width: int) -> bool:
        """Tell whether jobs should return the weights of probes on `width` features, so that they can be saved.

        A linear probe's size is known before it is fitted, which saves working out weights that would not be kept.
        """
        experiment = self._experiment
        known_size = width * len(experiment.design.data.labels.names) if experiment.probe.is_linear else 0
        return self._may_save(known_size) and self._keeps_predictions and len(experiment.rounds) == 1

    def receive(self, result: FitResult, fold: int, is_control: bool, output: Output) -> None:
        """Take one fit. If it is the last of its layer, add that layer's rows and saved probes to `output`."""
        if self._experiment.rounds[fold].part_sizes:
            result = self._aggregate_over_texts(result, fold, is_control)
        arrived = self._arrived[result.layer]
        arrived[result.view, is_control, fold] = result

        keys_by_view = self.missing[result.layer].keys
        folds = range(len(self._experiment.rounds))
        has_control = self._experiment.design.control is not None
        n_targets = 2 if has_control else 1
        if len(arrived) < len(keys_by_view) * len(folds) * n_targets:
            return
        del self._arrived[result.layer]
        for view, key in enumerate(keys_by_view):
            real = [arrived[view, False, index] for index in folds]
            control = [arrived[view, True, index] for index in folds] if has_control else []
            self._record(key, real, control, output)

    def _aggregate_over_texts(self, result: FitResult, fold: int, is_control: bool) -> FitResult:
        """Replace predictions for subwords or words by those for their texts, also in each size of a sparse probe."""
        aggregate = partial(
            aggregate_fit_result,
            experiment=self._experiment,
            fold=self._experiment.rounds[fold],
            settings=self._settings,
            is_control=is_control,
        )
        by_size = {size: aggregate(sized) for size, sized in result.by_size.items()}
        return replace(aggregate(result), by_size=by_size)

    def _record(self, key: dict[str, Any], real: list[FitResult], control: list[FitResult], output: Output) -> None:
        """Add to `output` everything about one view of one layer, from each fold's fit of the task and its control."""
        plan = self._site.plan
        layer = key["layer"]
        curve_key = {name: value for name, value in key.items() if name != "layer"}
        last_layer = plan.components[self._site.component].last_layer
        layer_columns = {"depth": layer / (last_layer or 1), "extraction_where": plan.recipe.where}
        scores = []
        checks = []
        for name, test in self._tests.items():
            test_key = {**curve_key, "test": name, "layer": layer}
            scores.append({**test_key, **test.scores(real, control), **layer_columns})
            checks.append({**test_key, **self._checks[name].row(real, control)})
            if self._keeps_predictions:
                output.tables["predictions"].append(predictions_table(test_key, test, real))
            for size in real[0].by_size:
                output.tables["sparsity"].append(_sparsity_table(test_key, test, real, size))
        output.tables["checks"].append(pd.DataFrame(checks).astype({"step": "Int64"}))
        output.tables["scores"].append(pd.DataFrame(scores))
        if real[0].mixing:
            mean_weights = pd.DataFrame([result.mixing for result in real]).mean()
            columns = {"mixed_layer": list(mean_weights.index), "weight": list(mean_weights)}
            output.tables["mixing"].append(table_with_key(key, columns))
        weights = real[0].weights
        if weights and self._may_save(sum(array.size for array in weights.values())):
            description = self._describe_probe(key, scores[0]) | real[0].description
            output.files.append(SavedArrays(probe_path(key), weights, description))

    def _may_save(self, n_weights: int) -> bool:
        """Tell whether `--save-probes` allows a probe of this size to be saved."""
        if self._settings.save_probes == "auto":
            return n_weights <= _MAX_WEIGHTS_SAVED
        return self._settings.save_probes == "all"

    @cached_property
    def _tests(self) -> dict[str, TestSet]:
        """Return the experiment's test sets, by name."""
        roles = self._experiment.rounds[0].tests
        return {name: TestSet(self._experiment, role, self._settings) for name, role in roles.items()}

    @cached_property
    def _checks(self) -> dict[str, Checks]:
        """Return the audit's checks for each test set, by name."""
        return {name: Checks(test, name) for name, test in self._tests.items()}

    def _describe_probe(self, key: dict[str, Any], scores: Mapping[str, Any]) -> dict[str, Any]:
        """Return the JSON of a saved probe, which `ProbeRecord` reads. `scores` is its row for the first test set."""
        data = self._experiment.design.data
        fold = self._experiment.rounds[0]
        corpus = data.samples[0].examples.corpus
        label_names = data.labels.names
        if data.labels.kind == "class":
            label_names = [label_names[label] for label in fold.classes(data.labels.values)]
        layers = list(self._site.layers_up_to(key["layer"])) if self._experiment.probe.mixes_layers else [key["layer"]]
        return {
            **key,
            "context": "document" if "sentence" in corpus.words else "text",
            "pairs": PAIRS in corpus.spans,
            "word_rules": asdict(data.word_rules) if data.word_rules else None,
            "shape": data.shape,
            "kind": data.labels.kind,
            "labels": label_names,
            "label_type": type_of_labels(data.samples[0].examples.labels),
            "positive": scores["positive"] if data.positive is not None else None,
            "threshold": None if np.isnan(scores["threshold"]) else scores["threshold"],
            "pool": [part.pool for part in fold.subsets[TRAIN].parts],
            "layers": layers,
            "width": self._site.width,
            **data.samples[0].filters,
            **describe_model(self._site, layers),
        }


def predictions_table(key: dict[str, Any], test: TestSet, results: Sequence[FitResult]) -> pd.DataFrame:
    """Return a row for each test example, with its predicted label and its score, from each fold's result."""
    predictions = test.predictions(results)
    predicted_names = test.experiment.design.data.labels.spell(predictions.predicted).remove_unused_categories()
    return table_with_key(key, {"example": test.positions, "predicted": predicted_names, "score": predictions.score})


def record_design(
    folder: ResultsFolder,
    run: str,
    design: Design,
    validates: np.ndarray,
    with_examples: bool,
    unmerged: Sequence[Sample] = (),
) -> None:
    """Write a design's rows of the `splits` table and, if `with_examples`, of the `examples` and `texts` tables.

    `validates` is an `(examples, folds)` mask of the examples that validate in each fold. `unmerged` are the
    samples whose texts have been written for this run since the last merge. The folder cannot show those yet.
    """
    data = design.data
    key = {"run": run, "task": data.task.name}
    split = pd.Categorical(design.split)
    examples = np.arange(len(split))
    split_columns = {
        "example": examples,
        "split": split,
        "validates": validates.any(axis=1),
        "validates_in": _name_validating_folds(validates) if len(design.folds) > 1 else repeated("", len(split)),
        "group": design.resampled,
    }
    tables = {"splits": table_with_key({**key, "seed": design.seed}, split_columns)}
    if with_examples:
        locations = stack_tables([_locate_examples(sample) for sample in data.samples])
        texts = locations.pop("text")
        example_columns = {
            "example": examples,
            "split": split,
            "text": texts,
            "label": data.labels.spell(data.labels.values),
            "frequency": np.bincount(data.types)[data.types],
            **locations,
        }
        tables["examples"] = table_with_key(key, example_columns)
        tables["texts"] = _texts_table(folder, run, [*data.samples, *unmerged])
    folder.add(**tables)


def _sparsity_table(key: dict[str, Any], test: TestSet, results: Sequence[FitResult], size: int) -> pd.DataFrame:
    """Return one row with the scores of a sparse probe on `size` dimensions. It lists them if there is one fold."""
    sized = [result.by_size[size] for result in results]
    dimensions = sized[0].description["dimensions"] if len(sized) == 1 else ""
    return pd.DataFrame([{**key, "k": size, **test.scores(sized), "dimensions": dimensions}])


def _name_validating_folds(validates: np.ndarray) -> pd.Categorical:
    """Turn each row of an `(examples, folds)` mask into the list of its folds, such as `0,3`."""
    patterns, codes = np.unique(validates, axis=0, return_inverse=True)
    names = [",".join(map(str, np.flatnonzero(pattern))) for pattern in patterns]
    return pd.Categorical.from_codes(codes.ravel(), names)


def _texts_table(folder: ResultsFolder, run: str, samples: Sequence[Sample]) -> pd.DataFrame:
    """List the texts that the examples are in. These rows replace the run's, so those of its other tasks are kept."""
    tables = []
    for sample in samples:
        key = {"run": run, "corpus_identity": sample.corpus_identity}
        columns = {"text": sample.text_numbers, "string": sample.examples.corpus.texts["text"]}
        tables.append(table_with_key(key, columns))
    earlier = folder.read("texts", {"run": [run], "corpus_identity": [sample.corpus_identity for sample in samples]})
    if len(earlier):
        tables.append(earlier)
    texts = pd.concat(tables).drop_duplicates(["corpus_identity", "text"])
    return texts.sort_values(["corpus_identity", "text"], kind="stable")


def _locate_examples(sample: Sample) -> pd.DataFrame:
    """Return each example's corpus, text and character offsets, with its form and part of speech if it has them."""
    examples = sample.examples
    columns = {"text": sample.texts, "corpus_identity": repeated(sample.corpus_identity, len(examples))}
    columns |= examples.offsets
    if examples.parts:
        columns["form"] = examples.forms()
    if examples.anchor is not None and "upos" in examples.corpus.words:
        columns["upos"] = as_strings(examples.corpus.words["upos"].array)[examples.anchor]
    return pd.DataFrame(columns)
