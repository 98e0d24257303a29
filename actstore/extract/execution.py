"""Carries out one model's extraction: loads the model, checks it against the store, and writes what is missing.

Two kinds of plan meet here. `plan` is always the `ExtractionPlan` from `planning.py`, which says what this command
has to do. `model_plan` is the `ModelPlan` that the store keeps, which describes the stored model.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from actstore.compute.cluster import Cluster
from actstore.compute.progress import progress_bar
from actstore.corpus.tables import TURNS
from actstore.extract.layout import RowLayout, storage_versions
from actstore.extract.models import Models
from actstore.extract.partition_groups import PartitionGroup, split_into_phases
from actstore.extract.planning import ExtractionPlan
from actstore.extract.resuming import compute_rows, first_changed_point, first_rows_with_tokens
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
_MAX_USUAL_PACKING_ERROR = 0.05  # real models' rows move by about 0.5%


def execute(plan: ExtractionPlan, models: Models) -> None:
    """Extract all that a plan finds missing, while holding the lock on its model's label."""
    files = plan.files
    source = plan.source
    with ExitStack() as lock:
        # A new store is made only once the model has passed its trial, and until then there is nothing to lock.
        store_existed = is_store(files)
        if store_existed:
            files = lock.enter_context(model_lock(files, source.label))
            if not _is_current(plan):
                plan = plan.replan()
        if plan.is_done:
            plan.corpus.save()
            notify(f"{source.label} is already in {files.location}: nothing to do.")
            return
        model = models.open(source, plan.workload, plan.memory, plan.files)
        trial = run_plan_trial(plan, model)
        plan.corpus.save()
        if not store_existed:
            files = lock.enter_context(model_lock(files, source.label))
            if stored_plan(files, source.label):
                raise ActstoreError(f"Another process has just written {source.label}. Run the command again.")
        model_plan = _initial_model_plan(files, plan, trial, model)
        _extract_segments(files, plan, model_plan, trial, model)


def _is_current(plan: ExtractionPlan) -> bool:
    """Tell whether the stored model is still as it was when planned. Another process may have written it since."""
    if stored_plan(plan.files, plan.source.label) != plan.on_disk:
        return False
    return plan.inventory is None or plan.inventory.is_current(plan.files)


def run_plan_trial(plan: ExtractionPlan, model: OpenModel) -> Trial:
    """Run the model on a few of the plan's texts to check its components, and return what that trial found.

    A model is refused if the store has other weights or other values under its label.
    """
    segment = plan.trial_segment
    label = plan.source.label
    points = list(plan.earlier_points)
    for edit in plan.settings.edits:
        points.extend(edit.points)
    trial = model.run_trial(
        segment.windows,
        segment.layout.rows.members,
        components=plan.components,
        layers=plan.settings.layers,
        points=points,
        may_be_longer=len(plan.unfinished_segments(plan.points)) > 1,
        needs_peaks=plan.recipe.dtype == "auto",
    )
    if plan.edit_records:
        trial = _with_edits(plan, trial)
    has_outputs = any(component in OUTPUTS for component, _ in plan.points)
    if has_outputs and not segment.layout.tables["tokens"]["special"].iloc[0]:
        notify("Nothing comes before a text's first token, so its logprob and entropy are 0. --bos gives it its own.")
    if plan.stored and not trial.identity.has_weights_of(plan.stored.provenance.identity):
        raise label_taken_error(plan.files, label, "other weights")
    batching = model.batching(trial, plan.buffer_bytes_per_token)
    changed_point = first_changed_point(plan, batching, model.engine)
    if changed_point:
        raise label_taken_error(plan.files, label, other_values_at(changed_point))
    return trial


def _with_edits(plan: ExtractionPlan, trial: Trial) -> Trial:
    """Return the trial of the edited model: its identity includes the plan's edits, and its batches apply them."""
    changes = bound_edits(plan.source, trial, plan.settings.edits)
    if plan.reader.edit_filters and not plan.trial_segment.layout.tables["tokens"][EDITED].any():
        notify("Warning: the edits' filters select no token of the first texts.")
    identity = trial.identity.edited(plan.edit_records)
    batching = replace(trial.allowed_batching, changes=changes)
    return replace(trial, identity=identity, allowed_batching=batching)


