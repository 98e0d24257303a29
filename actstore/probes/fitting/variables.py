"""The inputs, targets and covariates of a regression: a vector of numbers for each example, stored or in memory."""

from dataclasses import dataclass

import numpy as np

from actstore.query.reading.features import LayerFeatures, Subset


@dataclass(frozen=True)
class StoredVariable:
    """The examples' vectors at one layer, which are read when they are asked for."""

    features: LayerFeatures
    subset: Subset

    def __len__(self) -> int:
        return len(self.subset)

    @property
    def width(self) -> int:
        return self.features.width(self.subset)

    @property
    def is_known(self) -> np.ndarray:
        """Return a mask of the examples that have a vector."""
        return self.subset.has_rows

    def take(self, examples: np.ndarray) -> "StoredVariable":
        return StoredVariable(self.features, self.subset.take(examples))

    def read(self, examples: np.ndarray) -> np.ndarray:
        """Return the `(examples, width)` values at these positions."""
        return self.features.read(self.subset.take(examples))


@dataclass(frozen=True)
class HeldVariable:
    """The examples' vectors as an `(examples, width)` array. Its methods are those of `StoredVariable`."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def is_known(self) -> np.ndarray:
        return np.isfinite(self.values).all(axis=1)

    def take(self, examples: np.ndarray) -> "HeldVariable":
        return HeldVariable(self.values[examples])

    def read(self, examples: np.ndarray) -> np.ndarray:
        return self.values[examples]


Variable = StoredVariable | HeldVariable
