"""The entry points of extraction."""

from contextlib import ExitStack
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
from actstore.store.activations.plan import read_plan, stored_labels
from actstore.store.corpus.root import CORPUS_MANIFEST, is_store, read_identity, read_manifest, require_store_or_nothing
from actstore.store.corpus.staging import Staging, staging_for
from actstore.store.io.files import Files, Location
from actstore.store.io.locks import append_lock
from actstore.store.pending_corpus import PendingCorpus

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
    files = Files(store)
    options = ExtractSettings(**with_stored_settings(model, files, settings))
    with without_repeated_notices(), Models(model, options, tokenizer) as models:
        run_extraction(models, data, files, options)
    return open_store(store)


def run_extraction(models: Models, data: Data | None, files: Files, settings: ExtractSettings) -> None:
    with ExitStack() as running:
        if settings.append:
            require_store_or_nothing(files)
            running.enter_context(append_lock(files))
        plans = plan_extraction(models, data, running.enter_context(staging_for(files)), settings)
        draft = plans[0].draft
        estimate = Estimate.total([plan.estimate() for plan in plans], settings.delete_downloads)
        if estimate.tokens:
            notify(f"Estimate: {estimate}.")
        check_disk(files, estimate)
        from actstore.extract.execution import execute

        while plans:  # each holds a tokenizer and its windows
            execute(plans.pop(0), models)
        draft.commit()
        _mention_append(draft, estimate.labels)


def estimate_extraction(
    model: Any, data: Data | None = None, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Estimate:
    """What `extract_activations` would cost with the same arguments. Loads no weights and writes nothing.

    On a machine without GPUs, `gpus` costs the run for one that has them.
    """
    files = Files(store)
    options = ExtractSettings(**with_stored_settings(model, files, settings))
    with without_repeated_notices(), staging_for(files) as staging:
        plans = plan_extraction(Models(model, options, tokenizer, dry_run=True), data, staging, options)
        return Estimate.total([plan.estimate(exact=True) for plan in plans], options.delete_downloads)


def draft_for(
    staging: Staging, data: Data | None, settings: ExtractSettings, vocabulary: GetVocabulary | None = None
) -> PendingCorpus:
    files = staging.files
    if data is None and settings.append:
        raise ActstoreError("--append needs --data: the texts to add.")
    if data is None and (not is_store(files) or _was_cut_short_saving_sample(files, settings)):
        data = SAMPLE
        notify("No --data given: using the bundled English sample, whose annotations are model-labelled.")

    def stored_corpus(cause: str) -> Corpus:
        notify(f"{cause}: using the store's corpus, {read_manifest(files).name}.")
        return read_manifest(files).read(files.read_table)

    if data is None and settings.limit is None and settings.context == "text":
        notify(f"No --data given: using the store's corpus, {read_manifest(files).name}.")
        return PendingCorpus(staging, None)
    annotated = partial(stored_corpus, "--data holds no text") if is_store(files) else lambda: None
    segments = read_segments(
        stored_corpus("No --data given") if data is None else data, settings, annotated, vocabulary
    )
    draft = PendingCorpus(staging, staging.stage_addition(segments), append=settings.append)
    if draft.is_append:
        _require_filtered_columns(draft)
    return draft


def _require_filtered_columns(draft: PendingCorpus) -> None:
    """A model's filter is applied to every text, so the new ones must have its columns too."""
    new = draft.given_columns
    for plan in (read_plan(draft.files, label) for label in stored_labels(draft.files)):
        where = parse_where(plan.recipe.where)
        known = {name.lower() for table in draft.manifest.kinds.values() for name in table} - set(CHAT_COLUMNS)
        if where and (
            lacking := sorted({name.lower() for name in where.names} & known - new - {"text", "start", "end"})
        ):
            raise ActstoreError(
                f"{plan.label} was extracted where {where}, and the new data has no column {lacking[0]}."
            )


def _mention_append(draft: PendingCorpus, labels: list[str]) -> None:
    if draft.is_append:
        first, total = draft.manifest.first_texts[[draft.n_kept, -1]]
        notify(f"Appended {total - first:,} texts, numbered from {first}.")
        if others := [label for label in stored_labels(draft.files) if label not in labels]:
            notify(f"Other models lack them until they are next extracted: {', '.join(others)}.")


def _was_cut_short_saving_sample(files: Files, settings: ExtractSettings) -> bool:
    if files.exists(CORPUS_MANIFEST):
        return False
    return read_identity(files) == load_corpus(SAMPLE, context=settings.context, limit=settings.limit).identity


def plan_extraction(
    models: Models, data: Data | None, staging: Staging, settings: ExtractSettings
) -> list["ExtractionPlan"]:
    """A plan for each revision."""
    draft = draft_for(staging, data, settings, models.vocabulary)
    # Not before now, so that a bad file is refused without waiting for torch.
    from actstore.extract.planning import ExtractionPlan, Layouts

    draft.merge_labels(models.sources[0].label.partition("@")[0])
    layouts: Layouts = {}
    plans = []
    for source in models.sources:
        plan = ExtractionPlan(draft, source, settings, models.hardware, layouts)
        plans.append(plan)
        if not plan.is_done:
            plan.memory.announce(source.label.partition("@")[0], dry_run=models.dry_run)
        source.forget_tokenizer()  # a hundred revisions' would take gigabytes
    return plans
