"""Runs the trial: a few small forward passes, made once a model is loaded.

They find which points the model has, whether each is what it claims (`components.py`), how texts may be batched
(`neighbours.py`), and the model's identity. A trial is kept among the runner's proofs, and serves again for the same
points and for texts that are no longer.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from actstore.messages import ActstoreError, notify
from actstore.models.backends.runner import Runner
from actstore.models.checking.components import Values, check_components, points_for_checks
from actstore.models.checking.neighbours import NeighbourTrial, pack_widths, points_to_compare
from actstore.models.editing import BoundEdit, bind
from actstore.models.edits import Edit, FittedOn, parts_of
from actstore.models.identity import FIXED_IDS, Identity, sketch, sketch_name
from actstore.models.loaded import LoadedModel
from actstore.models.running.engines import Engine
from actstore.models.sources import ModelSource
from actstore.models.structure.layers import wanted_points, without_absent
from actstore.models.text.batching import PACK_WIDTH, Batch, Batching
from actstore.models.text.windows import Window, Windows
from actstore.options import Numbers, format_numbers
from actstore.points import Point

_TEXTS = 7
_TOKENS_PER_TEXT = 16
_TEXTS_IN_FLOAT32 = 2  # the rest only show how large 16-bit values get
_FEWEST_DISTINCT_TOKENS = 3  # a text of one repeated token can have the same values however it is batched


@dataclass(frozen=True)
class Trial:
    """The findings of a trial, which are what only a loaded model can tell."""

    identity: Identity
    device: str
    points: list[Point]  # those that were asked for, and that the model has
    axes: dict[str, range]  # each component's layers
    absent: dict[str, list[int]]  # those of them that it has no values for
    widths: dict[str, int]  # by component
    heads: int | None  # of `attn`
    peaks: dict[str, float]  # the largest magnitude seen in each component
    in_float16: set[str]  # the components that the model itself computes in float16
    allowed_batching: Batching  # with no size yet
    notices: list[str]


class _KeptTrial(NamedTuple):
    """A trial's passes at some points, with what limits their use for other texts."""

    trial: Trial
    length: int  # of the longest text that it covers, up to that of a packed row
    ids: list[list[int]]  # of the texts that its peaks are of


def try_model(
    source: ModelSource,
    engine: Engine,
    windows: Windows,
    tokens: np.ndarray,
    components: Sequence[str],
    layers: Numbers | None,
    further: Sequence[Point] = (),
    *,
    may_be_longer: bool = False,
    needs_peaks: bool = False,
) -> Trial:
    """Run the trial on the windows that hold a few of `tokens`, and show the user its notices.

    It checks these `layers` of these `components`, and the `further` points. `may_be_longer` says that texts longer
    than these windows will be run too. Unless `needs_peaks` is set, `peaks` and `in_float16` may be those of an earlier
    call's texts. Weights that lack the fingerprint in the settings are refused.
    """
    evenly_spaced = np.linspace(0, len(tokens) - 1, _TEXTS + 1).astype(int)
    sample = windows.holding(tokens[evenly_spaced])
    longest = windows.window(int(windows.lengths.argmax()))
    if may_be_longer:
        longest = Window(np.resize(longest.ids, source.max_length), np.arange(source.max_length))
    trial = engine.call(partial(_recall_or_run_trial, components, layers, further, sample, longest, needs_peaks))
    if source.settings.fingerprint not in (None, *trial.identity.fingerprints):
        raise _different_weights_error(source, trial.identity, str(source.settings.fingerprint))
    for notice in trial.notices:
        notify(notice)
    if not source.reads_text:
        return trial
    return replace(trial, identity=replace(trial.identity, token_sketch=source.token_sketch))


def require_fitted_on(source: ModelSource, identity: Identity, fitted_on: FittedOn) -> None:
    """Refuse a model that is not the one that a saved probe or an eraser was fitted on."""
    if not identity.has_weights_of(fitted_on.identity):
        fitted_on.require_compute_dtype(source.compute_dtype)
        raise _different_weights_error(source, identity, fitted_on.identity.fingerprints[0], fitted_on.adapter)
    difference = identity.difference_from(fitted_on.identity, fitted_on.extraction["compute_dtype"])
    if difference:
        raise ActstoreError(f"{source.label} is a different model from the one that was probed: it has {difference}.")


