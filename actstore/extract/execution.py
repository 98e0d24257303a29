"""Carries out one model's plan: loads it, holds it to what is stored, and writes what is missing."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from actstore.compute.cluster import Cluster
from actstore.compute.progress import progress_bar
from actstore.corpus.tables import TURNS
from actstore.extract.layout import label_taken, storage_versions, stored_plan, with_components
from actstore.extract.planning import ExtractionPlan
from actstore.extract.resuming import first_changed_point
from actstore.extract.writing import write_stretches
from actstore.messages import ActstoreError, notify
from actstore.models.engines import Engine, open_engine
from actstore.models.identity import Identity, other_values_at
from actstore.models.trial import Trial, try_model
from actstore.options import parse_names
from actstore.store.files import Files
from actstore.store.locks import model_lock
from actstore.store.plan import Component, ModelPlan, chunk_rows_for, read_plan, stored_labels
from actstore.store.records import planned_points
from actstore.store.root import is_store
from actstore.store.writer import remove_model_files, save_plan

_NEAR_FLOAT16_LIMIT = 65504 / 4


def execute(
    plan: ExtractionPlan, cluster_of: Callable[[ExtractionPlan], Cluster], save_corpus: Callable[[], None]
) -> None:
    """`cluster_of` is called only if there is something to run."""
    files, source = plan.files, plan.source
    with ExitStack() as lock:
        # A new store is made only once the model has passed its trial, and until then there is nothing to lock.
        if existed := is_store(files):
            files = lock.enter_context(model_lock(files, source.label))
            plan = plan if _still_holds(plan) else plan.made_anew()
        if plan.is_done:
            save_corpus()
            notify(f"{source.label} is already in {files.location}: nothing to do.")
            return
        _mention_odd_texts(plan)
        with open_engine(source, plan.memory, cluster_of(plan)) as engine:
            trial = _try(plan, engine)
            save_corpus()
            if not existed:
                files = lock.enter_context(model_lock(files, source.label))
                if stored_plan(files, source.label):
                    raise ActstoreError(f"Another process has just written {source.label}. Run the command again.")
            _compute(files, plan, _save_plan(files, plan, trial), trial, engine)
    source.clean_up()


def _still_holds(plan: ExtractionPlan) -> bool:
    """Another process may have written between the planning and the lock."""
    stored = stored_plan(plan.files, plan.source.label)
    if stored is None or plan.inventory is None:
        return stored is None and plan.inventory is None
    return plan.inventory.is_current(plan.files, stored)


def _mention_odd_texts(plan: ExtractionPlan) -> None:
    words = plan.layout.tables["words"]
    if tokenless := int((words["first_token"] == words["stop_token"]).sum()):
        notify(f"{tokenless:,} words have no token in {plan.source.label}: they are NaN, and probes leave them out.")
    if long_texts := plan.windows.long_texts:
        notify(f"{long_texts:,} texts are over {plan.max_length} tokens, and are read in overlapping windows.")


def _try(plan: ExtractionPlan, engine: Engine) -> Trial:
    settings, rows, label = plan.settings, plan.layout.rows, plan.source.label
    components = parse_names(settings.components)
    trial = try_model(plan.source, engine, plan.windows, rows.members, components, settings.layers, plan.earlier_points)
    if plan.stored and not trial.identity.has_weights_of(Identity.on_record(plan.stored.provenance)):
        raise label_taken(plan.files, label, "other weights")
    if plan.inventory:
        batching = trial.batching(plan.batch_tokens)
        if changed := first_changed_point(plan.files, plan.inventory, rows, plan.windows, batching, engine):
            raise label_taken(plan.files, label, other_values_at(changed))
    return trial


def _save_plan(files: Files, plan: ExtractionPlan, trial: Trial) -> ModelPlan:
    source = plan.source
    if plan.stored:
        saved = replace(plan.stored, provenance=_checked_again(plan, plan.stored.provenance, trial))
    else:
        remove_model_files(files, source.label)
        _mention_twins(files, plan, trial.identity)
        names = source.label, source.revision, source.step
        saved = ModelPlan(
            *names, plan.recipe, _provenance(plan, trial), len(plan.layout.rows), plan.partition_rows, {}, {}
        )
    if trial.absent:
        absent = {**saved.provenance.get("absent_layers", {}), **trial.absent}
        saved = replace(saved, provenance={**saved.provenance, "absent_layers": absent})
    components = {name: _component(plan, trial, name) for name in dict.fromkeys(name for name, _ in trial.points)}
    return save_plan(files, with_components(saved, components), plan.layout.tables)


def _provenance(plan: ExtractionPlan, trial: Trial) -> dict[str, Any]:
    source = plan.source
    return {
        **source.origin(),
        **trial.identity.for_the_record(),
        "tokenizer": source.tokenizer_digest,
        "quantisation": source.quantisation,
        "model_type": source.architecture.model_type,
        "window_length": plan.max_length,
        "chat_template": (source.tokenizer.chat_template or "") if TURNS in plan.corpus.spans else None,
        "device": trial.device,
        "versions": storage_versions() | source.library_versions(),
        "checked_with": source.library_versions(),
    }


def _checked_again(plan: ExtractionPlan, provenance: dict[str, Any], trial: Trial) -> dict[str, Any]:
    """The first fingerprint stays, since the completion records name it."""
    known, source = Identity.on_record(provenance), plan.source
    fingerprints = tuple(dict.fromkeys([*known.fingerprints, *trial.identity.fingerprints]))
    identity = Identity(
        fingerprints, {**trial.identity.sketches, **known.sketches}, known.token_sketch or source.token_sketch
    )
    checked = {"stamp": source.origin()["stamp"], "checked_with": source.library_versions()}
    return {**provenance, **identity.for_the_record(), **checked}


def _component(plan: ExtractionPlan, trial: Trial, name: str) -> Component:
    dtype = plan.recipe.dtype
    if dtype == "auto":
        dtype = "float32" if trial.peaks[name] > _NEAR_FLOAT16_LIMIT else "float16"
        if dtype == "float32":
            notify(f"{name} reaches {trial.peaks[name]:,.0f}, near float16's limit: storing compressed float32.")
    return Component(
        first_layer=trial.axes[name][0],
        last_layer=trial.axes[name][-1],
        layers=[layer for component, layer in trial.points if component == name],
        width=trial.widths[name],
        heads=trial.heads if name == "attn" else None,
        dtype=dtype,
        # Widened 16-bit values are half zeros. Anything else hardly compresses.
        compressed=dtype == "float32" and plan.recipe.compute_dtype != "float32",
        chunk_rows=chunk_rows_for(trial.widths[name] * np.dtype(dtype).itemsize, plan.partition_rows),
    )


def _mention_twins(files: Files, plan: ExtractionPlan, identity: Identity) -> None:
    for label in stored_labels(files):
        other = read_plan(files, label)
        if identity.has_weights_of(Identity.on_record(other.provenance)) and other.revision != plan.source.revision:
            notify(f"Warning: {plan.source.label} and {label} have identical weights.")


def _compute(files: Files, plan: ExtractionPlan, saved: ModelPlan, trial: Trial, engine: Engine) -> None:
    points = planned_points(saved)
    if not plan.missing(points):
        notify(f"{saved.label} is already in {files.location}: nothing to do.")
        return
    stretches = plan.stretches(points)
    batching = replace(trial.batching(plan.batch_tokens), lookahead=stretches.lookahead)
    with progress_bar(f"Extracting {saved.label}", stretches.n_tokens, "tokens") as bar:
        engine.work_through(partial(write_stretches, files, saved, batching), stretches, bar.update)
