"""The `forest` probe: one-vs-rest random forests, with the number and depth of trees chosen on validation rows.

Trees grow greedily, so a forest of fewer and shallower trees is a part of the largest one. Only that is fitted.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from actstore.compute.jobs import Job, cores_for_job
from actstore.probes.fitting.experiments.validation import index_of_best, validation_score
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, ProbeOutput, Target, Work, predict_from_scores
from actstore.probes.methods.applying import evaluate_probe, map_blocks
from actstore.query.reading.features import LayerFeatures, Subset

TREES = (50, 100, 200)
DEPTHS = (5, 10, 20, np.inf)
# All trees as plain arrays, so that they can be saved without a pickle. `_grow` describes them.
_Forest = dict[str, np.ndarray]


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Yield a job for each layer."""
    train = work.subsets[TRAIN]
    for features in work.layers:
        memory = 8 * len(train) * features.views * features.width(train)
        yield Job(partial(_fit, work.at([features])), memory=memory, uses_every_core=True)


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    """Return the `(rows, classes)` scores of a saved forest: the mean vote of each class's trees."""
    values = layers[-1].read(subset)[:, layers[-1].columns(subset, view)]
    (votes,) = _votes(arrays, values, [float(arrays["depth"][0])])
    return _class_scores(votes)


def _fit(work: Work) -> list[FitResult]:
    """Fit a forest for each view and target of one layer. A control task gets the size that its real task chose."""
    features = work.layers[0]
    train = work.subsets[TRAIN]
    values = features.read(train)
    results = []
    for view in range(features.views):
        view_values = values[:, features.columns(train, view)]
        chosen_sizes: dict[int, tuple[int, float]] = {}
        for index, target in enumerate(work.targets):
            if target.control_of is None:
                forest = _grow(view_values, target, max(TREES), max(DEPTHS))
                n_trees, depth = _choose_size(forest, features, work.subsets[VALIDATION], view, target)
                chosen_sizes[index] = (n_trees, depth)
            else:
                n_trees, depth = chosen_sizes[target.control_of]
                forest = _grow(view_values, target, n_trees, depth)
            forest["roots"] = forest["roots"][:, :n_trees]
            forest["depth"] = np.array([depth], np.float64)
            result = evaluate_probe(work, [features], view, index, forest, apply)
            result.details = {"n_trees": n_trees, "max_depth": depth}
            results.append(result)
    return results


def _grow(values: np.ndarray, target: Target, n_trees: int, depth: float) -> _Forest:
    """Fit a forest for each class against the rest, or of two classes only for the second, and flatten the trees.

    The nodes of all trees are numbered end to end. `roots` is `(forests, trees)`. `children` is `(nodes, 2)`, and a
    leaf is its own child. `feature` and `threshold` give each node's split, and `vote` its share of the class.
    """
    classes = range(target.n_outputs) if target.n_outputs > 2 else [target.n_outputs - 1]
    max_depth = None if np.isinf(depth) else depth
    n_cores = cores_for_job()
    trees = []
    for label in classes:
        forest = RandomForestClassifier(n_trees, max_depth=max_depth, random_state=target.seed, n_jobs=n_cores)
        forest.fit(values, target.train == label)
        trees += [estimator.tree_ for estimator in forest.estimators_]

    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        left_and_right = np.stack([tree.children_left, tree.children_right], axis=1)
        own_number = np.arange(len(left_and_right))[:, None]
        children.append(root + np.where(left_and_right < 0, own_number, left_and_right))
    return {
        "roots": roots.reshape(-1, n_trees),
        "children": np.concatenate(children).astype(np.int32),
        "feature": np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.int32),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "vote": np.concatenate([tree.value[:, 0, -1] / tree.value[:, 0].sum(axis=1) for tree in trees]),
    }


def _choose_size(
    forest: _Forest, features: LayerFeatures, validation: Subset, view: int, target: Target
) -> tuple[int, float]:
    """Return the number of trees and the depth to which the forest is best cut, by the validation rows."""

    def predict_at_every_size(block: Subset) -> list[ProbeOutput]:
        values = features.read(block)[:, features.columns(block, view)]
        predictions = []
        for votes, n_trees in product(_votes(forest, values, DEPTHS), TREES):
            predictions.append(predict_from_scores(_class_scores(votes[..., :n_trees]), target.kind, target.positive))
        return predictions

    blocks_by_size = zip(*map_blocks(predict_at_every_size, validation), strict=True)
    scores = [validation_score(target, ProbeOutput.joined(by_block)) for by_block in blocks_by_size]
    sizes = list(product(DEPTHS, TREES))
    depth, n_trees = sizes[index_of_best(scores)]
    return n_trees, depth


def _votes(forest: Mapping[str, np.ndarray], values: np.ndarray, depths: Sequence[float]) -> list[np.ndarray]:
    """Send every row down every tree, and return the `(rows, forests, trees)` votes at each of these rising depths."""
    shape = (len(values), *forest["roots"].shape)
    n_trees = forest["roots"].size
    nodes = np.broadcast_to(forest["roots"], shape).flatten()  # where each pair of a row and a tree has got to
    descending = np.arange(np.prod(shape))  # the pairs that are not known to be at a leaf
    current_depth = 0
    votes = []
    for depth in depths:
        while current_depth < depth and len(descending):
            current = nodes[descending]
            goes_right = values[descending // n_trees, forest["feature"][current]] > forest["threshold"][current]
            nodes[descending] = forest["children"][current, goes_right.astype(np.intp)]
            descending = descending[nodes[descending] != current]
            current_depth += 1
        votes.append(forest["vote"][nodes].reshape(shape))
    return votes


def _class_scores(votes: np.ndarray) -> np.ndarray:
    """Average `(rows, forests, trees)` votes into `(rows, classes)` scores. One forest stands for two classes."""
    shares = votes.mean(axis=2)
    return np.concatenate([1 - shares, shares], axis=1) if shares.shape[1] == 1 else shares
