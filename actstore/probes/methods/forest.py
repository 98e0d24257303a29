"""One-vs-all random forests, with the number and depth of trees chosen on validation rows.

Trees grow greedily, so a forest of fewer and shallower trees is a part of the largest one. Only that is fitted.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from actstore.compute.jobs import Job, cores_for_job
from actstore.probes.fitting.experiments.validation import index_of_best, validation_score
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Prediction, Target, Work, predict_from_scores
from actstore.probes.methods.applying import outcome_of, scores_in_blocks
from actstore.query.reading.features import LayerFeatures, Subset

TREES, DEPTHS = (50, 100, 200), (5, 10, 20, np.inf)
_Forest = dict[str, np.ndarray]


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    for features in work.layers:
        train = work.subsets[TRAIN]
        memory = 8 * len(train) * features.views * features.width(train)
        yield Job(partial(_fit, work.at([features])), memory=memory, uses_every_core=True)


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    values = layers[-1].read(subset)[:, layers[-1].columns(subset, view)]
    return _class_scores(_votes(arrays, values, [float(arrays["depth"][0])])[0].mean(axis=2))


def _fit(work: Work) -> list[FitResult]:
    features, outcomes = work.layers[0], []
    values = features.read(work.subsets[TRAIN])
    for view in range(features.views):
        sizes: dict[int, tuple[int, float]] = {}
        for index, target in enumerate(work.targets):
            grow = partial(_grow, values[:, features.columns(work.subsets[TRAIN], view)], target)
            if target.control_of is None:
                forest = grow(max(TREES), max(DEPTHS))
                sizes[index] = trees, depth = _best_size(forest, features, work.subsets[VALIDATION], view, target)
            else:
                trees, depth = sizes[target.control_of]
                forest = grow(trees, depth)
            forest |= {"roots": forest["roots"][:, :trees], "depth": np.array([depth], np.float64)}
            outcomes.append(outcome_of(work, [features], view, index, forest, apply))
            outcomes[-1].details = {"n_trees": trees, "max_depth": depth}
    return outcomes


def _grow(values: np.ndarray, target: Target, trees: int, depth: float) -> _Forest:
    """All trees as arrays over their nodes. `roots` is `(classes, trees)`, and a leaf is its own child."""
    grown, cores = [], cores_for_job()
    for label in range(target.n_outputs) if target.n_outputs > 2 else [target.n_outputs - 1]:
        forest = RandomForestClassifier(
            trees, max_depth=None if np.isinf(depth) else depth, random_state=target.seed, n_jobs=cores
        )
        grown += [estimator.tree_ for estimator in forest.fit(values, target.train == label).estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in grown[:-1])])
    children = [np.stack([tree.children_left, tree.children_right], axis=1) for tree in grown]
    children = [
        root + np.where(of_tree < 0, np.arange(len(of_tree))[:, None], of_tree)
        for root, of_tree in zip(roots, children, strict=True)
    ]
    return {
        "roots": roots.reshape(-1, trees),
        "children": np.concatenate(children).astype(np.int32),
        "feature": np.concatenate([tree.feature for tree in grown]).clip(0).astype(np.int32),
        "threshold": np.concatenate([tree.threshold for tree in grown]),
        "vote": np.concatenate([tree.value[:, 0, -1] / tree.value[:, 0].sum(axis=1) for tree in grown]),
    }


def _best_size(
    forest: _Forest, features: LayerFeatures, subset: Subset, view: int, target: Target
) -> tuple[int, float]:
    def predictions(block: Subset) -> list[Prediction]:
        by_depth = _votes(forest, features.read(block)[:, features.columns(block, view)], DEPTHS)
        scores = (_class_scores(votes[..., :n].mean(axis=2)) for votes, n in product(by_depth, TREES))
        return [predict_from_scores(of_size, target.kind, target.positive) for of_size in scores]

    by_size = zip(*scores_in_blocks(predictions, subset), strict=True)
    depth, trees = list(product(DEPTHS, TREES))[
        index_of_best([validation_score(target, Prediction.joined(some)) for some in by_size])
    ]
    return trees, depth


def _votes(forest: Mapping[str, np.ndarray], values: np.ndarray, depths: Sequence[float]) -> list[np.ndarray]:
    """`(rows, classes, trees)` votes with the trees cut at each of these rising depths."""
    shape = len(values), *forest["roots"].shape
    nodes, moving = np.broadcast_to(forest["roots"], shape).flatten(), np.arange(np.prod(shape))
    votes, reached = [], 0
    for depth in depths:
        while reached < depth and len(moving):
            at = nodes[moving]
            goes_right = values[moving // forest["roots"].size, forest["feature"][at]] > forest["threshold"][at]
            nodes[moving] = forest["children"][at, goes_right.astype(np.intp)]
            moving, reached = moving[nodes[moving] != at], reached + 1
        votes.append(forest["vote"][nodes].reshape(shape))
    return votes


def _class_scores(shares: np.ndarray) -> np.ndarray:
    return np.concatenate([1 - shares, shares], axis=1) if shares.shape[1] == 1 else shares
