"""Decides which examples train, validate and test.

Splits are drawn by putting the groups of examples in a random order that keeps each stratum, such as a class, together.
The groups are then assigned to splits or folds in rotation, so that each stratum is divided in the same proportions.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, notify
from actstore.probes.settings import ProbeSettings

# These are assigned in rotation, so that any run of groups is split as near to 70/10/20 as it can be.
_SEVENTY_TEN_TWENTY = ["train", "train", "test", "train", "train", "dev", "train", "test", "train", "train"]
_SHARES = (0.7, 0.1, 0.2)
_SHARE_TOLERANCE = 0.08  # a split whose share of the examples is further off than this is reported
_SPARE_ONE_IN = 8
# Given a mask of the examples that take part, the name of a random stream, and what to assign in rotation, this returns
# what each of those examples gets.
Draw = Callable[[np.ndarray, str, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class DrawInputs:
    """All that a draw reads, with an entry for each example."""

    groups: np.ndarray  # no draw separates examples that have the same number
    strata: np.ndarray  # from `Labels.strata`
    additions: np.ndarray  # the extraction or append that brought it. A later one never changes an earlier one's draw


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
    inputs: DrawInputs,
    settings: ProbeSettings,
    seed: int,
    tests: Collection[str],
    reserved: Collection[str],
    original: DrawInputs | None = None,
) -> Splits:
    """Draw folds if they are asked for. Otherwise use the data's own splits if possible, or else draw 70/10/20.

    Args:
        given: The name of each example's split in the data, which may be empty.
        tests: Given splits to test on, which must not train or validate.
        reserved: Given splits that must not train, validate or test, such as one that sets the threshold.
        original: In a copy, the same examples as the original store had them, followed by those that were left out.
    """
    strata = _strata_of_whole_groups(inputs)

    def draw(among: np.ndarray, purpose: str, rotation: np.ndarray) -> np.ndarray:
        drawn_from = DrawInputs(inputs.groups[among], strata[among], inputs.additions[among])
        return _assign_in_rotation(drawn_from, rotation, seed, purpose)

    def draw_as_original(among: np.ndarray, purpose: str, rotation: np.ndarray) -> np.ndarray:
        if original is None:
            return draw(among, purpose, rotation)
        rows = np.pad(among, (0, len(original.groups) - len(among)), constant_values=True)
        drawn_from = DrawInputs(
            original.groups[rows], _strata_of_whole_groups(original)[rows], original.additions[rows]
        )
        drawn = _assign_in_rotation(drawn_from, rotation, seed, purpose)[: np.count_nonzero(among)]
        if set(pd.unique(drawn)) == set(rotation):
            return drawn
        notify(
            "The splits or folds of the store that this one was copied from would leave one empty, so it has its own."
        )
        return draw(among, purpose, rotation)

    if settings.folds:
        return _draw_folds(settings.folds, _drawn_by(settings), len(strata), draw_as_original, draw)
    if settings.split_by in (None, "given"):
        splits = _use_given_splits(given, tests, reserved, draw)
        if splits is not None:
            return splits
    if settings.split_by == "given":
        found = ", ".join(sorted(set(given.unique()) - {""})) or "none"
        raise ActstoreError(
            f"--split-by given needs a train or dev split and a test split. These examples have: {found}."
        )
    return _draw_splits(given, settings, tests, reserved, draw_as_original, draw)


def random_for(seed: int, purpose: str) -> np.random.Generator:
    """Return a random stream of its own for each purpose, so that one setting does not change what another draws."""
    return np.random.default_rng([seed, *purpose.encode()])


def _draw_folds(n_folds: int, drawn_by: str, n_examples: int, draw: Draw, draw_spare: Draw) -> Splits:
    """Assign all examples to cross-validation folds. Each fit tests on one fold, and trains on the others."""
    fold_numbers = draw(np.ones(n_examples, bool), "folds", np.arange(n_folds))
    if len(np.unique(fold_numbers)) < n_folds:
        raise ActstoreError(f"There are too few examples or groups for --folds {n_folds}.")
    notify(f"Splits: {n_folds} folds drawn by {drawn_by} over all examples.")
    folds = []
    for number in range(n_folds):
        is_test = fold_numbers == number
        no_validation = np.zeros(len(fold_numbers), bool)
        folds.append(_make_fold(~is_test, no_validation, {"folds": is_test}, draw_spare))
    fold_names = np.array([f"fold{number}" for number in range(n_folds)], object)
    return Splits(fold_names[fold_numbers], folds)


def _use_given_splits(
    given: pd.Categorical, tests: Collection[str], reserved: Collection[str], draw_spare: Draw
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
        notify(f"{n_unused:,} examples are in none of those splits and are not used. `probe --test` adds a split.")
    names = np.asarray(given, object)
    test_masks = {name: names == name for name in test_names}
    return Splits(names, [_make_fold(names == train_name, names == validation_name, test_masks, draw_spare)])


def _draw_splits(
    given: pd.Categorical,
    settings: ProbeSettings,
    tests: Collection[str],
    reserved: Collection[str],
    draw: Draw,
    draw_spare: Draw,
) -> Splits:
    """Draw `train`, `dev` and `test` as 70/10/20 from the examples that are in none of `tests` and `reserved`."""
    held_out = {*tests, *reserved}
    if held_out & set(_SEVENTY_TEN_TWENTY):
        raise ActstoreError("train, dev and test are being drawn anew, so --test and --calibrate cannot name them.")
    names = np.asarray(given, object)
    is_free = ~given.isin(held_out)
    names[is_free] = draw(is_free, "split", np.array(_SEVENTY_TEN_TWENTY, object))
    cause = "" if settings.split_by else ", since the data has no train and test pair"
    notify(f"Splits drawn 70/10/20 by {_drawn_by(settings)}{cause}.")

    sizes = np.array([np.count_nonzero(names == name) for name in ("train", "dev", "test")])
    shares = sizes / max(sizes.sum(), 1)
    if np.abs(shares - _SHARES).max() > _SHARE_TOLERANCE:
        listed = " / ".join(f"{size:,}" for size in sizes)
        notify(f"Those differ in size, so the splits have {listed} examples.")
    test_masks = {name: names == name for name in ["test", *tests]}
    return Splits(names, [_make_fold(names == "train", names == "dev", test_masks, draw_spare)])


def _drawn_by(settings: ProbeSettings) -> str:
    """Name what a draw keeps whole, for a notice."""
    if settings.group_by:
        return settings.group_by
    return "example" if settings.split_by == "example" else "text"


def _make_fold(train: np.ndarray, validation: np.ndarray, tests: dict[str, np.ndarray], draw_spare: Draw) -> Fold:
    """Make a fold from its masks, and draw one in `_SPARE_ONE_IN` of the training groups as its `spare`."""
    spare = np.zeros(len(train), bool)
    spare[train] = draw_spare(train, "carve", np.arange(_SPARE_ONE_IN) == 1)
    return Fold(train, validation, spare, tests)


def _strata_of_whole_groups(inputs: DrawInputs) -> np.ndarray:
    """Return each example's stratum, or 0 throughout an addition in which some group lies in several strata."""
    strata = inputs.strata.copy()
    stratum_of_group = np.zeros(inputs.groups.max() + 1, strata.dtype)
    for addition in np.unique(inputs.additions):
        in_addition = inputs.additions == addition
        groups = inputs.groups[in_addition]
        stratum_of_group[groups] = strata[in_addition]
        if not np.array_equal(stratum_of_group[groups], strata[in_addition]):
            strata[in_addition] = 0
    return strata


