"""Baselines that predict a label from a shortcut feature of an example: one word of it, or its length.

Each baseline sorts the examples into groups, by rules that it learns from the training examples. It then predicts the
majority label of an example's group. Below, `train` is the indices of the training examples in `data`, and `groups`
has a group number for every example in `data`.
"""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from actstore.probes.data.design import TaskData
from actstore.probes.fitting.problem import ProbeOutput

_MAX_CLASSES = 100
_MAX_WORDS = 20
_MAX_SPLITS = 32
_MIN_GAIN = 12  # times the labels' variance. A split through pure noise gains about 1
_PRIOR_WEIGHT = 0.1  # the overall mean counts as this many examples of each group, so that an empty group has a mean


def predict_group_majority(data: TaskData, groups: np.ndarray, train: np.ndarray) -> ProbeOutput:
    """Predict for every example the majority label of its group in train or, for numbers, the group's mean.

    Classes are numbered as in `data.labels`. Their score is the share of the positive class in the group.
    """
    labels = data.labels.values
    if data.labels.kind == "number":
        means = _group_means(labels, groups, train)
        return ProbeOutput(means, means)
    if data.labels.kind == "set":
        properties = [_majority_labels(column.astype(np.int64), groups, train) for column in labels.T]
        return ProbeOutput(np.stack(properties, axis=1).astype(bool), np.full(len(groups), np.nan))
    predicted = _majority_labels(labels.astype(np.int64), groups, train)
    return ProbeOutput(predicted, _group_means(labels == data.positive, groups, train))


