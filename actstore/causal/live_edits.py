"""Defines `editing`, which puts edits on a user's own model while the user calls it or its `generate`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from actstore.causal.session import suitable_edits
from actstore.corpus.tables import GENERATED, LAST
from actstore.messages import ActstoreError, without_repeated_notices
from actstore.models.backends.hooks import HookRunner
from actstore.models.checking.trial import bound_edits
from actstore.models.editing import BoundEdit
from actstore.models.edits import Edit, filters_of, parts_of, require_edits
from actstore.models.hooking import (
    being_edited,
    checked_runner,
    count_cached_tokens,
    effective_config,
    require_one_token_at_a_time,
    wrap_generate,
)
from actstore.models.settings import ModelSettings
from actstore.models.sources import BEING_EDITED, CallersModel
from actstore.models.text.batching import Batch
from actstore.query.selecting.units import require_known_names
from actstore.query.selecting.where import FROM_END, Where, parse_where

_COLUMNS = {GENERATED, LAST, "position", "token_id"}


@contextmanager
def editing(model: Any, edits: Sequence[Edit], *, tokenizer: Any = None) -> Iterator[None]:
    """Apply all these edits whenever a loaded transformers model runs within `with editing(model, edits):`.

    That holds for `generate` and for plain calls, with batches, padding and the cache. The model is left as it was.

    Args:
        model: A model loaded with transformers.
        edits: The edits, which act together. Their filters can name `last`, `generated`, `position` and `token_id`.
        tokenizer: The model's tokenizer, if the model does not say where that is and an edit comes from a probe.
    """
    edits = require_edits(edits)
    if not edits:  # so that a loop can try the plain model too
        yield
        return
    filters = filters_of(edits)
    require_known_names(filters, _COLUMNS, "Since `editing` sees only token ids")
    if isinstance(model, str):
        raise ActstoreError("`editing` takes a loaded model. `intervene` and `generate` take a model's name.")
    source = CallersModel(model, ModelSettings(backend="hf"), tokenizer)
    if source.config.is_encoder_decoder:
        raise ActstoreError("`editing` takes a model with one stack of layers, and not an encoder with a decoder.")
    source.reads_text = any(part.source for part in parts_of(edits))
    with without_repeated_notices():
        edits = suitable_edits(source, edits)
        runner, trial = checked_runner(source, [point for edit in edits for point in edit.points])
    hooks = _EditHooks(runner, bound_edits(source, trial, edits), filters)
    with (
        being_edited(runner.model, True),
        runner.in_each_pass(hooks.attach, edits=True),
        wrap_generate(runner.model, hooks.generate),
    ):
        yield


@dataclass
class _Generation:
    """How far one call of `generate` has come."""

    mask: Any  # the prompts' attention mask, if there is one
    prompt_length: int = 0  # with any padding and cached tokens
    n_passes: int = 0


class _EditHooks:
    """Attaches the edits to each forward pass, after working out which of its tokens their filters choose."""

    def __init__(self, runner: HookRunner, changes: Sequence[BoundEdit], filters: Sequence[str]) -> None:
        self._runner = runner
        self._changes = changes
        self._filters: list[Where] = list(filter(None, map(parse_where, filters)))
        self._generation: _Generation | None = None

    def generate(self, generate: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the model's own `generate`, and count its passes, which tells a reply's tokens from its prompt's."""
        if self._filters:
            config = effective_config(self._runner.model, args, kwargs)
            require_one_token_at_a_time(config, "An edit's filter")
            if getattr(config, "guidance_scale", None) not in (None, 1):
                raise ActstoreError("An edit's filter cannot follow guidance, which runs the model on two texts.")
        self._generation = _Generation(kwargs.get("attention_mask"))
        try:
            return generate(*args, **kwargs)
        finally:
            self._generation = None

    def attach(self, shape: tuple[int, int], arguments: dict[str, Any]) -> ExitStack:
        """Hook the edits in for one forward pass, given its `(rows, length)` and its arguments."""
        if self._runner.model not in BEING_EDITED:  # actstore itself is checking the model
            return ExitStack()
        batch = replace(Batch.blank(shape), changes=self._changes)
        if self._filters:
            batch = replace(batch, edited=self._filter_bits(shape, arguments))
        return self._runner.attached(batch, (), emit=lambda *_: None)

    def _filter_bits(self, shape: tuple[int, int], arguments: dict[str, Any]) -> np.ndarray:
        """Return a bit mask for each token of a pass, with a bit for each filter that chooses it."""
        n_rows, n_new = shape
        is_given, length = self._given_tokens(shape, arguments)
        n_reply = length - is_given.shape[1]
        is_token = np.pad(is_given, [(0, 0), (0, n_reply)], constant_values=True)
        positions = is_token.cumsum(axis=1) - 1
        from_end = positions - is_given.sum(axis=1, keepdims=True)
        columns = {
            "position": positions,
            FROM_END: from_end,
            GENERATED: np.broadcast_to(np.arange(length) >= is_given.shape[1], is_token.shape),
            LAST: is_token & (from_end == -1),
        }
        columns = {name: values[:, -n_new:] for name, values in columns.items()}
        if arguments.get("input_ids") is not None:
            columns["token_id"] = arguments["input_ids"].cpu().numpy()

        bits = np.zeros(n_rows * n_new, np.int64)
        for bit, where in enumerate(self._filters):
            if not {name.lower() for name in where.names} <= columns.keys():
                raise ActstoreError("An edit's filter names token_id, and the model was called without input_ids.")
            is_chosen = where.evaluate({name: columns[name.lower()].ravel() for name in (*where.names, FROM_END)})
            bits |= is_chosen.astype(np.int64) << bit
        return bits.reshape(shape)

    def _given_tokens(self, shape: tuple[int, int], arguments: dict[str, Any]) -> tuple[np.ndarray, int]:
        """Return a `(rows, columns)` mask of the tokens that the model was given, and the sequences' length by now.

        The columns after those of the mask hold generated tokens. A pass reads the last columns of the sequences.
        """
        n_rows, n_new = shape
        mask: Any = arguments.get("attention_mask")
        has_plain_mask = torch.is_tensor(mask) and mask.ndim == 2
        generation = self._generation
        if generation is None:
            n_cached = count_cached_tokens(arguments, n_new)
            length = n_cached + n_new
            if mask is not None and not has_plain_mask:
                raise ActstoreError("An edit's filter needs an attention_mask with a row for each text, or none.")
            # One more token after a cache is a step of the user's own decoding loop.
            n_given = n_cached if n_cached and n_new == 1 else length
            return _as_rows(mask, n_rows, length)[:, :n_given], length

        if not generation.n_passes:
            generation.mask = mask if has_plain_mask else generation.mask
            generation.prompt_length = n_new + count_cached_tokens(arguments, n_new)
        length = generation.prompt_length + generation.n_passes
        generation.n_passes += 1
        return _as_rows(generation.mask, n_rows, generation.prompt_length), length


def _as_rows(mask: Any, n_rows: int, length: int) -> np.ndarray:
    """Return an attention mask as `(rows, length)` booleans. With beams or samples, each text has several rows."""
    if mask is None:
        return np.ones((n_rows, length), bool)
    is_token = mask.bool().cpu().numpy()
    return np.repeat(is_token, n_rows // len(is_token), axis=0)
