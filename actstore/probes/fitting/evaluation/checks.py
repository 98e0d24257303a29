"""Makes a result's row of the `checks` table, which the audit reads.

These facts can be learnt only while the result's examples and its control task's predictions are at hand.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from actstore.probes.data.leaks import find_leaks
from actstore.probes.fitting.evaluation.scoring import TestSet
from actstore.probes.fitting.evaluation.shortcuts import group_by_length, group_by_word
from actstore.probes.fitting.problem import VALIDATION, FitResult
from actstore.results.audit import FEWEST_IN_TEST, FEWEST_IN_TRAIN
from actstore.results.estimates import Estimate

_MAX_NAMES_QUOTED = 3
_SHORTCUT_SIGNIFICANCE = 0.001  # the p-value below which a shortcut feature counts as better than chance


class Checks:
    """The audit's checks of one test set. What does not depend on the layer is computed once."""

    def __init__(self, test: TestSet, test_name: str) -> None:
        self._test = test
        self._test_name = test_name
        self._data = test.experiment.design.data
        self._train_by_fold = [fold.fitted_on for fold in test.experiment.rounds]

    def row(self, real: Sequence[FitResult], control: Sequence[FitResult]) -> dict[str, Any]:
        """Return one layer's row, from each fold's result for the task and for its control task.

        It has the facts about the examples, each baseline's score, and the p-value with which the probe beats that
        baseline. Both are NaN for a baseline that does not apply.
        """
        test = self._test
        predictions = test.predictions(real)
        row = {"chance": test.chance_level(predictions), **self._example_columns}
        probe_score = test.estimate(predictions)
        baselines = dict(self._shortcut_baselines)
        if control:
            baselines["control"] = test.estimate(test.predictions(control, of_control=True))
        for name in ("control", "word", "length"):
            if name in baselines:
                row[name] = baselines[name].value
                row[f"p_{name}"] = probe_score.less(baselines[name]).p_if_better
            else:
                row[name] = np.nan
                row[f"p_{name}"] = np.nan
        return row

    @cached_property
    def _word_groupings(self) -> list[tuple[np.ndarray, list[str]]]:
        """Return, for each fold, every example's group by word, and the words that define the groups."""
        return [group_by_word(self._data, train) for train in self._train_by_fold]

    @cached_property
    def _shortcut_baselines(self) -> dict[str, Estimate]:
        """Score the baselines that see only a word or the length, and return those that beat chance."""
        test = self._test
        groupings = {"word": [groups for groups, _ in self._word_groupings]}
        if self._data.shape != "word":  # a word's length says no more than its form does
            groupings["length"] = [group_by_length(self._data, train) for train in self._train_by_fold]
        baselines = {}
        for name, groups_by_fold in groupings.items():
            predictions = test.group_majority_predictions(groups_by_fold)
            score = test.estimate(predictions)
            if test.against_chance(score, predictions).p < _SHORTCUT_SIGNIFICANCE:
                baselines[name] = score
        return baselines

    @cached_property
    def _example_columns(self) -> dict[str, Any]:
        """Return the columns that are the same at every layer: leaks, small classes and predictive words."""
        experiment = self._test.experiment
        row: dict[str, Any] = {"group_by": self._data.group_by or ""}
        for what, leak in find_leaks(experiment.design, self._test_name).items():
            row[f"shared_{what}"] = leak.distinct
            row[f"share_in_shared_{what}"] = leak.share
        row["n_validation"] = sum(len(fold.positions.get(VALIDATION, ())) for fold in experiment.rounds)
        small_classes = self._small_classes()
        row["small_classes"] = len(small_classes)
        row["smallest_classes"] = _quote_first_few(small_classes)
        _, words_of_first_fold = self._word_groupings[0]
        row["words"] = _quote_first_few(words_of_first_fold)
        return row

    def _small_classes(self) -> list[str]:
        """Return the names of the classes with too few examples in some fold's train or in test, smallest first."""
        labels = self._data.labels
        if labels.kind == "number":
            return []

        def class_sizes(examples: np.ndarray) -> np.ndarray:
            values = labels.values[examples]
            return values.sum(axis=0) if labels.kind == "set" else np.bincount(values, minlength=len(labels.names))

        in_train = np.min([class_sizes(train) for train in self._train_by_fold], axis=0)
        in_test = class_sizes(self._test.positions)
        total = in_train + in_test
        is_small = ((in_train < FEWEST_IN_TRAIN) | (in_test < FEWEST_IN_TEST)) & (total > 0)
        return [labels.names[index] for index in np.argsort(total, kind="stable") if is_small[index]]


def _quote_first_few(names: list[str]) -> str:
    quoted = [repr(name[:40]) for name in names[:_MAX_NAMES_QUOTED]]
    if len(names) > _MAX_NAMES_QUOTED:
        quoted.append("…")
    return ", ".join(quoted)
