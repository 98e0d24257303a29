"""Runs a saved probe over the last axis of any array, lazy or not."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actstore.compute.arrays import on_host
from actstore.messages import ActstoreError, notify
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.records import ProbeRecord


def apply_to_array(
    about: ProbeRecord, width: int | None, score: Callable[[np.ndarray], np.ndarray], values: Any
) -> Any:
    import dask.array as da
    import xarray as xr

    about.require_one_vector()
    if PROBES[about.probe].mixes_layers:
        raise ActstoreError(f"{about.probe} reads several layers at once. Give its store to `score`.")
    labels = [] if about.has_one_score else [len(about.labels)]
    if isinstance(values, xr.DataArray):
        _mention_other_site(about, values)
        values = values.transpose(..., "dim") if "dim" in values.dims else values
        coordinates = {name: c.variable for name, c in values.coords.items() if values.dims[-1] not in c.dims}
        coordinates |= {"class": about.labels} if labels else {}
        dims = [*values.dims[:-1], *(["class"] if labels else [])]
        return xr.DataArray(apply_to_array(about, width, score, values.data), coordinates, dims, name="score")
    if not isinstance(values, da.Array):
        values = on_host(values)
    if not values.ndim or width not in (None, values.shape[-1]):
        heads = f" Select heads={about.head!r}." if about.head else ""
        raise ActstoreError(
            f"This probe takes vectors of width {width:,}, not an array of shape {values.shape}.{heads}"
        )

    def of_block(block: np.ndarray) -> np.ndarray:
        rows = np.asarray(block, np.float32).reshape(-1, block.shape[-1])
        scores, has_values = np.full((len(rows), *labels), np.nan), ~np.isnan(rows).any(axis=1)
        if has_values.any():
            scores[has_values] = score(rows if has_values.all() else rows[has_values])
        return scores.reshape((*block.shape[:-1], *labels))

    if not isinstance(values, da.Array):
        return of_block(values)
    values = values.rechunk({-1: -1})
    shape = {"chunks": (*values.chunks[:-1], tuple(labels))} if labels else {"drop_axis": values.ndim - 1}
    return values.map_blocks(of_block, meta=np.zeros(0), dtype=float, **shape)


def _mention_other_site(about: ProbeRecord, selection: Any) -> None:
    given = {name: np.ravel(selection[name]).tolist() for name in ("model", "layer") if name in selection.coords}
    given |= {"component": [selection.attrs["component"]]} if "component" in selection.attrs else {}
    for name, values in given.items():
        own = getattr(about, name)
        if others := [value for value in values if value != own]:
            notify(f"Warning: this probe was fitted on the {name} {own}, and is applied to {others[0]}.")