def _assign_in_rotation(inputs: DrawInputs, rotation: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """Rank the groups at random, and give each example the entry of `rotation` that its group's rank comes round to.

    An addition's new groups are ranked after all earlier ones. The few groups of a small append would then get the
    same entries under every seed, so they take theirs from a shuffled round, as in block randomisation.
    """
    groups = inputs.groups
    period = len(rotation)
    place_of_group = np.full(groups.max(initial=0) + 1, -1)
    n_ranked = 0
    n_in_order = 0  # the rank at which the latest run of small appends began
    for addition in np.unique(inputs.additions):
        is_new = (inputs.additions == addition) & (place_of_group[groups] < 0)
        stream = f"{purpose} {addition}" if addition else purpose
        ranks = n_ranked + _stratified_ranks(groups[is_new], inputs.strata[is_new], random_for(seed, stream))
        n_new = len(np.unique(ranks))
        n_ranked += n_new
        if addition and n_new < period:
            places = _shuffled_places(ranks, n_in_order, period, seed, purpose)
        else:
            places = ranks % period
            n_in_order = n_ranked
        place_of_group[groups[is_new]] = places
    return rotation[place_of_group[groups]]


def _shuffled_places(ranks: np.ndarray, first_free: int, period: int, seed: int, purpose: str) -> np.ndarray:
    """Return each rank's place in its round of `period`, with the places from the rank `first_free` on shuffled."""
    rounds, places = np.divmod(ranks, period)
    for number in np.unique(rounds):
        n_taken = max(first_free - number * period, 0)
        shuffled = n_taken + random_for(seed, f"{purpose} round {number}").permutation(period - n_taken)
        places[rounds == number] = shuffled[places[rounds == number] - n_taken]
    return places


def _stratified_ranks(groups: np.ndarray, strata: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return the rank of each example's group in a random order of the groups that keeps each stratum together."""
    _, first_examples, group_of_example = np.unique(groups, return_index=True, return_inverse=True)
    group_keys = random.permutation(len(first_examples))
    stratum_keys = random.permutation(strata.max(initial=0) + 1)
    order = np.lexsort([group_keys, stratum_keys[strata[first_examples]]])  # by stratum, and then by group
    return np.argsort(order)[group_of_example]
