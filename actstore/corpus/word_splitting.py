"""Splits new text into words as another corpus was split: at Unicode's word boundaries, with its exceptions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import pandas as pd
import regex

from actstore.corpus.builder import CorpusBuilder, Range
from actstore.corpus.tables import TARGET_WORDS, WORD_COLUMNS, Corpus

_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)
_PUNCTUATION, _PUNCTUATED = regex.compile(r"\p{P}+"), regex.compile(r".*\w[.,;:!?。，]", regex.DOTALL)
_INNER_MARK = regex.compile(r"(?<=\w)[\p{P}\p{S}](?=\w)")
_APOSTROPHE = regex.compile("['’]")
_MOST_FORMS, _FEWEST_OCCURRENCES, _MOST_SEGMENTS = 1000, 2, 12


@dataclass(frozen=True)
class WordRules:
    """Each is in lower case."""

    joiners: tuple[str, ...] = ()  # marks that do not part the letters on either side, as a hyphen may not
    whole: tuple[str, ...] = ()  # words that Unicode would cut
    openings: tuple[str, ...] = ()  # words that are written as part of the next, such as l'
    endings: tuple[str, ...] = ()  # or of the last, such as n't

    @classmethod
    def of(cls, corpus: Corpus) -> WordRules | None:
        """None where its words are what stands between spaces, with their punctuation."""
        words, forms = corpus.words, corpus.lower
        counts = _counts(forms, np.ones(len(words), bool))
        text, start, end = (words[name].to_numpy() for name in ("text", "start", "end"))
        touches = (text[1:] == text[:-1]) & (start[1:] == end[:-1])
        unusual = {form: count for form, count in counts.items() if not (form.isascii() and form.isalnum())}
        marks, punctuated = (
            sum(count for form, count in unusual.items() if pattern.fullmatch(form))
            for pattern in (_PUNCTUATION, _PUNCTUATED)
        )
        if not touches.any() and marks <= punctuated:
            return None
        follows, precedes = np.append(False, touches), np.append(touches, False)
        between, within = _counts(forms, follows & precedes), Counter[str]()
        for form, count in unusual.items():
            within.update(dict.fromkeys(_INNER_MARK.findall(form), count))
        clitics = [form for form in unusual if _APOSTROPHE.search(form) and not _PUNCTUATION.fullmatch(form)]
        after, before = _counts(forms, follows), _counts(forms, precedes)
        return cls(
            joiners=tuple(sorted(mark for mark, count in within.items() if count > between[mark])),
            whole=_frequent({form: count for form, count in unusual.items() if len(_segments(form)) > 1}),
            openings=_frequent({form: before[form] for form in clitics if _APOSTROPHE.match(form[-1])}),
            endings=_frequent({form: counts[form] for form in clitics if 2 * after[form] > counts[form]}),
        )

    def ranges(self, text: str) -> list[Range]:
        return [
            (chunk.start() + start, chunk.start() + end)
            for chunk in regex.finditer(r"\S+", text)
            for start, end in pairwise(accumulate(map(len, self._words(chunk[0])), initial=0))
        ]

    def _words(self, chunk: str) -> Iterator[str]:
        segments, first = _segments(chunk), 0
        while first < len(segments):
            stops = range(min(len(segments), first + _MOST_SEGMENTS), first + 1, -1)
            stop = next((stop for stop in stops if "".join(segments[first:stop]).lower() in self._whole), first + 1)
            while self._are_joined(segments[stop - 1 : stop + 2]):
                stop += 2
            yield from filter(None, self._clitics.fullmatch("".join(segments[first:stop])).groups())
            first = stop

    def _are_joined(self, three: list[str]) -> bool:
        return len(three) == 3 and three[1] in self.joiners and three[0][-1].isalnum() and three[2][0].isalnum()

    @cached_property
    def _whole(self) -> frozenset[str]:
        return frozenset(self.whole)

    @cached_property
    def _clitics(self) -> regex.Pattern:
        def any_of(forms: tuple[str, ...]) -> str:
            spelt = (_APOSTROPHE.sub("['’]", regex.escape(form, special_only=True)) for form in forms)
            return "|".join(sorted(spelt, key=len, reverse=True)) or "(?!)"

        return regex.compile(f"({any_of(self.openings)})?(.+?)({any_of(self.endings)})?", regex.IGNORECASE)


def with_words_split(corpus: Corpus, rules: WordRules) -> Corpus:
    """A corpus that says what its words are, by labelling or counting them, keeps them."""
    if TARGET_WORDS in corpus.spans or len(corpus.words.columns) > len(WORD_COLUMNS):
        return corpus
    builder = CorpusBuilder()
    for text in corpus.texts["text"]:
        builder.add(text, rules.ranges(text))
    return replace(corpus, words=builder.build(corpus.name).words)


def _segments(chunk: str) -> list[str]:
    return list(filter(None, _BOUNDARY.split(chunk)))


def _counts(forms: pd.Categorical, chosen: np.ndarray) -> Counter[str]:
    counts = np.bincount(forms.codes[chosen], minlength=len(forms.categories))
    return Counter(
        {form: count for form, count in zip(forms.categories.tolist(), counts.tolist(), strict=True) if count}
    )


def _frequent(counts: dict[str, int]) -> tuple[str, ...]:
    return tuple(form for form, count in Counter(counts).most_common(_MOST_FORMS) if count >= _FEWEST_OCCURRENCES)
