"""Adds activations that were computed elsewhere to a store, where they can be selected and probed like a model's."""

import re
from collections.abc import Callable, Iterator, Sequence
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
from actstore.extract.run import prepare_corpus
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError, require_choice
from actstore.models.finding.names import check_label
from actstore.query.selecting.selection import choose_models
from actstore.query.selecting.units import UNITS
from actstore.query.sources.base import FileSource, require_segment
from actstore.query.store import Store, open_store
from actstore.spellings import singular_or_plural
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


@singular_or_plural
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
    require_choice("unit", unit, UNITS)
    if (unit == "subword") != bool(like):
        raise ActstoreError("unit='subword' and `like`, the stored model whose subwords the rows are, go together.")
    settings = ExtractSettings(unit=unit, pool=None if like else pool)
    with staging_for(files) as staging:
        pending = prepare_corpus(staging, data, settings)
        model = _model_like(pending, like) if like else None
        if model:
            first_rows = model.first_rows
        elif unit == "word":
            first_rows = pending.manifest.first_words.tolist()
        else:
            first_rows = pending.manifest.first_texts.tolist()
        array = LayeredArray(values, layers, first_rows, unit, may_lack_rows=not like)
        recipe = settings.recipe("array", array.dtype)
        if model:
            recipe = replace(model.recipe, backend="array", dtype=recipe.dtype, compute_dtype=recipe.compute_dtype)
        provenance = Provenance.from_json(
            {"model": None, "fingerprint": array.digests[0], "stamp": None, "versions": storage_versions()}
        )
        partition_rows = partition_rows_for(array.row_bytes * len(array.layers))
        plan = ModelPlan(check_label(name), None, step, recipe, provenance, partition_rows)
        pending.merge_labels(name)
        pending.save()
        with model_lock(files, name) as locked:
            plan = _resume_or_start(locked, plan, array, component)
            for index, tables in enumerate(_segment_tables(pending, plan, model, array)):
                identity = pending.manifest.segments[index].identity
                plan = with_segment(locked, plan, index, tables, identity, array.digests[index])
            write_missing_rows(locked, plan, array.read)
            write_tree(locked, plan, pending.manifest)
        pending.commit()
    return open_store(store)


def _model_like(pending: PendingCorpus, like: str) -> ModelPlan:
    """Return the plan of the stored model that `like` names. It must store subwords, and have every segment."""
    plans = choose_models(FileSource(pending.files.location), like)
    if len(plans) > 1 or plans[0].recipe.unit != "subword":
        raise ActstoreError(f"`like` must be one model that was extracted with --unit subword, which {like} is not.")
    require_segment(plans[0], pending.manifest, len(pending.manifest.segments) - 1)
    return plans[0]


def _resume_or_start(files: Files, plan: ModelPlan, array: LayeredArray, component: str) -> ModelPlan:
    """Return the plan to write under, with the array's component in it: the stored one if any, or else `plan`.

    An array has no identity but its values. So a stored one can only be finished, or given the rows of further texts,
    by an array that begins with the same values.
    """
    stored = stored_plan(files, plan.label)
    if stored:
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


def _segment_tables(
    pending: PendingCorpus, plan: ModelPlan, model: ModelPlan | None, array: LayeredArray
) -> Iterator[ModelTables]:
    """Yield each segment's `tokens`, `words` and `rows` tables. Subwords take those of `model`, which `like` named."""
    for index, present in enumerate(array.present):
        if model:
            yield {name: model.read_table(pending.files, name, index) for name in ("tokens", "words", "rows")}
        else:
            corpus = pending.read_segment(index)
            alignment = _one_token_per_row(corpus, plan.recipe.unit, present)
            yield lay_out_rows(corpus, alignment, plan.recipe).tables


def write_missing_rows(files: Files, plan: ModelPlan, read: Callable[[int, slice], Any]) -> None:
    """Save the plan, and write the rows that the store does not have yet. `read` gives a slice of a layer's rows."""
    save_plan(files, plan)
    inventory = Inventory.of(files, plan)
    missing = inventory.lacking(planned_points(plan), range(plan.n_rows))
    with PartitionWriter(files, plan) as writer:
        for partition, points in missing.items():
            written = inventory.shards.get(partition, {})
            rows = plan.rows_of(partition)
            for point in points:
                first_row = rows.start
                if point in written:  # an append continues a partition that was not full
                    first_row += written[point].rows
                values = read(point[1], slice(first_row, rows.stop))
                writer.submit(first_row, point, nullcontext(values), points)


def _one_token_per_row(corpus: Corpus, unit: str, present: np.ndarray) -> Alignment:
    """Make up one token, with id -1, for each word or text that `present` marks as having a vector.

    The array can then be selected like any pooled model.
    """
    if unit == "word":
        ranges = corpus.words[["text", "start", "end"]]
        n_tokens = present.astype(np.int64)
        stops = np.cumsum(n_tokens)
        words = pd.DataFrame({"first_token": stops - n_tokens, "stop_token": stops})
    else:
        ranges = pd.DataFrame({"text": np.arange(len(present)), "start": 0, "end": corpus.texts["text"].str.len()})
        words = pd.DataFrame(0, index=corpus.words.index, columns=["first_token", "stop_token"])
    tokens = ranges[present].astype(np.int32).reset_index(drop=True)
    tokens = tokens.assign(position=tokens.groupby("text").cumcount(), token_id=-1, special=False)
    return Alignment(tokens, words)
