"""Ridge regression onto many targets at once, with a penalty for each target that cross-validation chooses.

For each target `y` it minimises `|X w + C v + b - y|^2 + alpha |w|^2`. `X` are the inputs, and `C` any covariates,
which have no penalty. A design matrix is `[C, X]`.

The examples are divided into parts, and one pass sums the moments of each part. Every training set and validation set
is a union of parts, so its moments are sums of those. One eigendecomposition of a training set then serves every target
and penalty, and validation errors follow from moments alone. `fit_ridge_map` is the simplest way in.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.compute.jobs import prefetched
from actstore.groups import blocks
from actstore.messages import ActstoreError, format_bytes
from actstore.probes.data.splits import random_for
from actstore.probes.fitting.statistics.moments import Accumulator, LabelEncoding, Moments, add_outer
from actstore.probes.fitting.variables import HeldVariable, Variable

INNER_FOLDS = 5
BATCH_BYTES = 1 << 30  # for the cross-products and the weights of the targets that are solved together
# The penalties to try, as powers of ten around a typical column's scatter. The largest is first, so that it wins ties.
ALPHA_STEPS = (4, 3, 2, 1.5, 1, 0.5, 0, -0.5, -1, -1.5, -2, -3, -4, -5)
_MOST_GRAM_BYTES = 16 << 30
_TEMPORARY_MATRICES = 7  # that a solve holds beside those of the parts and the fits
_BLOCK_BYTES = 128 << 20
_MOST_BLOCK_ROWS = 8192
_SAMPLED_ROWS = 256  # enough to show the columns' centres and scales
Parts = tuple[int, ...]  # the numbers of the parts that make up a set of examples


@dataclass(frozen=True)
class RidgeProblem:
    """What to regress onto what. All three variables have a row for each of the same examples."""

    inputs: Variable
    targets: Variable
    covariates: np.ndarray | None = None  # (examples, covariates)
    alpha: float | str = "auto"

    @property
    def n_covariates(self) -> int:
        return 0 if self.covariates is None else self.covariates.shape[1]

    @property
    def solved_width(self) -> int:
        """Return the width of the design matrix that is solved, which `in_row_space` may have narrowed."""
        return self.n_covariates + min(self.inputs.width, len(self.inputs))

    def read(self, examples: np.ndarray, targets: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return these examples' rows of the design matrix, and their values of some targets."""
        design = self.inputs.read(examples)
        if self.covariates is not None:
            design = np.hstack([self.covariates[examples], design])
        return design, self.targets.read(examples)[:, targets]

    def blocks(self, examples: np.ndarray, targets: slice) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield some of the examples at a time, followed by what `read` gives for them. The next are read ahead."""
        row_bytes = 8 * (self.inputs.width + self.targets.width)
        block_rows = min(_MOST_BLOCK_ROWS, _BLOCK_BYTES // row_bytes)

        def read(rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            return examples[rows], *self.read(examples[rows], targets)

        return prefetched(read, blocks(len(examples), block_rows))

    def gram_bytes(self, n_parts: int) -> int:
        """Return the memory that the Gram matrices take. Raise an error if that is over the limit."""
        size = 8 * self.solved_width**2 * (n_parts + _TEMPORARY_MATRICES)
        if size > _MOST_GRAM_BYTES:
            raise ActstoreError(
                f"Ridge from {self.inputs.width:,} dimensions in these folds needs {format_bytes(size)}, over the "
                f"limit of {format_bytes(_MOST_GRAM_BYTES)}. Use fewer folds or examples, or a narrower component."
            )
        return size

    def target_batches(self, n_parts: int, n_fits: int, at_least: int = 1) -> list[slice]:
        """Divide the targets into equal batches that each fit in `BATCH_BYTES`."""
        n_targets = self.targets.width
        size = 8 * self.solved_width * n_targets * (n_parts + n_fits + _TEMPORARY_MATRICES)
        n_batches = max(at_least, -(-size // BATCH_BYTES))  # rounded up
        return list(blocks(n_targets, -(-n_targets // n_batches)))

    def in_row_space(self) -> tuple[RidgeProblem, np.ndarray | None]:
        """If the examples are fewer than the inputs' width, rewrite the inputs in an orthonormal basis of their span.

        Ridge predicts the same from the smaller matrix. Return the problem, and the `(width, examples)` basis or None.
        """
        if len(self.inputs) >= self.inputs.width:
            return self, None
        rows = self.inputs.read(np.arange(len(self.inputs))).astype(np.float64)
        basis, coordinates = np.linalg.qr(rows.T)
        return replace(self, inputs=HeldVariable(np.ascontiguousarray(coordinates.T))), basis

    def penalties(self, train: np.ndarray) -> np.ndarray:
        """Return the penalties to choose among: the given one, or else those that suit these training examples."""
        if self.alpha != "auto":
            return np.array([float(self.alpha)])
        variances = self.inputs.read(train[:_SAMPLED_ROWS]).var(axis=0, dtype=np.float64)
        # Most features of an autoencoder are zero in any few rows.
        scatter = len(train) * np.median(variances[variances > 0]) if variances.any() else 1
        return 10.0 ** (round(np.log10(scatter)) + np.array(ALPHA_STEPS))


@dataclass(frozen=True)
class RidgeMap:
    """A fitted map, as NumPy arrays. It predicts `x @ weight.T + covariates @ covariate_weight.T + bias`."""

    weight: np.ndarray  # (targets, width), float32
    covariate_weight: np.ndarray  # (targets, covariates)
    bias: np.ndarray  # (targets,)
    alpha: np.ndarray  # (targets,)

    @classmethod
    def joined(cls, batches: Sequence[RidgeMap]) -> RidgeMap:
        """Concatenate the maps onto several batches of targets."""
        return cls(**{name: np.concatenate([vars(batch)[name] for batch in batches]) for name in vars(batches[0])})


@dataclass(frozen=True)
class RidgeFit:
    """The solution for one training set and one batch of targets, in float64 on the backend."""

    mean: Array  # (columns,) of the design matrix
    target_mean: Array  # (targets,)
    weight: Array  # (targets, columns), on the centred design matrix
    baseline_weight: Array  # (targets, covariates), of least squares on the covariates alone
    alpha: np.ndarray  # (targets,)

    def predict(self, design: Array) -> tuple[Array, Array]:
        """Return the `(rows, targets)` predictions, and those from the covariates alone."""
        centred = design - self.mean
        covariates = centred[:, : self.baseline_weight.shape[1]]
        return centred @ self.weight.T + self.target_mean, covariates @ self.baseline_weight.T + self.target_mean

    def as_map(self, backend: ArrayBackend, basis: np.ndarray | None) -> RidgeMap:
        """Rewrite the fit for raw inputs. `basis` is the one that `in_row_space` returned."""
        n_covariates = self.baseline_weight.shape[1]
        covariate_weight, weight = np.hsplit(backend.to_host(self.weight), [n_covariates])
        covariate_mean, mean = np.hsplit(backend.to_host(self.mean), [n_covariates])
        if basis is not None:
            weight = weight @ basis.T
            mean = basis @ mean
        # The bias follows from the rounded weights, so that a large mean still cancels.
        rounded = weight.astype(np.float32)
        bias = backend.to_host(self.target_mean) - rounded @ mean - covariate_weight @ covariate_mean
        return RidgeMap(rounded, covariate_weight.copy(), bias, self.alpha)


def fit_ridge_map(backend: ArrayBackend, problem: RidgeProblem, groups: np.ndarray, seed: int = 0) -> RidgeMap:
    """Fit a map on all the problem's examples, such as one from a layer to another.

    `groups` has a number for each example, such as its text. Cross-validation keeps each group whole.
    """
    parts = draw_parts(groups, INNER_FOLDS, seed)
    every_part = tuple(range(parts.max() + 1))
    problem.gram_bytes(len(every_part))
    alphas = problem.penalties(np.arange(len(parts)))
    narrowed, basis = problem.in_row_space()
    maps = []
    for targets in narrowed.target_batches(len(every_part), n_fits=1):
        (fit,) = fit_batch(backend, narrowed, targets, parts, [every_part], alphas)
        maps.append(fit.as_map(backend, basis))
    return RidgeMap.joined(maps)


def draw_parts(groups: np.ndarray, n_parts: int, seed: int) -> np.ndarray:
    """Deal whole groups at random into at most `n_parts` parts, and return each example's part."""
    distinct, group_numbers = np.unique(groups, return_inverse=True)
    return random_for(seed, "inner folds").permutation(len(distinct))[group_numbers] % n_parts


