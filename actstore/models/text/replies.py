"""Makes the token table of a corpus that gives its own token ids, such as the replies that a model generated.

Tokenising such a text again could give other ids than the model saw. So the given ids are kept exactly, and this
module finds the characters that each of them stands for. Each text is a prompt followed by a reply. The corpus's
`TOKEN_IDS` table has a row for each, with the ids of both and the character at which the reply starts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import pandas as pd
from tokenizers.decoders import DecodeStream

from actstore.corpus.alignment import Alignment
from actstore.corpus.replies import Ids, numbers_of_reply_turns, parse_ids, prompts_of, replies_open_messages
from actstore.corpus.tables import GENERATED, TOKEN_IDS, TURNS, Corpus, stack_tables
from actstore.messages import ActstoreError, notify
from actstore.models.text.message_parts import MESSAGE_PARTS, split_message
from actstore.models.text.previews import spell_tokens
from actstore.models.text.rendering import string_starts
from actstore.models.text.tokenising import align_words, special_ids

_OUTSIDE_MESSAGES = {"start": 0, "end": 0, "role": "", "turn": -1, "last_turn": False, "message_part": ""}
_CONTEXT_TOKENS = 40  # those before a message that are enough to tell how it starts


@dataclass(frozen=True)
class TokenVocabulary:
    """Decodes token ids for the corpus's readers, which know nothing of tokenizers."""

    tokenizer: Any
    size: int  # the number of ids
    sketch: str  # identifies the tokenizer, so that a corpus can record whose ids it has

    def prompt_text(self, ids: Ids) -> str:
        """Decode a prompt, with its special tokens spelt out."""
        return _without_nul(spell_tokens(self.tokenizer, ids))

    def reply_pieces(self, ids: Ids, *, continues_text: bool) -> list[str | None]:
        """Decode a reply, and return the text that each id adds to it.

        That is None for a special token, and for one that does not complete a character. `continues_text` says that
        the reply follows other text directly, as opposed to starting a message.
        """
        stream = DecodeStream(skip_special_tokens=True)
        tokenizer = self.tokenizer.backend_tokenizer
        if continues_text:  # some decoders drop the space that a text starts with, so give them another start
            stream.step(tokenizer, tokenizer.encode("a", add_special_tokens=False).ids[-1])
        pieces = [stream.step(tokenizer, token_id) for token_id in ids]
        return [None if piece is None else _without_nul(piece) for piece in pieces]


def align_replies(
    corpus: Corpus, vocabulary: TokenVocabulary, tokenise: Callable[..., Alignment], leading: int | None
) -> Alignment:
    """Return the corpus's given tokens and their alignment with its words. A further column marks those of replies.

    `tokenise` is the model's ordinary tokenisation. It places the prompts' tokens, and it is used for everything if
    the ids are another tokenizer's. `leading` is the token id that every text must start with, if any.
    """
    given = corpus.spans[TOKEN_IDS]
    if given["tokenizer"].ne(vocabulary.sketch).any():
        notify("The corpus has the token ids of another tokenizer, so this model reads their text.")
        alignment = tokenise(corpus)
        tokens = alignment.tokens
        in_reply = tokens["end"] > given["start"].to_numpy()[tokens["text"]]
        return Alignment(tokens.assign(**{GENERATED: in_reply}), alignment.words)

    specials = special_ids(vocabulary.tokenizer)
    prompts = _prompt_tokens(tokenise(prompts_of(corpus), continued=True).tokens, corpus, specials)
    if leading is not None and prompts.drop_duplicates("text")["token_id"].ne(leading).any():
        raise ActstoreError("Token ids are read as they are, and these do not start with a BOS. Leave out --bos.")
    replies = _reply_tokens(corpus, vocabulary, specials)
    if TURNS in corpus.spans:
        is_begun = ~replies_open_messages(corpus)
        prompts = prompts.assign(last_turn=prompts["last_turn"] & is_begun[prompts["text"]])
        replies = _label_as_last_message(corpus, replies, _parts_of_replies(prompts, replies, vocabulary))
    replies = replies.drop(columns="piece")

    tokens = stack_tables([prompts.assign(**{GENERATED: False}), replies.assign(**{GENERATED: True})])
    tokens = tokens.astype(prompts.dtypes[prompts.dtypes != "category"])
    tokens = tokens.sort_values("text", kind="stable", ignore_index=True)
    tokens["position"] = tokens.groupby("text").cumcount().astype(np.int32)
    text_starts = string_starts(corpus.texts["text"].tolist())
    token_start, token_end = _joined_ranges(tokens, text_starts)
    word_start, word_end = _joined_ranges(corpus.words, text_starts)
    return Alignment(tokens, align_words(token_start, token_end, word_start, word_end))


