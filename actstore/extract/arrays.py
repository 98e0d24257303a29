"""Adds activations that were computed elsewhere to a store."""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.load import Data
from actstore.corpus.tables import Corpus
from actstore.extract.layered import LayeredArray
from actstore.extract.layout import lay_out_rows, partition_rows_for, storage_versions
from actstore.extract.run import draft_for
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError, require_choice
from actstore.models.finding.names import check_label
from actstore.query.selecting.selection import choose_models
from actstore.query.selecting.units import UNITS
from actstore.query.sources.base import FileSource, require_segment
from actstore.query.store import Store, open_store
from actstore.store.activations.comparing import holds_values
from actstore.store.activations.inventory import Inventory
from actstore.store.activations.partitions import PartitionWriter
from actstore.store.activations.plan import Component, ModelPlan, chunk_rows_for
from actstore.store.activations.provenance import Provenance
from actstore.store.activations.records import planned_points
from actstore.store.corpus.root import is_store
from actstore.store.corpus.staging import staging_for
from actstore.store.io.files import Files, Location
from actstore.store.io.locks import model_lock
from actstore.store.pending_corpus import PendingCorpus
from actstore.store.writer import (
    ModelTables,
    label_taken_error,
    remove_model_files,
    require_recipe,
    save_plan,
    stored_plan,
    with_components,
    with_segment,
)
from actstore.store.zarr_tree import write_tree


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
    like: str | None = None,
) -> Store:
    """Store an array with a row for every word, text or subword of the corpus, in corpus order.

    Args:
        values: `(layer, row, dim)` or `(row, dim)`: a NumPy array or memory map, a Zarr, Dask or xarray array, or a
            tensor. A SciPy sparse matrix, or a list with one for each layer, is kept sparse. A row that is NaN
            throughout marks a word without a vector. After an append, give the rows of all texts again.
        store: A path or fsspec URL.
        name: The label that the array is stored under, like a model's.
        data: The corpus, for a new store.
        component: The component that the array is selected as.
        layers: The layer number of each slice. Default: from 0.
        unit: `word`, `text` or `subword`.
        pool: How words or texts were pooled, for the record. Selections asking for another pooling are refused.
        step: The training step, for plots over training.
        like: For subwords, the stored model whose `select(unit="subword")` has the same rows.
    """
    files = Files(store)
    if data is None and not is_store(files):
        raise ActstoreError(f"There is no store at {files.location}: give the corpus as `data`.")
    if not re.fullmatch(r"\w+", component) or component == "records":
        raise ActstoreError(f"{component!r} cannot name a component. Use letters, digits and underscores.")
    if (require_choice("unit", unit, UNITS) == "subword") != bool(like):
        raise ActstoreError("unit='subword' and `like`, the stored model whose subwords the rows are, go together.")
    settings = ExtractSettings(unit=unit, pool=None if like else pool)
    with staging_for(files) as staging:
        draft = draft_for(staging, data, settings)
        model = _model_like(draft, like) if like else None
        firsts = model.first_rows if model else getattr(draft.manifest, f"first_{unit}s").tolist()
        array = LayeredArray(values, layers, firsts, unit, may_lack_rows=not like)
        recipe = settings.recipe("array", array.dtype)
        if model:
            recipe = replace(model.recipe, backend="array", dtype=recipe.dtype, compute_dtype=recipe.compute_dtype)
        provenance = Provenance.from_json(
            {"model": None, "fingerprint": array.digests[0], "stamp": None, "versions": storage_versions()}
        )
        partition_rows = partition_rows_for(array.row_bytes * len(array.layers))
        plan = ModelPlan(check_label(name), None, step, recipe, provenance, partition_rows)
        draft.merge_labels(name)
        draft.save()
        with model_lock(files, name) as locked:
            plan = _with_stored(locked, plan, array, component)
            for index, tables in enumerate(_tables(draft, plan, model, array)):
                plan = with_segment(
                    locked, plan, index, tables, draft.manifest.segments[index].identity, array.digests[index]
                )
            _write(locked, plan, array)
            write_tree(locked, plan, draft.manifest)
        draft.commit()
    return open_store(store)


def _model_like(draft: PendingCorpus, like: str) -> ModelPlan:
    plans = choose_models(FileSource(draft.files.location), like)
    if len(plans) > 1 or plans[0].recipe.unit != "subword":
        raise ActstoreError(f"`like` must be one model that was extracted with --unit subword, which {like} is not.")
    require_segment(plans[0], draft.manifest, len(draft.manifest.segments) - 1)
    return plans[0]


def _with_stored(files: Files, plan: ModelPlan, array: LayeredArray, component: str) -> ModelPlan:
    """An array is known by its values: only the same ones can be finished, or given the rows of further texts."""
    if stored := stored_plan(files, plan.label):
        require_recipe(files, stored, plan.recipe)
        if component not in stored.components or not _begins_with(array, files, stored, component):
            raise label_taken_error(files, plan.label, "other values")
    else:
        remove_model_files(files, plan.label)
    plan = stored or plan
    spec = Component(
        first_layer=0,
        last_layer=max(array.layers),
        layers=sorted(array.layers),
        width=array.width,
        heads=None,
        dtype=array.dtype,
        compressed=False,
        chunk_rows=chunk_rows_for(array.width, array.dtype, plan.partition_rows, sparse=array.is_sparse),
        sparse=array.is_sparse,
    )
    return with_components(plan, {component: spec})


def _begins_with(array: LayeredArray, files: Files, stored: ModelPlan, component: str) -> bool:
    """Tell whether the rows that are stored are the array's first ones."""
    if not stored.provenance.copied_from:
        digests = [stored.provenance.fingerprint, *(segment.read_from for segment in stored.segments[1:])]
        return digests == array.digests[: len(digests)]
    # A copy's digests are of the array that it was taken from, of which it may have only some rows and layers.
    known = stored.components[component]
    if known.layers != sorted(array.layers) or known.width != array.width or stored.n_rows > array.n_rows:
        return False
    return all(holds_values(files, stored, component, layer, partial(array.read, layer)) for layer in array.layers)


def _tables(
    draft: PendingCorpus, plan: ModelPlan, model: ModelPlan | None, array: LayeredArray
) -> Iterator[ModelTables]:
    for index, present in enumerate(array.present):
        if model:
            yield {name: model.read_table(draft.files, name, index) for name in ("tokens", "words", "rows")}
        else:
            corpus = draft.read_segment(index)
            yield lay_out_rows(corpus, _one_token_per_row(corpus, plan.recipe.unit, present), plan.recipe).tables


def _write(files: Files, plan: ModelPlan, array: LayeredArray) -> None:
    save_plan(files, plan)
    inventory = Inventory.of(files, plan)
    with PartitionWriter(files, plan) as writer:
        for partition, points in inventory.lacking(planned_points(plan), range(plan.n_rows)).items():
            held, rows = inventory.shards.get(partition, {}), plan.rows_of(partition)
            for point in points:
                first = rows.start + (held[point].rows if point in held else 0)
                writer.submit(first, point, nullcontext(array.read(point[1], slice(first, rows.stop))), points)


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
