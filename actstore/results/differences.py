"""Loads results' saved predictions, and runs paired tests between them.

`Results.difference`, the audit and the `tied_layers` of the summary use it. The test itself is in `estimates.py`.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import parse_set
from actstore.groups import linked
from actstore.messages import ActstoreError, notify
from actstore.options import format_numbers
from actstore.results.estimates import Difference, Estimate
from actstore.results.measures import Predictions, holm_rejections
from actstore.results.summary import best_row, measure_of, was_chosen_on_test
from actstore.results.tables import KEY

# A function like `ResultsFolder.read`, which takes a table's name and the values to keep in some of its columns.
ReadTable = Callable[..., pd.DataFrame]
# The columns that tell results apart within one run, task and seed.
_RESULT_COLUMNS = ("model", "component", "head", "probe", "baseline", "test", "layer")
# The columns that identify an example in any run.
_EXAMPLE_COLUMNS = ("string", "start", "end", "start2", "end2", "label")
_PREDICTIONS_PER_READ = 2_000_000


@dataclass(frozen=True)
class ResultPredictions:
    """One result's predictions, and the test examples that they are for."""

    examples: np.ndarray  # the row in `task_examples` that each prediction is for
    predictions: Predictions
    task_examples: pd.DataFrame  # every example of the task, with the `group` that it is resampled in
    read_texts: Callable[[], pd.DataFrame]  # reads the run's `texts` table

    @property
    def groups(self) -> np.ndarray:
        """Return each test example's resampling group, numbered from 0 without gaps."""
        return pd.factorize(self.task_examples["group"].to_numpy()[self.examples])[0]

    def example_keys(self) -> pd.MultiIndex:
        """Return a key for each test example, by which the same example can be found in another run.

        A key has the example's text, character offsets and label, and a counter for examples that share all those.
        The text is given by a hash of its string, and not by its number, which is another one in a copy.
        """
        examples = self.task_examples.iloc[self.examples]
        strings = examples[["corpus_identity", "text"]].merge(self.read_texts(), how="left")["string"]
        keys = examples.assign(string=pd.util.hash_pandas_object(strings, index=False).to_numpy())
        keys = keys.reindex(columns=_EXAMPLE_COLUMNS).fillna(-1).astype({"label": str})
        copy_numbers = keys.groupby(list(_EXAMPLE_COLUMNS), observed=True).cumcount()
        return pd.MultiIndex.from_frame(keys.assign(copy=copy_numbers))


class SavedPredictions:
    """Loads predictions from a results folder, for given rows of its scores."""

    def __init__(self, read: ReadTable) -> None:
        self._read = read
        # The design whose examples were read last, and those examples.
        self._cached_examples: tuple[Any, pd.DataFrame] | None = None

    def load(self, rows: pd.DataFrame, table: str = "predictions") -> Iterator[tuple[Hashable, ResultPredictions]]:
        """Yield the index and the predictions of each row of scores. Skip rows whose predictions were not saved.

        For rows of `baselines.csv`, `table` is "baseline_predictions".
        """
        columns = [name for name in _RESULT_COLUMNS if name in rows]
        for (run, task, seed), design_rows in rows.groupby(["run", "task", "seed"], sort=False):
            design = {"run": [run], "task": [task], "seed": [int(seed)]}
            read_texts = cache(partial(self._read, "texts", design))
            # To bound the memory, the predictions of only some results are read at a time.
            block_numbers = design_rows["n_test"].cumsum() // _PREDICTIONS_PER_READ
            for _, block in design_rows.groupby(block_numbers):
                only = design | {name: block[name].unique().tolist() for name in columns}
                predictions = self._read(table, only, categorical=True)
                if not len(predictions):
                    continue
                rows_by_result = predictions.groupby(columns, observed=True).indices
                encoded = _EncodedPredictions(self._examples(design), predictions, block.iloc[0], read_texts)
                keys = block[columns].itertuples(index=False, name=None)
                for index, key in zip(block.index, keys, strict=True):
                    if key in rows_by_result:
                        yield index, encoded.take(rows_by_result[key])

    def tied_layers(self, curves: list[pd.DataFrame]) -> list[str]:
        """Return, for each curve, the layers that a paired test cannot tell from its best layer, such as "4-6".

        A curve is the rows of scores that differ only in their layer. It gets "" if its predictions were not saved.
        """
        to_test = [curve for curve in curves if len(curve) > 1]
        rows = pd.concat(to_test) if to_test else pd.DataFrame(columns=[*KEY, "n_test"])
        estimates = {}
        for index, result in self.load(rows):
            metric = measure_of(rows.loc[index])
            estimates[index] = Estimate.of(metric, result.predictions, result.groups)
        return [_layers_tied_with_best(curve, estimates) for curve in curves]

    def _examples(self, design: dict[str, list]) -> pd.DataFrame:
        """Return the examples of one run, task and seed, each with its `split` and its resampling `group`."""
        if self._cached_examples is not None and self._cached_examples[0] == design:
            return self._cached_examples[1]
        examples = self._read("examples", design, categorical=True)
        splits = self._read("splits", design)
        if "group" in splits and splits["group"].notna().all():
            groups = splits["group"].to_numpy(np.int64)
        else:  # format 1 recorded no groups, so each distinct text is one
            texts = self._read("texts", design)
            strings = examples[["corpus_identity", "text"]].merge(texts, how="left")["string"]
            groups = pd.factorize(strings)[0]
        examples = examples.assign(group=groups, split=splits["split"].to_numpy())
        self._cached_examples = (design, examples)
        return examples


