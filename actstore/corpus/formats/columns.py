"""Reads the column format of CoNLL-2002 and 2003, which has a word on each line and its entity tag last."""

import re
from collections.abc import Iterator, Sequence

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.datafile import DataFile
from actstore.corpus.tables import Corpus

_TAG = re.compile(r"O|[BIESLUM]-\S+")
_DOCUMENT_START = "-DOCSTART-"
_MIDDLE_COLUMNS = ("pos", "chunk")


def looks_like_columns(lines: Sequence[str]) -> bool:
    """Tell whether each of a file's first lines has two to five fields, and ends in an entity tag."""
    rows = [_fields(line) for line in lines[:20]]
    return bool(rows) and all(2 <= len(row) <= 5 and _TAG.fullmatch(row[-1]) for row in rows)


def read_columns(file: DataFile) -> Corpus:
    """Read a file into a corpus with one text for each sentence, tags on its words, and the span table `ner`."""
    builder = CorpusBuilder()
    for document, rows in _sentences(file):
        forms, *middle, tags = zip(*rows, strict=True)
        # With more columns than CoNLL-2003 has, it is not known which are `pos` and `chunk`.
        labels = dict(zip(_MIDDLE_COLUMNS, middle, strict=False)) if len(middle) <= len(_MIDDLE_COLUMNS) else {}
        ranges = builder.add_words(forms, {**labels, "ner_tag": tags}, document=document)
        for first, last, label in decode_tags(tags):
            builder.add_span("ner", (ranges[first][0], ranges[last][1]), label=label)
    return builder.build(file.plain_name)


def decode_tags(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return each entity's first word, last word and type. One rule reads IOB1, IOB2, BIOES and BILOU alike."""
    entities: list[tuple[int, int, str]] = []
    for index, tag in enumerate(tags):
        previous = tags[index - 1] if index else "O"
        entity_type = tag[2:]
        continues_entity = tag[0] in "IELM" and previous[0] in "BIM" and previous[2:] == entity_type
        if continues_entity:
            first = entities[-1][0]
            entities[-1] = (first, index, entity_type)
        elif tag != "O":
            entities.append((index, index, entity_type))
    return entities


def _sentences(file: DataFile) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield each sentence's document, which is "" before any -DOCSTART- line, and the fields of each of its words."""
    document = ""
    width = 0  # the first word's line says how many columns all have
    rows: list[list[str]] = []
    for number, line in file.lines():
        fields = _fields(line)
        if not fields or fields[0] == _DOCUMENT_START:
            if rows:
                yield document, rows
            rows = []
            if fields:
                document = f"{file.stem}-{number}"
            continue
        if not width:
            width = max(len(fields), 2)
        if len(fields) != width:
            raise file.error(number, f"expected {width} columns, from the word to its tag, but found {len(fields)}.")
        if not _TAG.fullmatch(fields[-1]):
            raise file.error(number, f"the last column must be O or a tag such as B-PER, not {fields[-1]!r}.")
        rows.append(fields)
    if rows:
        yield document, rows


def _fields(line: str) -> list[str]:
    """Split a line at spaces and tabs, but not at other whitespace, which may be a part of a word."""
    return re.findall(r"[^ \t]+", line)
