"""The entry points of extraction."""

from typing import Any

from actstore.corpus.load import SAMPLE, Data, load_corpus
from actstore.corpus.tables import Corpus
from actstore.extract.estimate import Estimate, check_disk
from actstore.extract.settings import ExtractSettings
from actstore.messages import notify
from actstore.query.store import Store, open_store
from actstore.store.files import Files, Location
from actstore.store.root import check_fits, is_store, read_corpus, read_manifest

DEFAULT_STORE = "activations.zarr"


def extract_activations(
    model: Any, data: Data | None = None, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Store:
    """Run a model over a corpus and store its activations. Only what the store lacks is computed.

    Args:
        model: A short name, Hub id or folder, or a model loaded with transformers, TransformerLens or nnsight.
        data: Files, each optionally written `SPLIT=FILE`. Default: the store's corpus, or else the bundled sample.
        store: A path or fsspec URL.
        tokenizer: A tokenizer to use in place of the model's own.
        **settings: Any field of `ExtractSettings`, such as `components=["resid", "attn"]` or `layers="0-6"`.
    """
    files = Files(store)
    jobs, estimate = _prepare(model, data, files, tokenizer, ExtractSettings(**settings))
    if estimate.tokens:
        notify(f"Estimate: {estimate}.")
    check_disk(files, estimate)
    for job in jobs:
        job.run()
    return open_store(store)


def estimate_extraction(
    model: Any, data: Data | None = None, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Estimate:
    """What `extract_activations` would cost with the same arguments. Loads no weights and writes nothing."""
    return _prepare(model, data, Files(store), tokenizer, ExtractSettings(**settings))[1]


def corpus_for(files: Files, data: Data | None, settings: ExtractSettings) -> Corpus:
    if data is None and is_store(files):
        data = read_corpus(files, read_manifest(files))
        notify(f"No --data given: using the store's corpus, {data.name}.")
    elif data is None:
        data = SAMPLE
        notify("No --data given: using the bundled English sample, whose annotations are model-labelled.")
    corpus = load_corpus(data, format=settings.format, encoding=settings.encoding, limit=settings.limit)
    check_fits(files, corpus)
    return corpus


def _prepare(
    model: Any, data: Data | None, files: Files, tokenizer: Any, settings: ExtractSettings
) -> tuple[list[Any], Estimate]:
    corpus = corpus_for(files, data, settings)
    # After the corpus is read, so that a bad file is refused without waiting for torch.
    from actstore.extract.job import Job
    from actstore.extract.models import find_models

    layouts: dict[str, Any] = {}
    jobs = [Job(files, corpus, found, settings, layouts) for found in find_models(model, settings, tokenizer)]
    return jobs, Estimate.total([job.estimate() for job in jobs], settings.delete_downloads)
