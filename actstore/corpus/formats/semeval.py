"""Reads SemEval-2010 Task 8, which has a sentence with two marked entities and, on the next line, their relation."""

import re
from collections.abc import Iterator, Sequence

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.datafile import DataFile
from actstore.corpus.tables import Corpus

_ITEM = re.compile(r'([0-9]+)\s+"(.*)"')
_TAG = re.compile(r"(</?e[12]>)")
_LABEL = re.compile(r"Other|[\w-]+\(e[12],\s*e[12]\)")


def looks_like_semeval(lines: Sequence[str]) -> bool:
    """Tell whether a file's first line is a numbered sentence in quotes that marks an entity."""
    return bool(lines and _ITEM.fullmatch(lines[0].strip()) and "<e1>" in lines[0])


def read_semeval(file: DataFile) -> Corpus:
    """Read each sentence without its tags, and put its pair of entities in the span table `relation`."""
    builder = CorpusBuilder()
    for number, item, label in _items(file):
        sent_id, tagged = item.groups()
        pieces = _TAG.split(tagged)  # text and tags by turns
        tags = pieces[1::2]
        text = pieces[0]
        offset_of = {}
        for tag, piece in zip(tags, pieces[2::2], strict=True):
            offset_of[tag] = len(text)
            text += piece
        # These defaults make a range empty if one of its tags is missing.
        ranges = [(offset_of.get(f"<e{n}>", len(text)), offset_of.get(f"</e{n}>", 0)) for n in (1, 2)]
        if len(tags) != 4 or any(start >= end for start, end in ranges):
            raise file.error(number, "the sentence needs one <e1>...</e1> and one <e2>...</e2>, each around some text.")
        builder.add(text, text_labels={"sent_id": sent_id})
        builder.add_span("relation", *ranges, label=label)
    return builder.build(file.plain_name)


def _items(file: DataFile) -> Iterator[tuple[int, re.Match[str], str]]:
    """Yield each sentence's line number, its match of `_ITEM`, and its label, which is "" in the blind test file."""
    current: tuple[int, re.Match[str]] | None = None
    label = ""
    for number, line in file.lines():
        line = line.strip()
        item = _ITEM.fullmatch(line)
        if item:
            if current:
                yield (*current, label)
            current = (number, item)
            label = ""
        elif current and not label and _LABEL.fullmatch(line):
            label = line.replace(" ", "")
        elif line and not line.lower().startswith("comment"):
            raise file.error(
                number,
                "expected a numbered sentence in quotes, one relation such as Cause-Effect(e1,e2), or a comment.",
            )
    if current:
        yield (*current, label)
