"""Loads and checks a model for an intervention or for patching, and runs model inputs through it in batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.analysis.base import CacheKey
from actstore.causal.inputs import ModelInput, describe_first_input, make_inputs
from actstore.causal.prompts import Prompts
from actstore.causal.settings import CausalSettings
from actstore.corpus.load import Data
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.models.choosing import one_model
from actstore.models.editing import fitting_edits
from actstore.models.edits import Edit, parts_of
from actstore.models.memory.capacity import Workload
from actstore.models.settings import HOW_TEXT_IS_READ, how_text_is_read
from actstore.models.text.batching import Batch, Batching, cut_into_buckets
from actstore.models.text.windows import Windows
from actstore.options import Numbers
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

# A function that measures one batch. It takes the model's runner, the batch, the model inputs that are in the batch,
# and the most tokens that it may run at once. `batch.tokens` gives each token's index in those inputs, or -1 for
# padding. It returns an array whose last axis has an entry for each input.
MeasureBatch = Callable[[Any, Batch, Sequence[Any], int], np.ndarray]


@dataclass(frozen=True)
class Session:
    """A model that is loaded and has passed its trial, with the prompts that it is to run."""

    source: ModelSource
    prompts: Prompts
    trial: Trial
    engine: Engine  # runs functions where the model is: in this process, or on workers
    batching: Batching
    compute_dtype: str
    n_workers: int

    def measure_by_text(self, measure: MeasureBatch, inputs: Sequence[ModelInput]) -> np.ndarray:
        """Run `measure` on batches of the inputs, and sum its numbers over the inputs of each text.

        The result has the shape of what `measure` returns, with a last axis for the texts. Their inputs are in order.
        """
        lengths = [len(model_input.window) for model_input in inputs]
        tokens_per_worker = math.ceil(sum(lengths) / self.n_workers)
        bucket_tokens = 2 * min(self.batching.batch_tokens, tokens_per_worker)
        buckets = [inputs[bucket] for bucket in cut_into_buckets(lengths, bucket_tokens, 0)]

        measured: list[tuple[list[int], np.ndarray]] = []  # for each batch, its inputs' texts and its numbers
        self.engine.work_through(partial(_measure_buckets, measure, self.batching), buckets, measured.append)

        _, first_numbers = measured[0]
        totals = np.zeros((inputs[-1].text + 1, *first_numbers.shape[:-1]))
        for texts, numbers in measured:
            np.add.at(totals, texts, np.moveaxis(numbers, -1, 0))
        return np.moveaxis(totals, 0, -1)

    def place(self, component: str, layer: int | None, task: str = "") -> dict[str, Any]:
        """Return the columns that identify the rows of this model's result at a component and layer."""
        return {
            "corpus": self.prompts.corpus.name,
            "model": self.source.label,
            "step": self.source.step,
            "component": component,
            "head": "",
            "task": task,
            "layer": layer,
        }

    def cache_key(
        self,
        analysis: str,
        settings: dict[str, Any],
        inputs: dict[str, str],
        shared_with_run: dict[str, str] | None = None,
        description: str = "",
    ) -> CacheKey:
        """Return the cache key of a result from this model and these prompts.

        A call that differs in `inputs`, in `shared_with_run` or in the model's weights asks another question. It gets
        a run of its own, and supersedes nothing.

        Args:
            analysis: The analysis's name.
            settings: Those of its settings that go into the run's name.
            inputs: Digests, by name, of what the result is computed from, apart from the model.
            shared_with_run: Digests, by name, of what all the results of its run must have in common.
            description: A few words for the run's description, before those about the prompts.
        """
        source = self.source
        corpus = self.prompts.corpus
        text_settings = how_text_is_read(source.settings)
        del text_settings["max_length"]  # a prompt is never cut into windows, so it changes no result
        hashed = {
            "analysis": analysis,
            "corpus": {"name": corpus.name, "identity": corpus.identity},
            "extraction": text_settings,
            "settings": settings,
        }
        words = f"{description}; {self.prompts.description}" if description else self.prompts.description
        run_settings = RunSettings(hashed, {"asked": words, "actstore": VERSION})
        weights = {f"weights {source.label}": self.trial.identity.fingerprints[0]}
        question = Question({**inputs, **(shared_with_run or {}), **weights})
        models = {source.label: self._model_record()}
        return CacheKey(run_settings, named_inputs(models, {}) | inputs, models=models, question=question)

    def _model_record(self) -> dict[str, Any]:
        """Return what identifies the model in `runs.json`: its weights' fingerprints, and how it computes.

        For a checkpoint, that is known from its files and the libraries' versions. A model that was passed in as an
        object has no files, so its settings and a sketch of its last layer's activations stand for them.
        """
        identity = self.trial.identity
        record = {"fingerprints": list(identity.fingerprints), "compute_dtype": self.compute_dtype}
        stamp = self.source.origin()["stamp"]
        if stamp:
            return {**record, "stamp": stamp, **self.source.library_versions()}
        sketch = identity.sketches[f"resid/{self.source.architecture.n_layers}"]
        return {**record, "sketch": sketch, "settings": self._digest_of_settings}

    @cached_property
    def _digest_of_settings(self) -> str:
        from actstore.models.weights.remembering import digest_of_settings  # not before now, since it imports PyTorch

        return self.engine.call(lambda model: digest_of_settings(model.runner))


