"""Implements the hooks and the stopping criterion behind `Monitor`, which imports them late since they need PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import StoppingCriteriaList

from actstore.messages import ActstoreError
from actstore.models.backends.hooks import HookRunner
from actstore.models.checking.trial import require_fitted_on
from actstore.models.hooking import (
    checked_runner,
    count_cached_tokens,
    effective_config,
    require_one_token_at_a_time,
    wrap_generate,
)
from actstore.models.running.generating import end_ids
from actstore.models.settings import ModelSettings
from actstore.models.sources import CallersModel
from actstore.models.text.batching import Batch
from actstore.points import OUTPUTS, Point
from actstore.probes.saved import SavedProbe, record_of_model, score_vectors
from actstore.workflows.autoencoders.inputs import Encoder
from actstore.workflows.autoencoders.live import encoder_for
from actstore.workflows.live import parse_heads


class Scorer(NamedTuple):
    """One probe, as the points that it reads and a function that scores their vectors."""

    points: list[Point]
    score: Callable[..., np.ndarray]  # takes a `(token, width)` array for each point, and gives each token's score


def prepare_scorers(probes: Sequence[SavedProbe], model: Any, tokenizer: Any) -> tuple[HookRunner, list[Scorer]]:
    """Check that every probe was fitted on this model. Return the runner that hooks it, and a scorer for each probe."""
    records = [record_of_model(probe) for probe in probes]
    points_by_probe = []
    for record in records:
        points_by_probe.append([(record.component, layer) for layer in record.layers])
    unsupported = sorted({record.component for record in records} & set(OUTPUTS))
    if unsupported:
        raise ActstoreError(f"{unsupported[0]} cannot be watched, since it belongs to the token after the one read.")

    source = CallersModel(model, ModelSettings(backend="hf"), tokenizer)
    n_layers = source.architecture.n_layers
    final_norms = set()
    for record, points in zip(records, points_by_probe, strict=True):
        if ("resid", n_layers) in points:
            final_norms.add(record.recipe.final_norm)
    if len(final_norms) > 1:
        raise ActstoreError("Only some of these probes read the last layer after the final norm. Use two monitors.")
    source.settings = ModelSettings(final_norm=any(final_norms))
    for record in records:
        if record.layer > n_layers or not record.has_tokenizer(source.token_sketch):
            raise ActstoreError(f"The probe for {record.task} was fitted on a different model: {record.model}.")
        record.require_compute_dtype(source.compute_dtype)

    runner, trial = checked_runner(source, [point for points in points_by_probe for point in points])

    scorers = []
    for probe, record, points in zip(probes, records, points_by_probe, strict=True):
        require_fitted_on(source, trial.identity, record)
        score = partial(score_vectors, probe, parse_heads(record.head, trial.heads))
        encoder = encoder_for(probe.record)
        scorers.append(Scorer(points, partial(_score_features, encoder, score) if encoder else score))
    return runner, scorers


def _score_features(encoder: Encoder, score: Callable[..., np.ndarray], vectors: np.ndarray) -> np.ndarray:
    return score(encoder.features(vectors).toarray())


class ScoringHooks:
    """Scores the tokens of each forward pass of a model, and passes the scores to `on_scores`, which may stop it."""

    def __init__(
        self, runner: HookRunner, scorers: Sequence[Scorer], on_scores: Callable[[np.ndarray], Any] | None
    ) -> None:
        self._runner = runner
        self._scorers = scorers
        self._on_scores = on_scores
        self._points = {point for scorer in scorers for point in scorer.points}
        self._scores_by_pass: list[np.ndarray] = []
        self._generation: _GenerationState | None = None  # set during a call of `generate`

    @property
    def scores(self) -> np.ndarray:
        """Return the `(probe, batch, token)` scores of the last call of the model or of its `generate`."""
        if not self._scores_by_pass:
            return np.zeros((len(self._scorers), 0, 0))
        return np.concatenate(self._scores_by_pass, axis=2)

    def attach(self) -> ExitStack:
        """Hook the model's forward passes and wrap its `generate`. Closing the returned stack undoes both."""
        model = self._runner.model
        undo = ExitStack()
        undo.enter_context(self._runner.in_each_pass(self._hook_pass))
        undo.enter_context(wrap_generate(model, self._generate))
        return undo

    def _generate(self, generate: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the model's own `generate` with a further stopping criterion, which follows the rows that have ended."""
        config = effective_config(self._runner.model, args, kwargs)
        require_one_token_at_a_time(config, "Monitor")
        if (config.num_beams or 1) > 1:
            raise ActstoreError("Monitor follows one token at a time in fixed rows, so no beams.")
        self._generation = _GenerationState(end_ids(config), config.pad_token_id, kwargs.get("attention_mask"))
        self._scores_by_pass = []
        given_criteria = kwargs.pop("stopping_criteria", None) or ()
        criteria = StoppingCriteriaList([*given_criteria, self._generation])
        try:
            return generate(*args, stopping_criteria=criteria, **kwargs)
        finally:
            self._generation = None

    def _hook_pass(self, shape: tuple[int, int], kwargs: dict[str, Any]) -> ExitStack:
        """Hook the points for one forward pass, given its `(batch, token)` shape and its keyword arguments.

        The runner closes the returned stack after the pass, which scores the values that were captured.
        """
        values: dict[Point, torch.Tensor] = {}
        is_decoding = bool(self._generation and self._scores_by_pass)  # a pass of `generate` after the prompt's
        if is_decoding:
            n_cached = 0
            new_tokens = slice(-1, None)  # without a cache, every pass reads all tokens again
        else:
            n_cached = count_cached_tokens(kwargs, shape[1])  # counted before this pass adds to the cache
            new_tokens = slice(0, None)

        def capture(point: Point, tensor: torch.Tensor) -> None:
            values[point] = tensor.detach()[:, new_tokens].to(torch.float32, copy=True)

        def after_pass() -> None:
            if len(values) == len(self._points):  # otherwise the pass failed before it reached them all
                self._score(values, kwargs, is_decoding, n_cached)

        hooks = self._runner.attached(Batch.blank(shape), self._points, capture)
        hooks.callback(after_pass)
        return hooks

    def _score(
        self, values: dict[Point, torch.Tensor], kwargs: dict[str, Any], is_decoding: bool, n_cached: int
    ) -> None:
        """Score one pass's `(batch, token, width)` values, with NaN for padding. Keep the scores and pass them on.

        Unless it is a decoding step, the pass starts the scores afresh, with NaN for the `n_cached` tokens before it.
        """
        generation = self._generation
        n_rows, n_tokens = next(iter(values.values())).shape[:2]
        vectors = {point: tensor.flatten(0, 1).cpu().numpy() for point, tensor in values.items()}
        by_probe = []
        for scorer in self._scorers:
            flat_scores = scorer.score(*(vectors[point] for point in scorer.points))
            by_probe.append(flat_scores.reshape(n_rows, n_tokens))
        scores = np.stack(by_probe)

        mask: Any = generation.mask if generation and generation.mask is not None else kwargs.get("attention_mask")
        if generation and is_decoding:
            scores[:, generation.pop_is_padding()] = np.nan
        elif torch.is_tensor(mask) and mask.ndim == 2:
            is_token = mask[:, -n_tokens:].bool().cpu().numpy()
            # With `num_return_sequences`, the batch has several rows for each row of the mask.
            is_token = np.repeat(is_token, n_rows // len(is_token), axis=0)
            scores[:, ~is_token] = np.nan

        if not is_decoding:
            self._scores_by_pass = [np.full((*scores.shape[:2], n_cached), np.nan, scores.dtype)]
        self._scores_by_pass.append(scores)
        should_stop = self._on_scores(scores) if self._on_scores else None
        if generation and should_stop is not None:
            generation.stop(np.asarray(should_stop), n_rows)


class _GenerationState:
    """A stopping criterion for one call of `generate`. It follows which rows have ended, and stops rows on request."""

    def __init__(self, eos_ids: list[int], pad_id: int | None, mask: Any) -> None:
        self.mask = mask  # the prompts' attention mask, if one was given
        self._eos_ids = eos_ids
        self._pad_id = pad_id
        # Each of these two is one boolean for all rows, or an array with one for each row.
        self._has_ended: Any = False
        self._is_stopped: Any = False
        self._is_padding: np.ndarray | None = None

    def stop(self, should_stop: np.ndarray, n_rows: int) -> None:
        """Mark rows to be stopped, given what `on_token` returned: one boolean for all, or some for each row."""
        is_by_row = should_stop.ndim > 0
        if should_stop.dtype != bool or (is_by_row and len(should_stop) != n_rows):
            raise ActstoreError(f"on_token must return None, True or False, or one of those for each of {n_rows} rows.")
        rows: Any = should_stop.reshape(n_rows, -1).any(axis=1) if is_by_row else should_stop
        self._is_stopped = self._is_stopped | rows

    def pop_is_padding(self) -> np.ndarray:
        """Return a mask of the rows whose newest token is padding. It can be taken only once for each token."""
        if self._is_padding is None:
            raise ActstoreError(
                "This way of generating runs the model several times a token, which Monitor cannot follow."
            )
        is_padding = self._is_padding
        self._is_padding = None
        return is_padding

    def __call__(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """Note each row's newest token, and return which rows must stop. transformers calls this after each token."""
        newest = ids[:, -1].cpu().numpy()
        is_eos = np.isin(newest, self._eos_ids)
        self._is_padding = self._has_ended | ((newest == self._pad_id) & ~is_eos)
        self._has_ended = self._has_ended | is_eos | self._is_stopped
        must_stop = np.zeros(len(ids), bool) | self._is_stopped
        return torch.as_tensor(must_stop, device=ids.device)
