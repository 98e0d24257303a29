"""A trial run at load: are the shapes right, do the components add up, and does batching change nothing?"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from actstore.extract.backends.runner import BLOCK_OUT, Runner
from actstore.extract.batching import PACK_WIDTH, Batch
from actstore.extract.layout import choose_layers
from actstore.extract.windows import Window
from actstore.messages import ActstoreError
from actstore.options import Numbers
from actstore.store.records import Point

_Values = dict[Point, torch.Tensor]
_TEXTS, _TOKENS_PER_TEXT = 7, 16


@dataclass(frozen=True)
class Trial:
    widths: dict[str, int]
    peaks: dict[str, float]  # the largest magnitude seen
    pack_width: int
    pads: bool
    slower_than_usual: bool


@dataclass(frozen=True)
class Inspection:
    """What only a loaded model can tell."""

    fingerprint: str
    device: str
    axes: dict[str, range]  # each component's layers
    trial: Trial


def inspect_model(
    components: list[str],
    layers: Numbers | None,
    further: list[Point],
    sample: Sequence[Window],
    runner: Runner,
    fingerprint: str,
) -> Inspection:
    axes = {name: runner.layers_of(name) for name in components}
    asked = [(name, layer) for name, own in choose_layers(axes, layers).items() for layer in own]
    return Inspection(fingerprint, runner.device.type, axes, run_trial(runner, sorted({*asked, *further}), sample))


def trial_windows(windows: Sequence[Window], pack_width: int) -> list[Window]:
    """The openings of a few texts, and last a shorter one, so that it has both neighbours and padding."""
    length = min(_TOKENS_PER_TEXT, max(pack_width // 2, 2))
    ids = [window.ids[:length] for window in sorted(windows, key=len, reverse=True)[:_TEXTS]]
    ids[0] = np.resize(ids[0], max(len(ids[0]), min(4, length)))
    ids.append(ids[0][:-1])
    starts = np.cumsum([0, *map(len, ids)])
    return [Window(own, np.arange(start, start + len(own))) for own, start in zip(ids, starts, strict=False)]


def run_trial(runner: Runner, points: Collection[Point], sample: Sequence[Window]) -> Trial:
    pack_width = min(PACK_WIDTH, runner.architecture.sliding_window or PACK_WIDTH, runner.architecture.max_length)
    *others, last = trial_windows(sample, pack_width)
    summed_layers = sorted({layer for component, layer in points if component in ("attn_out", "mlp_out")})
    alone = _capture(runner, Batch.of([[last]]), {*points, *_terms(summed_layers)})
    _check_shapes(runner, alone)
    for layer in summed_layers:
        _check_sum(runner, alone, layer)

    def batching_changes_nothing(rows: list[list[Window]]) -> bool:
        batch = Batch.of(rows)
        together = _capture(runner, batch, points)
        for point, values in together.items():
            if values.shape[1] != alone[point].shape[1]:
                raise ActstoreError(f"{point[0]} has no fixed width per token, so it cannot be stored.")
            peaks[point[0]] = max(peaks.get(point[0], 0.0), float(values.abs().max()))
        return all(_same(runner, values[-len(last) :], alone[point]) for point, values in together.items())

    peaks: dict[str, float] = {}
    packed = [*([window] for window in others[:-1]), [others[-1], last]]
    packs = runner.can_pack and batching_changes_nothing(packed)
    pads = packs or batching_changes_nothing([[window] for window in (*others, last)])
    widths = {component: alone[component, layer].shape[1] for component, layer in points}
    return Trial(widths, peaks, pack_width if packs else 0, pads, not pads or (runner.can_pack and not packs))


def _capture(runner: Runner, batch: Batch, points: Collection[Point]) -> _Values:
    """Each point's `(tokens, width)` values, without padding."""
    values: _Values = {}

    def keep(point: Point, tensor: torch.Tensor) -> None:
        if tensor.ndim < 3 or tensor.shape[:2] != batch.ids.shape:
            raise ActstoreError(
                f"{point[0]} has shape {tuple(tensor.shape)} for {batch.ids.shape} tokens, "
                "so it is not one vector per token and cannot be stored."
            )
        values[point] = tensor.flatten(2).cpu()[torch.as_tensor(batch.segments >= 0)].float()

    runner.run(batch, sorted(points), keep)
    if unseen := sorted(set(points) - set(values)):
        raise ActstoreError(f"This model never computes {unseen[0][0]} at layer {unseen[0][1]}.")
    for (component, layer), captured in sorted(values.items(), key=lambda item: item[0][1]):
        if not captured.isfinite().all():
            raise not_finite(component, layer, bool(captured.isnan().any()))
    return values


def not_finite(component: str, layer: int, has_nan: bool) -> ActstoreError:
    if has_nan:
        return ActstoreError(
            f"{component} layer {layer} holds NaN. Check the model's weights, or try --compute-dtype float32."
        )
    return ActstoreError(
        f"{component} layer {layer} overflows: float16 ends at 65,504. "
        "Use --dtype float32, and a --compute-dtype other than float16."
    )


def _terms(layers: list[int]) -> set[Point]:
    return {
        point
        for layer in layers
        for point in (("resid", layer - 1), ("attn_out", layer), ("mlp_out", layer), (BLOCK_OUT, layer))
    }


def _check_shapes(runner: Runner, values: _Values) -> None:
    architecture = runner.architecture
    expected = dict.fromkeys(("resid", "attn_out", "mlp_out"), architecture.width) | {"attn": architecture.attn_width}
    for (component, layer), captured in values.items():
        if captured.shape[1] != expected.setdefault(component, captured.shape[1]):
            raise ActstoreError(
                f"{component} layer {layer} of this {architecture.model_type} model has width {captured.shape[1]}, "
                f"not {expected[component]}, so it cannot be stored."
            )


def _check_sum(runner: Runner, values: _Values, layer: int) -> None:
    """The block's output must follow from its input and the two contributions, in the family's own form."""

    def through(norm: torch.nn.Module, summed: torch.Tensor) -> torch.Tensor:
        device = next((w.device for w in norm.parameters() if not w.is_meta), runner.device)
        with torch.no_grad():
            return norm(summed[None].to(device, runner.dtype))[0].cpu().float()

    after_attention = values["resid", layer - 1] + values["attn_out", layer]
    if norms := runner.post_norms(layer):
        rebuilt = through(norms[1], through(norms[0], after_attention) + values["mlp_out", layer])
    else:
        rebuilt = after_attention + values["mlp_out", layer]
    if not _same(runner, rebuilt, values[BLOCK_OUT, layer]):
        raise ActstoreError(
            f"attn_out and mlp_out of this {runner.architecture.model_type} model do not add up to its residual "
            f"stream at layer {layer}, so they are refused. resid is available."
        )


def _same(runner: Runner, values: torch.Tensor, reference: torch.Tensor) -> bool:
    """By the typical token: one with massive activations would hide the rest, and 16 bits drift by percents."""
    errors = (values - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-20)
    return float(errors.quantile(0.5)) < (1e-3 if runner.dtype.itemsize >= 4 else 0.1)
