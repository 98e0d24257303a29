"""Runs a model straight into a saved probe, a few hundred megabytes of rows at a time and with no store between."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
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
from actstore.probes.fitting.problem import Prediction
from actstore.probes.saved import SavedProbe
from actstore.probes.using.tables import Scoring
from actstore.query.reading.features import InMemoryRows, LayerFeatures, Subset
from actstore.query.selecting.segments import Tables
from actstore.query.selecting.selection import HeadChoice
from actstore.query.sources.base import PoolingLayer
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.provenance import Provenance
from actstore.tasks.examples import Examples

_HELD_BYTES = 256 << 20


def score_live(
    probe: SavedProbe, source: ModelSource, settings: ExtractSettings, examples: Examples, scoring: Scoring
) -> pd.DataFrame:
    corpus = examples.corpus
    template = (source.tokenizer.chat_template or "") if TURNS in corpus.spans else None
    if template != probe.record.origin.chat_template:
        raise ActstoreError("The model's chat template is no longer the one that this probe was fitted with.")
    probe.record.require_compute_dtype(source.compute_dtype)
    alignment = source.align(corpus)
    # As if every token were stored, so that an example's rows are its tokens.
    plan = ModelPlan(source.label, None, None, settings.recipe(source.backend, "float32"), Provenance(), 1)
    predict = partial(_predict, probe, source, source.windows(alignment))
    return scoring.table(_Unstored(corpus, alignment), plan, examples, predict)


class _Unstored(Tables):
    location = "the data"

    def __init__(self, corpus: Corpus, alignment: Alignment) -> None:
        self._corpus, self._alignment = corpus, alignment

    def corpus(self) -> Corpus:
        return self._corpus

    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        return getattr(self._alignment, name)


@dataclass(frozen=True)
class _Piece:
    """Examples whose rows are held together."""

    examples: np.ndarray
    subset: Subset
    tokens: np.ndarray
    windows: list[Window]


def _predict(probe: SavedProbe, source: ModelSource, windows: Windows, subset: Subset) -> Prediction:
    about, component = probe.record, probe.record.component
    results: list[tuple[np.ndarray, Prediction]] = []
    workload = Workload(source.architecture.width, int(windows.lengths.max()), may_change_dtype=False)
    with open_model(source, workload) as model:
        trial = model.run_trial(windows, subset.parts[0].rows.members[:1], components=[component], layers=about.layers)
        require_fitted_on(source, trial.identity, probe.record)
        row_format = RowFormat(None, trial.widths, {component: about.dtype})
        batching = model.batching(trial)
        heads = heads_named(about.head, trial.heads)
        most_tokens = _HELD_BYTES // (4 * trial.widths[component] * len(about.layers))
        most_tokens = min(most_tokens, -(-len(subset.parts[0].rows.members) // model.cluster.n_workers))
        work = partial(_predict_pieces, probe, heads, row_format, batching)
        model.engine.work_through(work, _pieces(subset, windows, most_tokens), results.append)
    order = np.argsort(np.concatenate([examples for examples, _ in results]))
    return Prediction(*(values[order] for values in Prediction.joined([prediction for _, prediction in results])))


def heads_named(head: str, n_heads: int | None) -> HeadChoice | None:
    if not head or not n_heads:
        return None
    return HeadChoice(n_heads, None if head == "mean" else tuple(map(int, head.split(","))))


def _pieces(subset: Subset, windows: Windows, most_tokens: int) -> Iterator[_Piece]:
    first_windows = windows.supplying(subset.parts[0].rows.ends("first"))
    order = np.argsort(first_windows, kind="stable")
    sizes = np.sum([part.rows.sizes for part in subset.parts], axis=0)[order]
    tokens_before = np.cumsum(sizes) - sizes
    # A cut falls only between windows, so that none is run twice for the examples that start in it.
    numbers = tokens_before[np.searchsorted(first_windows[order], first_windows[order])] // max(most_tokens, 1)
    for examples in np.split(order, np.flatnonzero(np.diff(numbers)) + 1):
        piece = subset.take(examples)
        tokens = np.unique(np.concatenate([part.rows.members for part in piece.parts]))
        yield _Piece(examples, piece, tokens, windows.holding(tokens))


def _predict_pieces(
    probe: SavedProbe,
    heads: HeadChoice | None,
    row_format: RowFormat,
    batching: Batching,
    model: LoadedModel,
    pieces: Iterable[_Piece],
    report: OnResult,
) -> None:
    points = [(probe.record.component, layer) for layer in probe.record.layers]
    for piece in pieces:
        values = gather_in_memory(
            model, piece.windows, RowRequest(0, points, Groups.of_singles(piece.tokens)), row_format, batching
        )
        layers = [
            LayerFeatures(point[1], [PoolingLayer(InMemoryRows(piece.tokens, values[point]))], heads)
            for point in points
        ]
        report((piece.examples, probe.predict(layers, piece.subset)))