def bound_edits(source: ModelSource, trial: Trial, edits: Sequence[Edit]) -> list[BoundEdit]:
    """Bind edits to a model, refusing any that comes from a probe or an eraser of another model.

    The trial must have included the edits' points.
    """
    for edit in parts_of(edits):
        if edit.source and not edit.source.is_from_array:
            require_fitted_on(source, trial.identity, edit.source)
    return bind(edits, trial.widths, trial.heads)


def _different_weights_error(
    source: ModelSource, identity: Identity, expected: str, adapter: str | None = None
) -> ActstoreError:
    """Return the error for a model that lacks the `expected` fingerprint.

    `adapter` is the one that the expected model had, if any.
    """
    origin = source.origin()
    name = " with the adapter ".join(filter(None, [origin["model"] or source.label, origin["adapter"]]))
    advice = f" The probe's own had the adapter {adapter}: name it with --adapter." if adapter else ""
    return ActstoreError(
        f"{name} is a different model: its weights have the fingerprint {identity.fingerprints[0]}, "
        f"not {expected}.{advice}"
    )


def _recall_or_run_trial(
    components: Sequence[str],
    layers: Numbers | None,
    further: Sequence[Point],
    sample: Sequence[Window],
    longest: Window,
    needs_peaks: bool,
    model: LoadedModel,
) -> Trial:
    """Do the work of `try_model` in the process that has the model. An earlier trial serves if it covers this one."""
    runner = model.runner
    axes = {name: runner.layers_of(name) for name in components}
    requested = wanted_points(axes, layers)
    row_widths = pack_widths(model) or (PACK_WIDTH,)
    n_texts = _TEXTS if runner.dtype.itemsize < 4 else _TEXTS_IN_FLOAT32
    texts = _trial_windows(sample, n_texts, row_widths[0])
    ids = [text.ids.tolist() for text in texts]
    length = min(len(longest), row_widths[-1])

    key = ("trial", tuple(axes), tuple(requested), frozenset(further), runner.final_norm)
    kept = runner.proofs.get(key)
    if kept and kept.length >= length and (kept.ids == ids or not needs_peaks):
        return kept.trial
    trial = _run_trial(model, axes, requested, further, texts, longest)
    if len(set(ids[-1])) >= _FEWEST_DISTINCT_TOKENS:
        runner.proofs[key] = _KeptTrial(trial, length, ids)
    return trial


def _run_trial(
    model: LoadedModel,
    axes: dict[str, range],
    requested: list[Point],
    further: Sequence[Point],
    texts: Sequence[Window],
    longest: Window,
) -> Trial:
    """Check the `requested` and the `further` points on these short texts, of which the last is the test text."""
    runner = model.runner
    absent, notices = _absent_layers(runner, requested, further)
    available = without_absent(requested, absent)
    points = sorted({*available, *further})

    *others, text = texts
    compared = points_to_compare(model, points)
    batch = Batch.of([[text]])
    alone = model.capture(batch, {*compared, *points_for_checks(runner, points)})
    check_components(model, points, batch, alone)

    neighbours = NeighbourTrial(model, text, others, {point: alone[point] for point in compared})
    pads = neighbours.pads()
    packs = pads and neighbours.packs(longest)
    if neighbours.changed_values:
        layout = "sorted by length" if pads else "of equal length"
        notices.append(f"Batching changed this model's values in a trial, so batches will hold texts {layout}: slower.")
    allowed_widths = pack_widths(model) if packs else ()

    sketched = {*points, ("resid", 1)} & compared
    return Trial(
        identity=_measure_identity(model, sketched),
        device=runner.device.type,
        points=available,
        axes=axes,
        absent=absent,
        widths={component: alone[component, layer].shape[1] for component, layer in points},
        heads=next((_head_shape(runner, layer)[0] for component, layer in points if component == "attn"), None),
        peaks=_peaks({point: neighbours.together[point] for point in points}),
        in_float16=_computed_in_float16(model, neighbours.together),
        allowed_batching=Batching(0, allowed_widths, pads, length_switches=runner.architecture.length_switches),
        notices=notices,
    )


def _peaks(values: Values) -> dict[str, float]:
    """Return each component's largest absolute value, over all its layers."""
    peaks: dict[str, float] = {}
    for (component, _), point_values in values.items():
        peaks[component] = max(peaks.get(component, 0.0), float(np.abs(point_values).max()))
    return peaks


