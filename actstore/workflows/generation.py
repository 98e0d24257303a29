"""Has a model generate replies to prompts, and then extracts them like any corpus that gives its token ids.

Replies that the store already has from the same model are not generated again. Each finished batch of replies is saved
in the store's folder at once, so that an interrupted command loses little.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from actstore.compute.progress import progress_bar
from actstore.corpus.load import Data, apply_context_and_limit, read_corpus
from actstore.corpus.replies import stable_id
from actstore.corpus.tables import TOKEN_IDS
from actstore.extract.estimate import Estimate
from actstore.extract.inheriting import with_stored_settings
from actstore.extract.models import Models
from actstore.extract.run import DEFAULT_STORE, plan_extraction, run_extraction
from actstore.messages import ActstoreError, DamagedStoreError, notify, without_repeated_notices
from actstore.models.edits import filters_of
from actstore.models.text.previews import describe_first_text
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

_PLANNED_PROMPTS = 64  # how many of the longest prompts an extraction is planned for before generating
_COMPARED_REPLIES = 4  # how many stored replies are generated again to recognise a removed model


def generate(
    model: Any, prompts: Data, store: Location = DEFAULT_STORE, *, tokenizer: Any = None, **settings: Any
) -> Store:
    """Continue texts or answer chats, and store the prompts and replies with their activations.

    Repeating a call adds nothing to the store.

    Args:
        model: As for `extract_activations`. It must be a causal language model with its output head.
        prompts: Texts or chats, as `load_corpus` takes them. Each reply gets the columns of its prompt.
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
    """Estimate what `generate` would add to the store, assuming that every reply has `max_new_tokens` tokens."""
    options = GenerateSettings(**with_stored_settings(model, Files(store), settings))
    with without_repeated_notices():
        generation = _Generation(Models(model, options, None, dry_run=True), prompts, Files(store), options)
        estimate = Estimate([generation.label], 0, 0, 0, 0, 0)
        if generation.missing:
            _, estimate = generation.plan_with_placeholders(generation.missing)
        return replace(estimate, preview=generation.describe_first_prompt())


