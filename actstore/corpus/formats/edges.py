"""Reads jiant's edge-probing JSON lines. Each has a tokenised text, and labelled spans or pairs of spans."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from actstore.corpus.builder import CorpusBuilder, Range
from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.records import json_records
from actstore.corpus.tables import EDGES, Corpus, map_categories, parse_set, spell_set


def looks_like_edges(lines: Sequence[str]) -> bool:
    """Tell whether any of a file's first lines is a JSON object that mentions `targets` and `span1`."""
    return any(line.lstrip().startswith("{") and '"targets"' in line and '"span1"' in line for line in lines)


def read_edges(file: DataFile) -> Corpus:
    """Read a text for each line, with its targets in the span table `EDGES`. Every label is read as a set."""
    builder = CorpusBuilder()
    first_span_keys: list[str] | None = None
    for number, record in json_records(file):
        text = record.get("text")
        targets = record.get("targets")
        info = record.get("info")
        has_targets = isinstance(targets, list) and all(isinstance(target, dict) for target in targets)
        if not (isinstance(text, str) and text.strip() and has_targets):
            raise file.error(number, 'each line needs a "text" and a list of "targets".')
        text_labels = {}
        if isinstance(info, dict):
            text_labels = {name: str(info[name]) for name in ("sent_id", "split") if name in info}
        word_ranges = builder.add_words(text.split(), {}, **text_labels)

        for target in record["targets"]:
            span_keys = ["span1", "span2"] if "span2" in target else ["span1"]
            if first_span_keys is None:
                first_span_keys = span_keys
            if span_keys != first_span_keys:
                raise file.error(number, "some targets of this file have a span2 and some do not.")
            if target.get("label") is None:
                raise file.error(number, 'a target has no "label".')
            labels = target["label"] if isinstance(target["label"], list) else [target["label"]]
            ranges = [_character_range(file, number, target.get(key), word_ranges) for key in span_keys]
            builder.add_span(EDGES, *ranges, label=spell_set(map(str, labels)))
    return builder.build(file.plain_name)


def with_single_labels(corpus: Corpus) -> Corpus:
    """Replace each edge's set of labels by its one member if all have exactly one, so that the task has classes."""
    table = corpus.spans.get(EDGES)
    if table is None or any(len(parse_set(label) or ()) != 1 for label in table["label"].unique()):
        return corpus
    labels = map_categories(table["label"].array, lambda label: "".join(parse_set(label) or ()))
    return replace(corpus, spans={**corpus.spans, EDGES: table.assign(label=labels)})


def _character_range(file: DataFile, line: int, span: Any, word_ranges: list[Range]) -> Range:
    """Convert a span of words, `[first, stop]`, to a range of characters."""
    match span:
        case [int(first), int(stop)] if 0 <= first < stop <= len(word_ranges):
            return word_ranges[first][0], word_ranges[stop - 1][1]
    n_words = len(word_ranges)
    raise file.error(line, f"{span} is not a span [first, stop) of this text's {n_words} words, counted from 0.")
