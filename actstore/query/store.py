"""The object that users open."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from actstore.options import Names, Numbers
from actstore.query.describe import describe
from actstore.query.selection import choose_models
from actstore.query.source import Source
from actstore.store.files import Location

if TYPE_CHECKING:
    import xarray as xr


class Store:
    """A store opened for reading. Get one from `open_store`."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<actstore store {self._source.location}: {', '.join(self._source.labels())}>"

    @property
    def models(self) -> list[str]:
        """The labels of the stored models, with checkpoints in order of step."""
        return [plan.label for plan in choose_models(self._source, None)] if self._source.labels() else []

    @property
    def texts(self) -> pd.DataFrame:
        """A row per text, indexed like the `text` coordinate: the string in column `text`, then its annotations."""
        return self._source.corpus().texts.copy()

    def info(self) -> dict[str, Any]:
        """The corpus, and each model's settings, provenance and progress, as plain data."""
        return describe(self._source)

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
            pool: `last`, `first`, `mean` or `max`. Default: `last`, or the pooling that was stored.
            where: A filter such as `"upos == 'VERB'"`. It applies before pooling.
            join: `outer` pads models of unequal width or depth with NaN instead of refusing them.
        """
        from actstore.query.labelled import Request, select  # xarray takes a while to load, and probes do without

        return select(self._source, Request(model, component, layers, heads, unit, pool, where, join))


def open_store(store: Location) -> Store:
    """Open a store by its path or fsspec URL."""
    return Store(Source(store))


def source_of(store: Store | Location) -> Source:
    return store._source if isinstance(store, Store) else Source(store)
