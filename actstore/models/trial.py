"""A trial run at load: are the shapes right, do the components add up, and does batching change nothing?"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from actstore.messages import ActstoreError, notify
from actstore.models.backends.runner import BLOCK_OUT
from actstore.models.engines import Engine
from actstore.models.identity import Identity, relative_errors, rounding_at, sketch, sketch_name
from actstore.models.layers import wanted_points
from actstore.models.loaded import LoadedModel
from actstore.models.sources import ModelSource
from actstore.models.text.batching import PACK_WIDTH, Batch, Batching
from actstore.models.text.windows import Window, Windows
from actstore.options import Numbers
from actstore.points import Point

_Values = dict[Point, np.ndarray]
_TEXTS, _TOKENS_PER_TEXT = 7, 16
_FIXED_IDS = np.array([311, 1290, 57, 8443, 902, 20011, 17, 4680])  # stored sketches are of these


@dataclass(frozen=True)
class Trial:
    """What only a loaded model can tell."""

    identity: Identity
    device: str
    axes: dict[str, range]  # each component's layers
    widths: dict[str, int]
    peaks: dict[str, float]  # the largest magnitude seen
    pack_widths: tuple[int, ...]
    pads: bool
    slower_than_usual: bool

    def batching(self, batch_tokens: int) -> Batching:
        return Batching(batch_tokens, self.pack_widths, self.pads)


def try_model(
    source: ModelSource,
    engine: Engine,
    windows: Windows,
    tokens: np.ndarray,
    components: Sequence[str],
    layers: Numbers | None,
    further: Sequence[Point] = (),
) -> Trial:
    """On the texts of a few of `tokens`. Refuses weights that the settings do not allow."""
    sample = windows.holding(tokens[np.linspace(0, len(tokens) - 1, _TEXTS + 1).astype(int)])
    trial = engine.call(partial(_run_trial, components, layers, further, sample))
    if source.settings.fingerprint not in (None, *trial.identity.fingerprints):
        raise different_weights(source, trial.identity, str(source.settings.fingerprint))
    if trial.slower_than_usual:
        layout = "sorted by length" if trial.pads else "of equal length"
        notify(f"Batching changed this model's values in a trial, so batches will hold texts {layout}: slower.")
    return replace(trial, identity=replace(trial.identity, token_sketch=source.token_sketch))


def different_weights(source: ModelSource, identity: Identity, expected: str) -> ActstoreError:
    return ActstoreError(
        f"{source.origin()['model'] or source.label} is a different model: its weights have the fingerprint "
        f"{identity.fingerprints[0]}, not {expected}."
    )


def _run_trial(
    components: Sequence[str],
    layers: Numbers | None,
    further: Sequence[Point],
    sample: Sequence[Window],
    model: LoadedModel,
) -> Trial:
    runner = model.runner
    axes = {name: runner.layers_of(name) for name in components}
    points = sorted({*wanted_points(axes, layers), *further})
    pack_widths = _pack_widths(model)
    *others, last = _trial_windows(sample, pack_widths[0])
    summed_layers = sorted({layer for component, layer in points if component in ("attn_out", "mlp_out")})
    # In 16 bits, a fault of batching stands out from rounding best after one block.
    compared = {*points, *([("resid", 1)] if any(layer > 1 for _, layer in points) else [])}
    alone = model.capture(Batch.of([[last]]), {*compared, *_terms(summed_layers)})
    _check_shapes(model, alone)
    for layer in summed_layers:
        _check_sum(model, alone, layer)
    peaks: dict[str, float] = {}

    def last_text_in(rows: list[list[Window]]) -> _Values:
        together = model.capture(Batch.of(rows), compared)
        for point, values in together.items():
            if values.shape[1] != alone[point].shape[1]:
                raise ActstoreError(f"{point[0]} has no fixed width per token, so it cannot be stored.")
            peaks[point[0]] = max(peaks.get(point[0], 0.0), float(np.abs(values).max()))
        return {point: values[-len(last) :] for point, values in together.items()}

    def is_as_alone(values: _Values) -> bool:
        return all(_agree(values[p], alone[p], rounding_at(model.compute_dtype, p[1])) for p in compared)

    def packing_changes_nothing() -> bool:
        *apart, neighbour = ([window] for window in others)
        packed = last_text_in([*apart, [*neighbour, last]])
        if not is_as_alone(packed) or runner.dtype.itemsize >= 4:
            return is_as_alone(packed)
        # Rounding could hide a small leak. A batch of the same shape rounds alike, whatever the neighbour says.
        other_words = Window(np.roll(neighbour[0].ids, 1) // 2, neighbour[0].tokens)
        changed = last_text_in([*apart, [other_words, last]])
        return all(_agree(changed[point], packed[point], rounding_at("float32", 0)) for point in compared)

    packs = runner.can_pack and packing_changes_nothing()
    pads = packs or is_as_alone(last_text_in([[window] for window in (*others, last)]))
    return Trial(
        identity=_identity(model, compared),
        device=runner.device.type,
        axes=axes,
        widths={component: alone[component, layer].shape[1] for component, layer in points},
        peaks=peaks,
        pack_widths=pack_widths if packs else (),
        pads=pads,
        slower_than_usual=not pads or (runner.can_pack and not packs),
    )


def _identity(model: LoadedModel, points: Collection[Point]) -> Identity:
    ids = _FIXED_IDS % model.runner.architecture.vocabulary
    values = model.capture(Batch.of([[Window(ids, np.arange(len(ids)))]]), points)
    return Identity(model.fingerprints, {sketch_name(point): sketch(values[point]) for point in sorted(points)})


def _pack_widths(model: LoadedModel) -> tuple[int, ...]:
    """A GPU needs full batches of longer texts too. Rows of half the model's width add a twelfth to the work."""
    architecture = model.runner.architecture
    widest = min(architecture.sliding_window or architecture.max_length, architecture.max_length)
    wanted = (
        [PACK_WIDTH] if model.runner.device.type == "cpu" else [PACK_WIDTH, max(PACK_WIDTH, architecture.width // 2)]
    )
    return tuple(sorted({min(width, widest) for width in wanted}))


def _trial_windows(windows: Sequence[Window], pack_width: int) -> list[Window]:
    """The openings of a few texts, and last a shorter one, so that it has both neighbours and padding."""
    length = min(_TOKENS_PER_TEXT, max(pack_width // 2, 2))
    openings = [window.ids[:length] for window in sorted(windows, key=len, reverse=True)[:_TEXTS]]
    openings[0] = np.resize(openings[0], max(len(openings[0]), min(4, length)))
    openings.append(openings[0][:-1])
    starts = np.cumsum([0, *map(len, openings)])
    return [Window(ids, np.arange(start, start + len(ids))) for ids, start in zip(openings, starts, strict=False)]


def _terms(layers: list[int]) -> set[Point]:
    return {
        point
        for layer in layers
        for point in (("resid", layer - 1), ("attn_out", layer), ("mlp_out", layer), (BLOCK_OUT, layer))
    }


def _check_shapes(model: LoadedModel, values: _Values) -> None:
    architecture = model.runner.architecture
    expected = dict.fromkeys(("resid", "attn_out", "mlp_out"), architecture.width) | {"attn": architecture.attn_width}
    for (component, layer), captured in values.items():
        if captured.shape[1] != expected.setdefault(component, captured.shape[1]):
            raise ActstoreError(
                f"{component} layer {layer} of this {architecture.model_type} model has width {captured.shape[1]}, "
                f"not {expected[component]}, so it cannot be stored."
            )


def _check_sum(model: LoadedModel, values: _Values, layer: int) -> None:
    """The block's output must follow from its input and the two contributions, in the family's own form."""
    runner = model.runner

    def through(norm: torch.nn.Module, summed: np.ndarray) -> np.ndarray:
        device = next((weight.device for weight in norm.parameters() if not weight.is_meta), runner.device)
        with torch.no_grad():
            return norm(torch.as_tensor(summed[None]).to(device, runner.dtype))[0].float().cpu().numpy()

    after_attention = values["resid", layer - 1] + values["attn_out", layer]
    if norms := runner.post_norms(layer):
        rebuilt = through(norms[1], through(norms[0], after_attention) + values["mlp_out", layer])
    else:
        rebuilt = after_attention + values["mlp_out", layer]
    if not _agree(rebuilt, values[BLOCK_OUT, layer], rounding_at(model.compute_dtype, 2)):
        raise ActstoreError(
            f"attn_out and mlp_out of this {runner.architecture.model_type} model do not add up to its residual "
            f"stream at layer {layer}, so they are refused. resid is available."
        )


def _agree(values: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    """By the typical token, since one with massive activations would hide the rest."""
    return bool(np.median(relative_errors(values, reference)) < tolerance)
