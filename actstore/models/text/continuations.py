"""Finds the tokens that an answer adds to a text, and decides whether a space goes between the two.

An answer's tokens are never those that it has alone. They are taken from the text and the answer tokenised together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import regex

# The end of a word in a script that has spaces, of a clause or of a quotation, or an operator that stands alone.
_TAKES_SPACE_AFTER = regex.compile(
    r"(?:[[\w\p{M}]--[_\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\u30fc]]"
    r"""|[.,:;!?)\]%\p{Pf}]|[\w.,!?]["']|\s(?:[-=+/<>→]|[-=]>))\Z""",
    regex.REVERSE | regex.V1,
)
_TAKES_NO_SPACE_BEFORE = regex.compile(r"[\p{Pe}\p{Pf},;:!?%]|\.(?![0-9])|'\p{Ll}{1,2}\Z")


class Continuation(NamedTuple):
    """The tokens of one string that follows a text."""

    ids: list[int]
    ranges: list[tuple[int, int]]  # each token's characters in that string


class Continuations(NamedTuple):
    """The tokens of several strings that follow the same text, and that are all read from the same place."""

    n_merged: int  # how many of the text's last tokens are not kept, and are spelt again by each continuation
    each: list[Continuation]


def with_spaces(text: str, answers: Sequence[str]) -> list[str]:
    """Put a space before each of a text's answers that would otherwise run into its last word.

    That is so if the text ends at a word or a clause, and the answer is not closing punctuation. If any of the
    answers starts with a space of its own, they are all left as they are written.
    """
    if not _TAKES_SPACE_AFTER.search(text[-3:]) or any(answer[0].isspace() for answer in answers):
        return list(answers)
    return [answer if _TAKES_NO_SPACE_BEFORE.match(answer) else f" {answer}" for answer in answers]


def tokenise_continuations(tokenizer: Any, text: str, continuations: Sequence[str]) -> Continuations:
    """Tokenise each continuation together with the text, and return the tokens after those that all have in common.

    A tokenizer may merge the text's end with a continuation's start, as in `(A`. Every continuation then starts before
    that place, so that their probabilities are still conditional on the same tokens.
    """
    strings = [text, *(text + continuation for continuation in continuations)]
    encoded = tokenizer(strings, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    text_ids, *joined_ids = encoded["input_ids"]
    n_shared = 0
    for ids_at_position in zip(text_ids, *joined_ids, strict=False):
        if len(set(ids_at_position)) > 1:
            break
        n_shared += 1

    each = []
    for ids, offsets in zip(joined_ids, encoded["offset_mapping"][1:], strict=True):
        ranges = [(max(start - len(text), 0), max(end - len(text), 0)) for start, end in offsets[n_shared:]]
        each.append(Continuation(ids[n_shared:], ranges))
    return Continuations(len(text_ids) - n_shared, each)
