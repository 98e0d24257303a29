"""Saved probes attached to a user's own model, scoring its tokens as it writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from actstore.messages import ActstoreError
from actstore.probes.saved import SavedProbe


class Monitor:
    """Within `with Monitor(probe, model) as monitor:`, each token that the model reads gets the probe's score.

    `probes` is a saved probe, or a list of them for a further first axis. `model` is a loaded transformers model.
    `on_token` is called after each forward pass with its `(batch, token)` scores: first the prompt's, then one token's
    at a time. Returning True stops the generation, and an array of `batch` truth values stops those rows.
    """

    def __init__(
        self,
        probes: SavedProbe | Sequence[SavedProbe],
        model: Any,
        on_token: Callable[[np.ndarray], Any] | None = None,
        *,
        tokenizer: Any = None,
    ) -> None:
        from actstore.workflows.watching import Watch, prove_probes

        self._is_single = isinstance(probes, SavedProbe)
        listed: list[Any] = list(probes) if isinstance(probes, list | tuple) else [probes]
        if not listed or not all(isinstance(probe, SavedProbe) for probe in listed):
            raise ActstoreError("Monitor takes a probe from load_probe, or a list of them.")
        for about in (probe.record for probe in listed):
            about.require_one_vector()
            if not about.has_one_score:
                raise ActstoreError(f"{about.task} has no one score to watch. Probe it with --positive.")
        report = on_token and (lambda scores: on_token(self._shaped(scores)))
        self._watch, self._hooks = Watch(*prove_probes(listed, model, tokenizer), report), ExitStack()

    @property
    def scores(self) -> np.ndarray:
        """`(batch, token)` of the last call, NaN for padding and for tokens that were already in its cache.

        The last generated token is not read, and has no column.
        """
        return self._shaped(self._watch.scores)

    def __enter__(self) -> Self:
        self._hooks.close()
        self._hooks = self._watch.attached()
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def _shaped(self, scores: np.ndarray) -> np.ndarray:
        return scores[0] if self._is_single else scores
