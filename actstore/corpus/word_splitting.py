"""Splits new text into words in the way that another corpus was split.

A probe that was fitted on a treebank's words should score words like those. `WordRules` starts from Unicode's word
boundaries, and learns the corpus's exceptions to them. The rules are saved with the probe.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import regex

from actstore.corpus.builder import CorpusBuilder, Range
from actstore.corpus.tables import TARGET_WORDS, WORD_COLUMNS, Corpus

_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)
_PUNCTUATION = regex.compile(r"\p{P}+")
_ENDS_IN_PUNCTUATION = regex.compile(r".*\w[.,;:!?。，]", regex.DOTALL)
_INNER_MARK = regex.compile(r"(?<=\w)[\p{P}\p{S}](?=\w)")
_APOSTROPHE = regex.compile("['’]")
_MAX_FORMS = 1000  # in each list of exceptions
_MIN_OCCURRENCES = 2
_MAX_PIECES = 12  # in a word that is kept whole


@dataclass(frozen=True)
class WordRules:
    """A corpus's exceptions to Unicode's word boundaries, all in lower case."""

    joiners: tuple[str, ...] = ()  # marks that do not split a word when they stand between letters, such as a hyphen
    whole: tuple[str, ...] = ()  # words that are kept whole although Unicode would cut them, such as etc.
    openings: tuple[str, ...] = ()  # words that are written as a part of the next one, such as l'
    endings: tuple[str, ...] = ()  # words that are written as a part of the one before, such as n't

    @classmethod
    def of(cls, corpus: Corpus) -> WordRules | None:
        """Learn the rules from a corpus. Return None if its words were just split on whitespace."""
        words = corpus.words
        forms = corpus.lower
        counts = _count_forms(forms, np.ones(len(words), bool))
        unusual = {form: count for form, count in counts.items() if not (form.isascii() and form.isalnum())}

        text, start, end = (words[name].to_numpy() for name in ("text", "start", "end"))
        touches = (text[1:] == text[:-1]) & (start[1:] == end[:-1])  # no space parts a word from the next
        n_separate_marks = sum(count for form, count in unusual.items() if _PUNCTUATION.fullmatch(form))
        n_attached_marks = sum(count for form, count in unusual.items() if _ENDS_IN_PUNCTUATION.fullmatch(form))
        if not touches.any() and n_separate_marks <= n_attached_marks:
            return None
        touches_previous = np.append(False, touches)
        touches_next = np.append(touches, False)

        # A mark is a joiner if it stands inside a word more often than it is a word of its own between two others.
        between_words = _count_forms(forms, touches_previous & touches_next)
        inside_words = Counter[str]()
        for form, count in unusual.items():
            inside_words.update(dict.fromkeys(_INNER_MARK.findall(form), count))
        joiners = sorted(mark for mark, count in inside_words.items() if count > between_words[mark])

        whole = {form: count for form, count in unusual.items() if len(_unicode_pieces(form)) > 1}

        clitics = [form for form in unusual if _APOSTROPHE.search(form) and not _PUNCTUATION.fullmatch(form)]
        attached_to_previous = _count_forms(forms, touches_previous)
        attached_to_next = _count_forms(forms, touches_next)
        openings = {form: attached_to_next[form] for form in clitics if _APOSTROPHE.match(form[-1])}
        endings = {form: counts[form] for form in clitics if 2 * attached_to_previous[form] > counts[form]}
        return cls(tuple(joiners), _most_frequent(whole), _most_frequent(openings), _most_frequent(endings))

    def ranges(self, text: str) -> list[Range]:
        """Split a text into words, and return each word's range of characters."""
        ranges = []
        for unspaced in regex.finditer(r"\S+", text):
            start = unspaced.start()
            for word in self._split(unspaced[0]):
                ranges.append((start, start + len(word)))
                start += len(word)
        return ranges

    def _split(self, unspaced: str) -> Iterator[str]:
        """Yield the words of a string without whitespace: cut it as Unicode does, then apply the exceptions."""
        pieces = _unicode_pieces(unspaced)
        first = 0
        while first < len(pieces):
            stop = self._stop_of_whole_word(pieces, first)
            while self._are_joined(pieces[stop - 1 : stop + 2]):
                stop += 2
            opening_stem_and_ending = self._clitic_pattern.fullmatch("".join(pieces[first:stop])).groups()
            yield from filter(None, opening_stem_and_ending)
            first = stop

    def _stop_of_whole_word(self, pieces: list[str], first: int) -> int:
        """Return the end of the longest run of pieces from `first` that is a word in `whole`, or else `first + 1`."""
        for stop in range(min(len(pieces), first + _MAX_PIECES), first + 1, -1):
            if "".join(pieces[first:stop]).lower() in self._whole_set:
                return stop
        return first + 1

    def _are_joined(self, pieces: list[str]) -> bool:
        """Tell whether these are three pieces, of which the middle one is a joiner between letters or digits."""
        if len(pieces) != 3:
            return False
        before, mark, after = pieces
        return mark in self.joiners and before[-1].isalnum() and after[0].isalnum()

    @cached_property
    def _whole_set(self) -> frozenset[str]:
        return frozenset(self.whole)

    @cached_property
    def _clitic_pattern(self) -> regex.Pattern:
        """Return a pattern whose three groups are a word's optional opening, its stem, and its optional ending."""
        return regex.compile(f"({_any_of(self.openings)})?(.+?)({_any_of(self.endings)})?", regex.IGNORECASE)


def with_words_split(corpus: Corpus, rules: WordRules) -> Corpus:
    """Split a corpus's texts into words again by `rules`. A corpus that labels or points at its words keeps them."""
    if TARGET_WORDS in corpus.spans or len(corpus.words.columns) > len(WORD_COLUMNS):
        return corpus
    builder = CorpusBuilder()
    for text in corpus.texts["text"]:
        builder.add(text, rules.ranges(text))
    return replace(corpus, words=builder.build(corpus.name).words)


def _any_of(forms: tuple[str, ...]) -> str:
    """Return a pattern for any of these forms, longest first, with either apostrophe. With none, it never matches."""
    patterns = [_APOSTROPHE.sub("['’]", regex.escape(form, special_only=True)) for form in forms]
    return "|".join(sorted(patterns, key=len, reverse=True)) or "(?!)"


def _unicode_pieces(string: str) -> list[str]:
    """Cut a string at Unicode's word boundaries."""
    return list(filter(None, _BOUNDARY.split(string)))


def _count_forms(forms: pd.Categorical, mask: np.ndarray) -> Counter[str]:
    """Count how often each form occurs among the words that the mask selects."""
    counts = np.bincount(forms.codes[mask], minlength=len(forms.categories))
    forms_and_counts = zip(forms.categories.tolist(), counts.tolist(), strict=True)
    return Counter({form: count for form, count in forms_and_counts if count})


def _most_frequent(counts: dict[str, int]) -> tuple[str, ...]:
    """Return the commonest forms, leaving out those that are too rare to make a rule of."""
    return tuple(form for form, count in Counter(counts).most_common(_MAX_FORMS) if count >= _MIN_OCCURRENCES)
