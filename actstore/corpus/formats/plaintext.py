"""Plain text, one text a line."""

from collections.abc import Iterator

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.datafile import DataFile
from actstore.corpus.tables import Corpus


def read_plain_text(file: DataFile) -> Iterator[Corpus]:
    for lines in file.lots_of_lines():
        builder = CorpusBuilder()
        for _, line in lines:
            builder.add(line.strip())
        yield builder.build(file.plain_name)