def _computed_in_float16(model: LoadedModel, values: Values) -> set[str]:
    """Return the components whose values are all float16. A float16 model may keep some, such as T5's, in float32."""
    if model.compute_dtype != "float16":
        return set()
    with np.errstate(over="ignore"):
        wider = {
            name
            for (name, _), point_values in values.items()
            if (point_values.astype(np.float16) != point_values).any()
        }
    return {name for name, _ in values} - wider


def _absent_layers(
    runner: Runner, requested: Sequence[Point], stored: Sequence[Point]
) -> tuple[dict[str, list[int]], list[str]]:
    """Find the layers to leave out of a model whose blocks are not all alike.

    Return those layers for each requested component that has any, and notices for the user. A layer is left out if it
    lacks the component, or has it in an unusual shape. `stored` are points that the store has.
    """
    absent = {component: runner.layers_without(component) for component, _ in requested}
    notices = []
    for component in absent:
        lacking = [layer for name, layer in requested if name == component and layer in absent[name]]
        if lacking:
            notices.append(f"This model has no {component} at layers {format_numbers(lacking)}, so they are left out.")
    mixed = [layer for layer in runner.layers_with_other_mixers() if ("attn_out", layer) in requested]
    if mixed:
        notices.append(
            f"At layers {format_numbers(mixed)}, attn_out holds what a convolution or state-space layer adds, "
            "in place of attention or beside it."
        )
    for component in absent:
        present = [layer for name, layer in requested if name == component and layer not in absent[name]]
        unusual = _layers_of_unusual_shape(runner, component, present, stored)
        if unusual:
            absent[component] = sorted([*absent[component], *unusual])
            shape = "heads of another number or width" if component == "attn" else "another width"
            notices.append(
                f"{component} has {shape} at layers {format_numbers(unusual)}, so they are left out. "
                "Extract those --layers under another --name."
            )
    return {component: layers for component, layers in absent.items() if layers}, notices


def _layers_of_unusual_shape(
    runner: Runner, component: str, layers: Sequence[int], stored: Sequence[Point]
) -> list[int]:
    """Return the layers where a component lacks its commonest shape: that of any stored layers, or else of these."""
    if not layers or component not in ("attn", "mlp_hidden", "router"):
        return []

    def shape_at(layer: int) -> object:
        return _head_shape(runner, layer) if component == "attn" else runner.traced_width((component, layer))

    shapes = {layer: shape_at(layer) for layer in layers}
    stored_shapes = [shape_at(layer) for name, layer in stored if name == component]
    usual, _ = Counter(stored_shapes or shapes.values()).most_common(1)[0]
    return [layer for layer, shape in shapes.items() if shape != usual]


def _head_shape(runner: Runner, layer: int) -> tuple[int | None, int]:
    """Return a layer's number of attention heads, or None if that is unknown, and their width together."""
    architecture = runner.architecture
    projection = runner.projection(layer)
    if projection is None:
        return architecture.heads, architecture.attn_width
    if projection.heads:
        return projection.heads, projection.width
    fits_config = architecture.heads and projection.width % architecture.heads == 0
    return architecture.heads if fits_config else None, projection.width


def _measure_identity(model: LoadedModel, points: Collection[Point]) -> Identity:
    """Run a fixed input, and return the model's fingerprints with a sketch of its values at each point."""
    ids = FIXED_IDS % model.runner.architecture.vocabulary
    values = model.capture(Batch.of([[Window(ids, np.arange(len(ids)))]]), points)
    return Identity(model.fingerprints, {sketch_name(point): sketch(values[point]) for point in sorted(points)})


def _trial_windows(windows: Sequence[Window], count: int, pack_width: int) -> list[Window]:
    """Return short windows for the trial: the openings of the `count` longest windows, and then a test text.

    The test text is the first opening less its last token, so that it is padded in a batch with the others. Any two of
    them fit in a packed row of `pack_width` tokens.
    """
    length = min(_TOKENS_PER_TEXT, max(pack_width // 2, 2))
    openings = [window.ids[:length] for window in sorted(windows, key=len, reverse=True)[:count]]
    openings[0] = np.resize(openings[0], max(len(openings[0]), min(4, length)))
    if len(openings) == 1:
        openings.append(openings[0][::-1])
    openings.append(openings[0][:-1])
    starts = np.cumsum([0, *map(len, openings)])
    return [Window(ids, np.arange(start, start + len(ids))) for ids, start in zip(openings, starts, strict=False)]
