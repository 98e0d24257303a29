"""Runs a model straight into a saved probe, with no store between, for `score` on new text.

The examples are cut into groups whose activations take a few hundred megabytes. A worker runs the model on one group,
applies the probe, and sends back only the predictions.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import TURNS, Corpus
from actstore.extract.settings import ExtractSettings
from actstore.groups import Groups
from actstore.messages import ActstoreError
from actstore.models.checking.trial import require_fitted_on
from actstore.models.loaded import LoadedModel
from actstore.models.memory.capacity import Workload
from actstore.models.opening import open_model
from actstore.models.running.engines import OnResult
from actstore.models.running.gathering import RowFormat, RowRequest, gather_in_memory
from actstore.models.sources import ModelSource
from actstore.models.text.batching import Batching
from actstore.models.text.windows import Window, Windows
from actstore.probes.fitting.problem import ProbeOutput
from actstore.probes.saved import SavedProbe, record_of_model
from actstore.probes.using.tables import Scoring
from actstore.query.reading.features import InMemoryRows, LayerFeatures, Subset
from actstore.query.selecting.segments import Tables
from actstore.query.selecting.selection import HeadChoice
from actstore.query.sources.base import PoolingLayer
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.provenance import Provenance
from actstore.tasks.examples import Examples
from actstore.workflows.autoencoders.inputs import Encoder

_BUFFER_BYTES = 256 << 20  # for the activations of one group of examples


def score_live(
    probe: SavedProbe,
    source: ModelSource,
    settings: ExtractSettings,
    examples: Examples,
    scoring: Scoring,
    encoder: Encoder | None,
) -> pd.DataFrame:
    """Run the model on the examples' corpus, and return the table of the probe's predictions and scores.

    `encoder` is the autoencoder between the two, if the probe reads features.
    """
    record = record_of_model(probe)
    corpus = examples.corpus
    template = (source.tokenizer.chat_template or "") if TURNS in corpus.spans else None
    if template != record.origin.chat_template:
        raise ActstoreError("The model's chat template is no longer the one that this probe was fitted with.")
    record.require_compute_dtype(source.compute_dtype)
    source.require_components([record.component])
    alignment = source.align(corpus)
    # This plan pretends that every token is stored, so that an example's rows are the numbers of its tokens.
    plan = ModelPlan(source.label, None, None, settings.recipe(source.backend, "float32"), Provenance(), 1)
    predict = partial(_predict, probe, encoder, source, source.windows(alignment))
    return scoring.table(_InMemoryTables(corpus, alignment), plan, examples, predict)


class _InMemoryTables(Tables):
    """Presents a corpus and its tokens as if they were the tables of a store."""

    location = "the data"

    def __init__(self, corpus: Corpus, alignment: Alignment) -> None:
        self._corpus = corpus
        self._alignment = alignment

    def corpus(self) -> Corpus:
        return self._corpus

    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        """Return the alignment's table `tokens` or `words`."""
        return getattr(self._alignment, name)


@dataclass(frozen=True)
class _ExampleGroup:
    """Examples whose activations are in memory at the same time."""

    examples: np.ndarray  # their positions among all the examples
    subset: Subset
    tokens: np.ndarray  # the sorted numbers of all their tokens
    windows: list[Window]  # the windows that the model must read for those tokens


def _predict(
    probe: SavedProbe, encoder: Encoder | None, source: ModelSource, windows: Windows, subset: Subset
) -> ProbeOutput:
    """Load the model, check that the probe was fitted on it, and predict for the subset's examples in their order."""
    record = record_of_model(probe)
    component = record.component
    tokens = subset.parts[0].rows.members
    results: list[tuple[np.ndarray, ProbeOutput]] = []
    workload = Workload(source.architecture.width, int(windows.lengths.max()), may_change_dtype=False)
    with open_model(source, workload) as model:
        trial = model.run_trial(windows, tokens[:1], components=[component], layers=record.layers)
        require_fitted_on(source, trial.identity, record)
        row_format = RowFormat(None, trial.widths, {component: record.dtype})
        batching = model.batching(trial)
        heads = parse_heads(record.head, trial.heads)

        n_features = encoder.autoencoder.n_features if encoder else 0
        bytes_per_token = 4 * (trial.widths[component] + n_features) * len(record.layers)
        tokens_per_worker = -(-len(tokens) // model.cluster.n_workers)  # rounded up
        max_tokens = min(_BUFFER_BYTES // bytes_per_token, tokens_per_worker)
        work = partial(_predict_groups, probe, encoder, heads, row_format, batching)
        model.engine.work_through(work, _group_examples(subset, windows, max_tokens), results.append)

    order = np.argsort(np.concatenate([examples for examples, _ in results]))
    unordered = ProbeOutput.joined([prediction for _, prediction in results])
    return ProbeOutput(*(values[order] for values in unordered))


def parse_heads(head: str, n_heads: int | None) -> HeadChoice | None:
    """Parse the `head` of a probe's record, which is `mean` or numbers such as `0,3`. Return None if it has none."""
    if not head or not n_heads:
        return None
    if head == "mean":
        return HeadChoice(n_heads, None)
    return HeadChoice(n_heads, tuple(map(int, head.split(","))))


def _group_examples(subset: Subset, windows: Windows, max_tokens: int) -> Iterator[_ExampleGroup]:
    """Sort the examples by the window that they start in, and cut them into groups of about `max_tokens` tokens."""
    first_windows = windows.supplying(subset.parts[0].rows.ends("first"))
    order = np.argsort(first_windows, kind="stable")
    sorted_windows = first_windows[order]
    n_tokens = np.sum([part.rows.sizes for part in subset.parts], axis=0)[order]
    tokens_before = np.cumsum(n_tokens) - n_tokens
    # A cut falls only between windows, so that none is run twice for the examples that start in it.
    first_in_same_window = np.searchsorted(sorted_windows, sorted_windows)
    group_numbers = tokens_before[first_in_same_window] // max(max_tokens, 1)
    cuts = np.flatnonzero(np.diff(group_numbers)) + 1
    for examples in np.split(order, cuts):
        group_subset = subset.take(examples)
        tokens = np.unique(np.concatenate([part.rows.members for part in group_subset.parts]))
        yield _ExampleGroup(examples, group_subset, tokens, windows.holding(tokens))


def _predict_groups(
    probe: SavedProbe,
    encoder: Encoder | None,
    heads: HeadChoice | None,
    row_format: RowFormat,
    batching: Batching,
    model: LoadedModel,
    groups: Iterable[_ExampleGroup],
    on_result: OnResult,
) -> None:
    """Run the model on each group, and pass its examples and their predictions to `on_result`. Workers run this."""
    if encoder:
        encoder = replace(encoder, autoencoder=encoder.autoencoder.on(str(model.runner.device)))
    component = record_of_model(probe).component
    points = [(component, layer) for layer in probe.record.layers]
    for group in groups:
        request = RowRequest(0, points, Groups.of_singles(group.tokens))
        values = gather_in_memory(model, group.windows, request, row_format, batching)
        features = []
        for layer in probe.record.layers:
            vectors = values[component, layer]
            rows = InMemoryRows(group.tokens, encoder.features(vectors).toarray() if encoder else vectors)
            features.append(LayerFeatures(layer, [PoolingLayer(rows)], heads))
        on_result((group.examples, probe.predict(features, group.subset)))
