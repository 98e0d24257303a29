"""Implements `score`, which applies a saved probe to new text or to a store.

New text is read exactly as the probe's training text was, and `live.py` then runs the model on it.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from actstore.corpus.load import Data, apply_context_and_limit, read_corpus
from actstore.corpus.sources import find_sources
from actstore.corpus.tables import PAIRS, TURNS, Corpus
from actstore.corpus.word_splitting import with_words_split
from actstore.extract.models import Models
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError, notify, require_choice
from actstore.probes.records import ProbeRecord
from actstore.probes.saved import (
    SavedProbe,
    load_probe,
    make_predictor,
    model_settings_for,
    record_of_model,
    stored_model,
)
from actstore.probes.using.tables import Scoring
from actstore.query.selecting.segments import SegmentTables
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.query.store import Store, source_of
from actstore.report.scored import ENDINGS, write_scored
from actstore.results import open_results
from actstore.results.folder import require_no_result_at
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location


@singular_or_plural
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
    """Apply a saved probe. Return its prediction and score for each subword, word, span or text of `data`.

    Args:
        results: A results folder, a saved probe's file, or a loaded probe.
        data: Anything that `load_corpus` takes, or a store that has the model's activations. With a store, no
            model is run.
        out: A file to write the table to: `.csv`, `.tsv`, `.jsonl`, `.parquet`, or an `.html` page of coloured words.
        model: The label of the probe's model, if the folder has several. It can also be the place where the model's
            weights are now, or the loaded model. Other weights than the probe's own are refused.
        layer: A layer's number, or `best` for the layer that `summary.csv` names.
        unit: `subword`, `word` or `text`, to score another unit than the probe was fitted on.
        aggregate: How to combine token scores into one score for each text: `mean`, `max` or `window`.
        where: Which examples to score, in place of the filter that chose the training examples. `""` scores all.
        task: Which probe to load, if the folder has several. `probe`, `component`, `head`, `run` and `seed` narrow
            the choice in the same way.
        **settings: How to read the files and where to run, such as `encoding` or `gpus`, as in `ExtractSettings`.
            For a probe of an autoencoder's features, `sae` is where that is now, or the loaded one.
    """
    if out is not None:
        require_choice("file ending", Path(out).suffix.lower(), ENDINGS)
        if isinstance(data, Iterator):
            data = list(data)  # it is looked at twice
        _refuse_to_overwrite_data(out, data, settings.get("text_column"))
        require_no_result_at(out)

    if isinstance(results, SavedProbe):
        saved = results
    else:
        # `model` is either a label that chooses among the folder's probes, or says where the weights are.
        labels = open_results(results).scores["model"].tolist() if Path(results).is_dir() else []
        label = None
        if isinstance(model, str) and model in labels:
            label = model
            model = None
        saved = load_probe(
            results, layer, task=task, probe=probe, model=label, component=component, head=head, run=run, seed=seed
        )

    record = saved.record
    scoring = Scoring(record, unit, aggregate, where)
    store = _as_store(data)
    if store:
        corpus, table = _score_store(saved, store, scoring, where)
    else:
        corpus, table = _score_new_text(saved, data, scoring, model, settings)
    notify(f"Scored with {record.probe} for {record.task} on {record.model}, layer {record.layer}.")
    typed_table = scoring.with_typed_labels(table)
    if out is not None:
        is_page = Path(out).suffix.lower() == ".html"
        written = table if is_page else typed_table
        write_scored(written, corpus.texts["text"], replace(record, threshold=scoring.threshold), Path(out))
    return typed_table


def _refuse_to_overwrite_data(out: Location, data: Data, text_column: str | None) -> None:
    """Raise an error if `out` is one of the files that are to be scored."""
    if isinstance(data, Corpus) or _as_store(data):
        return
    files = [source.resolve() for _, source in find_sources(data, text_column) if isinstance(source, Path)]
    if Path(out).resolve() in files:
        raise ActstoreError(f"{out} is the data. Choose another --out.")


def _score_store(
    probe: SavedProbe, store: StoreSource, scoring: Scoring, where: str | None
) -> tuple[Corpus, pd.DataFrame]:
    """Score the activations that a store holds of the probe's model. Return the corpus and the table of scores."""
    plan = stored_model(store, probe.record)
    tables = SegmentTables.for_model(store, plan, parse_where(plan.recipe.where, where))
    corpus = tables.corpus()
    _require_same_kind_of_text(probe.record, corpus)
    table = scoring.table(tables, plan, scoring.examples_in(corpus), make_predictor(probe, store, plan))
    return corpus, table


