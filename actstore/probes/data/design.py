"""Sets a task up for probing, in a way that is the same for every model.

`TaskData` holds its examples and labels from every store. `Design` adds what a seed draws: splits and control labels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from actstore.corpus.tables import PROMPT_ID, SOURCE_COLUMN, SOURCE_ROW, TOKEN_IDS, digest_of, map_categories, repeated
from actstore.corpus.word_splitting import WordRules
from actstore.groups import linked
from actstore.messages import ActstoreError, notify, require_choice
from actstore.probes.data.lineage import original_draw_inputs
from actstore.probes.data.reading import read_sample
from actstore.probes.data.sample import Sample
from actstore.probes.data.splits import DrawInputs, Fold, Splits, random_for, split_examples
from actstore.probes.data.stores import HeldOut, Stores
from actstore.probes.data.unseen import without_unseen_in_splits, without_unseen_in_store
from actstore.probes.settings import ProbeSettings
from actstore.query.selecting.segments import first_words, outline_of
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.catalogue import Task, find_task
from actstore.tasks.labels import Labels

_WORDS_FOR_RULES = 500_000  # enough to show how a corpus was split into words


@dataclass(frozen=True, eq=False)
class TaskData:
    """A task's examples in the probed store and in each further store of `--test` and `--calibrate`.

    Every array here has an entry for each example: first those of the probed store, then those of each further store.
    """

    task: Task
    samples: list[Sample]  # one for each store
    labels: Labels
    positive: int | None  # the index of the class to detect, if there is one
    group_by: str | None  # the column whose groups splits must keep whole
    examples_of: str = ""  # if the task has no name, any column whose examples these are

    @classmethod
    def of(cls, stores: Stores, name: str, plan: ModelPlan, settings: ProbeSettings) -> TaskData:
        """Read the task `name` from every store, leave out what cannot be scored, and encode the labels."""
        task = find_task(outline_of(stores.probed), name)
        probed = read_sample(stores.probed, task.name, task.definition, plan, settings.where, settings.group_by)
        uses_given_splits = settings.split_by in (None, "given") and not settings.folds
        probed = without_unseen_in_splits(task, probed, uses_given_splits)
        probed = probed.frequent(task.name, settings.min_count)
        probed_labels = Labels.of(task.name, [probed.examples.labels], task.typed)
        positive = _positive_class(task.name, probed_labels, settings)
        negative = next((label for label in probed_labels.names if label != positive), "")

        samples = [probed]
        for other in stores.others:
            sample = other.sample(task, probed.examples, plan, settings, negative)
            other_labels = Labels.of(task.name, [sample.examples.labels], task.typed)
            _check_labels(task, probed_labels, other_labels, other.name)
            if probed_labels.kind == "class" and not other.calibrates:
                sample = without_unseen_in_store(task, sample, probed_labels.names, other.name)
            samples.append(sample)

        labels = Labels.of(task.name, [sample.examples.labels for sample in samples], task.typed)
        if labels.kind == "set":  # accuracy is a mean over properties, so further stores must add none
            is_probed_property = np.isin(labels.names, probed_labels.names)
            labels = Labels("set", probed_labels.names, labels.values[:, is_probed_property])
        positive_index = None if positive is None else labels.names.index(positive)
        return cls(task, samples, labels, positive_index, grouping_column(probed, settings))

    @property
    def shape(self) -> str:
        """Return what the examples are: `word`, `span`, `pair` or `text`."""
        return self.samples[0].examples.shape

    @cached_property
    def word_rules(self) -> WordRules | None:
        """Infer how the probed corpus was split into words, so that a saved probe can split new text alike.

        Return None if it was just split on whitespace.
        """
        sample = self.samples[0]
        # A sample without an origin holds its whole corpus.
        corpus = first_words(sample.origin.source, _WORDS_FOR_RULES) if sample.origin else sample.examples.corpus
        return WordRules.of(corpus)

    @cached_property
    def store(self) -> np.ndarray:
        """Return the index of each example's store, which is 0 for the probed one."""
        return np.repeat(np.arange(len(self.samples)), [len(sample.examples) for sample in self.samples])

    @cached_property
    def forms(self) -> pd.Categorical:
        """Return each example's characters."""
        return union_categoricals([sample.examples.forms() for sample in self.samples])

    @cached_property
    def types(self) -> np.ndarray:
        """Number each example's word type, which is its form in lower case."""
        return map_categories(self.forms, str.lower).codes.astype(np.int64)

    @cached_property
    def text_strings(self) -> np.ndarray:
        """Number each example's text, giving identical texts the same number, even across stores.

        Splits are drawn in the order of these numbers, which is that of each text's first copy in its store.
        """
        # These arrays have an entry for each text of the samples' corpora.
        texts_by_store = [sample.examples.corpus.texts["text"] for sample in self.samples]
        codes = pd.factorize(pd.concat(texts_by_store))[0]
        stores = np.repeat(np.arange(len(texts_by_store)), [len(texts) for texts in texts_by_store])
        first_copies = np.concatenate([sample.first_copies() for sample in self.samples])
        order = np.lexsort([first_copies, stores])
        numbers = np.empty_like(codes)
        numbers[order] = pd.factorize(codes[order])[0]

        by_store = [numbers[stores == store][sample.examples.text] for store, sample in enumerate(self.samples)]
        return np.concatenate(by_store)

    @cached_property
    def digest(self) -> str:
        """Hash the annotations behind this task: the examples' ranges, labels, given splits and groups."""
        sample_digests = [sample.digest for sample in self.samples]
        labels = self.labels.spell(self.labels.values)
        return digest_of(sample_digests, labels, self.samples[0].column("split"), self.groups)

    @cached_property
    def groups(self) -> np.ndarray:
        """Number each example's group, which is its value in the column `group_by`, or else its text.

        No two stores share a number. The probed store must have the column, but further stores need not.
        """
        groups_by_store: list[np.ndarray] = []
        for store, sample in enumerate(self.samples):
            groups = sample.texts.astype(np.int64)
            values = None
            if self.group_by:
                values = sample.column(self.group_by) if store == 0 else _column_if_present(sample, self.group_by)
            if values is not None:
                # An example without a value is grouped by its text, under a number above those of the values.
                groups = np.where(values == "", groups + len(values.categories), pd.factorize(values)[0])
            first_number = groups_by_store[-1].max() + 1 if groups_by_store else 0
            groups_by_store.append(groups + first_number)
        all_groups = np.concatenate(groups_by_store)
        if self.group_by == SOURCE_ROW:
            return self.merge_groups_with_same_text(all_groups, self.store)
        return all_groups

    @cached_property
    def group_values(self) -> np.ndarray:
        """Number each example's value of `group_by` so that equal values match across stores. No value gives -1."""
        if self.group_by is None:
            return np.full(len(self.store), -1)
        if self.group_by == SOURCE_ROW:  # which counts from 0 in each store, so equal values mean nothing
            return self.groups
        columns = [_column_if_present(sample, self.group_by) for sample in self.samples]
        if any(column is None for column in columns):
            notify(f"Warning: a further store has no column {self.group_by}, so it may share groups with train.")
        filled = [
            repeated("", len(sample.examples)) if column is None else column
            for column, sample in zip(columns, self.samples, strict=True)
        ]
        values = union_categoricals(filled)
        return np.where(values == "", -1, values.codes)

    def merge_groups_with_same_text(self, groups: np.ndarray, within: np.ndarray) -> np.ndarray:
        """Renumber the examples' groups, merging any that share an identical text and a number in `within`."""
        n_texts = self.text_strings.max() + 1
        return linked(groups, within * n_texts + self.text_strings)


