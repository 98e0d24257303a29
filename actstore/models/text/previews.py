"""Shows a text as a model reads it, for `--dry-run`."""

from collections.abc import Sequence
from typing import Any

_CHARACTERS_AT_EACH_END = 1000


def describe_first_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """Say how many tokens the first text has, and spell them out with all special tokens and line breaks visible."""
    text = spell_tokens(tokenizer, ids)
    shown = repr(text)
    if len(text) > 2 * _CHARACTERS_AT_EACH_END:
        shown = f"{text[:_CHARACTERS_AT_EACH_END]!r} ... {text[-_CHARACTERS_AT_EACH_END:]!r}"
    return f"The model reads the first text as {len(ids):,} tokens:\n  {shown}"


def spell_tokens(tokenizer: Any, ids: Sequence[int]) -> str:
    """Decode token ids, with their special tokens spelt out."""
    return str(tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=False))
