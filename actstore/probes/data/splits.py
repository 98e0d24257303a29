"""Decides which examples train, validate and test.

Splits are drawn by putting the groups of examples in a random order that keeps each stratum, such as a class, together.
The groups are then assigned to splits or folds in rotation, so that each stratum is divided in the same proportions.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, notify
from actstore.probes.settings import ProbeSettings
from actstore.tasks.labels import Labels

# These are assigned in rotation, so that any run of groups is split as near to 70/10/20 as it can be.
_SEVENTY_TEN_TWENTY = ["train", "train", "test", "train", "train", "dev", "train", "test", "train", "train"]
_SHARES = (0.7, 0.1, 0.2)
_SHARE_TOLERANCE = 0.08  # a split whose share of the examples is further off than this is reported
_SPARE_ONE_IN = 8
_NUMBER_STRATA = 10  # numeric labels are stratified by this many quantiles
# Given which examples take part and the name of a random stream, this returns the rank of each one's group.
DrawRanks = Callable[[np.ndarray | slice, str], np.ndarray]


@dataclass(frozen=True)
class Fold:
    """The examples of one fit, as masks over all examples."""

    train: np.ndarray
    validation: np.ndarray
    spare: np.ndarray  # the part of `train` to validate on, if a setting must be chosen and `validation` is not free
    tests: dict[str, np.ndarray]  # by the test set's name


@dataclass(frozen=True)
class Splits:
    """The name of each example's split or fold, and the fits to make: one, unless `--folds` is given."""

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
    """Draw folds if they are asked for. Otherwise use the data's own splits if possible, or else draw 70/10/20.

    Args:
        given: The name of each example's split in the data, which may be empty.
        groups: A number for each example. No draw separates examples that have the same number.
        additions: The extraction or append that brought each example. A later one never changes an earlier one's draw.
        tests: Given splits to test on, which must not train or validate.
        reserved: Given splits that must not train, validate or test, such as one that sets the threshold.
    """
    strata = _strata_by_addition(labels, groups, additions)

    def draw_ranks(among: np.ndarray | slice, purpose: str) -> np.ndarray:
        return _ranks_by_addition(groups[among], strata[among], additions[among], seed, purpose)

    if settings.folds:
        return _draw_folds(settings.folds, _drawn_by(settings), draw_ranks)
    if settings.split_by in (None, "given"):
        splits = _use_given_splits(given, tests, reserved, draw_ranks)
        if splits is not None:
            return splits
    if settings.split_by == "given":
        found = ", ".join(sorted(set(given.unique()) - {""})) or "none"
        raise ActstoreError(
            f"--split-by given needs a train or dev split and a test split. These examples have: {found}."
        )
    return _draw_splits(given, settings, tests, reserved, draw_ranks)


def random_for(seed: int, purpose: str) -> np.random.Generator:
    """Return a random stream of its own for each purpose, so that one setting does not change what another draws."""
    return np.random.default_rng([seed, *purpose.encode()])


def _draw_folds(n_folds: int, drawn_by: str, draw_ranks: DrawRanks) -> Splits:
    """Assign all examples to cross-validation folds. Each fit tests on one fold, and trains on the others."""
    fold_numbers = draw_ranks(slice(None), "folds") % n_folds
    if fold_numbers.max() + 1 < n_folds:
        raise ActstoreError(f"There are too few examples or groups for --folds {n_folds}.")
    notify(f"Splits: {n_folds} folds drawn by {drawn_by} over all examples.")
    folds = []
    for number in range(n_folds):
        is_test = fold_numbers == number
        no_validation = np.zeros(len(fold_numbers), bool)
        folds.append(_make_fold(~is_test, no_validation, {"folds": is_test}, draw_ranks))
    fold_names = np.array([f"fold{number}" for number in range(n_folds)], object)
    return Splits(fold_names[fold_numbers], folds)


def _use_given_splits(
    given: pd.Categorical, tests: Collection[str], reserved: Collection[str], draw_ranks: DrawRanks
) -> Splits | None:
    """Use the data's own splits, or return None if it has none to train on or none to test on.

    `train` trains and `dev` validates. If there is no `train`, then `dev` trains and nothing validates.
    """
    present = set(given.unique())
    available = present - {*tests, *reserved}
    train_name = next((name for name in ("train", "dev") if name in available), None)
    test_names = [name for name in dict.fromkeys(["test", *tests]) if name in present and name not in reserved]
    if train_name is None or not test_names:
        return None
    validation_name = "dev" if train_name == "train" and "dev" in available else None
    roles = f"{train_name} trains, dev validates" if validation_name else f"{train_name} trains"
    notify(f"Splits as given: {roles}, testing on {' and '.join(test_names)}.")
    n_unused = np.count_nonzero(~given.isin([train_name, validation_name, *test_names, *reserved]))
    if n_unused:
        notify(f"{n_unused:,} examples are in none of those splits and are not used. --test adds a split by name.")
    names = np.asarray(given, object)
    test_masks = {name: names == name for name in test_names}
    return Splits(names, [_make_fold(names == train_name, names == validation_name, test_masks, draw_ranks)])