@dataclass(frozen=True, eq=False)
class Design:
    """A task's splits and control labels under one seed. Its arrays have an entry for each example of `data`."""

    data: TaskData
    seed: int
    split: np.ndarray  # the name of each example's split, fold or further store
    folds: list[Fold]  # just one, unless `--folds` is given
    calibration: np.ndarray  # a mask of the examples that set the threshold
    control: np.ndarray | None  # the control task's labels, shaped like `data.labels.values`

    @classmethod
    def of(cls, data: TaskData, stores: Stores, settings: ProbeSettings, seed: int) -> Design:
        """Split the probed store's examples, add each further store as a held-out set, and draw control labels."""
        splits = _split_probed_store(data, stores, replace(settings, group_by=data.group_by), seed)
        n_examples = len(data.store)
        store_names = np.array(["", *(other.name for other in stores.others)], object)
        split = store_names[data.store]
        split[data.store == 0] = splits.names

        def padded(mask: np.ndarray) -> np.ndarray:
            """Extend a mask over the probed store's examples with False for those of further stores."""
            return np.pad(mask, (0, n_examples - len(mask)))

        def mask_of(held_out: HeldOut) -> np.ndarray:
            return (data.store == held_out.store) & (split == held_out.name)

        further_tests = {held_out.name: mask_of(held_out) for held_out in stores.tests if held_out.store != 0}
        folds = []
        for fold in splits.folds:
            tests = {name: padded(mask) for name, mask in fold.tests.items()}
            folds.append(Fold(padded(fold.train), padded(fold.validation), padded(fold.spare), tests | further_tests))
        calibration = mask_of(stores.calibration) if stores.calibration else np.zeros(n_examples, bool)
        ever_trains = np.any([fold.train for fold in folds], axis=0)
        # Shuffling within folds that each have a single label, as with one speaker a fold, would change nothing.
        shuffled_within = np.zeros(n_examples) if len(folds) > 1 and _has_one_label_each(data, split) else split
        control = _control_labels(data, ever_trains, shuffled_within, settings.control, seed)
        return cls(data, seed, split, folds, calibration, control)

    @cached_property
    def resampled(self) -> np.ndarray:
        """Number the clusters that confidence intervals treat as independent: each example's group, or else its text.

        Copies of a text are no further evidence, so they share a number. Groups are merged for that only within one
        split, or under cross-validation within one store.
        """
        data = self.data
        if not data.group_by:
            return data.text_strings
        within = data.store if len(self.folds) > 1 else pd.factorize(self.split)[0]
        return data.merge_groups_with_same_text(data.groups, within)