def _joined_ranges(table: pd.DataFrame, text_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a table's starts and ends as offsets that count through all the texts, laid end to end."""
    shift = text_starts[table["text"]]
    return shift + table["start"].to_numpy(), shift + table["end"].to_numpy()


def _prompt_tokens(tokenised: pd.DataFrame, corpus: Corpus, specials: list[int]) -> pd.DataFrame:
    """Return the prompts' tokens: those of `tokenised`, except for prompts that the corpus gives other ids for.

    `tokenised` is what the tokenizer makes of the prompts' text. The rows of changed prompts come last.
    """
    bounds = np.searchsorted(tokenised["text"], np.arange(len(corpus.texts) + 1))
    tokenised_ids = tokenised["token_id"].to_numpy()
    is_kept = np.ones(len(tokenised), bool)
    changed = []
    for text, ids_as_text in enumerate(corpus.spans[TOKEN_IDS]["prompt"]):
        rows = slice(bounds[text], bounds[text + 1])
        ids = parse_ids(ids_as_text)
        if ids and ids != tokenised_ids[rows].tolist():
            matched = _match_prompt(tokenised[rows], ids, specials, corpus.first_text + text)
            changed.append(matched.assign(text=text).astype(tokenised.dtypes))
            is_kept[rows] = False
    if changed:
        notify(
            f"The ids of {len(changed):,} prompts are not those that this model would make of their text, and are kept."
        )
    return pd.concat([tokenised[is_kept], *changed], ignore_index=True)


def _match_prompt(tokenised: pd.DataFrame, ids: list[int], specials: list[int], text: int) -> pd.DataFrame:
    """Return a token row for each given id of one prompt, by diffing the ids with the prompt's `tokenised` rows.

    Ids that differ share all the characters of the tokens that they replace. If fewer than about half of the tokens
    match, the ids are refused. `text` is the prompt's number, for that error.
    """
    rows = tokenised.to_dict("records")
    outside_labels = {name: value for name, value in _OUTSIDE_MESSAGES.items() if name in tokenised}
    blank_row = {**rows[0], **outside_labels}
    matcher = SequenceMatcher(None, tokenised["token_id"].tolist(), ids, autojunk=False)
    records = []
    n_matched = 0
    for operation, first_row, stop_row, first_id, stop_id in matcher.get_opcodes():
        covering = [row for row in rows[first_row:stop_row] if row["start"] < row["end"]]
        if operation == "equal":
            records += rows[first_row:stop_row]
            n_matched += len(covering)
            continue
        spanning_row = {**covering[0], "end": covering[-1]["end"]} if covering else blank_row
        for token_id in ids[first_id:stop_id]:
            is_special = token_id in specials
            row = blank_row if is_special else spanning_row
            records.append({**row, "token_id": token_id, "special": is_special})
    n_covering = (tokenised["start"] < tokenised["end"]).sum()
    if 2 * n_matched < n_covering - 1:
        raise ActstoreError(f"The prompt ids of text {text} do not spell that prompt with this model's tokenizer.")
    return pd.DataFrame(records)


def _reply_tokens(corpus: Corpus, vocabulary: TokenVocabulary, specials: list[int]) -> pd.DataFrame:
    """Return a token row for each id of each reply, with the range of characters that decoding it adds.

    Tokens that make one character together all get its range, and special tokens get none. `position` is left as 0.
    `piece` is what each token adds to the reply when its special tokens are spelt out too.
    """
    given = corpus.spans[TOKEN_IDS]
    opens_message = replies_open_messages(corpus)
    rows = []
    spelt = []
    for text, (ids_as_text, start) in enumerate(zip(given["reply"], given["start"].tolist(), strict=True)):
        ids = parse_ids(ids_as_text)
        pieces = vocabulary.reply_pieces(ids, continues_text=not opens_message[text])
        waiting: list[list[int]] = []  # the rows whose characters have not been decoded yet
        for token_id, piece in zip(ids, pieces, strict=True):
            row = [text, token_id, 0, 0]
            rows.append(row)
            if token_id in specials:
                spelt.append(piece or vocabulary.tokenizer.convert_ids_to_tokens(token_id))
            else:
                spelt.append(piece or "")
                waiting.append(row)
            if piece:
                end = start + len(piece)
                for waiting_row in waiting:
                    waiting_row[2:] = [start, end]
                waiting = []
                start = end
    tokens = pd.DataFrame(np.array(rows, np.int32).reshape(-1, 4), columns=["text", "token_id", "start", "end"])
    return tokens.assign(position=0, special=tokens["token_id"].isin(specials), piece=np.array(spelt, object))


def _parts_of_replies(prompts: pd.DataFrame, replies: pd.DataFrame, vocabulary: TokenVocabulary) -> np.ndarray:
    """Return, for each token of the replies, which of `MESSAGE_PARTS` it starts in.

    A prompt may have opened the reasoning or a channel, in the template's words or in a begun message.
    """
    prompt_ids = prompts["token_id"].to_numpy()
    is_in_begun_message = prompts["last_turn"].to_numpy()
    rows_of_prompt = prompts.groupby("text").indices
    pieces = replies["piece"].to_numpy(object)
    kinds = np.full(len(replies), "content", object)
    for text, rows in replies.groupby("text").indices.items():
        ids = prompt_ids[rows_of_prompt[text]].tolist()
        begun_tokens = np.flatnonzero(is_in_begun_message[rows_of_prompt[text]])
        message_start = int(begun_tokens[0]) if len(begun_tokens) else len(ids)
        before = vocabulary.prompt_text(ids[:message_start][-_CONTEXT_TOKENS:])
        begun = vocabulary.prompt_text(ids[message_start:])
        token_starts = len(begun) + string_starts(pieces[rows].tolist())[:-1]
        for part in split_message(before, begun + "".join(pieces[rows])):
            kinds[rows[token_starts >= part.start]] = part.kind
    return kinds


def _label_as_last_message(corpus: Corpus, replies: pd.DataFrame, parts: np.ndarray) -> pd.DataFrame:
    """Label the replies' tokens as these parts of the assistant's last message of each chat.

    Special tokens get no role, and turn -1.
    """
    in_message = ~replies["special"]
    message_part = np.where(in_message, parts, "")
    return replies.assign(
        role=pd.Categorical(np.where(in_message, "assistant", ""), ["", "assistant"]),
        turn=np.where(in_message, numbers_of_reply_turns(corpus)[replies["text"]], -1),
        last_turn=in_message,
        message_part=pd.Categorical(message_part, MESSAGE_PARTS),
    )


def _without_nul(text: str) -> str:
    """Replace NUL, which a corpus's texts cannot hold, with the replacement character."""
    return text.replace("\0", "\ufffd")
