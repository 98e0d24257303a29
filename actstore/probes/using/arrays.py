"""Runs a saved probe over the last axis of a NumPy, Dask or xarray array, for `SavedProbe.apply`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from actstore.compute.arrays import on_host
from actstore.messages import ActstoreError, notify
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.records import ProbeRecord

ScoreRows = Callable[[np.ndarray], np.ndarray]  # from `(rows, dim)` values to `(rows,)` or `(rows, labels)` scores


def apply_to_array(record: ProbeRecord, width: int | None, score: ScoreRows, values: Any) -> Any:
    """Score each vector of a `(..., dim)` array, and return the same kind of array. A Dask array stays lazy.

    The last axis is dropped or, for a probe with a score for each label, runs over the labels. `width` is the `dim`
    that the probe takes, if that is known.
    """
    import dask.array as da
    import xarray as xr

    record.require_one_vector()
    if PROBES[record.probe].mixes_layers:
        raise ActstoreError(f"{record.probe} reads several layers at once. Give its store to `score`.")
    if isinstance(values, xr.DataArray):
        return _apply_to_data_array(record, width, score, values)
    if not isinstance(values, da.Array):
        values = on_host(values)
    if not values.ndim or width not in (None, values.shape[-1]):
        heads = f" Select heads={record.head!r}." if record.head else ""
        raise ActstoreError(
            f"This probe takes vectors of width {width:,}, not an array of shape {values.shape}.{heads}"
        )

    label_axis = () if record.has_one_score else (len(record.labels),)
    if not isinstance(values, da.Array):
        return _score_block(score, label_axis, values)
    values = values.rechunk({-1: -1})
    layout = {"chunks": (*values.chunks[:-1], label_axis)} if label_axis else {"drop_axis": values.ndim - 1}
    return values.map_blocks(partial(_score_block, score, label_axis), meta=np.zeros(0), dtype=float, **layout)


def _apply_to_data_array(record: ProbeRecord, width: int | None, score: ScoreRows, values: Any) -> Any:
    """Score an xarray `DataArray` along `dim`, or else its last dimension, and keep the coordinates of the others."""
    import xarray as xr

    _warn_of_other_site(record, values)
    if "dim" in values.dims:
        values = values.transpose(..., "dim")
    dims = list(values.dims[:-1])
    coordinates = {name: coord.variable for name, coord in values.coords.items() if values.dims[-1] not in coord.dims}
    if not record.has_one_score:
        dims.append("class")
        coordinates["class"] = record.labels
    return xr.DataArray(apply_to_array(record, width, score, values.data), coordinates, dims, name="score")


def _score_block(score: ScoreRows, label_axis: tuple[int, ...], block: np.ndarray) -> np.ndarray:
    """Score a `(..., dim)` NumPy array, with `label_axis` in place of its last axis. A vector with a NaN scores NaN."""
    rows = np.asarray(block, np.float32).reshape(-1, block.shape[-1])
    scores = np.full((len(rows), *label_axis), np.nan)
    has_values = ~np.isnan(rows).any(axis=1)
    if has_values.any():
        scores[has_values] = score(rows if has_values.all() else rows[has_values])
    return scores.reshape((*block.shape[:-1], *label_axis))


def _warn_of_other_site(record: ProbeRecord, selection: Any) -> None:
    """Warn if a `DataArray` says that it is of another model, layer or component than the probe was fitted on."""
    selected = {name: np.ravel(selection[name]).tolist() for name in ("model", "layer") if name in selection.coords}
    if "component" in selection.attrs:
        selected["component"] = [selection.attrs["component"]]
    for name, values in selected.items():
        fitted_on = getattr(record, name)
        others = [value for value in values if value != fitted_on]
        if others:
            notify(f"Warning: this probe was fitted on the {name} {fitted_on}, and is applied to {others[0]}.")