def _split_probed_store(data: TaskData, stores: Stores, settings: ProbeSettings, seed: int) -> Splits:
    """Split the probed store's examples as its data says, or else at random.

    A random split keeps each group whole. Without groups it keeps all copies of a text together, unless
    `--split-by example` was given.
    """
    is_probed = data.store == 0
    if settings.group_by:
        groups = data.groups
    elif settings.split_by == "example":
        groups = np.arange(len(is_probed))
    else:
        groups = data.text_strings
    sample = data.samples[0]
    calibration = stores.calibration
    additions = stores.probed.manifest().additions_of(sample.texts)
    strata = replace(data.labels, values=data.labels.values[is_probed]).strata(additions)
    inputs = DrawInputs(groups[is_probed], strata, additions)
    original = None
    if settings.split_by != "example":
        is_stratified = data.labels.names != [""]  # `regress` has no labels to stratify by
        original = original_draw_inputs(
            stores.probed, data.examples_of or data.task.name, settings.group_by, sample.texts, inputs, is_stratified
        )
    return split_examples(
        sample.column("split"),
        inputs,
        settings,
        seed,
        tests=[held_out.name for held_out in stores.tests if held_out.store == 0],
        reserved=[calibration.name] if calibration and calibration.store == 0 else [],
        original=original,
    )


def grouping_column(sample: Sample, settings: ProbeSettings) -> str | None:
    """Return the column whose groups splits must keep whole: the user's, or else one that the data calls for.

    Return None if there are no groups.
    """
    if settings.group_by:
        return settings.group_by
    if settings.split_by == "example":
        return None
    if all(_column_if_present(sample, name) is not None for name in (SOURCE_ROW, SOURCE_COLUMN)):
        return SOURCE_ROW  # each row of the data gave several texts, such as a minimal pair
    if TOKEN_IDS in sample.examples.corpus.spans:
        return PROMPT_ID  # the texts were generated, perhaps several from each prompt
    return None


def _positive_class(task: str, labels: Labels, settings: ProbeSettings) -> str | None:
    """Return the class to detect: the one that `--positive` names, or the second of two, or else None.

    Raise an error if all labels are the same, or if a threshold is wanted and the class is not known.
    """
    if np.all(labels.values == labels.values[0]):
        raise ActstoreError(f"Every example of {task} has the same label, so there is nothing to predict.")
    if labels.kind != "class":
        if settings.wants_threshold or settings.calibrate is not None:
            notify(f"--positive, --fpr and --calibrate are about classes, so they do not apply to {task}.")
        return None
    if settings.positive is not None:
        return require_choice(f"class of {task}", settings.positive, labels.names)
    if len(labels.names) > 2 and (settings.fpr is not None or settings.calibrate is not None):
        raise ActstoreError(f"{task} has {len(labels.names):,} classes. Name the one to detect with --positive.")
    return labels.names[1] if len(labels.names) == 2 else None


def _check_labels(task: Task, probed: Labels, other: Labels, store: str) -> None:
    """Raise an error if a further store's labels are of another kind, or share no name with the probed ones."""
    new_names = sorted(set(other.names) - set(probed.names))
    are_all_new = bool(new_names) and len(new_names) == len(other.names)
    if other.kind != probed.kind or are_all_new:
        kind = "" if other.kind == probed.kind else f", and of the kind {other.kind}"
        raise ActstoreError(
            f"{task.name} has labels such as {probed.names[:3]}, but in {store} such as {other.names[:3]}{kind}. "
            "Spell them alike."
        )
    if new_names and probed.kind == "set":
        notify(
            f"Warning: {len(new_names):,} labels of {task.name}, such as {new_names[0]!r}, are only in {store}, "
            "and are not scored."
        )


def _column_if_present(sample: Sample, name: str) -> pd.Categorical | None:
    try:
        return sample.column(name)
    except ActstoreError:
        return None


def _has_one_label_each(data: TaskData, split: np.ndarray) -> bool:
    """Tell whether the examples of each split or fold all have the same label."""
    codes = pd.factorize(split)[0]
    _, firsts = np.unique(codes, return_index=True)
    return np.array_equal(data.labels.values[firsts][codes], data.labels.values)


def _control_labels(data: TaskData, train: np.ndarray, split: np.ndarray, control: str, seed: int) -> np.ndarray | None:
    """Draw the labels of the control task, which a probe can predict only by memorising.

    With `type`, each word type gets the label of a random training example, as in Hewitt and Liang (2019). With
    `shuffle`, and always for whole texts, the labels are permuted within each split. With `none`, return None.
    """
    if control == "none":
        return None
    random = random_for(seed, "control")
    labels = data.labels.values
    if control == "type" and data.shape != "text":
        example_of_type = random.choice(np.flatnonzero(train), data.types.max() + 1)
        return labels[example_of_type][data.types]
    shuffled = labels.copy()
    split_codes = pd.factorize(split)[0]
    for code in range(split_codes.max() + 1):
        in_split = split_codes == code
        shuffled[in_split] = random.permutation(labels[in_split])
    return shuffled
