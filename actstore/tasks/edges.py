"""Tasks whose spans and pairs are derived: dependency arcs, sampled non-entities, and coreference pairs."""

from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus, repeated, stack_tables
from actstore.messages import ActstoreError
from actstore.tasks.examples import Examples, Extents

COREF_REACH_WORDS = 200
_SAMPLING_SEED = 0  # fixed, so that a task has the same examples under every --seeds


def deprel(corpus: Corpus) -> Examples:
    """Head word and dependent word, without roots."""
    heads = _heads(corpus)
    dependents = np.flatnonzero(heads >= 0)
    examples = Examples.of_words(corpus, dependents, corpus.words["deprel"].array[dependents])
    return replace(examples, parts=(Extents.of_words(corpus, heads[dependents]), *examples.parts))


def deprel_subtree(corpus: Corpus) -> Examples:
    """Head word, and the span from the first to the last word of the dependent's subtree."""
    heads = _heads(corpus)
    first, last = np.arange(len(heads)), np.arange(len(heads))
    words, ancestors = np.flatnonzero(heads >= 0), heads[heads >= 0]
    while len(words):
        if (cyclic := words[words == ancestors]).size:
            text = corpus.first_text + corpus.words["text"].iloc[cyclic[0]]
            raise ActstoreError(f"The dependency tree of text {text} has a cycle.")
        np.minimum.at(first, ancestors, words)
        np.maximum.at(last, ancestors, words)
        words, ancestors = words[heads[ancestors] >= 0], heads[ancestors][heads[ancestors] >= 0]
    examples = deprel(corpus)
    start, end = corpus.words["start"].to_numpy(), corpus.words["end"].to_numpy()
    return replace(examples, parts=(examples.parts[0], Extents(start[first[heads >= 0]], end[last[heads >= 0]])))


def ner_with_negatives(corpus: Corpus) -> Examples:
    """Entities, and the words between them cut into random spans of one to three words, labelled O."""
    entities = corpus.spans["ner"]
    first, stop = corpus.words_in(entities["text"], entities["start"], entities["end"])
    edges = np.bincount(first, None, len(corpus.words) + 1) - np.bincount(stop, None, len(corpus.words) + 1)
    outside = np.flatnonzero(np.cumsum(edges)[:-1] == 0)
    sentence = corpus.sentence_of_word[outside]
    breaks = np.flatnonzero((np.diff(outside, prepend=-2) > 1) | (np.diff(sentence, prepend=-1) != 0))
    cuts = np.cumsum(np.random.default_rng(_SAMPLING_SEED).integers(1, 4, len(outside)))
    starts = np.union1d(breaks, cuts[cuts < len(outside)])
    others = corpus.span_of_words(outside[starts], outside[np.append(starts, len(outside))[1:] - 1])
    table = stack_tables([entities[["text", "start", "end", "label"]], others.assign(label=repeated("O", len(others)))])
    return Examples.of_spans(corpus, table.sort_values(["text", "start"], kind="stable"))


def coref(corpus: Corpus) -> Examples:
    """Pairs of mentions that lie close together: as many that corefer as that do not, text by text."""
    if "sentence" not in corpus.words:
        raise ActstoreError(
            "coref needs the model to have read whole documents. Extract into another store with --context document."
        )
    mentions = corpus.spans["ner"].sort_values(["text", "start", "end"], kind="stable")
    text, start, end = (mentions[name].to_numpy() for name in ("text", "start", "end"))
    entity = mentions["entity"].array.codes
    first_word, stop_word = corpus.words_in(text, start, end)
    random = np.random.default_rng(_SAMPLING_SEED)
    chosen = []
    for members in np.split(np.arange(len(text)), np.flatnonzero(np.diff(text)) + 1):
        reach = np.searchsorted(first_word[members], first_word[members] + COREF_REACH_WORDS)
        later = [np.arange(index + 1, max(stop, index + 1)) for index, stop in enumerate(reach)]
        a, b = np.repeat(members, [len(others) for others in later]), members[np.concatenate(later)]
        close = np.maximum(stop_word[a], stop_word[b]) - first_word[a] <= COREF_REACH_WORDS
        kinds = [np.flatnonzero(close & ((entity[a] == entity[b]) == same)) for same in (True, False)]
        picked = np.sort(np.concatenate([random.permutation(kind)[: min(map(len, kinds))] for kind in kinds]))
        chosen.append(np.stack([a[picked], b[picked]]))
    a, b = np.concatenate(chosen, axis=1)
    labels = pd.Categorical.from_codes((entity[a] == entity[b]).astype(np.int8), ["0", "1"])
    return Examples(corpus, text[a], (Extents(start[a], end[a]), Extents(start[b], end[b])), labels)


def _heads(corpus: Corpus) -> np.ndarray:
    """Each word's head as a row of the word table, or -1."""
    head_ids = np.nan_to_num(corpus.words["dep_head"].to_numpy(), nan=-1).astype(np.int64)
    sentences = corpus.sentence_of_word
    return np.where(head_ids > 0, np.searchsorted(sentences, sentences) + head_ids - 1, -1)