def model_with_head(model: Any, settings: CausalSettings, tokenizer: Any) -> ModelSource:
    """Find a model without loading its weights, and refuse it if it has no output head."""
    source = one_model(model, settings, tokenizer)
    source.require_head()
    return source


def suitable_edits(source: ModelSource, edits: Sequence[Edit]) -> list[Edit]:
    """Return `fitting_edits`, and also refuse any that were made for another model, as far as that needs no weights."""
    edits = fitting_edits(edits, source.architecture, source.backend)
    for edit in parts_of(edits):
        if edit.source and not edit.source.is_from_array:
            is_last_resid = ("resid", source.architecture.n_layers) in edit.points
            if is_last_resid and edit.source.extraction["final_norm"] and not source.settings.final_norm:
                raise ActstoreError(
                    f"Cannot {edit}: it was fitted after the final norm, and that layer is edited before the norm. "
                    "Extract it without --final-norm, and fit again."
                )
            edit.source.require_compute_dtype(source.compute_dtype)
            if not edit.source.has_tokenizer(source.token_sketch):
                raise ActstoreError(
                    f"Cannot {edit}: it was fitted on a model with another tokenizer than {source.label}."
                )
    return edits


def take_over_from_probes(source: ModelSource, edits: Sequence[Edit]) -> None:
    """Warn if the model now reads text in another way than when an edit's probe or eraser was fitted.

    Unless the user named the model, also give it the label that it had then, so that its rows stand beside the probe's.
    """
    for edit in parts_of(edits):
        fitted_on = edit.source
        if not fitted_on or fitted_on.is_from_array:
            continue
        for name in HOW_TEXT_IS_READ:
            fitted = fitted_on.extraction.get(name)
            if fitted != getattr(source.settings, name):
                notify(f"Warning: an edit was fitted with {name}={fitted!r}, and the texts are not read that way now.")
        if not source.settings.name:
            source.label = fitted_on.model
            source.step = fitted_on.step


def preview_prompts(model: Any, data: Data, *, tokenizer: Any = None, **settings: Any) -> str:
    """Show the first text as `intervene` and `patch` give it to the model, and where its answers are read.

    Every prompt is checked, and no weights are loaded. The arguments are those of `intervene`, without `edits`.
    """
    options = CausalSettings(**settings)
    with without_repeated_notices():
        prompts = Prompts.read(data, options)
        source = model_with_head(model, options, tokenizer)
        return describe_first_input(make_inputs(prompts, source), source)


