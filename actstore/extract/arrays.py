"""Adds activations that were computed elsewhere to a store."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd

from actstore.compute.checksums import checksum
from actstore.corpus.alignment import Alignment
from actstore.corpus.load import Data
from actstore.corpus.tables import Corpus
from actstore.extract.layout import (
    label_taken,
    lay_out_rows,
    partition_rows_for,
    require_recipe,
    storage_versions,
    stored_plan,
    with_components,
)
from actstore.extract.run import corpus_for
from actstore.extract.settings import ExtractSettings
from actstore.groups import blocks
from actstore.messages import ActstoreError, require_choice
from actstore.models.names import check_label
from actstore.query.store import Store, open_store
from actstore.store.files import Files, Location
from actstore.store.inventory import Inventory
from actstore.store.locks import model_lock
from actstore.store.offers import CorpusOffer
from actstore.store.partitions import PartitionWriter
from actstore.store.plan import Component, ModelPlan, Recipe, chunk_rows_for
from actstore.store.records import planned_points
from actstore.store.root import is_store
from actstore.store.writer import remove_model_files, save_plan

_ROWS_AT_ONCE = 8192


def add_activations(
    values: Any,
    store: Location,
    *,
    name: str,
    data: Data | None = None,
    component: str = "resid",
    layers: Sequence[int] | None = None,
    unit: str = "word",
    pool: str = "last",
    step: int | None = None,
) -> Store:
    """Store an array with a row for every word, or every text, of the corpus, in corpus order.

    Args:
        values: `(layer, row, dim)` or `(row, dim)`: a NumPy array or memory map, a Zarr or Dask array, or a tensor.
            A row that is NaN throughout marks a word without a vector.
        store: A path or fsspec URL.
        name: The label that the array is stored under, like a model's.
        data: The corpus, for a new store.
        component: The component that the array is selected as.
        layers: The layer number of each slice. Default: from 0.
        unit: `word` or `text`.
        pool: How the rows were pooled, for the record. Selections asking for another pooling are refused.
        step: The training step, for plots over training.
    """
    files = Files(store)
    if data is None and not is_store(files):
        raise ActstoreError(f"There is no store at {files.location}: give the corpus as `data`.")
    if not re.fullmatch(r"\w+", component) or component == "records":
        raise ActstoreError(f"{component!r} cannot name a component. Use letters, digits and underscores.")
    settings = ExtractSettings(unit=require_choice("unit", unit, ("word", "text")), pool=pool)
    corpus = corpus_for(files, data, settings)
    array = _LayeredArray(values, layers, len(corpus.words if unit == "word" else corpus.texts), unit)
    check_label(name)
    fingerprint, present = array.scan()
    CorpusOffer(files, corpus, name, is_from_files=data is not None).save()
    with model_lock(files, name) as locked:
        _write(
            locked, corpus, array, name, component, step, settings.recipe("array", array.dtype), fingerprint, present
        )
    return open_store(store)


def _write(
    files: Files,
    corpus: Corpus,
    array: "_LayeredArray",
    name: str,
    component: str,
    step: int | None,
    recipe: Recipe,
    fingerprint: str,
    present: np.ndarray,
) -> None:
    if stored := stored_plan(files, name):
        require_recipe(files, stored, recipe)
    if stored and (stored.provenance["fingerprint"] != fingerprint or component not in stored.components):
        raise label_taken(files, name, "other values")
    layout = lay_out_rows(corpus, _one_token_per_row(corpus, recipe.unit, present), recipe)
    row_bytes = array.width * np.dtype(array.dtype).itemsize
    partition_rows = partition_rows_for(row_bytes * len(array.layers))
    provenance = {"model": None, "fingerprint": fingerprint, "stamp": None, "versions": storage_versions()}
    plan = stored or ModelPlan(name, None, step, recipe, provenance, len(present), partition_rows, {}, {})
    spec = Component(
        first_layer=0,
        last_layer=max(array.layers),
        layers=sorted(array.layers),
        width=array.width,
        heads=None,
        dtype=array.dtype,
        compressed=False,
        chunk_rows=chunk_rows_for(row_bytes, partition_rows),
    )
    if stored is None:
        remove_model_files(files, name)
    plan = save_plan(files, with_components(plan, {component: spec}), layout.tables)
    with PartitionWriter(files, plan) as writer:
        for partition, points in Inventory.of(files, plan).lacking(planned_points(plan)).items():
            rows = slice(plan.rows_of(partition).start, plan.rows_of(partition).stop)
            for point in points:
                writer.submit(partition, point, nullcontext(array.read(point[1], rows)), points)


class _LayeredArray:
    def __init__(self, values: Any, layers: Sequence[int] | None, n_rows: int, unit: str) -> None:
        shape = tuple(values.shape)
        if len(shape) not in (2, 3) or shape[-2] != n_rows or 0 in shape:
            raise ActstoreError(
                f"The corpus has {n_rows:,} {unit}s, so values must be (layer, {n_rows}, dim), not {shape}."
            )
        n_layers = shape[0] if len(shape) == 3 else 1
        self.layers = list(range(n_layers)) if layers is None else [int(layer) for layer in layers]
        if len(set(self.layers)) != n_layers or len(self.layers) != n_layers or min(self.layers) < 0:
            raise ActstoreError(f"values has {n_layers} layers, so `layers` needs as many different numbers from 0.")
        self._values, self._n_rows, self.width = values, n_rows, shape[-1]
        self.dtype = "float16" if str(values.dtype) in ("float16", "torch.float16") else "float32"

    def read(self, layer: int, rows: slice) -> np.ndarray:
        block = self._values[self.layers.index(layer), rows] if len(self._values.shape) == 3 else self._values[rows]
        if hasattr(block, "detach"):
            block = (block.detach() if self.dtype == "float16" else block.detach().float()).cpu()
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(np.asarray(block), self.dtype)

    def scan(self) -> tuple[str, np.ndarray]:
        """A fingerprint, and which rows have a vector. Refuses infinities and stray NaN."""
        digest = hashlib.sha256(repr((self.layers, self.width)).encode())
        present = np.zeros(self._n_rows, bool)
        for rows in blocks(self._n_rows, _ROWS_AT_ONCE):
            for layer in self.layers:
                block = self.read(layer, rows)
                digest.update(checksum(block.view(np.uint8).reshape(-1)).to_bytes(4, "little"))
                if layer == self.layers[0]:
                    absent = np.isnan(block[:, 0])
                    absent[absent] = np.isnan(block[absent]).all(axis=1)
                    present[rows] = ~absent
                if not (_are_finite(block[present[rows]]) and np.isnan(block[~present[rows]]).all()):
                    raise ActstoreError(f"Layer {layer} holds infinities, or NaN in rows that are not NaN throughout.")
        return digest.hexdigest()[:32], present


def _are_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:  # NumPy's own test converts every value first
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(values).all())


def _one_token_per_row(corpus: Corpus, unit: str, present: np.ndarray) -> Alignment:
    """Stand-in tokens, with id -1, so that the array is selected like any pooled model."""
    if unit == "word":
        ranges = corpus.words[["text", "start", "end"]]
        stops = np.cumsum(present)
        words = pd.DataFrame({"first_token": stops - present, "stop_token": stops})
    else:
        ranges = pd.DataFrame({"text": np.arange(len(present)), "start": 0, "end": corpus.texts["text"].str.len()})
        words = pd.DataFrame(0, index=corpus.words.index, columns=["first_token", "stop_token"])
    tokens = ranges[present].astype(np.int32).reset_index(drop=True)
    return Alignment(tokens.assign(position=tokens.groupby("text").cumcount(), token_id=-1, special=False), words)
