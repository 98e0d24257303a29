"""Texts and groups that a probe has seen before it is tested on them."""

from typing import NamedTuple

import numpy as np

from actstore.probes.data.design import Design


class Leak(NamedTuple):
    distinct: int
    share: float  # of the test examples


def find_leaks(design: Design, test: str) -> dict[str, Leak]:
    """Of `texts` and of `groups`, in train or validation and also in this test set, whichever store has it."""
    data, leaks = design.data, {}
    for what, numbers in (("texts", data.text_strings), ("groups", data.group_values)):
        shared = []
        for fold in design.folds:
            tested = numbers[fold.tests[test]]
            shared.append(tested[(tested >= 0) & np.isin(tested, numbers[fold.train | fold.validation])])
        size = sum(np.count_nonzero(fold.tests[test]) for fold in design.folds)
        leaks[what] = Leak(len(np.unique(np.concatenate(shared))), sum(map(len, shared)) / max(size, 1))
    return leaks
