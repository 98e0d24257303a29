"""A model that is loaded and tried, with lines to run through it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.analysis.base import CacheKey
from actstore.causal.prompts import Line, Prompts
from actstore.models.memory.capacity import Workload
from actstore.models.settings import HOW_TEXT_IS_READ
from actstore.models.text.batching import Batch, Batching, cut_into_buckets
from actstore.models.text.windows import Windows
from actstore.points import Point
from actstore.results.ledger import named_inputs
from actstore.results.questions import Question
from actstore.results.runs import RunSettings
from actstore.version import VERSION

if TYPE_CHECKING:
    from actstore.models.checking.trial import Trial
    from actstore.models.loaded import LoadedModel, PendingBatch
    from actstore.models.running.engines import Engine, OnResult
    from actstore.models.sources import ModelSource

# Takes a runner, a batch whose `tokens` number its lines, those lines, and the most tokens that it may run at once.
# Returns numbers with a last axis for the lines.
Measure = Callable[[Any, Batch, Sequence[Any], int], np.ndarray]


@dataclass(frozen=True)
class Asked:
    """What is asked of the model. A call that differs in any of it gets another run, and supersedes nothing."""

    inputs: dict[str, str]  # by name, digests of what the result is computed from
    further: dict[str, str] = field(default_factory=dict)  # digests of what it must share with the rest of its run
    words: str = ""


@dataclass(frozen=True)
class Session:
    source: ModelSource
    prompts: Prompts
    trial: Trial
    engine: Engine
    batching: Batching
    compute_dtype: str
    n_workers: int

    def by_text(self, measure: Measure, lines: Sequence[Line]) -> np.ndarray:
        """Summed over each text's lines."""
        tokens = min(self.batching.batch_tokens, -(-sum(len(line.window) for line in lines) // self.n_workers))
        lots = [lines[lot] for lot in cut_into_buckets([len(line.window) for line in lines], 2 * tokens, 0)]
        reports: list[tuple[list[int], np.ndarray]] = []
        self.engine.work_through(partial(_measure_lots, measure, self.batching), lots, reports.append)
        totals = np.zeros((len(self.prompts.cells), *reports[0][1].shape[:-1]))
        for texts, numbers in reports:
            np.add.at(totals, texts, np.moveaxis(numbers, -1, 0))
        return np.moveaxis(totals, 0, -1)

    def place(self, component: str, layer: int | None, task: str = "") -> dict[str, Any]:
        model = {"corpus": self.prompts.corpus.name, "model": self.source.label, "step": self.source.step}
        return {**model, "component": component, "head": "", "task": task, "layer": layer}

    def grounds(self, analysis: str, settings: dict[str, Any], asked: Asked) -> CacheKey:
        """A checkpoint is known by its files. A loaded model is known by its weights and what it computes."""
        source, identity, corpus = self.source, self.trial.identity, self.prompts.corpus
        stamp, last = source.origin()["stamp"], f"resid/{source.architecture.n_layers}"
        behaviour = {"stamp": stamp, **source.library_versions()} if stamp else {"sketch": identity.sketches[last]}
        models = {
            source.label: {
                "fingerprints": list(identity.fingerprints),
                "compute_dtype": self.compute_dtype,
                **behaviour,
            }
        }
        reading = {name: getattr(source.settings, name) for name in HOW_TEXT_IS_READ}
        del reading["max_length"]  # a prompt is never cut into windows, so it changes no result
        hashed = {
            "analysis": analysis,
            "corpus": {"name": corpus.name, "identity": corpus.identity},
            "extraction": reading,
            "settings": settings,
        }
        words = "; ".join(filter(None, [asked.words, self.prompts.in_words]))
        question = Question({**asked.inputs, **asked.further, f"weights {source.label}": identity.fingerprints[0]})
        run_settings = RunSettings(hashed, {"asked": words, "actstore": VERSION})
        return CacheKey(run_settings, named_inputs(models, {}) | asked.inputs, models=models, question=question)


@contextmanager
def open_session(
    source: ModelSource, prompts: Prompts, lines: Sequence[Line], points: Sequence[Point]
) -> Iterator[Session]:
    from actstore.models.opening import open_model

    ids, architecture = np.concatenate([line.window.ids for line in lines]), source.architecture
    texts = np.repeat(np.arange(len(lines)), [len(line.window) for line in lines])
    windows = Windows(pd.DataFrame({"text": texts, "token_id": ids, "special": False}), source.max_length, True)
    # Each layer's values are kept for a batch, and a backward pass keeps far more.
    held_per_token = 4 * architecture.width * architecture.n_layers * (24 if source.with_gradients else 2)
    with open_model(source, Workload(architecture.width, int(windows.lengths.max()))) as model:
        trial = model.run_trial(windows, np.arange(len(ids)), points=[*points, ("resid", architecture.n_layers)])
        batching = model.batching(trial, held_per_token)
        n_workers = model.cluster.n_workers
        yield Session(source, prompts, trial, model.engine, batching, model.memory.compute_dtype, n_workers)


def _measure_lots(
    measure: Measure, batching: Batching, model: LoadedModel, lots: Iterable[Sequence[Line]], report: OnResult
) -> None:
    for lot in lots:
        left = dict(enumerate(lot))
        model.run_batches(partial(_steps_left, measure, batching, model, left, report), batching.batch_tokens)


def _steps_left(
    measure: Measure, batching: Batching, model: LoadedModel, left: dict[int, Line], report: OnResult, batch_tokens: int
) -> Iterator[PendingBatch]:
    """Yield a step for each batch of the lines that are `left`. A step takes its lines out once they are measured."""
    from actstore.models.loaded import PendingBatch

    def run(batch: Batch) -> None:
        numbers = np.unique(batch.tokens[batch.tokens >= 0])
        renumbered = replace(batch, tokens=np.where(batch.tokens < 0, -1, np.searchsorted(numbers, batch.tokens)))
        lines = [left[number] for number in numbers]
        report(([line.text for line in lines], measure(model.runner, renumbered, lines, batch_tokens)))
        for number in numbers:
            del left[number]

    windows = [replace(line.window, tokens=np.full(len(line.window), number)) for number, line in left.items()]
    for batch in replace(batching, batch_tokens=batch_tokens).batches(windows):
        n_copies = batch_tokens // batch.ids.size  # a measure may fill the batch size with copies of a small batch
        if n_copies > 1:
            yield PendingBatch(partial(run, batch), n_copies * batch.ids.size, can_shrink=True)
        else:
            yield PendingBatch.of(batch, partial(run, batch))
