"""SemEval-2010 Task 8: a sentence with two marked entities, and on the next line their relation."""

import re
from collections.abc import Iterator, Sequence

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.datafile import DataFile
from actstore.corpus.tables import Corpus

_ITEM = re.compile(r'([0-9]+)\s+"(.*)"')
_TAG = re.compile(r"(</?e[12]>)")
_LABEL = re.compile(r"Other|[\w-]+\(e[12],\s*e[12]\)")


def looks_like_semeval(lines: Sequence[str]) -> bool:
    return bool(lines and _ITEM.fullmatch(lines[0].strip()) and "<e1>" in lines[0])


def read_semeval(file: DataFile) -> Corpus:
    builder = CorpusBuilder()
    for number, item, label in _items(file):
        text, places, pieces = "", {}, _TAG.split(item[2])
        for piece, tag in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
            text += piece
            places[tag] = len(text)
        ranges = [(places.get(f"<e{n}>", len(text)), places.get(f"</e{n}>", 0)) for n in (1, 2)]
        if len(pieces) != 9 or any(start >= end for start, end in ranges):
            raise file.error(number, "the sentence needs one <e1>...</e1> and one <e2>...</e2>, each around some text.")
        builder.add(text, text_labels={"sent_id": item[1]})
        builder.add_span("relation", *ranges, label=label)
    return builder.build(file.plain_name)


def _items(file: DataFile) -> Iterator[tuple[int, re.Match[str], str]]:
    """The release's blind test file has no labels."""
    current: tuple[int, re.Match[str]] | None = None
    label = ""
    for number, line in file.lines():
        line = line.strip()
        if item := _ITEM.fullmatch(line):
            yield from [(*current, label)] if current else []
            current, label = (number, item), ""
        elif current and not label and _LABEL.fullmatch(line):
            label = line.replace(" ", "")
        elif line and not line.lower().startswith("comment"):
            raise file.error(
                number,
                "expected a numbered sentence in quotes, one relation such as Cause-Effect(e1,e2), or a comment.",
            )
    yield from [(*current, label)] if current else []
