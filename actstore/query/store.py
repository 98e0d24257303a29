"""The object that users open."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.notebooks import as_html
from actstore.options import Names, Numbers, format_numbers
from actstore.query.describe import describe
from actstore.query.reading.batches import Batches, Shuffling
from actstore.query.reading.row_index import RowIndex
from actstore.query.selecting.selection import UnitChoice, choose_layer, choose_models
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import FileSource, StoreSource
from actstore.query.texts import texts_of
from actstore.store.io.files import Location, is_served

if TYPE_CHECKING:
    import xarray as xr

_FEWEST_RUNS_IN_BUFFER = 1024
_MOST_BUFFER_ROWS = 1 << 19  # the numbers of very narrow rows would take more time and memory than the rows


class Store:
    """A store opened for reading. Get one from `open_store`."""

    def __init__(self, source: StoreSource) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<actstore store {self._source.location}: {', '.join(self._source.labels())}>"

    def _repr_html_(self) -> str:
        source, manifest = self._source, self._source.manifest()
        rows = [
            [plan.label, name, format_numbers(stored.layers), stored.width, stored.dtype, plan.recipe.unit, plan.n_rows]
            for plan in map(source.plan, self.models)
            for name, stored in plan.components.items()
        ]
        table = pd.DataFrame(rows, columns=["model", "component", "layers", "width", "dtype", "unit", "rows"])
        size = f"{manifest.name}: {manifest.first_texts[-1]:,} texts and {manifest.first_words[-1]:,} words"
        return as_html(f"actstore store {source.location}", {size: table})

    @property
    def models(self) -> list[str]:
        """The labels of the stored models, with checkpoints in order of step."""
        return [plan.label for plan in choose_models(self._source, None)] if self._source.labels() else []

    @property
    def texts(self) -> pd.DataFrame:
        """A row per text, by its number: the string in `text`, its annotations, and any `prompt` and `reply`."""
        return texts_of(self._source.now())

    def info(self) -> dict[str, Any]:
        """The corpus, and each model's settings, provenance and progress, as plain data."""
        return describe(self._source.now())

    def select(
        self,
        model: Names | None = None,
        component: str = "resid",
        layers: Numbers | None = None,
        *,
        heads: Numbers | None = None,
        unit: str | None = None,
        pool: str | None = None,
        where: str | None = None,
        join: str = "exact",
    ) -> xr.DataArray:
        """A lazy float32 array with dims `(model, layer, token, dim)`. Nothing is read until its values are used.

        Args:
            model: A label or several. Default: every stored model.
            component: `resid`, `attn`, `attn_out` or `mlp_out`.
            layers: Such as `6`, `[0, 6]` or `"0,4-8"`. Default: every stored layer.
            heads: For `attn`, head numbers or `"mean"`.
            unit: `subword`, `word` or `text`. Default: `word`, or `text` where only that was stored.
            pool: `last`, `first`, `mean`, `max` or `sum`. Default: `last`, or the pooling that was stored.
            where: A filter such as `"upos == 'VERB'"`. It applies before pooling.
            join: `outer` pads models of unequal width or depth with NaN instead of refusing them.
        """
        from actstore.query.arrays.labelled import (
            Request,
            select,
        )  # xarray takes a while to load, and probes do without

        return select(self._source.now(), Request(model, component, layers, heads, unit, pool, where, join))

    def batches(
        self,
        model: str | None = None,
        layer: int | None = None,
        batch_size: int = 4096,
        seed: int = 0,
        *,
        component: str = "resid",
        unit: str | None = None,
        pool: str | None = None,
        where: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        drop_last: bool = False,
        buffer_bytes: int = 256 << 20,
    ) -> Batches:
        """Every row of one layer once, as shuffled `(rows, dim)` float32 batches that are read ahead of use.

        Args:
            model: Needed where the store has several, as `layer` is.
            seed: The same seed gives the same batches. Use another for each epoch.
            unit: Default: the one that is stored. Special tokens are left out unless `where` names `special`.
            rank: Which of `world_size` processes this is. Each gets other rows, and the same number of batches.
            start: Skip this many batches, to resume from the `position` of an earlier iteration.
            drop_last: Give only full batches.
            buffer_bytes: How much is shuffled row by row at once. Up to three buffers are in memory.
        """
        source = self._source.now()
        plan, layer = choose_layer(source, model, component, layer, "batches")
        unit = unit or plan.recipe.unit
        named = parse_where(plan.recipe.where, where)
        if unit == "subword" and not (named and "special" in named.names):
            where = str(parse_where(where, "not special"))
        stored = plan.components[component]
        buffer_rows = buffer_bytes // (4 * stored.width)
        if len(source.manifest().segments) > 1:
            # The buffer's size decides the seeded order, and the releases capped it only in such a store.
            buffer_rows = min(buffer_rows, _MOST_BUFFER_ROWS)
        units = RowIndex.of(UnitChoice.of(source, plan, unit, pool, where))
        run_rows = min(stored.chunk_rows, max(1, buffer_rows // _FEWEST_RUNS_IN_BUFFER))
        shuffling = Shuffling(batch_size, seed, rank, world_size, drop_last, run_rows, buffer_rows)
        return Batches(source.readers(plan, component, [layer])[layer], units, shuffling, start)

    def top(
        self,
        direction: Any,
        layer: int | None = None,
        k: int = 20,
        by: str = "dot",
        *,
        side: str = "top",
        model: str | None = None,
        component: str = "resid",
        heads: Numbers | None = None,
        unit: str | None = None,
        pool: str | None = None,
        where: str | None = None,
        **placement: Any,
    ) -> pd.DataFrame:
        """The rows of one layer that score highest: their `token`, `text`, `start`, `end`, `form`, `context`, `score`.

        Args:
            direction: A `(dim,)` vector. For `(queries, dim)`, the column `query` numbers them.
            layer: Needed where the store has several, as `model` is. The other selections are those of `select`.
            k: How many rows for each query. Of equal ones, the earlier come first.
            by: `dot` or `cosine`.
            side: `top`, `bottom`, or `both` with the column `side`.
            **placement: `workers`, `gpus` or `scheduler`. A served store is searched by its server instead.
        """
        from actstore.query.searching.search import Search, SearchOptions

        question = SearchOptions(model, component, layer, heads, unit, pool, where, k, by, side)
        found = Search(self._source.now(), question).along(direction, **placement)
        return found.drop(columns=["query"] * (len(np.shape(direction)) == 1) + ["side"] * (side != "both"))


def open_store(store: Location) -> Store:
    """Open a store by its path, its fsspec URL, or the `http://` address of `actstore serve`."""
    return Store(_opened(store))


def export(selection: xr.DataArray, out: Location) -> list[Path]:
    """Stream a selection to a `.npy`, `.safetensors`, `.parquet` or `.zarr`, and return the files written.

    The first two cannot hold coordinates, so those go beside them in `NAME.tokens.parquet`.
    """
    from actstore.query.arrays.streaming import write_selection

    return write_selection(selection, out)


def source_of(store: Store | Location) -> StoreSource:
    """As it is now."""
    return _opened(store).now()


def _opened(store: Store | Location) -> StoreSource:
    if isinstance(store, Store):
        return store._source
    if is_served(store):
        from actstore.query.sources.remote import RemoteSource

        return RemoteSource(str(store))
    return FileSource(store)