def group_by_word(data: TaskData, train: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return every example's group, and the words that define the groups.

    Words, spans and pairs are grouped by their own form, and the list is empty. For texts, a decision list is grown
    greedily, with at most one word for each class. A text is in group `i` if `words[i - 1]` is the first word of the
    list that it contains, and in group 0 if it contains none.
    """
    if data.shape != "text":
        return data.types, []
    has_word, vocabulary = _bag_of_words(data)
    targets = _regression_targets(data, train)
    min_gain = _MIN_GAIN * targets.var(axis=0).sum()
    groups = np.zeros(len(data.store), np.int64)
    words: list[str] = []
    while len(words) < min(targets.shape[1], _MAX_WORDS):
        is_ungrouped = groups[train] == 0
        if not is_ungrouped.any():
            break
        present = has_word[train[is_ungrouped]]
        centred = targets[is_ungrouped] - targets[is_ungrouped].mean(axis=0)
        texts_per_word = np.asarray(present.sum(axis=0)).ravel()
        gains = _split_gains(present.T @ centred, texts_per_word, len(centred))
        if gains.max(initial=0) <= min_gain:
            break
        best_word = gains.argmax()
        words.append(vocabulary[best_word])
        has_best_word = has_word[:, [best_word]].toarray().ravel() > 0
        groups[(groups == 0) & has_best_word] = len(words)
    return groups, words


def group_by_length(data: TaskData, train: np.ndarray) -> np.ndarray:
    """Group the examples into ranges of length, in characters or in words, whichever predicts the labels better."""
    distinct_forms = data.forms.categories
    n_characters = np.asarray(distinct_forms.str.len())[data.forms.codes]
    n_words = np.asarray(distinct_forms.str.count(r"\S+"))[data.forms.codes]
    targets = _regression_targets(data, train)
    character_splits = _tree_splits(n_characters[train], targets)
    word_splits = _tree_splits(n_words[train], targets)
    if sum(word_splits.values()) > sum(character_splits.values()):
        return np.searchsorted(sorted(word_splits), n_words)
    return np.searchsorted(sorted(character_splits), n_characters)


def _tree_splits(lengths: np.ndarray, targets: np.ndarray) -> dict[float, float]:
    """Grow a regression tree on `lengths`, breadth first, and map each of its thresholds to that split's gain."""
    distinct, inverse, counts = np.unique(lengths, return_inverse=True, return_counts=True)
    target_sums = np.stack([np.bincount(inverse, column) for column in targets.T], axis=1)  # (distinct, outputs)
    min_gain = _MIN_GAIN * targets.var(axis=0).sum()
    splits: dict[float, float] = {}
    nodes = [(0, len(distinct))]  # each is a range of the distinct lengths
    while nodes and len(splits) < _MAX_SPLITS:
        start, stop = nodes.pop(0)
        left_sums = np.cumsum(target_sums[start:stop], axis=0)
        left_counts = np.cumsum(counts[start:stop])
        node_mean = left_sums[-1] / left_counts[-1]
        gains = _split_gains(left_sums - np.outer(left_counts, node_mean), left_counts, left_counts[-1])
        if gains.max() > min_gain:
            middle = start + int(gains.argmax()) + 1
            threshold = float(distinct[middle - 1 : middle + 1].mean())
            splits[threshold] = float(gains.max())
            nodes += [(start, middle), (middle, stop)]
    return splits


def _split_gains(centred_sums: np.ndarray, counts: np.ndarray, n_rows: int) -> np.ndarray:
    """Return how far the summed squared error falls with each candidate split of `n_rows` rows into two sides.

    For one side of each split, `centred_sums` is the `(splits, outputs)` sum of its centred targets, and `counts`
    is its number of rows.
    """
    effective_counts = counts * (n_rows - counts) / n_rows
    squared_sums = (centred_sums**2).sum(axis=1)
    return np.divide(squared_sums, effective_counts, out=np.zeros(len(counts)), where=effective_counts > 0)


def _regression_targets(data: TaskData, train: np.ndarray) -> np.ndarray:
    """Return the training labels as an `(examples, outputs)` matrix. Classes are one-hot, over the commonest ones."""
    labels = data.labels.values[train]
    if data.labels.kind != "class":
        return labels.reshape(len(train), -1).astype(np.float64)
    classes = np.argsort(-np.bincount(labels), kind="stable")[:_MAX_CLASSES]
    return (labels[:, None] == classes).astype(np.float32)


def _bag_of_words(data: TaskData) -> tuple[Any, pd.Index]:
    """Return a sparse boolean `(examples, words)` matrix of the lower-case words in each text, and those words."""
    from scipy.sparse import csr_matrix, vstack

    corpora = [sample.examples.corpus for sample in data.samples]
    words = union_categoricals([corpus.lower for corpus in corpora])
    store_ends = np.cumsum([len(corpus.words) for corpus in corpora[:-1]], dtype=int)
    codes_by_store = np.split(words.codes, store_ends)
    matrices = []
    for sample, corpus, codes in zip(data.samples, corpora, codes_by_store, strict=True):
        shape = (len(corpus.texts), len(words.categories))
        by_text = csr_matrix((np.ones(len(codes), bool), (corpus.words["text"], codes)), shape)
        matrices.append(by_text[sample.examples.text])
    return vstack(matrices, "csr"), words.categories


def _group_means(values: np.ndarray, groups: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Return for every example the mean of `values` over its group in train, slightly smoothed to the overall mean."""
    n_groups = groups.max() + 1
    sums = np.bincount(groups[train], values[train], minlength=n_groups)
    counts = np.bincount(groups[train], minlength=n_groups)
    means = (sums + _PRIOR_WEIGHT * values[train].mean()) / (counts + _PRIOR_WEIGHT)
    return means[groups]


def _majority_labels(labels: np.ndarray, groups: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Return for every example its group's commonest label in train. Ties and empty groups go by overall frequency."""
    overall_counts = np.bincount(labels[train])
    n_labels = len(overall_counts)
    pairs, pair_counts = np.unique(groups[train] * n_labels + labels[train], return_counts=True)
    pair_group, pair_label = np.divmod(pairs, n_labels)
    commonest_first = np.lexsort([-overall_counts[pair_label], -pair_counts])
    seen_groups, first_of_group = np.unique(pair_group[commonest_first], return_index=True)
    majority = np.full(groups.max() + 1, overall_counts.argmax())
    majority[seen_groups] = pair_label[commonest_first[first_of_group]]
    return majority[groups]
