"""A sample of one layer on its own first two principal components, for looking at."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from actstore.messages import ActstoreError, require_choice
from actstore.query.reading.outliers import find_outliers


@dataclass(frozen=True)
class Projection:
    points: pd.DataFrame  # `x`, `y`, `token`, `text`, any `start` and `end`, and `colour`
    variance: list[float]  # each axis's share
    outliers: int


def project(selection: xr.DataArray, points: int, colour: str | None, keep_outliers: bool) -> Projection:
    from sklearn.decomposition import PCA

    if selection.shape[:2] != (1, 1):
        raise ActstoreError("A projection is of one model and one layer. Name them.")
    names = [str(name) for name, coordinate in selection.coords.variables.items() if coordinate.dims == ("token",)]
    count = selection.sizes["token"]
    sample = selection[0, 0].isel(
        token=np.sort(np.random.default_rng(0).choice(count, min(count, points), replace=False))
    )
    columns: dict[str, object] = {
        name: sample[name].values for name in ("token", "text", "start", "end") if name in names
    }
    table = pd.DataFrame(
        {**columns, "colour": sample[require_choice("column", colour, names)].values if colour else ""}
    )
    values = sample.values
    rows = np.flatnonzero(np.isfinite(values).all(axis=1))
    outliers = find_outliers(np.linalg.norm(values[rows], axis=1)) if len(rows) else rows
    rows = rows if keep_outliers else np.delete(rows, outliers)
    if len(rows) < 3 or values.shape[1] < 2 or not np.ptp(values[rows], axis=0).any():
        raise ActstoreError(f"A projection needs at least 3 rows that differ, and {len(rows)} pass the filter.")
    pca = PCA(2, svd_solver="randomized", random_state=0)
    x, y = pca.fit_transform(values[rows]).T
    return Projection(table.iloc[rows].assign(x=x, y=y), pca.explained_variance_ratio_.tolist(), len(outliers))