def fit_batch(
    backend: ArrayBackend,
    problem: RidgeProblem,
    targets: slice,
    parts: np.ndarray,
    training_sets: Sequence[Parts],
    alphas: np.ndarray,
) -> list[RidgeFit]:
    """Read the examples once, and fit a batch of targets on each training set.

    `parts` has each example's part, or -1 if it never trains. A fit chooses among `alphas` within its own training set.
    """
    sums = _PartSums(backend, problem, targets, parts)
    errors = np.zeros((len(training_sets), len(alphas), targets.stop - targets.start))
    if len(alphas) > 1:
        for inner_train, uses in _inner_splits(training_sets).items():
            system = _EigenSystem(backend, sums.moments(inner_train), sums.covariate_scales)
            for index, validation in uses:
                errors[index] += system.validation_errors(sums.moments(validation), alphas)
    fits = []
    for train, errors_by_alpha in zip(training_sets, errors, strict=True):
        system = _EigenSystem(backend, sums.moments(train), sums.covariate_scales)
        fits.append(system.solve(alphas[errors_by_alpha.argmin(axis=0)]))
    return fits


def _inner_splits(training_sets: Sequence[Parts]) -> dict[Parts, list[tuple[int, Parts]]]:
    """Cross-validate within each training set.

    Return, for the parts that train, each training set's index with the parts that validate. Two folds often leave out
    the same two parts, and then share an eigendecomposition.
    """
    splits = defaultdict(list)
    for index, train in enumerate(training_sets):
        if len(train) < 2:
            raise ActstoreError("Choosing a penalty needs two texts or groups to train on. Give a fixed --alpha.")
        n_folds = min(len(train), INNER_FOLDS)
        for fold in range(n_folds):
            validation = train[fold::n_folds]
            inner_train = tuple(part for part in train if part not in validation)
            splits[inner_train].append((index, validation))
    return splits


