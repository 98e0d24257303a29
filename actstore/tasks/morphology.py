"""Builds the `inflection` and `lemma` tasks from the columns of a CoNLL-U treebank."""

import unicodedata

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus, repeated
from actstore.tasks.examples import Examples

FEATURES = ("Number", "Degree", "Tense", "Person")  # those that `inflection` reads
_APOSTROPHES = "'’ʼ"


def inflection(corpus: Corpus) -> Examples:
    """Label each noun, verb and adjective with one of eight inflections, from its part of speech and its features."""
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
    """Label each noun, verb and adjective with its lemma."""
    words = _content_words(corpus)
    return Examples.of_words(corpus, words, corpus.words["lemma"].array[words])


def _content_words(corpus: Corpus) -> np.ndarray:
    """Return the rows of nouns, verbs and adjectives whose form and lemma are both spelt in letters."""
    keep = corpus.words["upos"].isin(["NOUN", "VERB", "ADJ"]).to_numpy()
    for name in ("form", "lemma"):
        column = corpus.words[name].array
        is_in_letters = np.array([_is_spelt_in_letters(value) for value in column.categories], bool)
        keep = keep & is_in_letters[column.codes]
    return np.flatnonzero(keep)


def _is_spelt_in_letters(word: str) -> bool:
    """Tell whether a word is not empty, and has only letters, combining marks and apostrophes."""
    if word.isalpha():  # the usual case, and much quicker
        return True
    if not word:
        return False
    return all(letter in _APOSTROPHES or unicodedata.category(letter)[0] in "LM" for letter in word)


def _column(corpus: Corpus, name: str) -> pd.Categorical:
    """Return a column of the words, or empty strings if the corpus lacks it."""
    return corpus.words[name].array if name in corpus.words else repeated("", len(corpus.words))
