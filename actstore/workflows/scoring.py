"""Runs a saved probe on new text, reading that text exactly as the probe's own was read."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from actstore.corpus.load import Data, read_corpus_as, shaped
from actstore.corpus.sources import find_sources
from actstore.corpus.tables import PAIRS, TURNS, Corpus
from actstore.corpus.word_splitting import with_words_split
from actstore.extract.models import Models
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError, notify, require_choice
from actstore.probes.records import ProbeRecord
from actstore.probes.saved import SavedProbe, load_probe, make_predictor, model_settings_for, stored_model
from actstore.probes.using.tables import Scoring
from actstore.query.selecting.segments import SegmentTables
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.query.store import Store, source_of
from actstore.report.scored import ENDINGS, write_scored
from actstore.results import open_results
from actstore.results.folder import require_no_result_at
from actstore.store.io.files import Location


def score(
    results: Location | SavedProbe,
    data: Data,
    out: Location | None = None,
    *,
    model: Any = None,
    layer: int | str = "best",
    unit: str | None = None,
    aggregate: str | None = None,
    where: str | None = None,
    task: str | None = None,
    probe: str | None = None,
    component: str | None = None,
    head: str | None = None,
    run: str | None = None,
    seed: int | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """A row per subword, word, span or text of `data`, with the probe's prediction and score.

    Args:
        results: A results folder, a saved probe's file, or a loaded probe.
        data: Anything that `load_corpus` takes, or a store that has the model's activations. Then no model runs.
        out: Also write a `.csv`, `.tsv`, `.jsonl`, `.parquet`, or an `.html` page of coloured words.
        model: The label of the probe's model, where the folder has several; or where its weights are now, or the
            loaded model. Other weights are refused.
        layer: A number, or `best` as in `summary.csv`.
        unit: `subword`, `word` or `text`, to apply a probe of one to another.
        aggregate: `mean`, `max` or `window`, to make each text's score from those of its tokens.
        where: Which examples to score, in place of the filter that chose the training examples. `""` is all.
        task: Like `probe`, `component`, `head`, `run` and `seed`, needed only where the folder has several.
        **settings: How to read the files and where to run, such as `encoding` or `gpus`, as in `ExtractSettings`.
    """
    if out is not None:
        require_choice("file ending", Path(out).suffix.lower(), ENDINGS)
        data = list(data) if isinstance(data, Iterator) else data  # it is looked at twice
        sources = [] if isinstance(data, Corpus) or _store_in(data) else find_sources(data, settings.get("text_column"))
        if Path(out).resolve() in [file.resolve() for _, file in sources if isinstance(file, Path)]:
            raise ActstoreError(f"{out} is the data. Choose another --out.")
        require_no_result_at(out)
    if not isinstance(results, SavedProbe):
        labels = open_results(results).scores["model"].tolist() if Path(results).is_dir() else []
        label, model = (model, None) if isinstance(model, str) and model in labels else (None, model)
        results = load_probe(
            results, layer, task=task, probe=probe, model=label, component=component, head=head, run=run, seed=seed
        )
    about, scoring = results.record, Scoring(results.record, unit, aggregate, where)
    if source := _store_in(data):
        plan = stored_model(source, about)
        tables = SegmentTables.for_model(source, plan, parse_where(plan.recipe.where, where))
        corpus = tables.corpus()
        _require_same_kind_of_text(about, corpus)
        table = scoring.table(tables, plan, scoring.examples_in(corpus), make_predictor(results, source, plan))
    else:
        corpus, table = _score_new_text(results, data, scoring, model, settings)
    notify(f"Scored with {about.probe} for {about.task} on {about.model}, layer {about.layer}.")
    if out is not None:
        write_scored(table, corpus.texts["text"], replace(about, threshold=scoring.threshold), Path(out))
    return table


def _score_new_text(
    probe: SavedProbe, data: Data, scoring: Scoring, model: Any, settings: dict[str, Any]
) -> tuple[Corpus, pd.DataFrame]:
    about, tokenizer, adapter = probe.record, settings.pop("tokenizer", None), settings.pop("adapter", None)
    taken: dict[str, Any] = {"components": about.component, "layers": about.layers, "dtype": about.dtype}
    taken |= model_settings_for(about, model, adapter)
    fixed = sorted(taken.keys() & settings.keys())
    if fixed:
        raise ActstoreError(f"A probe reads new text as it read its own, so leave out {', '.join(fixed)}.")
    options = ExtractSettings(**taken, **settings)
    models = Models(model or about.origin.model, options, tokenizer)
    corpus = read_corpus_as(data, options, vocabulary=models.vocabulary)
    corpus = shaped(corpus, about.context if "document" in corpus.texts else "text", options.limit)
    if about.word_rules:
        corpus = with_words_split(corpus, about.word_rules)
    examples = scoring.examples_in(corpus)
    _require_same_kind_of_text(about, corpus)
    from actstore.workflows.live import score_live  # not before now, so that a mistake does not wait for torch

    return corpus, score_live(probe, models.sources[0], options, examples, scoring)


def _store_in(data: Data) -> StoreSource | None:
    location = data[0] if isinstance(data, list) and len(data) == 1 else data
    if isinstance(location, str | os.PathLike):
        is_url = re.fullmatch(r"\w+://\S+", os.fspath(location)) and isinstance(data, str | os.PathLike)
        return source_of(location) if is_url or os.path.isfile(os.path.join(location, "zarr.json")) else None
    return source_of(location) if isinstance(location, Store) else None


def _require_same_kind_of_text(about: ProbeRecord, corpus: Corpus) -> None:
    fitted_on = _kind_of_text(about.origin.chat_template is not None, about.pairs)
    given = _kind_of_text(TURNS in corpus.spans, PAIRS in corpus.spans)
    if given != fitted_on and about.recipe.backend != "array":
        raise ActstoreError(
            f"This probe was fitted on {fitted_on}, and a model reads {given} differently. Give {fitted_on}."
        )


def _kind_of_text(are_chats: bool, are_pairs: bool) -> str:
    if are_chats:
        return "chats"
    return "pairs of sentences (--text-column a+b)" if are_pairs else "plain texts"
