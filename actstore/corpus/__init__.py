"""Users' files as one columnar corpus that knows no model."""

from actstore.corpus.load import SAMPLE, load_corpus
from actstore.corpus.tables import Corpus

__all__ = ["SAMPLE", "Corpus", "load_corpus"]
