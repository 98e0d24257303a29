"""Plain text, one text a line."""

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.datafile import DataFile
from actstore.corpus.tables import Corpus


def read_plain_text(file: DataFile) -> Corpus:
    builder = CorpusBuilder()
    for _, line in file.lines():
        if text := line.strip():
            builder.add(text)
    return builder.build(file.plain_name)
