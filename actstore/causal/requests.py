"""Turns prompts into requests for replies, each with its token ids, its seed and the tokens that edits will change.

Both `generate` and `intervene` ask for replies through here, so they draw the same ones.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from actstore.causal.settings import Decoding
from actstore.corpus.alignment import Alignment
from actstore.corpus.replies import announce_begun_replies, require_whole_prompts, stable_id, with_replies
from actstore.corpus.tables import CHAT_COLUMNS, GENERATED, LAST, PROMPT_ID, REPLY_ID, TURNS, Corpus
from actstore.messages import ActstoreError, without_notices
from actstore.models.edits import EDITED
from actstore.models.running.generating import GenerationRequest, rules_of
from actstore.models.sources import ModelSource
from actstore.models.text.tokenising import special_ids
from actstore.query.selecting.units import require_known_names, with_edited_tokens
from actstore.query.selecting.where import parse_where

_REPLY_COLUMNS = (REPLY_ID, PROMPT_ID, "sample", "stop_reason", "generated_by", GENERATED)


class Requests:
    """The replies that are asked of a model. `filters` are those of the edits that they will be written under.

    Attributes:
        requests: One for each sample of each prompt.
        prompts: The prompt of each request, without its words.
        rules: What the model's generation config says that can change a reply.
    """

    def __init__(self, prompts: Corpus, source: ModelSource, decoding: Decoding, filters: Sequence[str]) -> None:
        self._source = source
        self._decoding = decoding
        self._filters = filters
        if not source.architecture.causal:
            raise ActstoreError(f"{source.label} cannot generate: it does not predict the next token.")
        require_whole_prompts(prompts)
        announce_begun_replies(prompts)
        tokens = source.align(prompts, continued=True).tokens
        source.windows(Alignment(tokens, pd.DataFrame()))  # this refuses a tokenizer of another model
        first_tokens = np.searchsorted(tokens["text"], range(1, len(prompts.texts)))
        ids_by_prompt = np.split(tokens["token_id"].to_numpy(), first_tokens)
        _require_room(ids_by_prompt, decoding.max_new_tokens, source.max_length)
        # From here on, each prompt is there once for each sample.
        self.prompts = _repeat_prompts(prompts, decoding.samples)
        self._prompt_ids = [ids.tolist() for ids in ids_by_prompt for _ in range(decoding.samples)]
        self.requests = self._make_requests()
        self.rules = rules_of(source.generation_config(), source.tokenizer)

    def _make_requests(self) -> list[GenerationRequest]:
        """Give each sample of each prompt a key and a seed, which come from its content and not from its position.

        The seed leaves out the model, so that an edited model and a plain one draw the same random numbers.
        """
        decoding = self._decoding
        sampling = (decoding.max_new_tokens, float(decoding.temperature), float(decoding.top_p))
        base_seed = decoding.seed if decoding.temperature else 0  # greedy decoding does not depend on it
        occurrences = Counter[str]()  # a prompt that is given twice gets two replies
        requests = []
        edited, edited_if_special = self._edited_tokens()
        for number, ids in enumerate(self._prompt_ids):
            digest = stable_id("", ids, number % decoding.samples, base_seed)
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
        filters = self._filters
        if not filters:
            unfiltered = [np.broadcast_to(0, len(ids) + self._decoding.max_new_tokens) for ids in self._prompt_ids]
            return unfiltered, unfiltered
        kind_columns = {"special", *CHAT_COLUMNS} if TURNS in self.prompts.spans else {"special"}
        known = {GENERATED, LAST, "position", *kind_columns, *self.prompts.texts.columns.drop("text")}
        names = require_known_names(filters, known, "While generating")
        if any(where and where.counts_from_end for where in map(parse_where, filters)):
            raise ActstoreError(
                "While generating, a text has no end to count a negative position from. "
                "Write `last` for the prompt's last token."
            )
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
        corpus = with_replies(self.prompts, self._prompt_ids, replies, self._source.vocabulary)
        with without_notices():  # they were given for the prompts
            tokens = self._source.align(corpus).tokens
        repeats = np.where(tokens[GENERATED], self._decoding.max_new_tokens, 1)
        tokens = tokens.loc[tokens.index.repeat(repeats)].reset_index(drop=True)
        tokens["position"] = tokens.groupby("text").cumcount()
        masks = with_edited_tokens(corpus, Alignment(tokens, pd.DataFrame()), filters).tokens[EDITED]
        return np.split(masks.to_numpy(), np.flatnonzero(tokens["position"] == 0)[1:])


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
