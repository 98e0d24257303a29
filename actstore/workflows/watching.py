"""The hooks and the stopping rule behind `Monitor`."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from transformers import StoppingCriteriaList

from actstore.messages import ActstoreError
from actstore.models.backends.hooks import HookRunner
from actstore.models.checking.trial import require_fitted_on
from actstore.models.memory.capacity import Workload
from actstore.models.opening import IN_THIS_PROCESS, open_model
from actstore.models.running.generating import end_ids
from actstore.models.settings import ModelSettings
from actstore.models.sources import CallersModel
from actstore.models.text.batching import Batch
from actstore.models.text.windows import Windows
from actstore.points import COMPONENTS, Point
from actstore.probes.saved import SavedProbe, score_vectors
from actstore.workflows.live import heads_named

_TRIAL_IDS = np.arange(5, 17)
_REORDERING = ("num_beams", "prompt_lookup_num_tokens", "assistant_early_exit", "prefill_chunk_size")


class Scorer(NamedTuple):
    points: list[Point]
    score: Callable[..., np.ndarray]  # from each point's rows


def prove_probes(probes: Sequence[SavedProbe], model: Any, tokenizer: Any) -> tuple[HookRunner, list[Scorer]]:
    """Refuses any that was fitted on another model."""
    abouts = [probe.record for probe in probes]
    points = [[(about.component, layer) for layer in about.layers] for about in abouts]
    if others := sorted({about.component for about in abouts} - set(COMPONENTS)):
        raise ActstoreError(f"{others[0]} cannot be watched. These can: {', '.join(COMPONENTS)}.")
    source = CallersModel(model, ModelSettings(backend="hf"), tokenizer)
    last = "resid", source.architecture.n_layers
    normed = {about.recipe.final_norm for about, own in zip(abouts, points, strict=True) if last in own}
    if len(normed) > 1:
        raise ActstoreError("Only some of these probes read the last layer after the final norm. Use two monitors.")
    source.settings = ModelSettings(final_norm=any(normed))
    for about in abouts:
        if about.layer > last[1] or not about.has_tokenizer(source.token_sketch):
            raise ActstoreError(f"The probe for {about.task} was fitted on a different model: {about.model}.")
        about.require_compute_dtype(source.compute_dtype)
    trial_ids = _TRIAL_IDS % source.vocabulary.size
    windows = Windows(pd.DataFrame({"text": 0, "token_id": trial_ids, "special": False}), source.max_length, True)
    with open_model(source, Workload(source.architecture.width, 0), cluster=IN_THIS_PROCESS) as opened:
        trial = opened.run_trial(windows, np.arange(1), points=[point for own in points for point in own])
        runner: Any = opened.engine.call(lambda loaded: loaded.runner)
    for probe in probes:
        require_fitted_on(source, trial.identity, probe.record)
    heads = (heads_named(about.head, trial.heads) for about in abouts)
    return runner, [
        Scorer(own, partial(score_vectors, probe, next(heads))) for own, probe in zip(points, probes, strict=True)
    ]


class Watch:
    def __init__(
        self, runner: HookRunner, scorers: Sequence[Scorer], report: Callable[[np.ndarray], Any] | None
    ) -> None:
        self._runner, self._scorers, self._report = runner, scorers, report
        self._points = {point for scorer in scorers for point in scorer.points}
        self._chunks: list[np.ndarray] = []
        self._generation: _Generation | None = None

    @property
    def scores(self) -> np.ndarray:
        """`(probe, batch, token)`."""
        return np.concatenate(self._chunks, axis=2) if self._chunks else np.zeros((len(self._scorers), 0, 0))

    def attached(self) -> ExitStack:
        model, hooks = self._runner.model, ExitStack()
        hooks.enter_context(self._runner.in_each_pass(self._for_pass))
        if hasattr(model, "generate"):
            if "generate" in vars(model):
                hooks.callback(setattr, model, "generate", model.generate)
            else:
                hooks.callback(delattr, model, "generate")
            model.generate = partial(self._generate, model.generate)
        return hooks

    def _generate(self, generate: Any, *args: Any, **named: Any) -> Any:
        config = copy.copy(self._runner.model.generation_config)
        given = named.get("generation_config") or next(iter(args[1:]), None)
        vars(config).update(
            {name: value for name, value in vars(given or config).items() if value is not None}, **named
        )
        if named.get("assistant_model") is not None or any((getattr(config, n, None) or 1) > 1 for n in _REORDERING):
            raise ActstoreError("Monitor follows one token at a time, so no beams, assistant or chunked prefill.")
        self._generation, self._chunks = (
            _Generation(end_ids(config), config.pad_token_id, named.get("attention_mask")),
            [],
        )
        criteria = StoppingCriteriaList([*(named.pop("stopping_criteria", None) or ()), self._generation])
        try:
            return generate(*args, stopping_criteria=criteria, **named)
        finally:
            self._generation = None

    def _for_pass(self, shape: tuple[int, int], named: dict[str, Any]) -> ExitStack:
        values: dict[Point, torch.Tensor] = {}
        is_later = bool(self._generation and self._chunks)
        n_cached = 0 if is_later else _cached_tokens(named, shape[1])  # before this pass adds to the cache
        columns = slice(-1 if is_later else 0, None)  # without a cache, every pass reads all tokens again

        def keep(point: Point, tensor: torch.Tensor) -> None:
            values[point] = tensor.detach()[:, columns].to(torch.float32, copy=True)

        def after_pass() -> None:
            if len(values) == len(self._points):  # and not where it failed before them
                self._score(values, named, is_later, n_cached)

        hooks = self._runner.attached(Batch.blank(shape), self._points, keep)
        hooks.callback(after_pass)
        return hooks

    def _score(self, values: dict[Point, torch.Tensor], named: dict[str, Any], is_later: bool, n_cached: int) -> None:
        generation, shape = self._generation, next(iter(values.values())).shape[:2]
        rows = {point: tensor.flatten(0, 1).cpu().numpy() for point, tensor in values.items()}
        scores = np.stack([scorer.score(*map(rows.get, scorer.points)).reshape(shape) for scorer in self._scorers])
        mask: Any = generation.mask if generation and generation.mask is not None else named.get("attention_mask")
        if generation and is_later:
            scores[:, generation.next_is_padding()] = np.nan
        elif torch.is_tensor(mask) and mask.ndim == 2:
            is_token = mask[:, -shape[1] :].bool().cpu().numpy()
            scores[:, ~np.repeat(is_token, shape[0] // len(is_token), axis=0)] = np.nan
        if not is_later:
            self._chunks = [np.full((*scores.shape[:2], n_cached), np.nan, scores.dtype)]
        self._chunks.append(scores)
        verdict = self._report(scores) if self._report else None
        if generation and verdict is not None:
            generation.stop(np.asarray(verdict), shape[0])


def _cached_tokens(named: dict[str, Any], n_new: int) -> int:
    """Count the tokens before those of a pass, which an earlier call left in the cache that it is given."""
    cache = named.get("past_key_values")
    if cache is None:
        return 0
    mask: Any = named.get("attention_mask")
    if torch.is_tensor(mask) and mask.ndim == 2:
        return max(int(mask.shape[1]) - n_new, 0)
    return int(cache.get_seq_length())


class _Generation:
    """Which rows of one call of `generate` have ended."""

    def __init__(self, ends: list[int], pad: int | None, mask: Any) -> None:
        self._ends, self._pad, self.mask = ends, pad, mask
        self._has_ended: Any = False
        self._is_stopped: Any = False
        self._is_padding: np.ndarray | None = None

    def stop(self, verdict: np.ndarray, n_rows: int) -> None:
        if verdict.dtype != bool or (verdict.ndim and len(verdict) != n_rows):
            raise ActstoreError(f"on_token must return None, True or False, or one of those for each of {n_rows} rows.")
        self._is_stopped = self._is_stopped | (verdict.reshape(n_rows, -1).any(axis=1) if verdict.ndim else verdict)

    def next_is_padding(self) -> np.ndarray:
        if self._is_padding is None:
            raise ActstoreError(
                "This way of generating runs the model several times a token, which Monitor cannot follow."
            )
        is_padding, self._is_padding = self._is_padding, None
        return is_padding

    def __call__(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """As a stopping criterion, once each token is chosen."""
        newest = ids[:, -1].cpu().numpy()
        is_end = np.isin(newest, self._ends)
        self._is_padding = self._has_ended | ((newest == self._pad) & ~is_end)
        self._has_ended = self._has_ended | is_end | self._is_stopped
        return torch.as_tensor(np.zeros(len(ids), bool) | self._is_stopped, device=ids.device)
