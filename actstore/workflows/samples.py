"""The replies that a call of `generate` asks for, and the corpus that they make."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.replies import require_whole_prompts, stable_id, with_replies
from actstore.corpus.tables import (
    GENERATED,
    PROMPT_ID,
    REPLY_ID,
    TURNS,
    Corpus,
    repeated,
    with_columns,
)
from actstore.groups import Groups
from actstore.messages import ActstoreError
from actstore.models.edits import EDITED, filters_of
from actstore.models.running.generating import GenerationRequest, Reply
from actstore.models.sources import ModelSource
from actstore.query.selecting.units import with_edited_tokens
from actstore.query.selecting.where import parse_where
from actstore.workflows.generation_settings import GenerateSettings

_OWN_COLUMNS = (REPLY_ID, PROMPT_ID, "sample", "stop_reason", "generated_by", GENERATED)


class Samples:
    """A request's key says what was asked for. Its seed leaves out the model, so edited and plain ones draw alike."""

    def __init__(self, prompts: Corpus, source: ModelSource, settings: GenerateSettings) -> None:
        self._source, self._settings = source, settings
        _require_awaiting_replies(prompts)
        tokens = source.align(prompts).tokens
        source.windows(Alignment(tokens, pd.DataFrame()))  # which refuses a tokenizer of another model
        ids = np.split(tokens["token_id"].to_numpy(), np.searchsorted(tokens["text"], range(1, len(prompts.texts))))
        _require_room(ids, settings.max_new_tokens, source.max_length)
        self._prompts = _each_repeated(prompts, settings.samples)
        self._prompt_ids = [of_prompt.tolist() for of_prompt in ids for _ in range(settings.samples)]
        drawing = settings.max_new_tokens, float(settings.temperature), float(settings.top_p)
        seed, seen, self.requests = settings.seed if settings.temperature else 0, Counter[str](), []
        for number, (of_prompt, edited) in enumerate(zip(self._prompt_ids, self._edited_tokens(), strict=True)):
            seen[asked := stable_id("", of_prompt, number % settings.samples, seed)] += 1
            key = stable_id("r", asked, seen[asked], source.label, drawing)
            self.requests.append(
                GenerationRequest(key, of_prompt, int(stable_id("", asked, seen[asked]), 16) >> 1, edited)
            )

    def reply_ids(self, fingerprint: str) -> dict[str, str]:
        """By request, the id of its reply from the model with this fingerprint, which covers weights and edits."""
        return {request.key: stable_id("r", request.key, fingerprint) for request in self.requests}

    def corpus(self, replies: Mapping[str, Reply], reply_ids: Mapping[str, str]) -> Corpus:
        """Make the corpus of the requests that have one of these replies. Both are given by the requests' keys."""
        keep, keys = (
            np.array([r.key in replies for r in self.requests]),
            [r.key for r in self.requests if r.key in replies],
        )
        prompts = self._prompts.keep_texts(keep).without_unused_values()
        columns = {
            REPLY_ID: pd.Categorical([reply_ids[key] for key in keys]),
            PROMPT_ID: pd.Categorical([stable_id("p", text) for text in prompts.texts["text"]]),
            "sample": np.flatnonzero(keep) % self._settings.samples,
            "stop_reason": pd.Categorical([replies[key].stop_reason for key in keys]),
            "generated_by": repeated(self._source.label, len(keys)),
        }
        prompts = replace(prompts, texts=with_columns(prompts.texts, columns))
        prompt_ids = [request.ids for request in self.requests if request.key in replies]
        return with_replies(prompts, prompt_ids, [replies[key].ids for key in keys], self._source.vocabulary)

    def _edited_tokens(self) -> list[np.ndarray]:
        """A filter is settled before a reply is written, so it can name only what is known by then."""
        lengths, filters = np.array(list(map(len, self._prompt_ids))), filters_of(self._settings.edits)
        sizes = lengths + self._settings.max_new_tokens
        if not filters:
            return [np.broadcast_to(0, size) for size in sizes]
        places = Groups.of_ranges(0 * sizes, sizes)
        tokens = pd.DataFrame({"text": places.owners, "position": places.members, "special": False})
        tokens[GENERATED] = places.members >= lengths[places.owners]
        known = {GENERATED, "position", *self._prompts.texts.columns.drop("text")}
        for name in (name for where in map(parse_where, filters) if where for name in sorted(where.names)):
            if name.lower() not in map(str.lower, known):
                listed = ", ".join(sorted(known))
                raise ActstoreError(f"While generating, an edit's filter cannot name {name}. It can name: {listed}.")
        bits = with_edited_tokens(self._prompts, Alignment(tokens, pd.DataFrame()), filters).tokens[EDITED]
        return np.split(bits.to_numpy(), places.offsets[1:-1])


def _require_awaiting_replies(prompts: Corpus) -> None:
    require_whole_prompts(prompts)
    if TURNS in prompts.spans:
        last = prompts.spans[TURNS].drop_duplicates("text", keep="last")
        if len(answered := last["text"][last["role"] == "assistant"]):
            raise ActstoreError(f"Chat {answered.iloc[0]} ends with the assistant's message, so it awaits no reply.")


def _require_room(ids: Sequence[np.ndarray], new_tokens: int, limit: int) -> None:
    for text, of_prompt in enumerate(ids):
        if not 0 < len(of_prompt) <= limit - new_tokens:
            raise ActstoreError(
                f"Prompt {text} has {len(of_prompt):,} tokens. It needs at least one, and with --max-new-tokens "
                f"{new_tokens:,} must fit the model's limit of {limit:,}."
            )


def _each_repeated(prompts: Corpus, count: int) -> Corpus:
    """Without words. A column that has the name of one of a reply's gets `col_` in front."""
    texts = prompts.texts.rename(columns={name: f"col_{name}" for name in _OWN_COLUMNS})
    spans = {}
    if TURNS in prompts.spans:
        turns = prompts.spans[TURNS]
        copies = pd.concat([turns.assign(text=turns["text"] * count + number) for number in range(count)])
        spans[TURNS] = copies.sort_values("text", kind="stable", ignore_index=True)
    words = prompts.words[["text", "start", "end", "form"]].iloc[:0]
    return Corpus(prompts.name, texts.loc[texts.index.repeat(count)].reset_index(drop=True), words, spans)