class _Generation:
    """One call of `generate`. Creating it checks the model and the prompts, and finds which replies are missing.

    There is a request for each reply that was asked for, and dicts of replies and ids are keyed by `request.key`.
    """

    def __init__(self, models: Models, data: Data, files: Files, settings: GenerateSettings) -> None:
        require_store_or_nothing(files)
        prompts = apply_context_and_limit(read_corpus(data, settings, settings.limit), "text", settings.limit)
        self._models = models
        self._files = files
        self._settings = replace(settings, limit=None)  # the limit was for the prompts, and not for their replies
        self._source, *others = models.sources
        if others:
            raise ActstoreError(f"This model has {1 + len(others)} checkpoints. Name one with --revisions.")
        self.label = self._source.label
        from actstore.workflows.replies import ReplyRequests  # not before now, since it imports PyTorch

        self._asked = ReplyRequests(prompts, self._source, settings.decoding, filters_of(settings.edits))
        self._source.require_head()
        self._fingerprint: str | None = None  # known once the model has been loaded
        self._find_missing()
        if not self._stored.was_removed:
            self._require_append()

    def run(self) -> None:
        """Generate the missing replies, add them to the store, and extract all activations that it lacks."""
        if self._stored.was_removed:
            self._recognise_removed_model()
        if not self.missing:
            self._finish_extraction()
            return
        if self._found:
            notify(
                f"{len(self._found):,} of these replies are already in {self._files.location}, with their own labels."
            )
        self._extract_earlier_texts()
        replies, batch_files = self._generate_missing()
        with replies_lock(self._files):
            # Another command may have stored some of the same replies in the meantime.
            self._find_missing()
            if self.missing:
                self._require_append()
                self._extract_earlier_texts()
                self._store({request.key: replies[request.key] for request in self.missing})
            else:
                self._finish_extraction()
            for path in batch_files:
                self._files.delete(path)
            if not self._files.sizes_under(REPLIES):
                self._files.delete(REPLIES)

    def describe_first_prompt(self) -> str:
        """Show the first prompt as the model reads it."""
        shown = describe_first_text(self._source.tokenizer, self._asked.requests[0].ids)
        return f"{shown}\nThe reply follows directly."

    def plan_with_placeholders(self, requests: list[GenerationRequest]) -> tuple[ExtractionPlan, Estimate]:
        """Plan an extraction in which each request has a placeholder reply of full length, and estimate its cost.

        Whatever extraction would refuse is thus refused before any reply is generated.
        """
        from actstore.models.running.generating import Reply

        token_id = self._source.tokenizer(" a", add_special_tokens=False)["input_ids"][-1]
        placeholder = Reply([token_id] * self._settings.max_new_tokens, "length")
        corpus = self._asked.corpus({request.key: placeholder for request in requests}, self._reply_ids)
        with staging_for(self._files) as staging:
            (plan,) = plan_extraction(self._models, corpus, staging, self._settings)
            return plan, plan.estimate(exact=True)

    def _find_missing(self) -> None:
        """Read the store, and sort the requests into those that this very model has answered and those it has not."""
        from actstore.workflows.replies import StoredReplies

        self._stored = StoredReplies(self._files, self.label)
        self._reply_ids = self._stored.ids_for(self._asked, self._fingerprint)
        stored = self._stored.replies
        self._found = {key: stored[reply_id] for key, reply_id in self._reply_ids.items() if reply_id in stored}
        self.missing = [request for request in self._asked.requests if request.key not in self._found]

    def _require_append(self) -> None:
        """Refuse to add replies to a store that already has texts, unless `--append` was given."""
        if self._stored.manifest and self.missing and not self._settings.append:
            raise ActstoreError(
                f"{self._files.location} holds other texts, or replies with other settings or from another model. "
                "Add these with --append, or choose another --store."
            )

    def _recognise_removed_model(self) -> None:
        """Load the model to learn whether it wrote the replies that a removed model left under the same label."""
        with staging_for(self._files) as staging:
            (plan,) = plan_extraction(self._models, None, staging, replace(self._settings, append=False))
            generator = self._load_generator(plan)
        self._find_missing()
        self._require_append()
        # A fingerprint covers only weights and edits. Another config shows only in what the model writes.
        answered = [request for request in self._asked.requests if request.key in self._found]
        regenerated: dict[str, Reply] = {}
        if answered:
            generator.generate(answered[:_COMPARED_REPLIES], regenerated.update)
        differing = [key for key, reply in regenerated.items() if list(reply.ids) != list(self._found[key].ids)]
        if 2 * len(differing) > len(regenerated):
            raise ActstoreError(
                f"{self._files.location} has replies from a removed model called {self.label}. This one has its "
                "weights but writes other replies, so its config or its device differs. Choose another --name."
            )

    def _finish_extraction(self) -> None:
        """Extract any activations that are missing, when all the replies are stored already.

        If the replies are one whole addition, they are passed as the data again, so that changed labels are taken.
        """
        is_whole = self._stored.is_one_addition(list(self._reply_ids.values()))
        corpus = self._asked.corpus(self._found, self._reply_ids) if is_whole else None
        run_extraction(self._models, corpus, self._files, replace(self._settings, append=False))

    def _extract_earlier_texts(self) -> None:
        """If this model is new to the store, extract it on the texts that are there, so that it can then append."""
        if self._stored.manifest and self.label not in stored_labels(self._files):
            notify(f"Every model of a store reads all its texts, so {self.label} first reads those that are there.")
            run_extraction(self._models, None, self._files, replace(self._settings, append=False))

    def _store(self, replies: dict[str, Reply]) -> None:
        """Add these replies to the store with their activations, and say how many are empty or cut off."""
        corpus = self._asked.corpus(replies, self._reply_ids)
        ranges = corpus.spans[TOKEN_IDS]
        n_empty = (ranges["start"] == ranges["end"]).sum()
        if n_empty:
            notify(f"{n_empty:,} of {len(ranges):,} replies are empty, and are kept.")
        n_cut = (corpus.texts["stop_reason"] == "length").sum()
        if n_cut:
            notify(f"{n_cut:,} of {len(ranges):,} replies were cut off at {self._settings.max_new_tokens:,} tokens.")
        run_extraction(self._models, corpus, self._files, self._settings)

    def _load_generator(self, plan: ExtractionPlan) -> _Generator:
        """Load and check the model as `plan` would, note its fingerprint, and return it ready to generate."""
        from actstore.extract.execution import run_plan_trial
        from actstore.models.running.generating import Sampling, generate_replies

        source = self._source
        settings = self._settings
        source.compute_dtype = plan.memory.compute_dtype
        model = self._models.open(source, plan.workload, plan.memory, self._files)
        trial = run_plan_trial(plan, model)
        self._fingerprint = trial.identity.fingerprints[0]
        # Saved batches are used again only by a model that would generate the same replies.
        identity = (self._fingerprint, source.origin()["stamp"] or trial.identity.sketches)
        folder = f"{REPLIES}/{stable_id('m', identity, source.compute_dtype)}"
        sampling = Sampling(
            settings.max_new_tokens,
            settings.temperature,
            settings.top_p,
            source.tokenizer,
            trial.allowed_batching.changes,
        )
        batching = model.batching(trial, plan.buffer_bytes_per_token)
        return _Generator(partial(generate_replies, model.engine, model.cluster.n_workers, sampling, batching), folder)

    def _generate_missing(self) -> tuple[dict[str, Reply], list[str]]:
        """Generate the missing replies, saving each batch to a file as it finishes. Return them and the files."""
        longest_first = sorted(self.missing, key=lambda request: -len(request.ids))
        plan, _ = self.plan_with_placeholders(longest_first[:_PLANNED_PROMPTS])
        generator = self._load_generator(plan)
        ids = self._asked.reply_ids(self._fingerprint or "")
        replies, paths = self._read_saved_batches(generator.folder, ids)
        remaining = [request for request in self.missing if request.key not in replies]
        if replies:
            notify(f"{len(replies):,} replies were written before the last run was cut short, and are kept.")
        with progress_bar(f"Generating with {self.label}", len(remaining), "replies") as bar:

            def save_batch(finished: dict[str, Reply]) -> None:
                by_id = {ids[key]: reply for key, reply in finished.items()}
                path = f"{generator.folder}/{stable_id('b', sorted(by_id))}.json"
                self._files.write_document(path, by_id)
                paths.append(path)
                replies.update(finished)
                bar.update(len(finished))

            generator.generate(remaining, save_batch)
        return replies, paths

    def _read_saved_batches(self, folder: str, ids: dict[str, str]) -> tuple[dict[str, Reply], list[str]]:
        """Read the missing replies that an interrupted command saved. `ids` has the id of each request's reply.

        Also return the files that hold no other replies, which can be deleted once these are stored.
        """
        from actstore.models.running.generating import Reply

        missing_keys = {ids[request.key]: request.key for request in self.missing}  # by the reply's id
        replies: dict[str, Reply] = {}
        paths = []
        for name in self._files.names_in(folder):
            path = f"{folder}/{name}"
            try:
                saved = self._files.read_document(path)
            except DamagedStoreError:  # or another command has just stored and deleted it
                continue
            for reply_id in saved.keys() & missing_keys.keys():
                replies[missing_keys[reply_id]] = Reply(*saved[reply_id])
            if saved.keys() <= missing_keys.keys():
                paths.append(path)
        return replies, paths


class _Generator(NamedTuple):
    """A loaded model that is ready to generate replies."""

    # Takes requests, and a function to call with each finished batch of replies.
    generate: Callable[[list[GenerationRequest], Callable[[dict[str, Reply]], None]], None]
    folder: str  # where in the store the batches of this very model are saved
