"""The entry points of extraction."""

import os
import uuid
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from actstore.compute.cluster import Cluster, open_cluster
from actstore.corpus.load import SAMPLE, Data, Reading, load_corpus, read_data, shaped
from actstore.corpus.tables import Corpus
from actstore.extract.estimate import Estimate, check_disk
from actstore.extract.settings import ExtractSettings
from actstore.messages import notify, without_repeated_notices
from actstore.query.store import Store, open_store
from actstore.store.files import LOCKS, Files, Location
from actstore.store.root import CORPUS_MANIFEST, check_fits, is_store, read_corpus, read_identity, read_manifest

DEFAULT_STORE = "activations.zarr"


def extract_activations(
    model: Any, data: Data | None = None, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Store:
    """Run a model over a corpus and store its activations. Only what the store lacks is computed.

    Args:
        model: A short name, Hub id or folder, or a model loaded with transformers, TransformerLens or nnsight.
        data: Anything that `load_corpus` takes. Default: the store's corpus, or else the bundled sample.
        store: A path or fsspec URL.
        tokenizer: A tokenizer to use in place of the model's own.
        **settings: Any field of `ExtractSettings`, such as `components=["resid", "attn"]` or `layers="0-6"`.
    """
    files, options = Files(store), ExtractSettings(**settings)
    corpus = corpus_for(files, data, options)
    with _cluster_for(model, options, start=True) as cluster, without_repeated_notices():
        _require_shared(files, cluster)
        jobs, estimate = _prepare(model, corpus, files, tokenizer, options, cluster)
        if estimate.tokens:
            notify(f"Estimate: {estimate}.")
        check_disk(files, estimate)
        for job in jobs:
            job.run(cluster)
    return open_store(store)


def estimate_extraction(
    model: Any, data: Data | None = None, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Estimate:
    """What `extract_activations` would cost with the same arguments. Loads no weights and writes nothing."""
    files, options = Files(store), ExtractSettings(**settings)
    corpus = corpus_for(files, data, options)
    with _cluster_for(model, options, start=False) as cluster:
        return _prepare(model, corpus, files, tokenizer, options, cluster)[1]


def corpus_for(files: Files, data: Data | None, settings: ExtractSettings) -> Corpus:
    if data is None and (not is_store(files) or _was_cut_short_saving_sample(files, settings)):
        data = SAMPLE
        notify("No --data given: using the bundled English sample, whose annotations are model-labelled.")
    reading = (
        Reading(None, []) if data is None else read_data(data, settings.format, settings.encoding, settings.text_column)
    )
    corpus = reading.corpus
    if corpus is None and is_store(files):
        corpus = read_corpus(files, read_manifest(files))
        notify(
            f"{'No --data given' if data is None else '--data holds no text'}: using the store's corpus, {corpus.name}."
        )
    corpus = shaped(reading.annotating(corpus), settings.context, settings.limit)
    check_fits(files, corpus)
    return corpus


def _was_cut_short_saving_sample(files: Files, settings: ExtractSettings) -> bool:
    if files.exists(CORPUS_MANIFEST):
        return False
    return read_identity(files) == load_corpus(SAMPLE, context=settings.context, limit=settings.limit).identity


def _cluster_for(model: Any, settings: ExtractSettings, start: bool) -> AbstractContextManager[Cluster]:
    if not isinstance(model, str | os.PathLike):
        return nullcontext(Cluster(None, None))  # a loaded model runs where it is
    return open_cluster(settings, "torch", threads_per_worker=2, start_workers=start)


def _require_shared(files: Files, cluster: Cluster) -> None:
    """Fails now, and not once a model has loaded, where the store cannot be written or workers cannot see it."""
    marker = f"{LOCKS}/visible-{uuid.uuid4().hex}"
    if cluster.client or files.local_path is None:
        with files.temporary(marker):
            cluster.require_on_workers(partial(files.exists, marker), files.location)


def _prepare(
    model: Any, corpus: Corpus, files: Files, tokenizer: Any, settings: ExtractSettings, cluster: Cluster
) -> tuple[list[Any], Estimate]:
    # Not before now, so that a bad file is refused without waiting for torch.
    from actstore.extract.job import Job
    from actstore.extract.models import find_models

    layouts: dict[str, Any] = {}
    jobs = [
        Job(files, corpus, found, settings, layouts) for found in find_models(model, settings, tokenizer, cluster.gpu)
    ]
    return jobs, Estimate.total([job.estimate() for job in jobs], settings.delete_downloads)
