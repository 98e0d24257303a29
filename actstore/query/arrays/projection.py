"""Projects a sample of one layer onto its own first two principal components, for the explorer's scatter plot."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from actstore.messages import ActstoreError, require_choice
from actstore.query.reading.outliers import find_outliers


@dataclass(frozen=True)
class Projection:
    """The points of a scatter plot, and what to say about its axes."""

    points: pd.DataFrame  # `x`, `y`, `token`, `text`, any `start` and `end`, and `colour`
    variance: list[float]  # the share of variance that each axis explains
    outliers: int  # how many sampled rows had massive activations, whether or not they were kept


def project(selection: xr.DataArray, points: int, colour: str | None, keep_outliers: bool) -> Projection:
    """Fit a two-component PCA to at most `points` random tokens of one model and layer, and project them.

    `colour` names a coordinate to give with each point. Rows that are not finite are left out.
    """
    from sklearn.decomposition import PCA

    if selection.shape[:2] != (1, 1):
        raise ActstoreError("A projection is of one model and one layer. Name them.")
    names = [str(name) for name, coordinate in selection.coords.variables.items() if coordinate.dims == ("token",)]
    n_tokens = selection.sizes["token"]
    drawn = np.random.default_rng(0).choice(n_tokens, min(n_tokens, points), replace=False)
    sample = selection[0, 0].isel(token=np.sort(drawn))
    columns: dict[str, object] = {
        name: sample[name].values for name in ("token", "text", "start", "end") if name in names
    }
    columns["colour"] = sample[require_choice("column", colour, names)].values if colour else ""
    table = pd.DataFrame(columns)

    values = sample.values
    rows = np.flatnonzero(np.isfinite(values).all(axis=1))
    outliers = find_outliers(np.linalg.norm(values[rows], axis=1)) if len(rows) else np.zeros(0, np.int64)
    if not keep_outliers:
        rows = np.delete(rows, outliers)
    if len(rows) < 3 or values.shape[1] < 2 or not np.ptp(values[rows], axis=0).any():
        raise ActstoreError(f"A projection needs at least 3 rows that differ, and {len(rows)} pass the filter.")
    pca = PCA(2, svd_solver="randomized", random_state=0)
    x, y = pca.fit_transform(values[rows]).T
    return Projection(table.iloc[rows].assign(x=x, y=y), pca.explained_variance_ratio_.tolist(), len(outliers))
