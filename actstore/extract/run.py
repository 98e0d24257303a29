"""The entry points of extraction."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from actstore.compute.cluster import Cluster
from actstore.corpus.load import SAMPLE, Data, Reading, load_corpus, read_data, shaped
from actstore.corpus.tables import Corpus
from actstore.extract.estimate import Estimate, check_disk
from actstore.extract.layout import RowLayout
from actstore.extract.settings import ExtractSettings
from actstore.messages import notify, without_repeated_notices
from actstore.query.store import Store, open_store
from actstore.store.files import LOCKS, Files, Location
from actstore.store.offers import CorpusOffer
from actstore.store.root import CORPUS_MANIFEST, check_fits, is_store, read_corpus, read_identity, read_manifest

if TYPE_CHECKING:
    from actstore.extract.planning import ExtractionPlan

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
    with without_repeated_notices(), ExitStack() as running:
        plans, save_corpus = _plan(model, data, files, tokenizer, options, dry_run=False)
        estimate = Estimate.total([plan.estimate() for plan in plans], options.delete_downloads)
        if estimate.tokens:
            notify(f"Estimate: {estimate}.")
        check_disk(files, estimate)
        from actstore.extract.execution import execute
        from actstore.models.engines import cluster_for

        clusters: dict[bool, Cluster] = {}

        def cluster_of(plan: "ExtractionPlan") -> Cluster:
            """Started once for all revisions, and only if one has something to run."""
            pools_gpus = plan.memory.pools_gpus
            if pools_gpus not in clusters:
                clusters[pools_gpus] = running.enter_context(cluster_for(plan.source, plan.memory))
                _require_shared(files, clusters[pools_gpus])
            return clusters[pools_gpus]

        while plans:  # each holds a tokenizer and its windows
            execute(plans.pop(0), cluster_of, save_corpus)
    return open_store(store)


def estimate_extraction(
    model: Any, data: Data | None = None, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Estimate:
    """What `extract_activations` would cost with the same arguments. Loads no weights and writes nothing.

    On a machine without GPUs, `gpus` costs the run for one that has them.
    """
    files, options = Files(store), ExtractSettings(**settings)
    with without_repeated_notices():
        plans, _ = _plan(model, data, files, tokenizer, options, dry_run=True)
        return Estimate.total([plan.estimate() for plan in plans], options.delete_downloads)


def corpus_for(files: Files, data: Data | None, settings: ExtractSettings) -> Corpus:
    if data is None and (not is_store(files) or _was_cut_short_saving_sample(files, settings)):
        data = SAMPLE
        notify("No --data given: using the bundled English sample, whose annotations are model-labelled.")
    reading = Reading(None, []) if data is None else read_data(data, settings)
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


def _require_shared(files: Files, cluster: Cluster) -> None:
    """Fails now, and not once a model has loaded, where the store cannot be written or workers cannot see it."""
    marker = f"{LOCKS}/visible-{uuid.uuid4().hex}"
    if cluster.client or files.local_path is None:
        with files.temporary(marker):
            cluster.require_on_workers(partial(files.exists, marker), files.location)


def _plan(
    model: Any, data: Data | None, files: Files, tokenizer: Any, settings: ExtractSettings, dry_run: bool
) -> tuple[list["ExtractionPlan"], Callable[[], None]]:
    """A plan for each revision, and what saves the corpus."""
    given = corpus_for(files, data, settings)
    # Not before now, so that a bad file is refused without waiting for torch.
    from actstore.extract.planning import ExtractionPlan
    from actstore.models.sources import find_models

    sources = find_models(model, settings, tokenizer)
    offer = CorpusOffer(files, given, sources[0].label.partition("@")[0], is_from_files=data is not None)
    hardware = sources[0].survey(assume_gpus=dry_run)
    layouts: dict[str, RowLayout] = {}
    plans = []
    for source in sources:
        plan = ExtractionPlan(files, offer.corpus, source, settings, hardware, layouts)
        plans.append(plan)
        if not plan.is_done:
            plan.memory.announce(source.label.partition("@")[0], dry_run=dry_run)
        source.forget_tokenizer()  # a hundred revisions' would take gigabytes
    return plans, offer.save