def _initial_model_plan(files: Files, plan: ExtractionPlan, trial: Trial, model: OpenModel) -> ModelPlan:
    """Build the model's plan for the store, and clear away what an abandoned run left there.

    The plan has every component, but no new segment yet. Those are added as they are tokenised.
    """
    source = plan.source
    if plan.stored:
        if plan.stored != plan.on_disk:
            drop_later_segments(files, plan.stored, plan.corpus.manifest)
        model_plan = replace(plan.stored, provenance=_updated_provenance(plan, plan.stored.provenance, trial))
    else:
        remove_model_files(files, source.label)
        _warn_of_identical_weights(files, plan, trial.identity)
        provenance = _new_provenance(plan, trial)
        model_plan = ModelPlan(source.label, source.revision, source.step, plan.recipe, provenance, plan.partition_rows)
    if trial.absent:
        absent_layers = {**model_plan.provenance.absent_layers, **trial.absent}
        model_plan = replace(model_plan, provenance=replace(model_plan.provenance, absent_layers=absent_layers))
    scalings = _fit_int8_scalings(plan, trial, model)
    names = dict.fromkeys(name for name, _ in trial.points)
    components = {name: _describe_component(plan, trial, name, scalings) for name in names}
    return with_components(model_plan, components)


def _fit_int8_scalings(plan: ExtractionPlan, trial: Trial, model: OpenModel) -> dict[Point, str]:
    """Fit an int8 scaling to the first rows of each point that has none yet, and return each in its stored form.

    The result is empty unless the model is stored as int8.
    """
    points = [point for point in trial.points if point not in plan.earlier_points and point[0] not in OUTPUTS]
    if plan.recipe.dtype != "int8" or not points:
        return {}
    rows = plan.trial_segment.layout.rows
    windows = plan.trial_segment.windows
    max_rows = min(SAMPLE_ROWS, plan.partition_rows)
    chosen = first_rows_with_tokens(rows, windows, max_rows, enough_tokens=2 * SAMPLE_ROWS)
    request = RowRequest(0, points, rows.take(chosen))
    row_format = RowFormat(plan.recipe.pool, trial.widths, dict.fromkeys(trial.widths, "float32"))
    batching = model.batching(trial, plan.buffer_bytes_per_token)
    sample = compute_rows(model.engine, request, windows, row_format, batching)
    return {point: str(Scaling.of(values)) for point, values in sample.items()}


def _new_provenance(plan: ExtractionPlan, trial: Trial) -> Provenance:
    """Record where a model that is new to the store came from, and what it is run with."""
    source = plan.source
    chat_template = None
    if SPANS + TURNS in plan.corpus.manifest.kinds:  # the corpus is of chats
        chat_template = source.tokenizer.chat_template or ""
    return Provenance(
        **source.origin(),
        **trial.identity.to_record(),
        edits=plan.edit_records,
        tokenizer=source.tokenizer_digest,
        quantisation=source.quantisation,
        model_type=source.architecture.model_type,
        window_length=plan.max_length,
        chat_template=chat_template,
        device=trial.device,
        versions=storage_versions() | source.library_versions(),
        checked_with=source.library_versions(),
    )


def _updated_provenance(plan: ExtractionPlan, provenance: Provenance, trial: Trial) -> Provenance:
    """Add to a stored model's provenance the fingerprints, files and libraries that it has just been checked with.

    The first fingerprint stays first, since the completion records name it.
    """
    source = plan.source
    stored = provenance.identity
    fingerprints = tuple(dict.fromkeys([*stored.fingerprints, *trial.identity.fingerprints]))
    sketches = {**trial.identity.sketches, **stored.sketches}
    identity = Identity(fingerprints, sketches, stored.token_sketch or source.token_sketch)
    checked = replace(provenance, stamp=source.origin()["stamp"], checked_with=source.library_versions())
    return checked.with_identity(identity)


def _describe_component(plan: ExtractionPlan, trial: Trial, name: str, scalings: dict[Point, str]) -> Component:
    """Decide how a component is stored: its layers, width, dtype, compression and chunks."""
    dtype = _choose_dtype(plan, trial, name)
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


def _choose_dtype(plan: ExtractionPlan, trial: Trial, name: str) -> str:
    """Return a component's stored dtype. `auto` means float16, unless the trial's values came near its limit."""
    if name in OUTPUTS:
        return "float32"
    if plan.recipe.dtype != "auto":
        return plan.recipe.dtype
    cannot_overflow = name in trial.in_float16 and plan.recipe.pool != "sum"
    if cannot_overflow or trial.peaks[name] <= _NEAR_FLOAT16_LIMIT:
        return "float16"
    notify(f"{name} reaches {trial.peaks[name]:,.0f}, near float16's limit: storing compressed float32.")
    return "float32"