def _draw_splits(
    given: pd.Categorical,
    settings: ProbeSettings,
    tests: Collection[str],
    reserved: Collection[str],
    draw_ranks: DrawRanks,
) -> Splits:
    """Draw `train`, `dev` and `test` as 70/10/20 from the examples that are in none of `tests` and `reserved`."""
    held_out = {*tests, *reserved}
    if held_out & set(_SEVENTY_TEN_TWENTY):
        raise ActstoreError("train, dev and test are being drawn anew, so --test and --calibrate cannot name them.")
    names = np.asarray(given, object)
    is_free = ~given.isin(held_out)
    names[is_free] = np.take(np.array(_SEVENTY_TEN_TWENTY, object), draw_ranks(is_free, "split"), mode="wrap")
    cause = "" if settings.split_by else ", since the data has no train and test pair"
    notify(f"Splits drawn 70/10/20 by {_drawn_by(settings)}{cause}.")

    sizes = np.array([np.count_nonzero(names == name) for name in ("train", "dev", "test")])
    shares = sizes / max(sizes.sum(), 1)
    if np.abs(shares - _SHARES).max() > _SHARE_TOLERANCE:
        listed = " / ".join(f"{size:,}" for size in sizes)
        notify(f"Those differ in size, so the splits have {listed} examples.")
    test_masks = {name: names == name for name in ["test", *tests]}
    return Splits(names, [_make_fold(names == "train", names == "dev", test_masks, draw_ranks)])


def _drawn_by(settings: ProbeSettings) -> str:
    """Name what a draw keeps whole, for a notice."""
    if settings.group_by:
        return settings.group_by
    return "example" if settings.split_by == "example" else "text"


def _make_fold(train: np.ndarray, validation: np.ndarray, tests: dict[str, np.ndarray], draw_ranks: DrawRanks) -> Fold:
    """Make a fold from its masks, and draw one in `_SPARE_ONE_IN` of the training groups as its `spare`."""
    spare = np.zeros(len(train), bool)
    spare[train] = draw_ranks(train, "carve") % _SPARE_ONE_IN == 1
    return Fold(train, validation, spare, tests)


def _strata_by_addition(labels: Labels, groups: np.ndarray, additions: np.ndarray) -> np.ndarray:
    """Return each example's stratum, worked out within its own addition so that later additions cannot change it."""
    strata = np.zeros(len(groups), np.int64)
    for addition in np.unique(additions):
        in_addition = additions == addition
        own_strata = _strata(replace(labels, values=labels.values[in_addition]), groups[in_addition])
        if labels.kind == "class" and additions.any():
            # Renumber the classes without those that only other additions have.
            _, own_strata = np.unique(own_strata, return_inverse=True)
        strata[in_addition] = own_strata
    return strata


def _strata(labels: Labels, groups: np.ndarray) -> np.ndarray:
    """Return each example's stratum: its class, its quantile of a number, or its combination of properties.

    Groups can be stratified only if each lies in one stratum. If any does not, every example gets stratum 0.
    """
    if labels.kind == "number":
        inner_quantiles = np.linspace(0, 1, _NUMBER_STRATA + 1)[1:-1]
        strata = np.searchsorted(np.quantile(labels.values, inner_quantiles), labels.values)
    elif labels.kind == "set":
        strata = np.unique(labels.values, axis=0, return_inverse=True)[1].ravel()
    else:
        strata = labels.values
    stratum_of_group = np.zeros(groups.max() + 1, strata.dtype)
    stratum_of_group[groups] = strata
    if np.array_equal(stratum_of_group[groups], strata):
        return strata
    return np.zeros(len(groups), np.int64)


def _ranks_by_addition(
    groups: np.ndarray, strata: np.ndarray, additions: np.ndarray, seed: int, purpose: str
) -> np.ndarray:
    """Return the random rank of each example's group. An addition's new groups are ranked after all earlier ones."""
    rank_of_group = np.full(groups.max(initial=0) + 1, -1)
    n_ranked = 0
    for addition in np.unique(additions):
        is_new = (additions == addition) & (rank_of_group[groups] < 0)
        stream = f"{purpose} {addition}" if addition else purpose
        ranks = _stratified_ranks(groups[is_new], strata[is_new], random_for(seed, stream))
        rank_of_group[groups[is_new]] = n_ranked + ranks
        n_ranked += ranks.max(initial=-1) + 1
    return rank_of_group[groups]


def _stratified_ranks(groups: np.ndarray, strata: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return the rank of each example's group in a random order of the groups that keeps each stratum together."""
    _, first_examples, group_of_example = np.unique(groups, return_index=True, return_inverse=True)
    group_keys = random.permutation(len(first_examples))
    stratum_keys = random.permutation(strata.max(initial=0) + 1)
    order = np.lexsort([group_keys, stratum_keys[strata[first_examples]]])  # by stratum, and then by group
    return np.argsort(order)[group_of_example]
