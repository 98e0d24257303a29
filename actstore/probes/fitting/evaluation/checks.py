"""What the audit needs to know of a result, and can learn only while its examples and its control are at hand."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from actstore.probes.data.leaks import find_leaks
from actstore.probes.fitting.evaluation.scoring import TestSet
from actstore.probes.fitting.evaluation.shortcuts import cells_by_word, group_by_length
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult
from actstore.results.audit import FEWEST_IN_TEST, FEWEST_IN_TRAIN
from actstore.results.measures import Measurement

_CLASSES_NAMED = 3
_SURELY = 0.001  # the p below which a cue counts as telling anything


class Checks:
    """For one test set."""

    def __init__(self, test: TestSet, name: str) -> None:
        self._test, self._name, self._data = test, name, test.experiment.design.data
        self._trains = [fit.positions[TRAIN] for fit in test.experiment.rounds]

    def row(self, real: Sequence[FitResult], control: Sequence[FitResult]) -> dict[str, Any]:
        """Each rival's score, and the p with which the probe beats it."""
        test, row = self._test, dict(self._of_examples)
        ours, rivals = test.measured(test.guesses(real)), dict(self._cues)
        if control:
            rivals["control"] = test.measured(test.guesses(control, of_control=True))
        for name in ("control", "word", "length"):
            rival = rivals.get(name)
            row[name], row[f"p_{name}"] = (rival.value, ours.less(rival).p_if_better) if rival else (np.nan, np.nan)
        return row

    @cached_property
    def _by_word(self) -> list[tuple[np.ndarray, list[str]]]:
        return [cells_by_word(self._data, train) for train in self._trains]

    @cached_property
    def _cues(self) -> dict[str, Measurement]:
        """Those that do better than chance. A word's length says no more than its form."""
        cells = {"word": [cells for cells, _ in self._by_word]}
        if self._data.shape != "word":
            cells["length"] = [group_by_length(self._data, train) for train in self._trains]
        cues = {name: self._test.measured(self._test.guessed_by(of_folds)) for name, of_folds in cells.items()}
        return {name: cue for name, cue in cues.items() if cue.less(self._test.chance).p_if_better < _SURELY}

    @cached_property
    def _of_examples(self) -> dict[str, Any]:
        row: dict[str, Any] = {"chance": self._test.chance.value, "group_by": self._data.group_by or ""}
        for what, leak in find_leaks(self._test.experiment.design, self._name).items():
            row |= {f"shared_{what}": leak.distinct, f"share_in_shared_{what}": leak.share}
        row["n_validation"] = sum(len(fit.positions.get(VALIDATION, ())) for fit in self._test.experiment.rounds)
        small = self._small_classes()
        row |= {"small_classes": len(small), "smallest_classes": _quoted(small)}
        return row | {"words": _quoted(self._by_word[0][1])}

    def _small_classes(self) -> list[str]:
        labels = self._data.labels
        if labels.kind == "number":
            return []

        def sizes(examples: np.ndarray) -> np.ndarray:
            values = labels.values[examples]
            return values.sum(axis=0) if labels.kind == "set" else np.bincount(values, minlength=len(labels.names))

        in_train, in_test = np.min([sizes(train) for train in self._trains], axis=0), sizes(self._test.positions)
        is_small = ((in_train < FEWEST_IN_TRAIN) | (in_test < FEWEST_IN_TEST)) & (in_train + in_test > 0)
        return [labels.names[index] for index in np.argsort(in_train + in_test, kind="stable") if is_small[index]]


def _quoted(names: list[str]) -> str:
    return ", ".join([repr(name[:40]) for name in names[:_CLASSES_NAMED]] + ["…"] * (len(names) > _CLASSES_NAMED))
