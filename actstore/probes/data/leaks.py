"""Finds the texts and groups of a test set that a probe has already seen in training or validation."""

from typing import NamedTuple

import numpy as np

from actstore.probes.data.design import Design


class Leak(NamedTuple):
    """How much of a test set was seen before."""

    distinct: int  # how many different texts or groups
    share: float  # the fraction of test examples that belong to them


def find_leaks(design: Design, test: str) -> dict[str, Leak]:
    """Measure, under the keys `texts` and `groups`, what the test set `test` shares with train or validation."""
    return {
        "texts": _leak(design, test, design.data.text_strings),
        "groups": _leak(design, test, design.data.group_values),
    }


def _leak(design: Design, test: str, numbers: np.ndarray) -> Leak:
    """Measure one kind of leak over all folds. `numbers` identify each example's text or group, with -1 for none."""
    leaked_by_fold = []
    n_tested = 0
    for fold in design.folds:
        tested = numbers[fold.tests[test]]
        seen = numbers[fold.train | fold.validation]
        leaked_by_fold.append(tested[(tested >= 0) & np.isin(tested, seen)])
        n_tested += len(tested)
    leaked = np.concatenate(leaked_by_fold)
    return Leak(len(np.unique(leaked)), len(leaked) / max(n_tested, 1))
