"""Builds the edge-probing tasks that no table holds as it is: dependency arcs, non-entities, and coreference pairs."""

from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus, repeated, stack_tables
from actstore.messages import ActstoreError
from actstore.tasks.examples import Examples, Extents

COREF_REACH_WORDS = 200  # both mentions of a pair lie within this many words
_SAMPLING_SEED = 0  # fixed, so that a task has the same examples under every --seeds


def deprel(corpus: Corpus) -> Examples:
    """Make a pair of each word's head and the word itself, labelled by their relation. Roots are left out."""
    heads = _heads(corpus)
    dependents = np.flatnonzero(heads >= 0)
    examples = Examples.of_words(corpus, dependents, corpus.words["deprel"].array[dependents])
    return replace(examples, parts=(Extents.of_words(corpus, heads[dependents]), *examples.parts))


def deprel_subtree(corpus: Corpus) -> Examples:
    """Make the pairs of `deprel`, with each dependent widened to the span of its whole subtree."""
    heads = _heads(corpus)
    has_head = heads >= 0
    # The first and last word of each word's subtree. Every word climbs to its root, and widens each ancestor's.
    first = np.arange(len(heads))
    last = np.arange(len(heads))
    words = np.flatnonzero(has_head)
    ancestors = heads[has_head]
    while len(words):
        cyclic = words[words == ancestors]
        if len(cyclic):
            text = corpus.first_text + corpus.words["text"].iloc[cyclic[0]]
            raise ActstoreError(f"The dependency tree of text {text} has a cycle.")
        np.minimum.at(first, ancestors, words)
        np.maximum.at(last, ancestors, words)
        parents = heads[ancestors]
        words = words[parents >= 0]
        ancestors = parents[parents >= 0]
    examples = deprel(corpus)
    start = corpus.words["start"].to_numpy()[first[has_head]]
    end = corpus.words["end"].to_numpy()[last[has_head]]
    return replace(examples, parts=(examples.parts[0], Extents(start, end)))


def ner_with_negatives(corpus: Corpus) -> Examples:
    """Make examples of the entities, and of the other words cut into random spans of one to three, labelled `O`."""
    entities = corpus.spans["ner"]
    first, stop = corpus.words_in(entities["text"], entities["start"], entities["end"])
    n_opened = np.bincount(first, minlength=len(corpus.words) + 1)
    n_closed = np.bincount(stop, minlength=len(corpus.words) + 1)
    n_entities_around = np.cumsum(n_opened - n_closed)[:-1]
    outside = np.flatnonzero(n_entities_around == 0)

    # Among the words outside entities, a span starts after an entity, in a new sentence, and at each random cut.
    follows_entity = np.diff(outside, prepend=-2) > 1
    opens_sentence = np.diff(corpus.sentence_of_word[outside], prepend=-1) != 0
    cuts = np.cumsum(np.random.default_rng(_SAMPLING_SEED).integers(1, 4, len(outside)))
    starts = np.union1d(np.flatnonzero(follows_entity | opens_sentence), cuts[cuts < len(outside)])
    lasts = np.append(starts, len(outside))[1:] - 1
    negatives = corpus.span_of_words(outside[starts], outside[lasts])
    negatives = negatives.assign(label=repeated("O", len(negatives)))

    table = stack_tables([entities[["text", "start", "end", "label"]], negatives])
    return Examples.of_spans(corpus, table.sort_values(["text", "start"], kind="stable"))


def coref(corpus: Corpus) -> Examples:
    """Draw pairs of mentions that lie close together: in each text, as many that corefer (`1`) as that do not (`0`)."""
    if "sentence" not in corpus.words:
        raise ActstoreError(
            "coref needs the model to have read whole documents. Extract into another store with --context document."
        )
    mentions = corpus.spans["ner"].sort_values(["text", "start", "end"], kind="stable")
    text = mentions["text"].to_numpy()
    start = mentions["start"].to_numpy()
    end = mentions["end"].to_numpy()
    entity = mentions["entity"].array.codes
    first_word, stop_word = corpus.words_in(text, start, end)
    random = np.random.default_rng(_SAMPLING_SEED)
    chosen = []
    for in_text in np.split(np.arange(len(text)), np.flatnonzero(np.diff(text)) + 1):
        # Pair each mention with every later one that starts within reach.
        reach = np.searchsorted(first_word[in_text], first_word[in_text] + COREF_REACH_WORDS)
        partners = [np.arange(index + 1, max(stop, index + 1)) for index, stop in enumerate(reach)]
        earlier = np.repeat(in_text, [len(of_mention) for of_mention in partners])
        later = in_text[np.concatenate(partners)]
        is_close = np.maximum(stop_word[earlier], stop_word[later]) - first_word[earlier] <= COREF_REACH_WORDS
        corefers = entity[earlier] == entity[later]
        positives = np.flatnonzero(is_close & corefers)
        negatives = np.flatnonzero(is_close & ~corefers)
        n_each = min(len(positives), len(negatives))
        positives = random.permutation(positives)[:n_each]
        negatives = random.permutation(negatives)[:n_each]
        picked = np.sort(np.concatenate([positives, negatives]))
        chosen.append(np.stack([earlier[picked], later[picked]]))
    earlier, later = np.concatenate(chosen, axis=1)
    labels = pd.Categorical.from_codes((entity[earlier] == entity[later]).astype(np.int8), ["0", "1"])
    parts = (Extents(start[earlier], end[earlier]), Extents(start[later], end[later]))
    return Examples(corpus, text[earlier], parts, labels)


def _heads(corpus: Corpus) -> np.ndarray:
    """Return each word's head as a row of the table of words, or -1 for a root or a word without a head."""
    head_ids = np.nan_to_num(corpus.words["dep_head"].to_numpy(), nan=-1).astype(np.int64)
    sentences = corpus.sentence_of_word
    sentence_starts = np.searchsorted(sentences, sentences)
    return np.where(head_ids > 0, sentence_starts + head_ids - 1, -1)  # CoNLL-U counts a sentence's words from 1