class _PartSums:
    """The sums of each part's rows of the design matrix, and of their products with a batch of targets."""

    def __init__(self, backend: ArrayBackend, problem: RidgeProblem, targets: slice, parts: np.ndarray) -> None:
        """Read the examples that are in any part."""
        self._backend = backend
        self._accumulators: list[Accumulator] = []
        self.covariate_scales = np.zeros(0) if problem.covariates is None else problem.covariates.std(axis=0)
        encodings = [LabelEncoding("number", targets.stop - targets.start)]
        for examples, design, values in problem.blocks(np.flatnonzero(parts >= 0), targets):
            if not self._accumulators:
                origin = np.median(design[:_SAMPLED_ROWS], axis=0)
                self._accumulators = [Accumulator.empty(backend, origin, 1, encodings) for _ in range(parts.max() + 1)]
            for part in np.unique(parts[examples]):
                in_part = parts[examples] == part
                self._accumulators[part].update(backend, backend.xp.asarray(design[in_part]), [values[in_part]])

    def moments(self, parts: Parts) -> Moments:
        """Return the moments of these parts together."""
        total = self._accumulators[parts[0]].copied(self._backend.xp.array)
        for part in parts[1:]:
            total.merge(self._accumulators[part])
        return total.finish(self._backend)


class _EigenSystem:
    """The ridge problems of one training set, which can be solved for any penalties.

    The covariates are regressed out of the inputs (the Frisch-Waugh-Lovell theorem). The principal components of what
    is left, scaled to a scatter of 1, are the `_directions`. Along each of them, ridge's coefficient is that of least
    squares times `eigenvalue / (eigenvalue + alpha)`.
    """

    def __init__(self, backend: ArrayBackend, train: Moments, covariate_scales: np.ndarray) -> None:
        xp = backend.xp
        (scatter,) = train.scatters
        (cross_product,) = train.cross_products
        covariates = slice(len(covariate_scales))
        inputs = slice(len(covariate_scales), None)
        inverse = xp.asarray(_pseudo_inverse(backend.to_host(scatter[covariates, covariates]), covariate_scales))
        inputs_on_covariates = inverse @ scatter[covariates, inputs]
        left_over = scatter[inputs, inputs] - scatter[inputs, covariates] @ inputs_on_covariates
        eigenvalues, eigenvectors = xp.linalg.eigh(left_over)
        eigenvalues = backend.to_host(eigenvalues)
        is_above_rounding = eigenvalues > 1e-14 * max(eigenvalues[-1], 0)
        eigenvectors *= xp.asarray(np.where(is_above_rounding, eigenvalues, np.inf) ** -0.5)

        self._backend = backend
        self._covariates = covariates
        self._mean = train.mean
        self._target_mean = train.label_sums[0] / train.count
        self._baseline_weight = cross_product[:, covariates] @ inverse
        self._eigenvalues = np.where(is_above_rounding, eigenvalues, 0)
        self._directions = xp.concatenate([-inputs_on_covariates @ eigenvectors, eigenvectors])  # (columns, width)
        self._least_squares = cross_product @ self._directions  # (targets, width)

    def solve(self, alpha: np.ndarray) -> RidgeFit:
        """Solve each target with its own penalty."""
        xp = self._backend.xp
        eigenvalues = xp.asarray(self._eigenvalues)
        shrinkage = eigenvalues / (eigenvalues + xp.asarray(alpha)[:, None])
        weight = (self._least_squares * shrinkage) @ self._directions.T
        weight[:, self._covariates] += self._baseline_weight
        return RidgeFit(self._mean, self._target_mean, weight, self._baseline_weight, alpha)

    def validation_errors(self, validation: Moments, alphas: np.ndarray) -> np.ndarray:
        """Return the `(alphas, targets)` summed squared errors on other rows, less those of the covariates alone.

        With coefficients `u`, that is `u'Su - 2 u'c`, where `S` is the rows' scatter along the directions, and `c` is
        their cross-product with what the covariates leave of the target. `validation` is written over.
        """
        backend = self._backend
        xp = backend.xp
        (scatter,) = validation.scatters
        (cross_product,) = validation.cross_products
        # A fit centres rows and targets on the training set's means, and not on their own.
        shift = validation.mean - self._mean
        add_outer(scatter, validation.count * shift, shift)
        add_outer(cross_product, validation.label_sums[0] - validation.count * self._target_mean, shift)
        scatter_times_directions = scatter @ self._directions
        residual_product = cross_product @ self._directions
        residual_product -= self._baseline_weight @ scatter_times_directions[self._covariates]

        shrinkages = xp.asarray(self._eigenvalues / (self._eigenvalues + alphas[:, None]))
        errors = -2 * shrinkages @ (self._least_squares * residual_product).T
        # The directions are well scaled, so float32 is enough. And `S` is symmetric, so one triangle is.
        width = len(self._eigenvalues)
        triangle_weights = xp.asarray(2 * np.tri(width, dtype=np.float32).T - np.eye(width, dtype=np.float32))
        triangle = (self._directions.T @ scatter_times_directions * triangle_weights).astype(np.float32)
        coefficients = self._least_squares.astype(np.float32)
        for index in range(len(alphas)):
            shrunk = coefficients * shrinkages[index].astype(np.float32)
            errors[index] += xp.einsum("ij,ij->i", backend.times_upper(shrunk.copy(), triangle), shrunk)
        return backend.to_host(errors)


def _pseudo_inverse(scatter: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Invert the covariates' scatter matrix, whatever their units, and ignore any that the others determine."""
    inverse_scales = 1 / np.where(scales > 0, scales, np.inf)
    eigenvalues, eigenvectors = np.linalg.eigh(scatter * np.outer(inverse_scales, inverse_scales))
    is_kept = eigenvalues > 1e-10 * eigenvalues.max(initial=1)
    kept = eigenvectors[:, is_kept] * inverse_scales[:, None]
    return kept / eigenvalues[is_kept] @ kept.T
