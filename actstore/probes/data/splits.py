"""Which examples train, validate and test."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, notify
from actstore.probes.settings import ProbeSettings
from actstore.tasks.labels import Labels

# Dealt out in turn, so that any stretch of examples is split as near to 70/10/20 as it can be.
_SEVENTY_TEN_TWENTY = ["train", "train", "test", "train", "train", "dev", "train", "test", "train", "train"]
_CARVE_ONE_IN = 8
_NUMBER_STRATA = 10


@dataclass(frozen=True)
class Fold:
    """Masks over the examples."""

    train: np.ndarray
    validation: np.ndarray
    spare: np.ndarray  # the part of train that validates where something must be chosen and nothing else is free
    tests: dict[str, np.ndarray]


@dataclass(frozen=True)
class Splits:
    names: np.ndarray
    folds: list[Fold]


def split_examples(
    given: pd.Categorical,
    groups: np.ndarray,
    additions: np.ndarray,
    labels: Labels,
    settings: ProbeSettings,
    seed: int,
    tests: Collection[str],
    reserved: Collection[str],
) -> Splits:
    """`groups` are never parted. `tests` and `reserved` are given splits that must not train or validate.

    `additions` number the extraction or append that brought each example. No later one changes what it drew.
    """
    names, strata = np.asarray(given, object), _strata_by_addition(labels, groups, additions)

    def deal(among: np.ndarray | slice, purpose: str) -> np.ndarray:
        return _deal_by_addition(groups[among], strata[among], additions[among], seed, purpose)

    by = f"by {settings.group_by or ('example' if settings.split_by == 'example' else 'text')}"

    def fold(train: np.ndarray, validation: np.ndarray, test_sets: dict[str, np.ndarray]) -> Fold:
        spare = np.zeros(len(names), bool)
        spare[train] = deal(train, "carve") % _CARVE_ONE_IN == 1
        return Fold(train, validation, spare, test_sets)

    if settings.folds:
        numbers = deal(slice(None), "folds") % settings.folds
        if numbers.max() + 1 < settings.folds:
            raise ActstoreError(f"There are too few examples or groups for --folds {settings.folds}.")
        notify(f"Splits: {settings.folds} folds drawn {by} over all examples.")
        folds = [fold(numbers != n, numbers < 0, {"folds": numbers == n}) for n in range(settings.folds)]
        return Splits(np.array([f"fold{n}" for n in range(settings.folds)], object)[numbers], folds)

    present, held_out = set(given.unique()), {*tests, *reserved}
    trains = next((name for name in ("train", "dev") if name in present - held_out), None)
    test_names = [name for name in dict.fromkeys(["test", *tests]) if name in present - set(reserved)]
    if settings.split_by in (None, "given") and trains and test_names:
        validates = "dev" if trains == "train" and "dev" in present - held_out else None
        roles = f"{trains} trains, dev validates" if validates else f"{trains} trains"
        notify(f"Splits as given: {roles}, testing on {' and '.join(test_names)}.")
        if unused := np.count_nonzero(~given.isin([trains, validates, *test_names, *reserved])):
            notify(f"{unused:,} examples are in none of those splits and are not used. --test adds a split by name.")
        return Splits(names, [fold(names == trains, names == validates, {name: names == name for name in test_names})])
    if settings.split_by == "given":
        found = ", ".join(sorted(present - {""})) or "none"
        raise ActstoreError(
            f"--split-by given needs a train or dev split and a test split. These examples have: {found}."
        )

    free = ~given.isin(held_out)
    if held_out & set(_SEVENTY_TEN_TWENTY):
        raise ActstoreError("train, dev and test are being drawn anew, so --test and --calibrate cannot name them.")
    names[free] = np.take(np.array(_SEVENTY_TEN_TWENTY, object), deal(free, "split"), mode="wrap")
    cause = "" if settings.split_by else ", since the data has no train and test pair"
    notify(f"Splits drawn 70/10/20 {by}{cause}.")
    sizes = np.array([np.count_nonzero(names == name) for name in ("train", "dev", "test")])
    if np.abs(sizes / max(sizes.sum(), 1) - (0.7, 0.1, 0.2)).max() > 0.08:
        notify(f"Those differ in size, so the splits have {' / '.join(f'{size:,}' for size in sizes)} examples.")
    return Splits(names, [fold(names == "train", names == "dev", {name: names == name for name in ["test", *tests]})])


def random_for(seed: int, purpose: str) -> np.random.Generator:
    """Independent streams, so that one setting does not change what another draws."""
    return np.random.default_rng([seed, *purpose.encode()])


def _strata_by_addition(labels: Labels, groups: np.ndarray, additions: np.ndarray) -> np.ndarray:
    strata = np.zeros(len(groups), np.int64)
    for addition in np.unique(additions):
        here = additions == addition
        strata[here] = _strata(replace(labels, values=labels.values[here]), groups[here])
        if labels.kind == "class" and additions.any():  # without the classes that only other additions have
            strata[here] = np.unique(strata[here], return_inverse=True)[1]
    return strata


def _deal_by_addition(
    groups: np.ndarray, strata: np.ndarray, additions: np.ndarray, seed: int, purpose: str
) -> np.ndarray:
    """Each addition's new groups are dealt after those of the one before."""
    place_of_group, dealt = np.full(groups.max(initial=0) + 1, -1), 0
    for addition in np.unique(additions):
        new = (additions == addition) & (place_of_group[groups] < 0)
        places = _deal(groups[new], strata[new], seed, f"{purpose} {addition}" if addition else purpose)
        place_of_group[groups[new]] = dealt + places
        dealt += places.max(initial=-1) + 1
    return place_of_group[groups]


def _strata(labels: Labels, groups: np.ndarray) -> np.ndarray:
    """Each example's class where every group has just one, since only then can groups be stratified."""
    strata = labels.values
    if labels.kind == "number":
        strata = np.searchsorted(np.quantile(strata, np.linspace(0, 1, _NUMBER_STRATA + 1)[1:-1]), strata)
    elif labels.kind == "set":
        strata = np.unique(strata, axis=0, return_inverse=True)[1].ravel()
    of_group = np.zeros(groups.max() + 1, strata.dtype)
    of_group[groups] = strata
    return strata if np.array_equal(of_group[groups], strata) else np.zeros(len(groups), np.int64)


def _deal(groups: np.ndarray, strata: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """Each example's group's place in a random order of the groups that keeps each stratum together."""
    random = random_for(seed, purpose)
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = random.permutation(len(firsts))
    order = np.lexsort([shuffled, random.permutation(strata.max(initial=0) + 1)[strata[firsts]]])
    return np.argsort(order)[group_of]
