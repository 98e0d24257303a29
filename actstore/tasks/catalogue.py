"""The tasks that a corpus can answer, by name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from actstore.corpus.tables import (
    EDGES,
    OF_READING,
    PROMPT_ID,
    RANGE_COLUMNS,
    REPLY_ID,
    SOURCE_ROW,
    TARGET_SPANS,
    TARGET_WORDS,
    TOKEN_IDS,
    Corpus,
    column_name,
    parse_set,
)
from actstore.messages import unknown_choice
from actstore.tasks import edges, morphology
from actstore.tasks.examples import Examples, Extents

Builder = Callable[[], Examples]
_NOT_LABELS = {*RANGE_COLUMNS, "form", "split", "sent_id", "sentence", "dep_head", "document", SOURCE_ROW}
_TYPES = ("regression", "class")
_NEEDS = {
    "upos": "CoNLL-U with a UPOS column",
    "inflection": "CoNLL-U with UPOS, lemmas and features",
    "lemma": "CoNLL-U with UPOS and lemmas",
    "deprel": "CoNLL-U with HEAD and DEPREL",
    "constituent": "bracketed trees",
    "ner": "CoNLL-2002/2003 columns, or CoNLL-U with Entity=",
    "srl": "Universal Propositions",
    "spr": "the SPR2 table, or edge-probing JSON lines",
    "coref": "CoNLL-U with Entity= and --context document, or edge-probing JSON lines",
    "relation": "SemEval-2010 Task 8",
}


@dataclass(frozen=True)
class Task:
    name: str  # as results spell it, with any variant or type
    typed: str | None
    build: Builder

    @property
    def untyped(self) -> str:
        return self.name.removesuffix(f":{self.typed}")


def available_tasks(corpus: Corpus) -> dict[str, Builder]:
    """Later entries replace earlier ones of the same name: the most specific annotation wins."""
    words, spans = corpus.words, corpus.spans
    tasks: dict[str, Builder] = {}
    not_labels = {*_NOT_LABELS, *((REPLY_ID, PROMPT_ID) if TOKEN_IDS in spans else ())}
    tasks |= {name: partial(_text_column, corpus, name) for name in corpus.texts if name not in not_labels}
    tasks |= {name: partial(_word_column, corpus, name) for name in words if name not in _NOT_LABELS}
    if {"upos", "lemma"} <= set(words):
        tasks["lemma"] = partial(morphology.lemma, corpus)
        if {"Number", "Degree", "Tense"} & set(words):
            tasks["inflection"] = partial(morphology.inflection, corpus)
    if {"dep_head", "deprel"} <= set(words):
        tasks |= {"deprel": partial(edges.deprel, corpus), "deprel:subtree": partial(edges.deprel_subtree, corpus)}
    if "ner" in spans:
        tasks["ner:negatives"] = partial(edges.ner_with_negatives, corpus)
        if "entity" in spans["ner"]:
            tasks["coref"] = partial(edges.coref, corpus)
    for name, table in spans.items():
        if name in (TARGET_WORDS, TARGET_SPANS):
            tasks |= {column: partial(_targets, corpus, name, column) for column in table if column not in _NOT_LABELS}
        elif name not in OF_READING:
            tasks[name] = partial(Examples.of_spans, corpus, table)
            if name in ("srl", "spr", EDGES) and "start2" in table:
                tasks[f"{name}:argument"] = partial(_argument_alone, corpus, name)
    if EDGES in spans and "start2" in spans[EDGES]:
        labels = set(spans[EDGES]["label"].unique())
        if labels <= {"0", "1"} or all(parse_set(label) is not None for label in labels):
            tasks["coref" if labels <= {"0", "1"} else "spr"] = tasks[EDGES]
    return tasks


def find_task(corpus: Corpus, typed_name: str) -> Task:
    """A task by its name in any letter case, or by a column's heading, with `:regression` or `:class` if wanted."""
    tasks = available_tasks(corpus)
    name, _, suffix = typed_name.rpartition(":")
    name, typed = (name, suffix.lower()) if name and suffix.lower() in _TYPES else (typed_name, None)
    found = plain_task_name(name, tasks)
    if found not in tasks:
        needs = _NEEDS.get(name.lower().partition(":")[0]) if name.lower().partition(":")[0] not in tasks else None
        raise unknown_choice("task", name, sorted(tasks), f"{name} needs {needs}." if needs else "")
    return Task(f"{found}:{typed}" if typed else found, typed, tasks[found])


def plain_task_name(name: str, known: Collection[str]) -> str:
    """The known name that differs only in letter case, or as a heading differs from its column's name."""
    by_lower_name = {spelling.lower(): spelling for spelling in known}
    return (
        name if name in known else by_lower_name.get(name.lower()) or by_lower_name.get(column_name(name.lower()), name)
    )


def _text_column(corpus: Corpus, name: str) -> Examples:
    return Examples(corpus, np.arange(len(corpus.texts)), (), corpus.texts[name].array)


def _word_column(corpus: Corpus, name: str) -> Examples:
    return Examples.of_words(corpus, np.arange(len(corpus.words)), corpus.words[name].array)


def _targets(corpus: Corpus, table: str, column: str) -> Examples:
    examples = Examples.of_spans(corpus, corpus.spans[table], column)
    if table == TARGET_SPANS:
        return examples
    words, _ = corpus.words_in(examples.text, examples.parts[0].start, examples.parts[0].end)
    return replace(examples, parts=(Extents.of_words(corpus, words),), anchor=words)


def _argument_alone(corpus: Corpus, name: str) -> Examples:
    examples = Examples.of_spans(corpus, corpus.spans[name])
    return replace(examples, parts=examples.parts[1:])