def paired_difference(
    first: ResultPredictions, second: ResultPredictions, metric: str, *, quietly: bool = False
) -> Difference:
    """Test the first result's metric minus the second's, on the test examples that both have.

    Unless `quietly`, tell the user if that leaves some examples out.
    """
    if first.task_examples is second.task_examples:
        _, first_rows, second_rows = np.intersect1d(first.examples, second.examples, return_indices=True)
    else:
        matches = second.example_keys().get_indexer(first.example_keys())  # -1 where the second has no such example
        first_rows = np.flatnonzero(matches >= 0)
        second_rows = matches[matches >= 0]
    n_shared = len(first_rows)
    if not n_shared:
        raise ActstoreError("These results share no test example. Compare them on the same task, test set and seed.")
    n_examples = max(len(first.examples), len(second.examples))
    if n_shared < n_examples and not quietly:
        notify(f"The results are compared on the {n_shared:,} test examples that they share, of {n_examples:,}.")

    # Examples that either result groups together stay together.
    groups = linked(first.groups[first_rows], second.groups[second_rows])
    first_score = Estimate.of(metric, first.predictions.take(first_rows), groups)
    second_score = Estimate.of(metric, second.predictions.take(second_rows), groups)
    difference = first_score.less(second_score)
    if np.isnan(difference.p) and not quietly:
        notify("The shared test examples, or those of their rarest class, are in too few texts or groups for a test.")
    return difference


def _layers_tied_with_best(curve: pd.DataFrame, estimates: dict[Hashable, Estimate]) -> str:
    """List the best layer, and those that do not differ from it significantly after Holm's correction.

    `estimates` are keyed by the index of the curve's rows. Return "" if one that is needed is missing.
    """
    best = best_row(curve)
    others = curve.drop(index=best.name)
    if len(others) and not all(index in estimates for index in curve.index):
        return ""
    p_values = np.array([estimates[best.name].less(estimates[index]).p for index in others.index])
    if was_chosen_on_test(best):
        p_values = p_values * len(curve) / 2  # any two layers might then have been compared
    tied = others["layer"][~holm_rejections(p_values)]
    return format_numbers([best["layer"], *tied])


class _EncodedPredictions:
    """Rows of a `predictions` table, with their labels turned from text into the arrays that `measure` takes."""

    def __init__(
        self,
        examples: pd.DataFrame,
        predictions: pd.DataFrame,
        scores_row: pd.Series,
        read_texts: Callable[[], pd.DataFrame],
    ) -> None:
        """Encode the labels. `scores_row` is any one result's scores, and shows what kind of labels the task has."""
        self._examples = examples
        self._read_texts = read_texts
        self._folds = pd.factorize(examples["split"])[0] if scores_row["test"] == "folds" else None
        self._positive: int | None = None
        # These two, and `_predicted`, have a value for each prediction. `_truth` has one for each example.
        self._example_numbers = predictions["example"].to_numpy()
        self._score = predictions["score"].to_numpy(float)

        labels = examples["label"].array.remove_unused_categories()
        is_regression = pd.isna(scores_row["accuracy"])
        if is_regression:
            self._truth = labels.categories.astype(float).to_numpy()[labels.codes]
            self._predicted = self._score
            return

        predicted = predictions["predicted"].array.remove_unused_categories()
        names = labels.categories.union(predicted.categories)
        encodings = np.arange(len(names))
        is_multilabel = pd.notna(scores_row["micro_f1"])
        if is_multilabel:
            encodings = _indicator_matrix(names)
        elif scores_row["positive"]:
            self._positive = int(names.get_loc(scores_row["positive"]))
        self._truth = encodings[labels.set_categories(names).codes]
        self._predicted = encodings[predicted.set_categories(names).codes]

    def take(self, rows: np.ndarray) -> ResultPredictions:
        """Return the predictions in these rows of the table, which are one result's."""
        examples = self._example_numbers[rows]
        folds = None if self._folds is None else self._folds[examples]
        predictions = Predictions(
            self._truth[examples], self._predicted[rows], self._score[rows], self._positive, folds
        )
        return ResultPredictions(examples, predictions, self._examples, self._read_texts)


def _indicator_matrix(labels: pd.Index) -> np.ndarray:
    """Turn labels that are sets, written as JSON lists, into `(labels, properties)` booleans."""
    sets = [parse_set(label) or () for label in labels]
    properties = sorted({member for members in sets for member in members})
    rows = []
    for members in sets:
        rows.append([name in members for name in properties])
    return np.array(rows)
