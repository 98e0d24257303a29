"""Reads a plain text file, which has one text on each line."""

from collections.abc import Iterator

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.datafile import DataFile
from actstore.corpus.tables import Corpus


def read_plain_text(file: DataFile) -> Iterator[Corpus]:
    """Yield a corpus for each portion of the file, with a text for each line that is not blank."""
    for lines in file.lines_in_portions():
        builder = CorpusBuilder()
        for _, line in lines:
            builder.add(line.strip())
        yield builder.build(file.plain_name)