def _warn_of_identical_weights(files: Files, plan: ExtractionPlan, identity: Identity) -> None:
    """Warn if the store has these very weights as another revision."""
    for label in stored_labels(files):
        other = read_plan(files, label)
        if identity.has_weights_of(other.provenance.identity) and other.revision != plan.source.revision:
            notify(f"Warning: {plan.source.label} and {label} have identical weights.")


def _extract_segments(
    files: Files, plan: ExtractionPlan, model_plan: ModelPlan, trial: Trial, model: OpenModel
) -> None:
    """Write the tables and the missing rows of every unfinished segment, a group of segments at a time."""
    points = planned_points(model_plan)
    manifest = plan.corpus.manifest
    label = model_plan.label
    unfinished = plan.unfinished_segments(points)
    if not unfinished:
        write_tree(files, model_plan, manifest)
        save_plan(files, model_plan)
        notify(f"{label} is already in {files.location}: nothing to do.")
        return
    batching = model.batching(trial, plan.buffer_bytes_per_token)
    gathers_on_host = plan.gathers_on_host
    n_tokenless_words = 0
    n_long_texts = 0
    with progress_bar(f"Extracting {label}", plan.estimate().tokens, "tokens") as bar:
        for layouts in _lay_out_segments(files, plan, unfinished, model.cluster):
            groups: list[PartitionGroup] = []
            for index, layout in layouts.items():
                if index != plan.trial_segment.index:  # which was checked when it was chosen
                    plan.require_same_tables(index, layout)
                identity = manifest.segments[index].identity
                input_digest = plan.reader.input_digest(index)
                model_plan = with_segment(files, model_plan, index, layout.tables, identity, input_digest)
                if not len(layout.rows):
                    continue
                windows = plan.windows_of(index, layout)
                groups += plan.partition_groups(points, model_plan.first_rows[index], layout, windows)
                words = layout.tables["words"]
                n_tokenless_words += int((words["first_token"] == words["stop_token"]).sum())
                n_long_texts += windows.n_long_texts
            if not model_plan.n_rows:
                continue
            if not manifest.is_segmented:
                write_tree(files, model_plan, manifest)
            save_plan(files, model_plan)
            write = partial(write_partition_groups, files, model_plan, batching, gathers_on_host)
            for phase in split_into_phases(groups, model_plan.partition_rows):
                model.engine.work_through(write, phase, bar.update)
        if manifest.is_segmented:  # only now, so that plain xarray never takes unwritten rows for NaN
            write_tree(files, model_plan, manifest)
    _warn_of_packing_error(files, model_plan, model_plan.first_rows[unfinished[0]])
    if n_tokenless_words:
        notify(f"{n_tokenless_words:,} words have no token in {label}: they are NaN, and probes leave them out.")
    if n_long_texts:
        notify(f"{n_long_texts:,} texts are over {plan.max_length} tokens, and are read in overlapping windows.")


def _warn_of_packing_error(files: Files, model_plan: ModelPlan, first_row: int) -> None:
    """Warn if int8 has moved the rows from `first_row` on by far more than is usual, and name the worst point."""
    if model_plan.recipe.dtype != "int8":
        return
    worst_point = None
    worst_error = _MAX_USUAL_PACKING_ERROR
    for partition in partitions_of(range(first_row, model_plan.n_rows), model_plan.partition_rows):
        for point, shard in read_record(files, model_plan, partition).items():
            if shard.error > worst_error:
                worst_point = point
                worst_error = shard.error
    if worst_point:
        component, layer = worst_point
        notify(
            f"Warning: int8 moves the rows of {component} layer {layer} by up to {worst_error:.0%} of their length. "
            "Store these under another --name without --dtype int8."
        )


def _lay_out_segments(
    files: Files, plan: ExtractionPlan, indices: list[int], cluster: Cluster
) -> Iterator[dict[int, RowLayout]]:
    """Yield these segments' layouts by index, a group of segments at a time. The trial segment's is reused."""
    if indices[0] == plan.trial_segment.index:
        yield {indices[0]: plan.trial_segment.layout}
        indices = indices[1:]
    # By now the store has every table of the corpus, so workers read them there.
    reader = replace(plan.reader, read_table=files.read_table)
    yield from reader.lay_out_in_groups(indices, cluster)
