"""Has a model write replies, and then extracts them like any corpus that gives its token ids."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from actstore.compute.progress import progress_bar
from actstore.corpus.load import Data, read_corpus_as, shaped
from actstore.corpus.replies import stable_id
from actstore.corpus.tables import REPLY_ID, TOKEN_IDS
from actstore.extract.estimate import Estimate
from actstore.extract.models import Models
from actstore.extract.run import DEFAULT_STORE, plan_extraction, run_extraction
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.query.store import Store, open_store
from actstore.store.files import Files, Location
from actstore.store.incoming import staging_for
from actstore.store.manifest import Manifest
from actstore.store.plan import stored_labels
from actstore.store.root import CORPUS_MANIFEST, REPLIES, read_manifest, require_store_or_nothing
from actstore.workflows.generation_settings import GenerateSettings

if TYPE_CHECKING:
    from actstore.extract.planning import ExtractionPlan
    from actstore.models.generating import Reply, Request

_REHEARSED = 64


def generate(
    model: Any, prompts: Data, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Store:
    """Continue texts or answer chats, and store prompts and replies with their activations. A repeat adds nothing.

    Args:
        model: As for `extract_activations`: a causal language model with its head.
        prompts: Texts or chats, as `load_corpus` takes them. Their columns go to their replies.
        store: A path or fsspec URL.
        tokenizer: A tokenizer to use in place of the model's own.
        **settings: `max_new_tokens`, `temperature`, `top_p`, `samples` and `seed` as in `actstore generate`, and any
            field of `ExtractSettings`, such as `edits`.
    """
    options = GenerateSettings(**settings)
    with without_repeated_notices(), Models(model, options, tokenizer) as models:
        _Generation(models, prompts, Files(store), options).run()
    return open_store(store)


def estimate_generation(model: Any, prompts: Data, store: Location, **settings: Any) -> Estimate:
    """If every reply has its full length."""
    options = GenerateSettings(**settings)
    with without_repeated_notices():
        generation = _Generation(Models(model, options, None, dry_run=True), prompts, Files(store), options)
        if not generation.missing:
            return Estimate([generation.label], 0, 0, 0, 0, 0)
        return generation.rehearse(generation.missing)[1]


class _Generation:
    def __init__(self, models: Models, data: Data, files: Files, settings: GenerateSettings) -> None:
        require_store_or_nothing(files)
        prompts = shaped(read_corpus_as(data, settings, settings.limit), "text", settings.limit)
        from actstore.workflows.samples import Samples, replies_in

        self._models, self._files, self._settings = models, files, replace(settings, limit=None)
        self._source, *others = models.sources
        if others:
            raise ActstoreError(f"This model has {1 + len(others)} checkpoints. Name one with --revisions.")
        if not self._source.architecture.causal:
            raise ActstoreError(f"{self._source.label} cannot generate: it does not predict the next token.")
        self._source.require_head()
        self.label, self._samples = self._source.label, Samples(prompts, self._source, settings)
        self._manifest = read_manifest(files) if files.exists(CORPUS_MANIFEST) else None
        stored = self._manifest and self._manifest.read(files.read_table)
        self._stored_ids = stored.texts[REPLY_ID].tolist() if stored and TOKEN_IDS in stored.spans else []
        self._stored = replies_in(stored) if stored else {}
        self.missing = [request for request in self._samples.requests if request.key not in self._stored]
        if self._manifest and self.missing and not settings.append:
            raise ActstoreError(
                f"{files.location} holds other texts, or replies with other settings. Add these with --append, or "
                "choose another --store."
            )

    def run(self) -> None:
        models, files, settings = self._models, self._files, self._settings
        if not self.missing:
            corpus = self._samples.corpus(self._stored) if self._is_whole_addition(self._manifest) else None
            run_extraction(models, corpus, files, replace(settings, append=False))
            return
        if known := len(self._samples.requests) - len(self.missing):
            notify(f"{known:,} of these replies are already in {files.location}.")
        if self._manifest and self.label not in stored_labels(files):
            notify(f"Every model of a store reads all its texts, so {self.label} first reads those that are there.")
            run_extraction(models, None, files, replace(settings, append=False))
        replies, kept_in = self._generated()
        corpus = self._samples.corpus(replies)
        ranges = corpus.spans[TOKEN_IDS]
        if empty := (ranges["start"] == ranges["end"]).sum():
            notify(f"{empty:,} of {len(ranges):,} replies are empty, and are kept.")
        if cut := (corpus.texts["stop_reason"] == "length").sum():
            notify(f"{cut:,} of {len(ranges):,} replies were cut off at {settings.max_new_tokens:,} tokens.")
        run_extraction(models, corpus, files, settings)
        for path in kept_in:
            files.delete(path)
        if not files.sizes_under(REPLIES):
            files.delete(REPLIES)

    def rehearse(self, requests: list[Request]) -> tuple[ExtractionPlan, Estimate]:
        """Plans with stand-in replies, so that whatever extraction would refuse is refused before any is written."""
        from actstore.models.generating import Reply

        word = self._source.tokenizer(" a", add_special_tokens=False)["input_ids"][-1]
        stand_in = Reply([word] * self._settings.max_new_tokens, "length")
        corpus = self._samples.corpus(dict.fromkeys((request.key for request in requests), stand_in))
        with staging_for(self._files) as staging:
            (plan,) = plan_extraction(self._models, corpus, staging, self._settings)
            return plan, plan.estimate(exact=True)

    def _generated(self) -> tuple[dict[str, Reply], list[str]]:
        """And the files that keep each batch as it finishes, in a folder for this very model."""
        from actstore.extract.execution import try_plan
        from actstore.models.generating import Reply, Sampling, generate_batches, in_batches

        source, files, settings = self._source, self._files, self._settings
        plan, _ = self.rehearse(sorted(self.missing, key=lambda request: -len(request.ids))[:_REHEARSED])
        source.compute_dtype = plan.memory.compute_dtype
        engine, cluster = self._models.open(source, plan.memory, files)
        trial = try_plan(plan, engine)
        behaviour = trial.identity.fingerprints[0], source.origin()["stamp"] or trial.identity.sketches
        folder = f"{REPLIES}/{stable_id('m', behaviour, source.compute_dtype)}"
        wanted, paths = {request.key for request in self.missing}, []
        replies: dict[str, Reply] = {}
        for path in (f"{folder}/{name}" for name in files.names_in(folder)):
            kept = files.read_document(path)
            replies |= {key: Reply(*reply) for key, reply in kept.items() if key in wanted}
            paths += [path] if wanted.issuperset(kept) else []
        changes = trial.allowed_batching.changes
        drawing = settings.max_new_tokens, settings.temperature, settings.top_p
        sampling = Sampling(*drawing, source.tokenizer.eos_token_id, changes)
        left = [request for request in self.missing if request.key not in replies]
        if replies:
            notify(f"{len(replies):,} replies were written before the last run was cut short, and are kept.")
        with progress_bar(f"Generating with {self.label}", len(left), "replies") as bar:

            def keep(finished: dict[str, Reply]) -> None:
                paths.append(f"{folder}/{min(finished)}.json")
                files.write_document(paths[-1], finished)
                replies.update(finished)
                bar.update(len(finished))

            batches = in_batches(left, settings.max_new_tokens, trial.batching(plan.batch_tokens), cluster.n_workers)
            engine.work_through(partial(generate_batches, sampling), batches, keep)
        return replies, paths

    def _is_whole_addition(self, manifest: Manifest | None) -> bool:
        """Then it is given to extraction again, so that changed labels of its prompts are taken."""
        keys = [request.key for request in self._samples.requests]
        runs = [manifest.first_texts[[run.start, run.stop]] for run in manifest.additions] if manifest else []
        return any(self._stored_ids[first:stop] == keys for first, stop in runs)
