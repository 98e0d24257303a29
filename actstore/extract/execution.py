"""Carries out one model's plan: loads it, holds it to what is stored, and writes what is missing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from actstore.compute.cluster import Cluster
from actstore.compute.progress import progress_bar
from actstore.corpus.tables import TURNS
from actstore.extract.layout import RowLayout, storage_versions
from actstore.extract.models import Models
from actstore.extract.partition_groups import PartitionGroup, in_turns
from actstore.extract.planning import ExtractionPlan
from actstore.extract.resuming import compute_rows, few_rows, first_changed_point
from actstore.extract.writing import write_partition_groups
from actstore.messages import ActstoreError, notify
from actstore.models.checking.trial import Trial, bound_edits
from actstore.models.edits import EDITED
from actstore.models.identity import Identity, other_values_at
from actstore.models.opening import OpenModel
from actstore.models.running.gathering import RowFormat, RowRequest
from actstore.points import OUTPUTS, Point
from actstore.store.activations.inventory import partitions_of
from actstore.store.activations.packing import SAMPLE_ROWS, Scaling
from actstore.store.activations.plan import Component, ModelPlan, chunk_rows_for, read_plan, stored_labels
from actstore.store.activations.provenance import Provenance
from actstore.store.activations.records import planned_points, read_record
from actstore.store.corpus.manifest import SPANS
from actstore.store.corpus.root import is_store
from actstore.store.io.files import Files
from actstore.store.io.locks import model_lock
from actstore.store.writer import (
    drop_later_segments,
    label_taken_error,
    remove_model_files,
    save_plan,
    stored_plan,
    with_components,
    with_segment,
)
from actstore.store.zarr_tree import write_tree

_NEAR_FLOAT16_LIMIT = 65504 / 4
_MOST_USUAL_PACKING_ERROR = 0.05  # real models' rows move by about 0.5%


def execute(plan: ExtractionPlan, models: Models) -> None:
    files, source = plan.files, plan.source
    with ExitStack() as lock:
        # A new store is made only once the model has passed its trial, and until then there is nothing to lock.
        if existed := is_store(files):
            files = lock.enter_context(model_lock(files, source.label))
            plan = plan if _still_holds(plan) else plan.made_anew()
        if plan.is_done:
            plan.draft.save()
            notify(f"{source.label} is already in {files.location}: nothing to do.")
            return
        model = models.open(source, plan.workload, plan.memory, plan.files)
        trial = run_plan_trial(plan, model)
        plan.draft.save()
        if not existed:
            files = lock.enter_context(model_lock(files, source.label))
            if stored_plan(files, source.label):
                raise ActstoreError(f"Another process has just written {source.label}. Run the command again.")
        _compute(files, plan, _to_save(files, plan, trial, model), trial, model)


def _still_holds(plan: ExtractionPlan) -> bool:
    """Another process may have written between the planning and the lock."""
    if stored_plan(plan.files, plan.source.label) != plan.on_disk:
        return False
    return plan.inventory is None or plan.inventory.is_current(plan.files)


def run_plan_trial(plan: ExtractionPlan, model: OpenModel) -> Trial:
    """Refuses a model that is not the one stored under its label."""
    lead, label = plan.lead, plan.source.label
    trial = model.run_trial(
        lead.windows,
        lead.layout.rows.members,
        components=plan.components,
        layers=plan.settings.layers,
        points=[*plan.earlier_points, *(point for edit in plan.settings.edits for point in edit.points)],
        may_be_longer=len(plan.unfinished_segments(plan.points)) > 1,
    )
    if plan.edits:
        trial = _edited(plan, trial)
    if plan.source.with_head and not lead.layout.tables["tokens"]["special"].iloc[0]:
        notify("Nothing comes before a text's first token, so its logprob and entropy are 0. --bos gives it its own.")
    if plan.stored and not trial.identity.has_weights_of(plan.stored.provenance.identity):
        raise label_taken_error(plan.files, label, "other weights")
    if changed := first_changed_point(plan, model.batching(trial, plan.buffer_bytes_per_token), model.engine):
        raise label_taken_error(plan.files, label, other_values_at(changed))
    return trial


def _edited(plan: ExtractionPlan, trial: Trial) -> Trial:
    changes = bound_edits(plan.source, trial, plan.settings.edits)
    if plan.reader.edit_filters and not plan.lead.layout.tables["tokens"][EDITED].any():
        notify("Warning: the edits' filters select no token of the first texts.")
    identity = trial.identity.edited(plan.edits)
    return replace(trial, identity=identity, allowed_batching=replace(trial.allowed_batching, changes=changes))


def _to_save(files: Files, plan: ExtractionPlan, trial: Trial, model: OpenModel) -> ModelPlan:
    """With all but the segments that are still to be read."""
    source = plan.source
    if plan.stored:
        if plan.stored != plan.on_disk:
            drop_later_segments(files, plan.stored, plan.draft.manifest)
        saved = replace(plan.stored, provenance=_checked_again(plan, plan.stored.provenance, trial))
    else:
        remove_model_files(files, source.label)
        _mention_twins(files, plan, trial.identity)
        names = source.label, source.revision, source.step
        saved = ModelPlan(*names, plan.recipe, _provenance(plan, trial), plan.partition_rows)
    if trial.absent:
        absent = {**saved.provenance.absent_layers, **trial.absent}
        saved = replace(saved, provenance=replace(saved.provenance, absent_layers=absent))
    scalings = _scalings(plan, trial, model)
    names_asked = dict.fromkeys(name for name, _ in trial.points)
    return with_components(saved, {name: _component(plan, trial, name, scalings) for name in names_asked})


def _scalings(plan: ExtractionPlan, trial: Trial, model: OpenModel) -> dict[Point, str]:
    """For int8, from the first rows of each point that has none yet."""
    points = [point for point in trial.points if point not in plan.earlier_points and point[0] not in OUTPUTS]
    if plan.recipe.dtype != "int8" or not points:
        return {}
    rows, windows = plan.lead.layout.rows, plan.lead.windows
    most = min(SAMPLE_ROWS, plan.partition_rows)
    parcel = RowRequest(0, points, rows.take(few_rows(rows, windows, most, enough_tokens=2 * SAMPLE_ROWS)))
    row_format = RowFormat(plan.recipe.pool, trial.widths, dict.fromkeys(trial.widths, "float32"))
    sample = compute_rows(model.engine, parcel, windows, row_format, model.batching(trial, plan.buffer_bytes_per_token))
    return {point: str(Scaling.of(values)) for point, values in sample.items()}


def _provenance(plan: ExtractionPlan, trial: Trial) -> Provenance:
    source = plan.source
    return Provenance(
        **source.origin(),
        **trial.identity.to_record(),
        edits=plan.edits,
        tokenizer=source.tokenizer_digest,
        quantisation=source.quantisation,
        model_type=source.architecture.model_type,
        window_length=plan.max_length,
        chat_template=(source.tokenizer.chat_template or "") if SPANS + TURNS in plan.draft.manifest.kinds else None,
        device=trial.device,
        versions=storage_versions() | source.library_versions(),
        checked_with=source.library_versions(),
    )


def _checked_again(plan: ExtractionPlan, provenance: Provenance, trial: Trial) -> Provenance:
    """The first fingerprint stays, since the completion records name it."""
    known, source = provenance.identity, plan.source
    fingerprints = tuple(dict.fromkeys([*known.fingerprints, *trial.identity.fingerprints]))
    identity = Identity(
        fingerprints, {**trial.identity.sketches, **known.sketches}, known.token_sketch or source.token_sketch
    )
    checked = replace(provenance, stamp=source.origin()["stamp"], checked_with=source.library_versions())
    return checked.with_identity(identity)


def _component(plan: ExtractionPlan, trial: Trial, name: str, scalings: dict[Point, str]) -> Component:
    dtype = "float32" if name in OUTPUTS else plan.recipe.dtype
    if dtype == "auto":
        cannot_overflow = name in trial.in_float16 and plan.recipe.pool != "sum"
        dtype = "float16" if cannot_overflow or trial.peaks[name] <= _NEAR_FLOAT16_LIMIT else "float32"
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
        chunk_rows=chunk_rows_for(trial.widths[name], dtype, plan.partition_rows),
        scalings={str(layer): scaling for (component, layer), scaling in scalings.items() if component == name},
    )


def _mention_twins(files: Files, plan: ExtractionPlan, identity: Identity) -> None:
    for label in stored_labels(files):
        other = read_plan(files, label)
        if identity.has_weights_of(other.provenance.identity) and other.revision != plan.source.revision:
            notify(f"Warning: {plan.source.label} and {label} have identical weights.")


def _compute(files: Files, plan: ExtractionPlan, saved: ModelPlan, trial: Trial, model: OpenModel) -> None:
    points, manifest, reader = planned_points(saved), plan.draft.manifest, plan.reader
    if not (unfinished := plan.unfinished_segments(points)):
        write_tree(files, saved, manifest)
        save_plan(files, saved)
        notify(f"{saved.label} is already in {files.location}: nothing to do.")
        return
    batching, odd_texts = model.batching(trial, plan.buffer_bytes_per_token), Counter[str]()
    gathers_on_host = plan.gathers_on_host
    with progress_bar(f"Extracting {saved.label}", plan.estimate().tokens, "tokens") as bar:
        for wave in _waves(files, plan, unfinished, model.cluster):
            stretches: list[PartitionGroup] = []
            for index, layout in wave.items():
                if index != plan.lead.index:
                    plan.require_same_tables(index, layout)
                identity = manifest.segments[index].identity
                saved = with_segment(files, saved, index, layout.tables, identity, reader.read_from(index))
                if len(layout.rows):
                    windows = plan.lead.windows if index == plan.lead.index else plan.source.windows(layout.alignment)
                    stretches += plan.stretches(points, saved.first_rows[index], layout, windows) or ()
                    words = layout.tables["words"]
                    odd_texts.update(
                        words=int((words["first_token"] == words["stop_token"]).sum()), texts=windows.long_texts
                    )
            if not saved.n_rows:
                continue
            if not manifest.is_segmented:
                write_tree(files, saved, manifest)
            save_plan(files, saved)
            for turn in in_turns(stretches, saved.partition_rows):
                model.engine.work_through(
                    partial(write_partition_groups, files, saved, batching, gathers_on_host), turn, bar.update
                )
        if manifest.is_segmented:  # only now, so that plain xarray never takes unwritten rows for NaN
            write_tree(files, saved, manifest)
    _warn_of_packing_error(files, saved, saved.first_rows[unfinished[0]])
    if odd_texts["words"]:
        notify(f"{odd_texts['words']:,} words have no token in {saved.label}: they are NaN, and probes leave them out.")
    if odd_texts["texts"]:
        notify(f"{odd_texts['texts']:,} texts are over {plan.max_length} tokens, and are read in overlapping windows.")


def _warn_of_packing_error(files: Files, plan: ModelPlan, first_row: int) -> None:
    """Say so if int8 has moved the rows from `first_row` on by far more than is usual."""
    if plan.recipe.dtype != "int8":
        return
    partitions = partitions_of(range(first_row, plan.n_rows), plan.partition_rows)
    shards = (item for partition in partitions for item in read_record(files, plan, partition).items())
    point, worst = max(shards, key=lambda item: item[1].error, default=(None, None))
    if point and worst and worst.error > _MOST_USUAL_PACKING_ERROR:
        notify(
            f"Warning: int8 moves the rows of {point[0]} layer {point[1]} by up to {worst.error:.0%} of their length. "
            "Store these under another --name without --dtype int8."
        )


def _waves(files: Files, plan: ExtractionPlan, indices: list[int], cluster: Cluster) -> Iterator[dict[int, RowLayout]]:
    """By now the store has every table, so workers read them there."""
    if indices[0] == plan.lead.index:
        yield {indices[0]: plan.lead.layout}
        indices = indices[1:]
    yield from replace(plan.reader, read_table=files.read_table).in_waves(indices, cluster)
