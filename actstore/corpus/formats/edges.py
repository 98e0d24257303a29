"""jiant's edge-probing JSON lines: a tokenised text and labelled spans or pairs of spans."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from actstore.corpus.builder import CorpusBuilder, Range
from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.records import json_records
from actstore.corpus.tables import EDGES, Corpus, map_categories, parse_set, spell_set


def looks_like_edges(lines: Sequence[str]) -> bool:
    return any(line.lstrip().startswith("{") and '"targets"' in line and '"span1"' in line for line in lines)


def read_edges(file: DataFile) -> Corpus:
    builder = CorpusBuilder()
    shape: list[str] | None = None
    for number, record in json_records(file):
        text, targets, info = record.get("text"), record.get("targets"), record.get("info")
        if not (
            isinstance(text, str)
            and text.strip()
            and isinstance(targets, list)
            and all(isinstance(t, dict) for t in targets)
        ):
            raise file.error(number, 'each line needs a "text" and a list of "targets".')
        known = {name: str(info[name]) for name in ("sent_id", "split") if isinstance(info, dict) and name in info}
        ranges = builder.add_words(text.split(), {}, **known)
        for target in targets:
            names = ["span1", "span2"] if "span2" in target else ["span1"]
            if names != (shape := shape or names):
                raise file.error(number, "some targets of this file have a span2 and some do not.")
            if target.get("label") is None:
                raise file.error(number, 'a target has no "label".')
            label = target["label"] if isinstance(target["label"], list) else [target["label"]]
            spans = [_range(file, number, target.get(name), ranges) for name in names]
            builder.add_span(EDGES, *spans, label=spell_set(map(str, label)))
    return builder.build(file.plain_name)


def with_single_labels(corpus: Corpus) -> Corpus:
    """Where every target of every file has exactly one label, the task has classes and not sets."""
    table = corpus.spans.get(EDGES)
    if table is None or any(len(parse_set(label) or ()) != 1 for label in table["label"].unique()):
        return corpus
    labels = map_categories(table["label"].array, lambda label: "".join(parse_set(label) or ()))
    return replace(corpus, spans={**corpus.spans, EDGES: table.assign(label=labels)})


def _range(file: DataFile, line: int, span: Any, ranges: list[Range]) -> Range:
    match span:
        case [int(first), int(stop)] if 0 <= first < stop <= len(ranges):
            return ranges[first][0], ranges[stop - 1][1]
    raise file.error(line, f"{span} is not a span [first, stop) of this text's {len(ranges)} words, counted from 0.")