@contextmanager
def open_session(
    source: ModelSource,
    prompts: Prompts,
    inputs: Sequence[ModelInput],
    points: Sequence[Point],
    wanted: tuple[Sequence[str], Numbers | None] = ((), None),
) -> Iterator[Session]:
    """Load the model, check its hooks at these points and at its last layer, and choose a batch size.

    If the points are only the likely ones of `wanted` components and layers, `trial.points` has those that there are.
    """
    from actstore.models.opening import open_model

    architecture = source.architecture
    source.require_components(component for component, _ in points)
    token_ids = np.concatenate([model_input.window.ids for model_input in inputs])
    input_numbers = np.repeat(np.arange(len(inputs)), [len(model_input.window) for model_input in inputs])
    tokens = pd.DataFrame({"text": input_numbers, "token_id": token_ids, "special": False})
    windows = Windows(tokens, source.max_length, True)
    # Each layer's float32 values are kept for a whole batch, and a backward pass keeps far more.
    vectors_per_layer = 24 if source.with_gradients else 2
    widest = max([architecture.width, *(source.width_of(component) for component, _ in points)])
    bytes_per_token = 4 * architecture.n_layers * max(architecture.width * vectors_per_layer, 2 * widest)
    with open_model(source, Workload(architecture.width, int(windows.lengths.max()))) as model:
        last_layer = ("resid", architecture.n_layers)
        components, layers = wanted
        further = [last_layer] if components else [*points, last_layer]
        trial = model.run_trial(
            windows, np.arange(len(token_ids)), components=components, layers=layers, points=further
        )
        batching = model.batching(trial, bytes_per_token)
        n_workers = model.cluster.n_workers
        yield Session(source, prompts, trial, model.engine, batching, model.memory.compute_dtype, n_workers)


def _measure_buckets(
    measure: MeasureBatch,
    batching: Batching,
    model: LoadedModel,
    buckets: Iterable[Sequence[ModelInput]],
    on_result: OnResult,
) -> None:
    """Measure every input of each bucket. This runs where the model is, which may be a worker."""
    for bucket in buckets:
        remaining = dict(enumerate(bucket))
        make_batches = partial(_remaining_batches, measure, batching, model, remaining, on_result)
        model.run_batches(make_batches, batching.batch_tokens)


def _remaining_batches(
    measure: MeasureBatch,
    batching: Batching,
    model: LoadedModel,
    remaining: dict[int, ModelInput],
    on_result: OnResult,
    batch_tokens: int,
) -> Iterator[PendingBatch]:
    """Lay out the `remaining` inputs in batches of up to `batch_tokens` tokens, each ready to be run.

    Running one passes `(texts, numbers)` to `on_result`, and deletes its inputs from `remaining`. If the model runs
    out of memory, this is called again with a smaller size, and so covers only the inputs that are left.
    """
    from actstore.models.loaded import PendingBatch

    def run(batch: Batch) -> None:
        # `batch.tokens` has each token's key in `remaining`. `measure` needs its index among this batch's inputs.
        keys = np.unique(batch.tokens[batch.tokens >= 0])
        indices = np.where(batch.tokens < 0, -1, np.searchsorted(keys, batch.tokens))
        inputs = [remaining[key] for key in keys]
        numbers = measure(model.runner, replace(batch, tokens=indices), inputs, batch_tokens)
        on_result(([model_input.text for model_input in inputs], numbers))
        for key in keys:
            del remaining[key]

    windows = []
    for key, model_input in remaining.items():
        windows.append(replace(model_input.window, tokens=np.full(len(model_input.window), key)))
    for batch in replace(batching, batch_tokens=batch_tokens).batches(windows):
        n_copies = batch_tokens // batch.ids.size  # `measure` may fill the batch size with copies of a small batch
        if n_copies > 1:
            yield PendingBatch(partial(run, batch), n_copies * batch.ids.size, can_shrink=True)
        else:
            yield PendingBatch.of(batch, partial(run, batch))
