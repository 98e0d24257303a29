"""Defines `Monitor`, which attaches saved probes to a user's own model and scores its tokens as it generates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from actstore.messages import ActstoreError
from actstore.probes.saved import SavedProbe
from actstore.spellings import singular_or_plural


class Monitor:
    """Scores each token that a model reads within `with Monitor(probe, model) as monitor:`.

    `probes` is a saved probe, or a list of them. With a list, all scores gain a first axis for the probes. `model` is a
    loaded transformers model. `on_token` is called after each forward pass with its `(batch, token)` scores: first
    those of the prompt, and then those of one token at a time. If it returns True, generation stops. If it returns an
    array of `batch` booleans, the rows that are True stop.
    """

    @singular_or_plural
    def __init__(
        self,
        probes: SavedProbe | Sequence[SavedProbe],
        model: Any,
        on_token: Callable[[np.ndarray], Any] | None = None,
        *,
        tokenizer: Any = None,
    ) -> None:
        from actstore.workflows.monitor_hooks import ScoringHooks, prepare_scorers

        self._is_single = isinstance(probes, SavedProbe)
        probe_list: list[Any] = list(probes) if isinstance(probes, list | tuple) else [probes]
        if not probe_list or not all(isinstance(probe, SavedProbe) for probe in probe_list):
            raise ActstoreError("Monitor takes a probe from load_probe, or a list of them.")
        for probe in probe_list:
            probe.record.require_one_vector()
            if not probe.record.has_one_score:
                raise ActstoreError(f"{probe.record.task} has no one score to watch. Probe it with --positive.")

        on_scores = None if on_token is None else lambda scores: on_token(self._drop_probe_axis(scores))
        runner, scorers = prepare_scorers(probe_list, model, tokenizer)
        self._hooks = ScoringHooks(runner, scorers, on_scores)
        self._attachment = ExitStack()  # closing it takes the hooks off the model

    @property
    def scores(self) -> np.ndarray:
        """Return the `(batch, token)` scores of the last call of the model or of its `generate`.

        They are NaN for padding and for tokens that were already in the cache. The model never reads the last
        generated token, so that one has no column.
        """
        return self._drop_probe_axis(self._hooks.scores)

    def __enter__(self) -> Self:
        self._attachment.close()
        self._attachment = self._hooks.attach()
        return self

    def __exit__(self, *_: object) -> None:
        self._attachment.close()

    def _drop_probe_axis(self, scores: np.ndarray) -> np.ndarray:
        """Remove the first axis of `(probe, batch, token)` scores if one probe was given and not a list."""
        return scores[0] if self._is_single else scores