def _score_new_text(
    probe: SavedProbe, data: Data, scoring: Scoring, model: Any, settings: dict[str, Any]
) -> tuple[Corpus, pd.DataFrame]:
    """Read the data with the probe's own settings, and run the model on it. Return the corpus and the scores."""
    record = record_of_model(probe)
    sae = settings.pop("sae", None)
    tokenizer = settings.pop("tokenizer", None)
    adapter = settings.pop("adapter", None)
    from_probe: dict[str, Any] = {"components": record.component, "layers": record.layers, "dtype": record.dtype}
    from_probe |= model_settings_for(record, model, adapter)
    if "template_options" in settings:  # new chats may need options of their own, such as their documents
        from_probe.pop("template_options", None)
    conflicting = sorted(from_probe.keys() & settings.keys())
    if conflicting:
        raise ActstoreError(f"A probe reads new text as it read its own, so leave out {', '.join(conflicting)}.")
    options = ExtractSettings(**from_probe, **settings)
    if options.template_options != record.recipe.template_options:
        fitted_with = record.recipe.template_options or "none"
        notify(f"Warning: this probe was fitted with other --template-options: {fitted_with}.")
    models = Models(model or record.origin.model, options, tokenizer)

    corpus = read_corpus(data, options, vocabulary=models.vocabulary)
    context = record.context if "document" in corpus.texts else "text"
    corpus = apply_context_and_limit(corpus, context, options.limit)
    if record.word_rules:
        corpus = with_words_split(corpus, record.word_rules)
    examples = scoring.examples_in(corpus)
    _require_same_kind_of_text(record, corpus)
    source = models.sources[0]
    # Not before now, so that a mistake does not wait for torch.
    from actstore.workflows.autoencoders.live import encoder_for
    from actstore.workflows.live import score_live

    encoder = encoder_for(probe.record, sae)
    return corpus, score_live(probe, source, options, examples, scoring, encoder)


def _as_store(data: Data) -> StoreSource | None:
    """Open the data if it is a store, or a store's path or URL. Return None for any other data.

    A list of one store or path counts too, but a URL in a list is taken for a text.
    """
    is_in_list = isinstance(data, list) and len(data) == 1
    location = data[0] if is_in_list else data
    if isinstance(location, Store):
        return source_of(location)
    if not isinstance(location, str | os.PathLike):
        return None
    is_url = re.fullmatch(r"\w+://\S+", os.fspath(location)) and not is_in_list
    if is_url or os.path.isfile(os.path.join(location, "zarr.json")):
        return source_of(location)
    return None


def _require_same_kind_of_text(record: ProbeRecord, corpus: Corpus) -> None:
    """Refuse chats, pairs or plain texts if the probe was fitted on another of those kinds."""
    fitted_on = _kind_of_text(record.origin.chat_template is not None, record.pairs)
    given = _kind_of_text(TURNS in corpus.spans, PAIRS in corpus.spans)
    # Activations that were imported from an array say nothing of how a model read their text.
    if given != fitted_on and record.recipe.backend != "array":
        raise ActstoreError(
            f"This probe was fitted on {fitted_on}, and a model reads {given} differently. Give {fitted_on}."
        )


def _kind_of_text(are_chats: bool, are_pairs: bool) -> str:
    """Name a kind of text for a message."""
    if are_chats:
        return "chats"
    return "pairs of sentences (--text-column a+b)" if are_pairs else "plain texts"
