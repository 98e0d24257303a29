"""Finds the tasks that a corpus has annotations for, and looks one up by the name that a user typed.

Every column of labels and every table of spans is a task. `edges.py` and `morphology.py` derive further ones.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from actstore.corpus.tables import (
    EDGES,
    MODEL_INPUT_TABLES,
    PROMPT_ID,
    RANGE_COLUMNS,
    REPLY_ID,
    SOURCE_ADDITION,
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

# These columns say where an example is or where it came from, so they are not tasks.
_NOT_LABELS = {
    *RANGE_COLUMNS,
    "form",
    "split",
    "sent_id",
    "sentence",
    "dep_head",
    "document",
    SOURCE_ROW,
    SOURCE_ADDITION,
}
_LABEL_TYPES = ("regression", "class")
# The data that each well-known task needs, for the error when a corpus lacks it.
_DATA_NEEDED = {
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
class Definition:
    """How a task's examples are made from any corpus that has what they need."""

    build: Callable[[Corpus], Examples]
    columns: Collection[str] = ()  # the annotations of texts or words that it reads
    spans: Collection[str] = ()  # the tables of spans that it reads
    is_sampled: bool = False  # its examples are drawn at random over the whole corpus, so no part can be built alone

    @classmethod
    def of_every(cls, unit: str, label: str) -> "Definition":
        """Define a task of every `word` or `text`, all with one label."""
        return cls(partial(Examples.of_every, unit=unit, label=label))


@dataclass(frozen=True)
class Task:
    """A task that was found in a corpus, under the name that a user asked for."""

    name: str  # as results spell it, with any variant or type
    typed: str | None  # `regression` or `class`, if the name ends in one of those
    definition: Definition
    corpus: Corpus  # the one that it was found in

    @property
    def untyped(self) -> str:
        """Return the name without its `:regression` or `:class`."""
        return self.name.removesuffix(f":{self.typed}")

    def build(self) -> Examples:
        """Make the task's examples from the corpus that it was found in."""
        return self.definition.build(self.corpus)


def available_tasks(corpus: Corpus) -> dict[str, Definition]:
    """Find the tasks from the names of a corpus's columns and tables. Of two with one name, the more specific wins."""
    words = set(corpus.words)
    spans = corpus.spans
    tasks: dict[str, Definition] = {}
    not_labels = set(_NOT_LABELS)
    if TOKEN_IDS in spans:  # the texts are generated replies
        not_labels |= {REPLY_ID, PROMPT_ID}
    for name in corpus.texts:
        if name not in not_labels:
            tasks[name] = Definition(partial(_text_column, name=name), [name])
    for name in corpus.words:
        if name not in _NOT_LABELS:
            tasks[name] = Definition(partial(_word_column, name=name), [name])
    if {"upos", "lemma"} <= words:
        tasks["lemma"] = Definition(morphology.lemma, ["upos", "lemma"])
        if {"Number", "Degree", "Tense"} & words:
            tasks["inflection"] = Definition(morphology.inflection, ["upos", "lemma", *morphology.FEATURES])
    if {"dep_head", "deprel"} <= words:
        tasks["deprel"] = Definition(edges.deprel, ["dep_head", "deprel"])
        tasks["deprel:subtree"] = Definition(edges.deprel_subtree, ["dep_head", "deprel"])
    if "ner" in spans:
        tasks["ner:negatives"] = Definition(edges.ner_with_negatives, spans=["ner"], is_sampled=True)
        if "entity" in spans["ner"]:
            tasks["coref"] = Definition(edges.coref, spans=["ner"], is_sampled=True)
    for name, table in spans.items():
        if name in (TARGET_WORDS, TARGET_SPANS):
            for column in table:
                if column not in _NOT_LABELS:
                    tasks[column] = Definition(partial(_targets, table=name, column=column), spans=[name])
        elif name not in MODEL_INPUT_TABLES:
            tasks[name] = Definition(partial(_spans, name=name), spans=[name])
            if name in ("srl", "spr", EDGES) and "start2" in table:
                tasks[f"{name}:argument"] = Definition(partial(_argument_alone, name=name), spans=[name])
    if EDGES in spans and "start2" in spans[EDGES]:
        labels = set(spans[EDGES]["label"].unique())
        # Edge-probing files do not name their task, but these two can be told from their labels.
        if labels <= {"0", "1"}:
            tasks["coref"] = tasks[EDGES]
        elif all(parse_set(label) is not None for label in labels):
            tasks["spr"] = tasks[EDGES]
    return tasks


def find_task(corpus: Corpus, typed_name: str) -> Task:
    """Find a task by its name in any letter case, or by a column's heading. `:regression` or `:class` may follow."""
    tasks = available_tasks(corpus)
    name, label_type = _split_label_type(typed_name)
    found = plain_task_name(name, tasks)
    if found not in tasks:
        without_variant = name.lower().partition(":")[0]
        advice = ""
        if without_variant in _DATA_NEEDED and without_variant not in tasks:
            advice = f"{name} needs {_DATA_NEEDED[without_variant]}."
        raise unknown_choice("task", name, sorted(tasks), advice)
    full_name = f"{found}:{label_type}" if label_type else found
    return Task(full_name, label_type, tasks[found], corpus)


def _split_label_type(typed_name: str) -> tuple[str, str | None]:
    """Split a final `:regression` or `:class` from a task's name. The type is None if there is neither."""
    name, _, suffix = typed_name.rpartition(":")
    if name and suffix.lower() in _LABEL_TYPES:
        return name, suffix.lower()
    return typed_name, None


def plain_task_name(name: str, known: Collection[str]) -> str:
    """Return the known name that `name` stands for, or `name` itself if there is none.

    The two may differ in letter case, or as a file's heading differs from the name of its column.
    """
    if name in known:
        return name
    by_lower_name = {spelling.lower(): spelling for spelling in known}
    if name.lower() in by_lower_name:
        return by_lower_name[name.lower()]
    return by_lower_name.get(column_name(name.lower()), name)


def _text_column(corpus: Corpus, name: str) -> Examples:
    """Make an example of every text, labelled by one of its columns."""
    return Examples(corpus, np.arange(len(corpus.texts)), (), corpus.texts[name].array)


def _word_column(corpus: Corpus, name: str) -> Examples:
    """Make an example of every word, labelled by one of its columns."""
    return Examples.of_words(corpus, np.arange(len(corpus.words)), corpus.words[name].array)


def _targets(corpus: Corpus, table: str, column: str) -> Examples:
    """Make an example of each word or span that the data marks as a target, labelled by one of its columns."""
    examples = Examples.of_spans(corpus, corpus.spans[table], column)
    if table == TARGET_SPANS:
        return examples
    words, _ = corpus.words_in(examples.text, examples.parts[0].start, examples.parts[0].end)
    return replace(examples, parts=(Extents.of_words(corpus, words),), anchor=words)


def _spans(corpus: Corpus, name: str) -> Examples:
    """Make an example of each span or pair in a table of spans."""
    return Examples.of_spans(corpus, corpus.spans[name])


def _argument_alone(corpus: Corpus, name: str) -> Examples:
    """Make an example of the second span of each pair, which is the argument without its predicate."""
    examples = Examples.of_spans(corpus, corpus.spans[name])
    return replace(examples, parts=examples.parts[1:])
