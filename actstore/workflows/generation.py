"""Has a model write replies, and then extracts them like any corpus that gives its token ids."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from actstore.compute.progress import progress_bar
from actstore.corpus.load import Data, read_corpus_as, shaped
from actstore.corpus.replies import stable_id
from actstore.corpus.tables import TOKEN_IDS
from actstore.extract.estimate import Estimate
from actstore.extract.inheriting import with_stored_settings
from actstore.extract.models import Models
from actstore.extract.run import DEFAULT_STORE, plan_extraction, run_extraction
from actstore.messages import ActstoreError, DamagedStoreError, notify, without_repeated_notices
from actstore.query.store import Store, open_store
from actstore.store.activations.plan import stored_labels
from actstore.store.corpus.root import REPLIES, require_store_or_nothing
from actstore.store.corpus.staging import staging_for
from actstore.store.io.files import Files, Location
from actstore.store.io.locks import replies_lock
from actstore.workflows.generation_settings import GenerateSettings

if TYPE_CHECKING:
    from actstore.extract.planning import ExtractionPlan
    from actstore.models.running.generating import GenerationRequest, Reply

_REHEARSED = 64
_WRITTEN_AGAIN = 4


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
    options = GenerateSettings(**with_stored_settings(model, Files(store), settings))
    with without_repeated_notices(), Models(model, options, tokenizer) as models:
        _Generation(models, prompts, Files(store), options).run()
    return open_store(store)


def estimate_generation(model: Any, prompts: Data, store: Location, **settings: Any) -> Estimate:
    """If every reply has its full length."""
    options = GenerateSettings(**with_stored_settings(model, Files(store), settings))
    with without_repeated_notices():
        generation = _Generation(Models(model, options, None, dry_run=True), prompts, Files(store), options)
        if not generation.missing:
            return Estimate([generation.label], 0, 0, 0, 0, 0)
        return generation.rehearse(generation.missing)[1]


class _Generation:
    def __init__(self, models: Models, data: Data, files: Files, settings: GenerateSettings) -> None:
        require_store_or_nothing(files)
        prompts = shaped(read_corpus_as(data, settings, settings.limit), "text", settings.limit)
        from actstore.workflows.samples import Samples

        self._models, self._files, self._settings = models, files, replace(settings, limit=None)
        self._source, *others = models.sources
        if others:
            raise ActstoreError(f"This model has {1 + len(others)} checkpoints. Name one with --revisions.")
        if not self._source.architecture.causal:
            raise ActstoreError(f"{self._source.label} cannot generate: it does not predict the next token.")
        self._source.require_head()
        self.label, self._samples = self._source.label, Samples(prompts, self._source, settings)
        self._fingerprint: str | None = None  # known once the model has been loaded
        self._look_in_store()
        if not self._stored.was_removed:
            self._require_append()

    def run(self) -> None:
        if self._stored.was_removed:
            self._recognise_removed_model()
        if not self.missing:
            self._extract_again()
            return
        if self._found:
            notify(f"{len(self._found):,} of these replies are already in {self._files.location}.")
        self._read_stored_texts()
        replies, kept_in = self._generated()
        with replies_lock(self._files):
            # Another command may have stored some of the same replies in the meantime.
            self._look_in_store()
            if self.missing:
                self._require_append()
                self._read_stored_texts()
                self._store({request.key: replies[request.key] for request in self.missing})
            else:
                self._extract_again()
            for path in kept_in:
                self._files.delete(path)
            if not self._files.sizes_under(REPLIES):
                self._files.delete(REPLIES)

    def rehearse(self, requests: list[GenerationRequest]) -> tuple[ExtractionPlan, Estimate]:
        """Plans with stand-in replies, so that whatever extraction would refuse is refused before any is written."""
        from actstore.models.running.generating import Reply

        word = self._source.tokenizer(" a", add_special_tokens=False)["input_ids"][-1]
        stand_in = Reply([word] * self._settings.max_new_tokens, "length")
        corpus = self._samples.corpus(dict.fromkeys((request.key for request in requests), stand_in), self._ids)
        with staging_for(self._files) as staging:
            (plan,) = plan_extraction(self._models, corpus, staging, self._settings)
            return plan, plan.estimate(exact=True)

    def _look_in_store(self) -> None:
        """Find which of the requests this very model has already answered."""
        from actstore.workflows.stored_replies import StoredReplies

        self._stored = StoredReplies(self._files, self.label)
        self._ids = self._stored.ids_for(self._samples, self._fingerprint)
        stored = self._stored.replies
        self._found = {key: stored[reply_id] for key, reply_id in self._ids.items() if reply_id in stored}
        self.missing = [request for request in self._samples.requests if request.key not in self._found]

    def _require_append(self) -> None:
        if self._stored.manifest and self.missing and not self._settings.append:
            raise ActstoreError(
                f"{self._files.location} holds other texts, or replies with other settings or from another model. "
                "Add these with --append, or choose another --store."
            )

    def _recognise_removed_model(self) -> None:
        """Load the model to learn whether it wrote the replies that the store has under its label."""
        with staging_for(self._files) as staging:
            (plan,) = plan_extraction(self._models, None, staging, replace(self._settings, append=False))
            writer = self._writer(plan)
        self._look_in_store()
        self._require_append()
        # A fingerprint is of weights and edits. Another config shows only in what the model writes.
        answered = [request for request in self._samples.requests if request.key in self._found][:_WRITTEN_AGAIN]
        again: dict[str, Reply] = {}
        if answered:
            writer.write(answered, again.update)
        if 2 * sum(list(reply.ids) != list(self._found[key].ids) for key, reply in again.items()) > len(again):
            raise ActstoreError(
                f"{self._files.location} has replies from a removed model called {self.label}. This one has its "
                "weights but writes other replies, so its config or its device differs. Choose another --name."
            )

    def _extract_again(self) -> None:
        """Finish the activations. The replies of one whole addition are given again, so changed labels are taken."""
        is_whole = self._stored.is_one_addition(list(self._ids.values()))
        corpus = self._samples.corpus(self._found, self._ids) if is_whole else None
        run_extraction(self._models, corpus, self._files, replace(self._settings, append=False))

    def _read_stored_texts(self) -> None:
        if self._stored.manifest and self.label not in stored_labels(self._files):
            notify(f"Every model of a store reads all its texts, so {self.label} first reads those that are there.")
            run_extraction(self._models, None, self._files, replace(self._settings, append=False))

    def _store(self, replies: dict[str, Reply]) -> None:
        corpus = self._samples.corpus(replies, self._ids)
        ranges = corpus.spans[TOKEN_IDS]
        if empty := (ranges["start"] == ranges["end"]).sum():
            notify(f"{empty:,} of {len(ranges):,} replies are empty, and are kept.")
        if cut := (corpus.texts["stop_reason"] == "length").sum():
            notify(f"{cut:,} of {len(ranges):,} replies were cut off at {self._settings.max_new_tokens:,} tokens.")
        run_extraction(self._models, corpus, self._files, self._settings)

    def _writer(self, plan: ExtractionPlan) -> _Writer:
        """Load the model, and learn its fingerprint."""
        from actstore.extract.execution import run_plan_trial
        from actstore.models.running.generating import Sampling, batch_requests, generate_batches

        source, files, settings = self._source, self._files, self._settings
        source.compute_dtype = plan.memory.compute_dtype
        model = self._models.open(source, plan.workload, plan.memory, files)
        trial = run_plan_trial(plan, model)
        self._fingerprint = trial.identity.fingerprints[0]
        behaviour = trial.identity.fingerprints[0], source.origin()["stamp"] or trial.identity.sketches
        changes = trial.allowed_batching.changes
        drawing = settings.max_new_tokens, settings.temperature, settings.top_p
        sampling = Sampling(*drawing, source.tokenizer.eos_token_id, changes)
        batching = model.batching(trial, plan.buffer_bytes_per_token)

        def write(requests: list[GenerationRequest], receive: Callable[[dict[str, Reply]], None]) -> None:
            batches = batch_requests(requests, settings.max_new_tokens, batching, model.cluster.n_workers)
            model.engine.work_through(partial(generate_batches, sampling, batching), batches, receive)

        return _Writer(write, f"{REPLIES}/{stable_id('m', behaviour, source.compute_dtype)}")

    def _generated(self) -> tuple[dict[str, Reply], list[str]]:
        """Write the missing replies. Also returns the files that keep each batch as it finishes."""
        plan, _ = self.rehearse(sorted(self.missing, key=lambda request: -len(request.ids))[:_REHEARSED])
        writer = self._writer(plan)
        replies, paths = self._kept_replies(writer.folder)
        left = [request for request in self.missing if request.key not in replies]
        if replies:
            notify(f"{len(replies):,} replies were written before the last run was cut short, and are kept.")
        with progress_bar(f"Generating with {self.label}", len(left), "replies") as bar:

            def keep(finished: dict[str, Reply]) -> None:
                paths.append(f"{writer.folder}/{stable_id('b', sorted(finished))}.json")
                self._files.write_document(paths[-1], finished)
                replies.update(finished)
                bar.update(len(finished))

            writer.write(left, keep)
        return replies, paths

    def _kept_replies(self, folder: str) -> tuple[dict[str, Reply], list[str]]:
        """Read the missing replies that an interrupted command kept, and name the files that hold no others."""
        from actstore.models.running.generating import Reply

        wanted = {request.key for request in self.missing}
        replies: dict[str, Reply] = {}
        paths = []
        for name in self._files.names_in(folder):
            path = f"{folder}/{name}"
            try:
                kept = self._files.read_document(path)
            except DamagedStoreError:  # or another command has just stored and deleted it
                continue
            replies |= {key: Reply(*reply) for key, reply in kept.items() if key in wanted}
            if wanted.issuperset(kept):
                paths.append(path)
        return replies, paths


class _Writer(NamedTuple):
    """A loaded model that is ready to write replies."""

    write: Callable[
        [list[GenerationRequest], Callable[[dict[str, Reply]], None]], None
    ]  # hands each batch to a receiver
    folder: str  # where the batches of this very model are kept
