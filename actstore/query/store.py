"""`Store`, the object that users open, and the public functions that go with it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError
from actstore.notebooks import as_html
from actstore.options import Names, Numbers, format_numbers, parse_names
from actstore.points import DEFAULT_COMPONENT, layer_and_heads
from actstore.query.describe import describe
from actstore.query.reading.batches import Batches, Shuffling
from actstore.query.reading.batching import (
    StoredPoint,
    aligned_reader,
    choose_points,
    choose_rows,
    pool_of,
    shuffle_sizes,
)
from actstore.query.reading.row_index import RowIndex
from actstore.query.selecting.selection import choose_layer, choose_models
from actstore.query.sources.base import FileSource, StoreSource
from actstore.query.texts import texts_of
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location, is_served

if TYPE_CHECKING:
    import xarray as xr


class Store:
    """A store opened for reading. Get one from `open_store`."""

    def __init__(self, source: StoreSource) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<actstore store {self._source.location}: {', '.join(self._source.labels())}>"

    def _repr_html_(self) -> str:
        """Show the store in a notebook, as a table of its models' components."""
        manifest = self._source.manifest()
        rows = []
        for label in self.models:
            plan = self._source.plan(label)
            for name, component in plan.components.items():
                layers = format_numbers(component.layers)
                rows.append([plan.label, name, layers, component.width, component.dtype, plan.recipe.unit, plan.n_rows])
        table = pd.DataFrame(rows, columns=["model", "component", "layers", "width", "dtype", "unit", "rows"])
        caption = f"{manifest.name}: {manifest.first_texts[-1]:,} texts and {manifest.first_words[-1]:,} words"
        return as_html(f"actstore store {self._source.location}", {caption: table})

    @property
    def models(self) -> list[str]:
        """List the labels of the stored models, with checkpoints in order of step."""
        if not self._source.labels():
            return []
        return [plan.label for plan in choose_models(self._source, None)]

    @property
    def texts(self) -> pd.DataFrame:
        """Return a table of the texts, by number: the string in `text`, annotations, and any `prompt` and `reply`."""
        return texts_of(self._source.now())

    def info(self) -> dict[str, Any]:
        """Describe the corpus, and each model's settings, provenance and progress, as plain data."""
        return describe(self._source.now())

    @singular_or_plural
    def select(
        self,
        model: Names | None = None,
        component: str = DEFAULT_COMPONENT,
        layers: Numbers | None = None,
        *,
        heads: Numbers | None = None,
        unit: str | None = None,
        pool: str | None = None,
        where: str | None = None,
        join: str = "exact",
    ) -> xr.DataArray:
        """Return a lazy float32 array with dims `(model, layer, token, dim)`. Values are read only when they are used.

        Args:
            model: One label or several. Default: every stored model that has the component.
            component: A stored component, such as `attn` or `mlp_hidden`. Default: `resid`, or a model's only one.
            layers: Layer numbers, such as `6`, `[0, -1]` or `"0,4-8"`. Default: every stored layer.
            heads: The heads of `attn` to keep, by number or by name, such as `"9.9"`, or `"mean"` for their average.
            unit: `subword`, `word` or `text`. Default: `word`, or `text` if only texts were stored.
            pool: How a unit's tokens make its vector: `last`, `first`, `mean`, `max` or `sum`. Default: `last`, or the
                pooling that was stored.
            where: A filter such as `"upos == 'VERB'"`. It applies before pooling.
            join: `outer` pads models of unequal width or depth with NaN instead of refusing them.
        """
        # xarray takes a while to load, and probes do without it.
        from actstore.query.arrays.labelled import SelectOptions, select

        layers, heads = layer_and_heads(layers, heads)
        return select(self._source.now(), SelectOptions(model, component, layers, heads, unit, pool, where, join))

    @singular_or_plural
    def batches(
        self,
        model: str | None = None,
        layer: int | None = None,
        batch_size: int = 4096,
        seed: int = 0,
        *,
        component: str = DEFAULT_COMPONENT,
        unit: str | None = None,
        pool: str | None = None,
        where: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        drop_last: bool = False,
        buffer_bytes: int = 256 << 20,
        points: Sequence[tuple[Any, ...]] | None = None,
        columns: Names | None = None,
    ) -> Batches:
        """Return every row of one layer once, in shuffled `(rows, dim)` float32 batches that are read ahead of use.

        Args:
            model: The model's label. It is needed if the store has several, and so is `layer`.
            seed: The same seed gives the same batches. Use another for each epoch.
            unit: Default: the one that is stored. Special tokens are left out unless `where` names `special`.
            rank: Which of `world_size` processes this is. Each gets different rows, and the same number of batches.
            start: Skip this many batches, to resume from the `position` of an earlier iteration.
            drop_last: Give only full batches.
            buffer_bytes: The size of the buffer within which rows are shuffled. Up to three buffers are in memory.
            points: Several `(component, layer)`, or `(model, component, layer)`, in place of one layer. Each batch is
                then a dictionary with those keys, whose arrays have the same rows. Separate calls do not align.
            columns: With `points`, columns to add to each batch under their names: any that `where` can name.
        """
        source = self._source.now()
        if points is None:
            if columns:
                raise ActstoreError('columns come with points, as in points=[("resid", 3)].')
            plan, component, layer = choose_layer(source, model, component, layer, "batches")
            chosen = {(component, layer): StoredPoint(plan, component, layer)}
        elif layer is not None or component != "resid":
            raise ActstoreError("points name their own components and layers, so leave out component and layer.")
        else:
            chosen = choose_points(source, model, points)
        first = next(iter(chosen.values()))
        choice = choose_rows(source, first.plan, unit, pool_of(list(chosen.values()), unit, pool), where)
        units = RowIndex.of(choice)
        run_rows, buffer_rows = shuffle_sizes(source, list(chosen.values()), buffer_bytes)
        shuffling = Shuffling(batch_size, seed, rank, world_size, drop_last, run_rows, buffer_rows)
        if points is None:
            return Batches(first.reader(source), units, shuffling, start)
        return Batches(aligned_reader(chosen, parse_names(columns or []), choice, units), units, shuffling, start)

    @singular_or_plural
    def top(
        self,
        direction: Any,
        layer: int | None = None,
        k: int = 20,
        by: str = "dot",
        *,
        side: str = "top",
        model: str | None = None,
        component: str = DEFAULT_COMPONENT,
        heads: Numbers | None = None,
        unit: str | None = None,
        pool: str | None = None,
        where: str | None = None,
        **placement: Any,
    ) -> pd.DataFrame:
        """Find the rows of one layer that score highest along a direction.

        The table has the columns `token`, `text`, `start`, `end`, `form`, `context` and `score`.

        Args:
            direction: A `(dim,)` vector, or several as `(queries, dim)`. The column `query` then numbers them.
            layer: It is needed if the store has several, and so is `model`. The other selections are as in `select`.
            k: How many rows to give for each direction. Among equal scores, earlier rows come first.
            by: The score: `dot` or `cosine`.
            side: `top`, `bottom`, or `both`, which adds the column `side`.
            **placement: `workers`, `gpus` or `scheduler`. A served store is searched by its server instead.
        """
        from actstore.query.searching.search import Search, SearchOptions

        options = SearchOptions(model, component, layer, heads, unit, pool, where, k, by, side)
        hits = Search(self._source.now(), options).along(direction, **placement)
        if len(np.shape(direction)) == 1:
            hits = hits.drop(columns="query")
        if side != "both":
            hits = hits.drop(columns="side")
        return hits


def open_store(store: Location) -> Store:
    """Open a store by its path, its fsspec URL, or the `http://` address of `actstore serve`."""
    return Store(_open_source(store))


def export(selection: xr.DataArray, out: Location) -> list[Path]:
    """Stream a selection to a `.npy`, `.safetensors`, `.parquet` or `.zarr`, and return the files written.

    The first two cannot hold coordinates, so those go beside them in `NAME.tokens.parquet`.
    """
    from actstore.query.arrays.streaming import write_selection

    return write_selection(selection, out)


def source_of(store: Store | Location) -> StoreSource:
    """Return a source that reads the store as it is now, and ignores any texts that are appended later."""
    return _open_source(store).now()


def _open_source(store: Store | Location) -> StoreSource:
    """Return an open store's own source, or else a new one that suits the location."""
    if isinstance(store, Store):
        return store._source
    if is_served(store):
        from actstore.query.sources.remote import RemoteSource

        return RemoteSource(str(store))
    return FileSource(store)
