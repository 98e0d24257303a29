"""Holds the entry points of extraction, which read the data, plan each revision of the model, and run the plans."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from actstore.corpus.load import SAMPLE, Data, load_corpus
from actstore.corpus.replies import GetVocabulary
from actstore.corpus.segments import read_segments
from actstore.corpus.tables import CHAT_COLUMNS, Corpus
from actstore.extract.estimate import Estimate, check_disk
from actstore.extract.inheriting import with_stored_settings
from actstore.extract.models import Models
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.query.selecting.where import parse_where
from actstore.query.store import Store, open_store
from actstore.spellings import singular_or_plural
from actstore.store.activations.plan import read_plan, stored_labels
from actstore.store.corpus.root import CORPUS_MANIFEST, is_store, read_identity, read_manifest, require_store_or_nothing
from actstore.store.corpus.staging import Staging, staging_for
from actstore.store.io.files import Files, Location
from actstore.store.io.locks import append_lock
from actstore.store.pending_corpus import PendingCorpus

if TYPE_CHECKING:
    from actstore.extract.planning import ExtractionPlan

DEFAULT_STORE = "activations.zarr"


@singular_or_plural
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
    files = Files(store)
    options = ExtractSettings(**with_stored_settings(model, files, settings))
    with without_repeated_notices(), Models(model, options, tokenizer) as models:
        run_extraction(models, data, files, options)
    return open_store(store)


def run_extraction(models: Models, data: Data | None, files: Files, settings: ExtractSettings) -> None:
    """Plan and extract every revision in `models`. An append becomes visible to readers only when all are done."""
    with ExitStack() as running:
        if settings.append:
            require_store_or_nothing(files)
            running.enter_context(append_lock(files))
        staging = running.enter_context(staging_for(files))
        plans = plan_extraction(models, data, staging, settings)
        pending = plans[0].corpus  # which all the plans share
        estimate = Estimate.total([plan.estimate() for plan in plans], settings.delete_downloads)
        if estimate.tokens:
            notify(f"Estimate: {estimate}.")
        check_disk(files, estimate)
        from actstore.extract.execution import execute

        while plans:  # a finished plan is dropped, since each holds a tokenizer and its windows
            execute(plans.pop(0), models)
        pending.commit()
        _announce_append(pending, estimate.labels)


@singular_or_plural
def estimate_extraction(
    model: Any, data: Data | None = None, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Estimate:
    """Estimate what `extract_activations` would cost with the same arguments, without loading weights or writing.

    On a machine without GPUs, give `gpus` to get the estimate for a machine that has them.
    """
    files = Files(store)
    options = ExtractSettings(**with_stored_settings(model, files, settings))
    with without_repeated_notices(), staging_for(files) as staging:
        plans = plan_extraction(Models(model, options, tokenizer, dry_run=True), data, staging, options)
        total = Estimate.total([plan.estimate(exact=True) for plan in plans], options.delete_downloads)
        return replace(total, preview=plans[0].describe_first_text())


def prepare_corpus(
    staging: Staging, data: Data | None, settings: ExtractSettings, vocabulary: GetVocabulary | None = None
) -> PendingCorpus:
    """Read the data into the staging area, and return the corpus as the store will have it.

    Without `data`, the store's own corpus is used, or the bundled sample if there is no store yet. `vocabulary` is
    called only for data that gives token ids.
    """
    files = staging.files
    if data is None and settings.append:
        raise ActstoreError("--append needs --data: the texts to add.")
    if data is None and (not is_store(files) or _was_cut_short_saving_sample(files, settings)):
        data = SAMPLE
        notify("No --data given: using the bundled English sample, whose annotations are model-labelled.")
    if data is None and settings.limit is None and settings.context == "text":
        notify(f"No --data given: using the store's corpus, {read_manifest(files).name}.")
        return PendingCorpus(staging, None)

    def stored_corpus(cause: str) -> Corpus:
        notify(f"{cause}: using the store's corpus, {read_manifest(files).name}.")
        return read_manifest(files).read(files.read_table)

    # Data that holds only annotations takes its texts from the store.
    corpus_to_annotate = partial(stored_corpus, "--data holds no text") if is_store(files) else lambda: None
    if data is None:
        data = stored_corpus("No --data given")
    segments = read_segments(data, settings, corpus_to_annotate, vocabulary)
    pending = PendingCorpus(staging, staging.stage_addition(segments), append=settings.append)
    if pending.is_append:
        _require_filtered_columns(pending)
    return pending


def _require_filtered_columns(pending: PendingCorpus) -> None:
    """Refuse appended data that lacks a column which a stored model's filter uses, since it applies to every text."""
    stored_columns: set[str] = set()
    for table in pending.manifest.kinds.values():
        stored_columns.update(name.lower() for name in table)
    always_available = {*CHAT_COLUMNS, "text", "start", "end"}
    absent_columns = stored_columns - always_available - pending.given_columns
    for label in stored_labels(pending.files):
        plan = read_plan(pending.files, label)
        where = parse_where(plan.recipe.where)
        if not where:
            continue
        lacking = sorted({name.lower() for name in where.names} & absent_columns)
        if lacking:
            raise ActstoreError(
                f"{plan.label} was extracted where {where}, and the new data has no column {lacking[0]}."
            )


def _announce_append(pending: PendingCorpus, extracted_labels: list[str]) -> None:
    """After an append, say how many texts it added, and which stored models do not have them yet."""
    if not pending.is_append:
        return
    first_new_text = pending.manifest.first_texts[pending.n_kept]
    n_texts = pending.manifest.first_texts[-1]
    notify(f"Appended {n_texts - first_new_text:,} texts, numbered from {first_new_text}.")
    others = [label for label in stored_labels(pending.files) if label not in extracted_labels]
    if others:
        notify(f"Other models lack them until they are next extracted: {', '.join(others)}.")


def _was_cut_short_saving_sample(files: Files, settings: ExtractSettings) -> bool:
    """Tell whether the store was begun for the bundled sample, by a run that stopped before writing its manifest."""
    if files.exists(CORPUS_MANIFEST):
        return False
    return read_identity(files) == load_corpus(SAMPLE, context=settings.context, limit=settings.limit).identity


def plan_extraction(
    models: Models, data: Data | None, staging: Staging, settings: ExtractSettings
) -> list["ExtractionPlan"]:
    """Read the data, and return a plan for each revision of the model. No weights are loaded."""
    pending = prepare_corpus(staging, data, settings, models.vocabulary)
    pending.merge_labels(_without_revision(models.sources[0].label))
    # Imported only now, so that a bad file or name is refused without waiting for torch.
    from actstore.extract.planning import ExtractionPlan, Layouts

    layouts: Layouts = {}
    plans = []
    for source in models.sources:
        plan = ExtractionPlan(pending, source, settings, models.hardware, layouts)
        plans.append(plan)
        if not plan.is_done:
            plan.memory.announce(_without_revision(source.label), dry_run=models.dry_run)
        source.forget_tokenizer()  # the tokenizers of a hundred revisions would take gigabytes
    return plans


def _without_revision(label: str) -> str:
    return label.partition("@")[0]
