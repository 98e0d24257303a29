"""The inflection and lemma tasks."""

import unicodedata

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus, repeated
from actstore.tasks.examples import Examples

FEATURES = ("Number", "Degree", "Tense", "Person")  # those that `inflection` reads
_APOSTROPHES = "'’ʼ"


def inflection(corpus: Corpus) -> Examples:
    words = _content_words(corpus)

    def has(column: str, value: str) -> np.ndarray:
        return np.asarray(_column(corpus, column)[words] == value)

    rules = {  # the first that holds gives the label
        "plural": has("upos", "NOUN") & has("Number", "Plur"),
        "singular": has("upos", "NOUN"),
        "comparative": has("upos", "ADJ") & has("Degree", "Cmp"),
        "superlative": has("upos", "ADJ") & has("Degree", "Sup"),
        "positive": has("upos", "ADJ"),
        "3rd_pers": has("Tense", "Pres") & has("Person", "3") & has("Number", "Sing"),
        "past": has("Tense", "Past"),
        "base": has("upos", "VERB"),
    }
    codes = np.select(list(rules.values()), range(len(rules)))
    return Examples.of_words(corpus, words, pd.Categorical.from_codes(codes, list(rules)))


def lemma(corpus: Corpus) -> Examples:
    words = _content_words(corpus)
    return Examples.of_words(corpus, words, corpus.words["lemma"].array[words])


def _content_words(corpus: Corpus) -> np.ndarray:
    """Nouns, verbs and adjectives whose form and lemma are letters, marks and apostrophes only."""
    keep = corpus.words["upos"].isin(["NOUN", "VERB", "ADJ"]).to_numpy()
    for name in ("form", "lemma"):
        column = corpus.words[name].array
        keep = keep & np.array([_is_spelt_in_letters(value) for value in column.categories], bool)[column.codes]
    return np.flatnonzero(keep)


def _is_spelt_in_letters(word: str) -> bool:
    return word.isalpha() or (
        bool(word) and all(letter in _APOSTROPHES or unicodedata.category(letter)[0] in "LM" for letter in word)
    )


def _column(corpus: Corpus, name: str) -> pd.Categorical:
    return corpus.words[name].array if name in corpus.words else repeated("", len(corpus.words))
