"""A task set up for probing: its examples from every store, their splits, and the control task. Knows no model."""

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
from actstore.probes.data.reading import read_sample
from actstore.probes.data.sample import Sample
from actstore.probes.data.splits import Fold, random_for, split_examples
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
    """Arrays run over the examples of the probed store, then those of each further store."""

    task: Task
    samples: list[Sample]
    labels: Labels
    positive: int | None
    group_by: str | None

    @classmethod
    def of(cls, stores: Stores, name: str, plan: ModelPlan, settings: ProbeSettings) -> TaskData:
        task = find_task(outline_of(stores.probed), name)
        probed = read_sample(stores.probed, task.name, task.definition, plan, settings.where, settings.group_by)
        uses_given_splits = settings.split_by in (None, "given") and not settings.folds
        probed = without_unseen_in_splits(task, probed, uses_given_splits).frequent(task.name, settings.min_count)
        probed_labels = Labels.of(task.name, [probed.examples.labels], task.typed)
        positive = _positive_name(task.name, probed_labels, settings)
        negative = next((label for label in probed_labels.names if label != positive), "")
        samples = [probed]
        for other in stores.others:
            sample = other.sample(task, probed.examples, plan, settings, negative)
            _check_labels(task, probed_labels, Labels.of(task.name, [sample.examples.labels], task.typed), other.name)
            if probed_labels.kind == "class" and not other.calibrates:
                sample = without_unseen_in_store(task, sample, probed_labels.names, other.name)
            samples.append(sample)
        labels = Labels.of(task.name, [sample.examples.labels for sample in samples], task.typed)
        if labels.kind == "set":  # accuracy is a mean over properties, so further stores must add none
            labels = Labels("set", probed_labels.names, labels.values[:, np.isin(labels.names, probed_labels.names)])
        group_by = settings.group_by or (SOURCE_ROW if _has_rows_of_texts(probed, settings) else None)
        group_by = group_by or (PROMPT_ID if _has_samples_of_prompts(probed, settings) else None)
        return cls(task, samples, labels, None if positive is None else labels.names.index(positive), group_by)

    @property
    def shape(self) -> str:
        return self.samples[0].examples.shape

    @cached_property
    def word_rules(self) -> WordRules | None:
        sample = self.samples[0]
        corpus = first_words(sample.origin.source, _WORDS_FOR_RULES) if sample.origin else sample.examples.corpus
        return WordRules.of(corpus)

    @cached_property
    def store(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.samples)), [len(sample.examples) for sample in self.samples])

    @cached_property
    def forms(self) -> pd.Categorical:
        return union_categoricals([sample.examples.forms() for sample in self.samples])

    @cached_property
    def types(self) -> np.ndarray:
        """A number for each example's form in lower case."""
        return map_categories(self.forms, str.lower).codes.astype(np.int64)

    @cached_property
    def text_strings(self) -> np.ndarray:
        """A number for each example's text, the same for identical texts.

        Splits are drawn in the order of these numbers, which is that of each text's first copy in its store.
        """
        texts = [sample.examples.corpus.texts["text"] for sample in self.samples]
        codes = pd.factorize(pd.concat(texts))[0]
        stores = np.repeat(np.arange(len(texts)), [len(of_store) for of_store in texts])
        first_copies = np.concatenate([sample.first_copies() for sample in self.samples])
        numbers = np.empty_like(codes)
        order = np.lexsort([first_copies, stores])
        numbers[order] = pd.factorize(codes[order])[0]
        return np.concatenate([numbers[stores == n][sample.examples.text] for n, sample in enumerate(self.samples)])

    @cached_property
    def digest(self) -> str:
        """Changes when the annotations behind this task do."""
        places = [sample.digest for sample in self.samples]
        return digest_of(places, self.labels.spell(self.labels.values), self.samples[0].column("split"), self.groups)

    @cached_property
    def groups(self) -> np.ndarray:
        """A number for each example's value in the `group_by` column. Without one, its text is its group."""
        column = self.group_by
        numbered: list[np.ndarray] = []
        for sample in self.samples:
            groups = sample.texts.astype(np.int64)
            if column and (values := _column_if_there(sample, column, required=not numbered)) is not None:
                groups = np.where(values == "", groups + len(values.categories), pd.factorize(values)[0])
            numbered.append(groups + (numbered[-1].max() + 1 if numbered else 0))
        groups = np.concatenate(numbered)
        return self.with_copies(groups, self.store) if column == SOURCE_ROW else groups

    @cached_property
    def group_values(self) -> np.ndarray:
        """A number for each value of `group_by` that means the same in every store. -1 where there is none."""
        if self.group_by is None:
            return np.full(len(self.store), -1)
        if self.group_by == SOURCE_ROW:  # which counts from 0 in each store
            return self.groups
        columns = [_column_if_there(sample, self.group_by, required=False) for sample in self.samples]
        if any(column is None for column in columns):
            notify(f"Warning: a further store has no column {self.group_by}, so it may share groups with train.")
        empty = [repeated("", len(sample.examples)) for sample in self.samples]
        values = union_categoricals([e if column is None else column for column, e in zip(columns, empty, strict=True)])
        return np.where(values == "", -1, values.codes)

    def with_copies(self, groups: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """Groups that have identical texts within one of these parts become one."""
        return linked(groups, parts * (self.text_strings.max() + 1) + self.text_strings)


@dataclass(frozen=True, eq=False)
class Design:
    data: TaskData
    seed: int
    split: np.ndarray
    folds: list[Fold]
    calibration: np.ndarray
    control: np.ndarray | None  # shaped like `data.labels.values`

    @classmethod
    def of(cls, data: TaskData, stores: Stores, settings: ProbeSettings, seed: int) -> Design:
        is_probed, groups = data.store == 0, data.groups
        settings = replace(settings, group_by=data.group_by)
        together = np.arange(len(is_probed)) if settings.split_by == "example" else data.text_strings
        splits = split_examples(
            data.samples[0].column("split"),
            (groups if settings.group_by else together)[is_probed],
            stores.probed.manifest().additions_of(data.samples[0].texts),
            replace(data.labels, values=data.labels.values[is_probed]),
            settings,
            seed,
            [held.name for held in stores.tests if held.store == 0],
            [held.name for held in [stores.calibration] if held and held.store == 0],
        )
        split = np.array(["", *(other.name for other in stores.others)], object)[data.store]
        split[is_probed] = splits.names

        def widened(mask: np.ndarray) -> np.ndarray:
            return np.pad(mask, (0, len(is_probed) - len(mask)))

        def mask_of(held: HeldOut | None) -> np.ndarray:
            return (data.store == held.store) & (split == held.name) if held else np.zeros(len(is_probed), bool)

        further = {held.name: mask_of(held) for held in stores.tests if held.store}
        folds = [
            Fold(
                widened(f.train),
                widened(f.validation),
                widened(f.spare),
                {n: widened(m) for n, m in f.tests.items()} | further,
            )
            for f in splits.folds
        ]
        control = _control_labels(data, np.any([fold.train for fold in folds], axis=0), split, settings.control, seed)
        return cls(data, seed, split, folds, mask_of(stores.calibration), control)

    @cached_property
    def resampled(self) -> np.ndarray:
        """A number for each example's group or text. Copies of a text are no further evidence, so they share one."""
        data = self.data
        if not data.group_by:
            return data.text_strings
        return data.with_copies(data.groups, data.store if len(self.folds) > 1 else pd.factorize(self.split)[0])


def _has_rows_of_texts(sample: Sample, settings: ProbeSettings) -> bool:
    """Whether a row of the data gave several texts, such as a minimal pair, which must not be parted."""
    columns = (_column_if_there(sample, name, required=False) for name in (SOURCE_ROW, SOURCE_COLUMN))
    return settings.split_by != "example" and all(column is not None for column in columns)


def _has_samples_of_prompts(sample: Sample, settings: ProbeSettings) -> bool:
    return settings.split_by != "example" and TOKEN_IDS in sample.examples.corpus.spans


def _positive_name(task: str, labels: Labels, settings: ProbeSettings) -> str | None:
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


def _check_labels(task: Task, trained: Labels, other: Labels, store: str) -> None:
    new = sorted(set(other.names) - set(trained.names))
    if other.kind != trained.kind or (new and len(new) == len(other.names)):
        kind = "" if other.kind == trained.kind else f", and of the kind {other.kind}"
        raise ActstoreError(
            f"{task.name} has labels such as {trained.names[:3]}, but in {store} such as {other.names[:3]}{kind}. "
            "Spell them alike."
        )
    if new and trained.kind == "set":
        notify(
            f"Warning: {len(new):,} labels of {task.name}, such as {new[0]!r}, are only in {store}, and are not scored."
        )


def _column_if_there(sample: Sample, name: str, required: bool) -> pd.Categorical | None:
    try:
        return sample.column(name)
    except ActstoreError:
        if required:
            raise
        return None


def _control_labels(data: TaskData, train: np.ndarray, split: np.ndarray, control: str, seed: int) -> np.ndarray | None:
    """Labels that only memorising can predict."""
    if control == "none":
        return None
    random, values = random_for(seed, "control"), data.labels.values
    if control == "type" and data.shape != "text":
        return values[random.choice(np.flatnonzero(train), data.types.max() + 1)][data.types]
    shuffled, codes = values.copy(), pd.factorize(split)[0]
    for code in range(codes.max() + 1):
        shuffled[codes == code] = random.permutation(values[codes == code])
    return shuffled
