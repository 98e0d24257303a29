"""Paired tests between results, from their saved predictions."""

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
from actstore.results.measures import Difference, Measurement, Predictions, holm_rejections, measure
from actstore.results.summary import best_row, measure_of
from actstore.results.tables import KEY

Read = Callable[..., pd.DataFrame]  # as `ResultsFolder.read`
_WHICH = ("model", "component", "head", "probe", "baseline", "test", "layer")
_PLACE = ("string", "text", "start", "end", "start2", "end2", "label")
_ROWS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Tested:
    """One result's test examples."""

    examples: np.ndarray  # their rows in `of_task`
    guesses: Predictions
    of_task: pd.DataFrame  # every example, with its `group`
    read_texts: Callable[[], pd.DataFrame]

    @property
    def groups(self) -> np.ndarray:
        return pd.factorize(self.of_task["group"].to_numpy()[self.examples])[0]

    def places(self) -> pd.MultiIndex:
        """Tell an example in any run by where it is, its label, and which of several such it is.

        A text is known by its number and its string, which stay the same as its store grows.
        """
        examples = self.of_task.iloc[self.examples]
        strings = examples[["corpus_identity", "text"]].merge(self.read_texts(), how="left")["string"]
        table = examples.assign(string=pd.util.hash_pandas_object(strings, index=False).to_numpy())
        table = table.reindex(columns=_PLACE).fillna(-1).astype({"label": str})
        return pd.MultiIndex.from_frame(table.assign(copy=table.groupby(list(_PLACE), observed=True).cumcount()))


class SavedPredictions:
    def __init__(self, read: Read) -> None:
        self._read = read
        self._last_task: tuple[Any, pd.DataFrame] | None = None

    def tested(self, rows: pd.DataFrame, table: str = "predictions") -> Iterator[tuple[Hashable, Tested]]:
        """By the index of each of these rows of scores or baselines whose predictions were kept."""
        which = [name for name in _WHICH if name in rows]
        for (run, task, seed), of_design in rows.groupby(["run", "task", "seed"], sort=False):
            design = {"run": [run], "task": [task], "seed": [int(seed)]}
            read_texts = cache(partial(self._read, "texts", design))
            for _, some in of_design.groupby(of_design["n_test"].cumsum() // _ROWS_AT_ONCE):
                only = design | {name: some[name].unique().tolist() for name in which}
                if not len(predictions := self._read(table, only, categorical=True)):
                    continue
                places = predictions.groupby(which, observed=True).indices
                decoder = _Decoder(self._examples(design), predictions, some.iloc[0], read_texts)
                for index, key in zip(some.index, some[which].itertuples(index=False, name=None), strict=True):
                    if key in places:
                        yield index, decoder.tested(places[key])

    def tied_layers(self, curves: list[pd.DataFrame]) -> list[str]:
        """Of each curve, the layers that a paired test does not tell from the best. Empty without predictions."""
        tested = [curve for curve in curves if len(curve) > 1]
        rows = pd.concat(tested) if tested else pd.DataFrame(columns=[*KEY, "n_test"])
        measured = {
            index: measure(measure_of(rows.loc[index]), found.guesses).by_group(found.groups)
            for index, found in self.tested(rows)
        }
        return [_tied(curve, measured) for curve in curves]

    def _examples(self, design: dict[str, list]) -> pd.DataFrame:
        if self._last_task is None or self._last_task[0] != design:
            examples, splits = self._read("examples", design, categorical=True), self._read("splits", design)
            if "group" in splits and splits["group"].notna().all():
                groups = splits["group"].to_numpy(np.int64)
            else:  # as in format 1
                texts = self._read("texts", design)
                groups = pd.factorize(examples[["corpus_identity", "text"]].merge(texts, how="left")["string"])[0]
            self._last_task = design, examples.assign(group=groups, split=splits["split"].to_numpy())
        return self._last_task[1]


def difference(first: Tested, second: Tested, name: str, *, quietly: bool = False) -> Difference:
    """On the examples that both have."""
    if first.of_task is second.of_task:
        _, ours, theirs = np.intersect1d(first.examples, second.examples, return_indices=True)
    else:
        theirs = second.places().get_indexer(first.places())
        ours, theirs = np.flatnonzero(theirs >= 0), theirs[theirs >= 0]
    if not len(ours):
        raise ActstoreError("These results share no test example. Compare them on the same task, test set and seed.")
    if len(ours) < (most := max(len(first.examples), len(second.examples))) and not quietly:
        notify(f"The results are compared on the {len(ours):,} test examples that they share, of {most:,}.")
    groups = linked(first.groups[ours], second.groups[theirs])
    one, other = measure(name, first.guesses.take(ours)), measure(name, second.guesses.take(theirs))
    return one.by_group(groups).less(other.by_group(groups))


def _tied(curve: pd.DataFrame, measured: dict[Hashable, Measurement]) -> str:
    best = best_row(curve)
    others = curve.drop(index=best.name)
    if len(others) and not all(index in measured for index in curve.index):
        return ""
    p_values = np.array([measured[best.name].less(measured[index]).p for index in others.index])
    return format_numbers([best["layer"], *others["layer"][~holm_rejections(p_values)]])


class _Decoder:
    """From labels as they are spelt in the tables to numbers."""

    def __init__(
        self, examples: pd.DataFrame, predictions: pd.DataFrame, row: pd.Series, read_texts: Callable[[], pd.DataFrame]
    ) -> None:
        self._read_texts = read_texts
        self._examples, self._tested = examples, predictions["example"].to_numpy()
        self._score, self._positive = predictions["score"].to_numpy(float), None
        labels, guessed = examples["label"].array.remove_unused_categories(), predictions["predicted"].array
        self._folds = pd.factorize(examples["split"])[0] if row["test"] == "folds" else None
        if pd.isna(row["accuracy"]):
            self._truth, self._predicted = labels.categories.astype(float).to_numpy()[labels.codes], self._score
            return
        guessed = guessed.remove_unused_categories()
        names = labels.categories.union(guessed.categories)
        values = np.arange(len(names))
        if pd.notna(row["micro_f1"]):
            sets = [parse_set(name) or () for name in names]
            properties = sorted({member for members in sets for member in members})
            values = np.array([[name in members for name in properties] for members in sets])
        elif row["positive"]:
            self._positive = int(names.get_loc(row["positive"]))
        self._truth, self._predicted = (values[spelt.set_categories(names).codes] for spelt in (labels, guessed))

    def tested(self, rows: np.ndarray) -> Tested:
        examples = self._tested[rows]
        folds = None if self._folds is None else self._folds[examples]
        guesses = Predictions(self._truth[examples], self._predicted[rows], self._score[rows], self._positive, folds)
        return Tested(examples, guesses, self._examples, self._read_texts)
