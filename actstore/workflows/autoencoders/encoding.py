"""Implements `encode`, which stores an autoencoder's features for a stored layer as a sparse model of their own."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from actstore.compute.cluster import local_gpus, this_process
from actstore.compute.cores import limited_torch_threads
from actstore.compute.gpus import Gpus
from actstore.compute.memory import explaining_lack_of_memory
from actstore.compute.placement import Placement
from actstore.compute.progress import progress_bar
from actstore.corpus.tables import digest_of
from actstore.extract.arrays import write_missing_rows
from actstore.extract.layout import storage_versions
from actstore.groups import Groups, blocks
from actstore.messages import ActstoreError, notify
from actstore.models.finding.names import check_label
from actstore.points import Point
from actstore.probes.data.sites import Site, describe_model
from actstore.query.sources.base import FileSource, Layer
from actstore.query.store import Store, open_store, source_of
from actstore.spellings import singular_or_plural
from actstore.store.activations.inventory import Inventory
from actstore.store.activations.plan import MODEL_TABLES, Component, ModelPlan, chunk_rows_for
from actstore.store.activations.provenance import Provenance
from actstore.store.activations.records import planned_points
from actstore.store.corpus.manifest import Manifest
from actstore.store.io.files import Files, Location
from actstore.store.io.locks import model_lock
from actstore.store.merging import merge_small_segments
from actstore.store.writer import (
    has_tables,
    label_taken_error,
    remove_model_files,
    require_recipe,
    save_plan,
    stored_plan,
    with_segment,
)
from actstore.store.zarr_tree import write_tree

if TYPE_CHECKING:
    from actstore.models.autoencoders.libraries import Autoencoder
    from actstore.workflows.autoencoders.inputs import Encoder

FEATURES = "resid"  # the component that features are stored as, which every command selects by default
_READ_BYTES = 64 << 20


@singular_or_plural
def encode(
    store: Store | Location,
    sae: Any,
    *,
    name: str,
    model: str | None = None,
    component: str | None = None,
    layer: int | None = None,
    any_model: bool = False,
    gpus: Gpus = None,
) -> Store:
    """Apply a trained autoencoder or transcoder to a stored layer, and store its features sparse, like a model's.

    Calling it again finishes what was interrupted, and encodes any texts that were appended since.

    Args:
        store: A store, or its path or fsspec URL.
        sae: A folder that SAELens or sparsify saved, a release of SAELens as `RELEASE/ID`, a folder on the Hub as
            `OWNER/REPOSITORY/FOLDER`, or a loaded autoencoder of either library.
        name: The label that the features are stored under. They are its component `resid`, at the layer that is read.
        model: The stored model. Default: the only one that the autoencoder may have been trained on.
        component: What to encode, with `layer`. Default: what the autoencoder's hook name stands for.
        any_model: Allow another model than the one that the autoencoder names, such as a fine-tuned version of it.
        gpus: A GPU's number, or `none`. Default: one GPU, if one works.
    """
    check_label(name)
    source = source_of(store)
    if not isinstance(source, FileSource):
        raise ActstoreError("A served store is read-only. Run encode where its files are.")
    # These import PyTorch, which a mistake above need not wait for.
    from actstore.models.autoencoders.loading import load_autoencoder
    from actstore.workflows.autoencoders.checking import measure_fit, warn_of_other_settings
    from actstore.workflows.autoencoders.inputs import Encoder, choose_model, choose_point

    chosen_gpus = local_gpus(Placement(gpus=gpus), "torch")[:1]
    autoencoder = load_autoencoder(sae)
    model_plan = choose_model(source, autoencoder, model, any_model)
    point = choose_point(model_plan, autoencoder, component, layer)
    reader = source.readers(model_plan, point[0], [point[1]])[point[1]]
    encoder = Encoder(autoencoder, point[0])
    plan = _plan_features(name, model_plan, point, encoder)

    advice = "What was finished is kept. If it was a GPU that ran out, use --gpus none."
    with model_lock(source.files, name) as files, explaining_lack_of_memory("encoding", advice):
        plan = _resume_or_start(files, plan, model_plan)
        is_stored = len(plan.segments) == len(model_plan.segments)
        if is_stored and not Inventory.of(files, plan).lacking(planned_points(plan), range(plan.n_rows)):
            notify(f"{name} is already in {files.location}: nothing to do.")
            plan = _with_segments(files, plan, model_plan, source.manifest())
            save_plan(files, plan)
        else:
            with this_process(chosen_gpus), limited_torch_threads():
                encoder = Encoder(autoencoder.on(f"cuda:{chosen_gpus[0]}" if chosen_gpus else "cpu"), point[0])
                warn_of_other_settings(source, model_plan, point, encoder)
                plan = _with_record(plan, measure_fit(source, model_plan, point, encoder))
                plan = _with_saved_copy(files, plan, autoencoder)
                plan = _with_segments(files, plan, model_plan, source.manifest())
                _write_features(files, plan, reader, encoder)
        write_tree(files, plan, source.manifest())
    merge_small_segments(source.files)
    return open_store(source.files.location)


def _plan_features(name: str, model_plan: ModelPlan, point: Point, encoder: Encoder) -> ModelPlan:
    """Return the plan of the features, without segments. Its provenance has all it takes to compute them again."""
    component, layer = point
    autoencoder = encoder.autoencoder
    site = Site(model_plan, component, [layer], None, each_head=False)
    reads = {"model": model_plan.label, "component": component, "layer": layer, **describe_model(site, [layer])}
    record = {"library": autoencoder.library, "location": autoencoder.location, "digest": autoencoder.digest}
    preparation = repr((point, encoder.centres, autoencoder.training.head))
    provenance = Provenance(
        fingerprint=digest_of([model_plan.provenance.fingerprint, autoencoder.digest, preparation]),
        chat_template=model_plan.provenance.chat_template,
        versions=storage_versions(),
        autoencoder={**record, "reads": reads},
    )
    features = Component(
        first_layer=0,
        last_layer=model_plan.components[component].last_layer,
        layers=[layer],
        width=autoencoder.n_features,
        heads=None,
        dtype="float32",
        compressed=False,
        chunk_rows=chunk_rows_for(autoencoder.n_features, "float32", model_plan.partition_rows, sparse=True),
        sparse=True,
    )
    recipe = replace(model_plan.recipe, backend="array", dtype="float32")
    partition_rows = model_plan.partition_rows
    return ModelPlan(
        name, model_plan.revision, model_plan.step, recipe, provenance, partition_rows, {FEATURES: features}
    )


def _resume_or_start(files: Files, plan: ModelPlan, model_plan: ModelPlan) -> ModelPlan:
    """Return the stored plan of these features if there is one, or else `plan`. Refuse a label that has others."""
    stored = stored_plan(files, plan.label)
    if stored is None:
        remove_model_files(files, plan.label)
        return plan
    theirs = stored.provenance.autoencoder
    if theirs is None or stored.provenance.fingerprint != plan.provenance.fingerprint:
        raise label_taken_error(files, plan.label, "other values than this autoencoder gives for this layer")
    require_recipe(files, stored, plan.recipe)
    earlier_model = Provenance.from_json(theirs["reads"]["origin"]).identity
    if earlier_model.difference_from(model_plan.provenance.identity, plan.recipe.compute_dtype):
        raise label_taken_error(files, plan.label, f"the features of another {model_plan.label}")
    if len(stored.segments) > len(model_plan.segments):
        raise ActstoreError(f"{model_plan.label} lacks texts that {plan.label} has. Extract it again first.")
    for index, segment in enumerate(stored.segments):
        checksums = model_plan.segments[index].tables
        is_same_files = all(segment.tables[name] == checksums[name] for name in MODEL_TABLES)
        if not is_same_files and not has_tables(files, stored, index, _tables_of(files, model_plan, index)):
            raise label_taken_error(files, plan.label, "other tokens")
    location = (plan.provenance.autoencoder or {}).get("location") or theirs["location"]  # it may have moved
    return _with_record(stored, {"location": location})


def _with_record(plan: ModelPlan, entries: dict[str, Any]) -> ModelPlan:
    """Return the plan with these entries in its record of the autoencoder."""
    record = {**(plan.provenance.autoencoder or {}), **entries}
    return replace(plan, provenance=replace(plan.provenance, autoencoder=record))


def _with_saved_copy(files: Files, plan: ModelPlan, autoencoder: Autoencoder) -> ModelPlan:
    """Save an autoencoder that was given as an object beside its features, so that `score` can load it later.

    Return the plan as it is if the autoencoder has a location already, or if its library cannot save and load it there.
    """
    from actstore.models.autoencoders.loading import load_autoencoder

    if (plan.provenance.autoencoder or {}).get("location") or files.local_path is None:
        return plan
    folder = (files.local_path / plan.folder / "autoencoder").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    autoencoder.save(folder)
    try:
        saved = load_autoencoder(folder)
    except ActstoreError:  # such as a class of the caller's own
        files.delete(f"{plan.folder}/autoencoder")
        return plan
    # An autoencoder that is still in training is saved in another form, with the same features.
    return _with_record(plan, {"location": str(folder), "saved_digest": saved.digest})


def _with_segments(files: Files, plan: ModelPlan, model_plan: ModelPlan, manifest: Manifest) -> ModelPlan:
    """Copy those of the model's tables that the features lack, and return the plan with every segment."""
    for index, segment in enumerate(model_plan.segments):
        known = plan.segments[index].tables if index < len(plan.segments) else {}
        if not known or not all(files.exists(plan.table_path(name, index)) for name in known):
            tables = _tables_of(files, model_plan, index)
            plan = with_segment(files, plan, index, tables, manifest.segments[index].identity, segment.read_from)
    if len(plan.segments) < len(manifest.segments):
        notify(f"{model_plan.label} lacks the store's latest texts, and so do its features.")
    return plan


def _tables_of(files: Files, model_plan: ModelPlan, index: int) -> dict[str, Any]:
    return {name: model_plan.read_table(files, name, index) for name in MODEL_TABLES}


def _write_features(files: Files, plan: ModelPlan, reader: Layer, encoder: Encoder) -> None:
    """Encode and write the rows that the store lacks, a partition at a time."""
    with progress_bar(f"Encoding {plan.label}", plan.n_rows, "rows") as bar:

        def encode_rows(_layer: int, rows: slice) -> sparse.csr_array:
            numbers = np.arange(rows.start, rows.stop)
            pieces = []
            for block in blocks(len(numbers), _READ_BYTES // (4 * reader.width)):
                pieces.append(encoder.features(reader.read(Groups.of_singles(numbers[block]), "last")))
                bar.update(rows.start + block.stop - bar.n)
            return sparse.vstack(pieces, format="csr")

        write_missing_rows(files, plan, encode_rows)
