"""Keeps track of replies for `generate`: those that a call asks for, and those that a store already holds.

A request's key says what was asked for: the prompt, the sample, the sampling settings and the model's label. A reply's
id also covers the model's fingerprint, its generation config and the tokens that its edits change, so that another
model under the same label cannot claim the reply.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.replies import announce_begun_replies, parse_ids, require_whole_prompts, stable_id, with_replies
from actstore.corpus.tables import (
    CHAT_COLUMNS,
    GENERATED,
    LAST,
    PROMPT_ID,
    REPLY_ID,
    TOKEN_IDS,
    TURNS,
    Corpus,
    repeated,
    with_columns,
)
from actstore.messages import ActstoreError, without_notices
from actstore.models.edits import EDITED, filters_of
from actstore.models.running.generating import GenerationRequest, Reply, rules_of
from actstore.models.sources import ModelSource
from actstore.models.text.tokenising import special_ids
from actstore.query.selecting.units import require_known_names, with_edited_tokens
from actstore.store.corpus.root import CORPUS_MANIFEST, read_manifest
from actstore.store.io.files import Files
from actstore.store.writer import stored_plan
from actstore.workflows.generation_settings import GenerateSettings

_REPLY_COLUMNS = (REPLY_ID, PROMPT_ID, "sample", "stop_reason", "generated_by", GENERATED)
# This release used a request's key as its reply's id, so the id has the model's label but not its identity.
_RELEASE_WITH_KEYS_AS_IDS = "0.1.0"


class ReplyRequests:
    """The replies that a call of `generate` asks for. `requests` has one for each sample of each prompt."""

    def __init__(self, prompts: Corpus, source: ModelSource, settings: GenerateSettings) -> None:
        self._source = source
        self._settings = settings
        require_whole_prompts(prompts)
        announce_begun_replies(prompts)
        tokens = source.align(prompts, continued=True).tokens
        source.windows(Alignment(tokens, pd.DataFrame()))  # this refuses a tokenizer of another model
        first_tokens = np.searchsorted(tokens["text"], range(1, len(prompts.texts)))
        ids_by_prompt = np.split(tokens["token_id"].to_numpy(), first_tokens)
        _require_room(ids_by_prompt, settings.max_new_tokens, source.max_length)
        # From here on, each prompt is there once for each sample.
        self._prompts = _repeat_prompts(prompts, settings.samples)
        self._prompt_ids = [ids.tolist() for ids in ids_by_prompt for _ in range(settings.samples)]
        self.requests = self._make_requests()
        self._rules = rules_of(source.generation_config(), source.tokenizer)

    def reply_ids(self, fingerprint: str) -> dict[str, str]:
        """Map each request's key to the id of its reply from the model with this fingerprint of weights and edits."""
        ids = {}
        for request in self.requests:
            # An edit's filter may name a prompt's column, so equal prompts and edits can still be steered differently.
            edited = request.edited.tolist() if request.edited.any() else []
            ids[request.key] = stable_id("r", request.key, fingerprint, self._rules, edited)
        return ids

    def corpus(self, replies: Mapping[str, Reply], reply_ids: Mapping[str, str]) -> Corpus:
        """Make the corpus of the requests that have one of these replies. Both mappings are by the requests' keys."""
        has_reply = np.array([request.key in replies for request in self.requests])
        answered = [request for request in self.requests if request.key in replies]
        prompts = self._prompts.keep_texts(has_reply).without_unused_values()
        columns = {
            REPLY_ID: pd.Categorical([reply_ids[request.key] for request in answered]),
            PROMPT_ID: pd.Categorical([stable_id("p", text) for text in prompts.texts["text"]]),
            "sample": np.flatnonzero(has_reply) % self._settings.samples,
            "stop_reason": pd.Categorical([replies[request.key].stop_reason for request in answered]),
            "generated_by": repeated(self._source.label, len(answered)),
        }
        prompts = replace(prompts, texts=with_columns(prompts.texts, columns))
        prompt_tokens = [request.ids for request in answered]
        reply_tokens = [replies[request.key].ids for request in answered]
        return with_replies(prompts, prompt_tokens, reply_tokens, self._source.vocabulary)

    def _make_requests(self) -> list[GenerationRequest]:
        """Give each sample of each prompt a key and a seed, which come from its content and not from its position.

        The seed leaves out the model, so that an edited model and a plain one draw the same random numbers.
        """
        settings = self._settings
        sampling = (settings.max_new_tokens, float(settings.temperature), float(settings.top_p))
        base_seed = settings.seed if settings.temperature else 0  # greedy decoding does not depend on it
        occurrences = Counter[str]()  # a prompt that is given twice gets two replies
        requests = []
        edited, edited_if_special = self._edited_tokens()
        for number, ids in enumerate(self._prompt_ids):
            digest = stable_id("", ids, number % settings.samples, base_seed)
            occurrences[digest] += 1
            key = stable_id("r", digest, occurrences[digest], self._source.label, sampling)
            seed = int(stable_id("", digest, occurrences[digest]), 16) >> 1  # 63 bits
            requests.append(GenerationRequest(key, ids, seed, edited[number], edited_if_special[number]))
        return requests

    def _edited_tokens(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Work out which edits' filters choose each token of each prompt and of its longest possible reply.

        Return an array for each request, with a bit mask for each token: first for a reply of ordinary tokens, and then
        for one of special tokens. Since no reply exists yet, a filter cannot name its characters or words.
        """
        filters = filters_of(self._settings.edits)
        if not filters:
            unfiltered = [np.broadcast_to(0, len(ids) + self._settings.max_new_tokens) for ids in self._prompt_ids]
            return unfiltered, unfiltered
        kind_columns = {"special", *CHAT_COLUMNS} if TURNS in self._prompts.spans else {"special"}
        known = {GENERATED, LAST, "position", *kind_columns, *self._prompts.texts.columns.drop("text")}
        names = require_known_names(filters, known, "While generating")
        tokenizer = self._source.tokenizer
        edited = self._edited_with_reply_of(tokenizer(" a", add_special_tokens=False)["input_ids"][-1], filters)
        specials = special_ids(tokenizer)
        if specials and names & kind_columns:
            return edited, self._edited_with_reply_of(specials[0], filters)
        return edited, edited

    def _edited_with_reply_of(self, token_id: int, filters: Sequence[str]) -> list[np.ndarray]:
        """Return each request's bit masks if its reply were this one token, over and over.

        The tokens are labelled just as they will be when the replies are extracted, so both are edited alike.
        """
        replies = [[token_id]] * len(self._prompt_ids)
        corpus = with_replies(self._prompts, self._prompt_ids, replies, self._source.vocabulary)
        with without_notices():  # they were given for the prompts
            tokens = self._source.align(corpus).tokens
        repeats = np.where(tokens[GENERATED], self._settings.max_new_tokens, 1)
        tokens = tokens.loc[tokens.index.repeat(repeats)].reset_index(drop=True)
        tokens["position"] = tokens.groupby("text").cumcount()
        masks = with_edited_tokens(corpus, Alignment(tokens, pd.DataFrame()), filters).tokens[EDITED]
        return np.split(masks.to_numpy(), np.flatnonzero(tokens["position"] == 0)[1:])


class StoredReplies:
    """The replies in a store as it is now, and what the store knows of the model with this label."""

    def __init__(self, files: Files, label: str) -> None:
        self.manifest = read_manifest(files) if files.exists(CORPUS_MANIFEST) else None
        self.replies: dict[str, Reply] = {}  # by id, from any model
        self.was_removed = False  # a model with this label wrote some replies, and is no longer in the store
        self._plan = stored_plan(files, label) if self.manifest else None
        self._ids: list[str] = []  # one for each text of the store
        if self.manifest is None:
            return
        corpus = self.manifest.read(files.read_table)
        if TOKEN_IDS in corpus.spans and {"stop_reason", "generated_by"} <= set(corpus.texts):
            self._ids = corpus.texts[REPLY_ID].tolist()
            rows = zip(self._ids, corpus.spans[TOKEN_IDS]["reply"], corpus.texts["stop_reason"], strict=True)
            self.replies = {reply_id: Reply(parse_ids(ids), reason) for reply_id, ids, reason in rows}
            has_written = bool((corpus.texts["generated_by"] == label).any())
            self.was_removed = has_written and self._plan is None

    def ids_for(self, asked: ReplyRequests, fingerprint: str | None) -> dict[str, str]:
        """Map each request's key to the id that its reply has or will get.

        `fingerprint` is the model's, if it has been loaded. If the store has a model with this label, that one's
        fingerprint is used instead, since extraction refuses any other model under its label.
        """
        if self._plan is None:
            return asked.reply_ids(fingerprint or "")
        ids = asked.reply_ids(self._plan.provenance.fingerprint)
        # Old ids count only for a model that was stored by that release. A later one may have replaced their writer.
        if self._plan.provenance.versions.get("actstore") == _RELEASE_WITH_KEYS_AS_IDS:
            ids |= {key: key for key in ids if key in self.replies}
        return ids

    def is_one_addition(self, ids: Sequence[str]) -> bool:
        """Tell whether these very replies, in this order, are what one command added to the store."""
        if self.manifest is None:
            return False
        for segments in self.manifest.additions:
            first, stop = self.manifest.first_texts[[segments.start, segments.stop]]
            if self._ids[first:stop] == list(ids):
                return True
        return False


def _require_room(ids_by_prompt: Sequence[np.ndarray], new_tokens: int, limit: int) -> None:
    """Refuse a prompt that has no tokens, or leaves no room for `new_tokens` more within the model's limit."""
    for number, ids in enumerate(ids_by_prompt):
        if not 0 < len(ids) <= limit - new_tokens:
            raise ActstoreError(
                f"Prompt {number} has {len(ids):,} tokens. It needs at least one, and with --max-new-tokens "
                f"{new_tokens:,} must fit the model's limit of {limit:,}."
            )


def _repeat_prompts(prompts: Corpus, count: int) -> Corpus:
    """Return a corpus, without words, that has each prompt `count` times in a row.

    A column that has the same name as one of a reply's own gets `col_` in front.
    """
    texts = prompts.texts.rename(columns={name: f"col_{name}" for name in _REPLY_COLUMNS})
    texts = texts.loc[texts.index.repeat(count)].reset_index(drop=True)
    spans = {}
    if TURNS in prompts.spans:
        turns = prompts.spans[TURNS]
        copies = pd.concat([turns.assign(text=turns["text"] * count + number) for number in range(count)])
        spans[TURNS] = copies.sort_values("text", kind="stable", ignore_index=True)
    no_words = prompts.words[["text", "start", "end", "form"]].iloc[:0]
    return Corpus(prompts.name, texts, no_words, spans)
