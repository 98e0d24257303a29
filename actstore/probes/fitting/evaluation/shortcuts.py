"""Rules that guess a label from the surface of an example: from nothing, from one word, or from its length.

Each sorts the examples into cells by what train shows, and guesses the usual label of an example's cell.
"""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from actstore.probes.data.design import TaskData
from actstore.probes.fitting.problem import Prediction

_MOST_OUTPUTS, _MOST_WORDS, _MOST_CELLS = 100, 20, 32
_LEAST_GAIN = 12  # times the variance of a label. A cut through noise gains about one


def predict_group_majority(data: TaskData, cells: np.ndarray, train: np.ndarray) -> Prediction:
    """For every example, with classes numbered as in the labels."""
    values = data.labels.values

    def means(of: np.ndarray) -> np.ndarray:
        sums, counts = (np.bincount(cells[train], weights, cells.max() + 1) for weights in (of[train], None))
        return ((sums + 0.1 * of[train].mean()) / (counts + 0.1))[cells]  # so that an empty cell has one

    if data.labels.kind == "number":
        return Prediction(means(values), means(values))
    if data.labels.kind == "set":
        usual = [_usual_label(column.astype(np.int64), cells, train) for column in values.T]
        return Prediction(np.stack(usual, axis=1).astype(bool), np.full(len(cells), np.nan))
    return Prediction(_usual_label(values.astype(np.int64), cells, train), means(values == data.positive))


def cells_by_word(data: TaskData, train: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """A word or span has its form. A text has the first that it contains of a few telling words, one for each class."""
    if data.shape != "text":
        return data.types, []
    has_word, vocabulary = _words_of_texts(data)
    targets, cells, words = _targets(data, train), np.zeros(len(data.store), np.int64), list[str]()
    least = _LEAST_GAIN * targets.var(axis=0).sum()
    while len(words) < min(targets.shape[1], _MOST_WORDS) and (open_rows := cells[train] == 0).any():
        present, centred = has_word[train[open_rows]], targets[open_rows] - targets[open_rows].mean(axis=0)
        gains = _gains(present.T @ centred, np.asarray(present.sum(axis=0)).ravel(), len(centred))
        if gains.max(initial=0) <= least:
            break
        words.append(vocabulary[gains.argmax()])
        cells[(cells == 0) & (has_word[:, [gains.argmax()]].toarray().ravel() > 0)] = len(words)
    return cells, words


def group_by_length(data: TaskData, train: np.ndarray) -> np.ndarray:
    """Ranges of the number of characters or of words, whichever tells more."""
    forms, targets = data.forms.categories, _targets(data, train)
    lengths = [np.asarray(counts)[data.forms.codes] for counts in (forms.str.len(), forms.str.count(r"\S+"))]
    cuts = [_cuts(length[train], targets) for length in lengths]
    best = int(np.argmax([sum(gains.values()) for gains in cuts]))
    return np.searchsorted(sorted(cuts[best]), lengths[best])


def _cuts(lengths: np.ndarray, targets: np.ndarray) -> dict[float, float]:
    """Where a regression tree would cut, with each cut's gain."""
    distinct, places, counts = np.unique(lengths, return_inverse=True, return_counts=True)
    sums = np.stack([np.bincount(places, column) for column in targets.T], axis=1)
    least, cuts, ranges = _LEAST_GAIN * targets.var(axis=0).sum(), dict[float, float](), [(0, len(distinct))]
    while ranges and len(cuts) < _MOST_CELLS:
        first, stop = ranges.pop(0)
        below, count_below = np.cumsum(sums[first:stop], axis=0), np.cumsum(counts[first:stop])
        gains = _gains(below - np.outer(count_below, below[-1] / count_below[-1]), count_below, count_below[-1])
        if gains.max() > least:
            cut = first + int(gains.argmax()) + 1
            cuts[float(distinct[cut - 1 : cut + 1].mean())] = float(gains.max())
            ranges += [(first, cut), (cut, stop)]
    return cuts


def _gains(centred_sums: np.ndarray, counts: np.ndarray, total: int) -> np.ndarray:
    """How far the squared error falls if each of these subsets of the rows is parted from the rest."""
    spread = counts * (total - counts) / total
    return np.divide((centred_sums**2).sum(axis=1), spread, out=np.zeros(len(counts)), where=spread > 0)


def _targets(data: TaskData, train: np.ndarray) -> np.ndarray:
    values = data.labels.values[train]
    if data.labels.kind != "class":
        return values.reshape(len(train), -1).astype(np.float64)
    classes = np.argsort(-np.bincount(values), kind="stable")[:_MOST_OUTPUTS]
    return (values[:, None] == classes).astype(np.float32)


def _words_of_texts(data: TaskData) -> tuple[Any, pd.Index]:
    """A sparse matrix of examples by words in lower case, and those words."""
    from scipy.sparse import csr_matrix, vstack

    corpora = [sample.examples.corpus for sample in data.samples]
    words = union_categoricals([corpus.lower for corpus in corpora])
    codes = np.split(words.codes, np.cumsum([len(corpus.words) for corpus in corpora[:-1]], dtype=int))
    parts = [
        csr_matrix(
            (np.ones(len(of_store), bool), (corpus.words["text"], of_store)), (len(corpus.texts), len(words.categories))
        )[sample.examples.text]
        for sample, corpus, of_store in zip(data.samples, corpora, codes, strict=True)
    ]
    return vstack(parts, "csr"), words.categories


def _usual_label(labels: np.ndarray, cells: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Ties and empty cells go to the commoner label."""
    overall = np.bincount(labels[train])
    pairs, counts = np.unique(cells[train] * len(overall) + labels[train], return_counts=True)
    cell, label = np.divmod(pairs, len(overall))
    order = np.lexsort([-overall[label], -counts])
    filled, firsts = np.unique(cell[order], return_index=True)
    usual = np.full(cells.max() + 1, overall.argmax())
    usual[filled] = label[order[firsts]]
    return usual[cells]
