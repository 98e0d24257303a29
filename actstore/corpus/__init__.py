"""Reads users' files into a `Corpus`: tables of texts, words and spans. This package knows nothing of models."""

from actstore.corpus.load import SAMPLE, load_corpus
from actstore.corpus.tables import Corpus

__all__ = ["SAMPLE", "Corpus", "load_corpus"]
