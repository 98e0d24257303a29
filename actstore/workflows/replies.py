"""Keeps track of replies for `generate`: those that a call asks for, and those that a store already holds.

A request's key says what was asked for: the prompt, the sample, the sampling settings and the model's label. A reply's
id also covers the model's fingerprint, its generation config and the tokens that its edits change, so that another
model under the same label cannot claim the reply.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.causal.requests import Requests
from actstore.corpus.replies import parse_ids, stable_id, with_replies
from actstore.corpus.tables import PROMPT_ID, REPLY_ID, TOKEN_IDS, Corpus, repeated, with_columns
from actstore.models.running.generating import Reply
from actstore.store.corpus.root import CORPUS_MANIFEST, read_manifest
from actstore.store.io.files import Files
from actstore.store.writer import stored_plan

# This release used a request's key as its reply's id, so the id has the model's label but not its identity.
_RELEASE_WITH_KEYS_AS_IDS = "0.1.0"


class ReplyRequests(Requests):
    """The replies that a call of `generate` asks for, with the ids and the columns that a store gives them."""

    def reply_ids(self, fingerprint: str) -> dict[str, str]:
        """Map each request's key to the id of its reply from the model with this fingerprint of weights and edits."""
        ids = {}
        for request in self.requests:
            # An edit's filter may name a prompt's column, so equal prompts and edits can still be steered differently.
            edited = request.edited.tolist() if request.edited.any() else []
            ids[request.key] = stable_id("r", request.key, fingerprint, self.rules, edited)
        return ids

    def corpus(self, replies: Mapping[str, Reply], reply_ids: Mapping[str, str]) -> Corpus:
        """Make the corpus of the requests that have one of these replies. Both mappings are by the requests' keys."""
        has_reply = np.array([request.key in replies for request in self.requests])
        answered = [request for request in self.requests if request.key in replies]
        prompts = self.prompts.keep_texts(has_reply).without_unused_values()
        columns = {
            REPLY_ID: pd.Categorical([reply_ids[request.key] for request in answered]),
            PROMPT_ID: pd.Categorical([stable_id("p", text) for text in prompts.texts["text"]]),
            "sample": np.flatnonzero(has_reply) % self._decoding.samples,
            "stop_reason": pd.Categorical([replies[request.key].stop_reason for request in answered]),
            "generated_by": repeated(self._source.label, len(answered)),
        }
        prompts = replace(prompts, texts=with_columns(prompts.texts, columns))
        prompt_tokens = [request.ids for request in answered]
        reply_tokens = [replies[request.key].ids for request in answered]
        return with_replies(prompts, prompt_tokens, reply_tokens, self._source.vocabulary)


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
