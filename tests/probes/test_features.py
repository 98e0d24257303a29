"""Each shape of example against features built from plain transformers."""

import json

import numpy as np
import pandas as pd
import pytest

from actstore.compute.arrays import array_backend
from actstore.extract import extract_activations
from actstore.probes import Selection
from actstore.probes.data.pieces import sample_for
from actstore.probes.data.sites import choose_sites
from actstore.query.store import source_of
from tests.support.data import conllu
from tests.support.models import Plain, relative_error

TEXT = "Elephants remember distant rivers"
TREE = ["1|Elephants|_|NOUN|_|_|2|nsubj;Entity=(e1-animal)", "2|remember|_|VERB|_|_|0|root"]
TREE += ["3|distant|_|ADJ|_|_|4|amod;Entity=(e2-place", "4|rivers|_|NOUN|_|_|2|obj;Entity=e2)"]
EDGES = json.dumps({"text": TEXT, "targets": [{"span1": [1, 2], "span2": [2, 4], "label": ["a", "b"]}]})
CASES = {  # the file, the task, and the words and pooling of each part of its last example
    "word": ("a.conllu", conllu(TREE), "upos", [("rivers", "last")]),
    "span": ("a.conllu", conllu(TREE), "ner", [("distant rivers", "mean")]),
    "pair of words": ("a.conllu", conllu(TREE), "deprel", [("remember", "last"), ("rivers", "last")]),
    "word and subtree": (
        "a.conllu",
        conllu(TREE),
        "deprel:subtree",
        [("remember", "last"), ("distant rivers", "mean")],
    ),
    "pair of spans": ("a.jsonl", EDGES, "spr", [("remember", "mean"), ("distant rivers", "mean")]),
    "argument": ("a.jsonl", EDGES, "edges:argument", [("distant rivers", "mean")]),
    "text": ("a.csv", f"text,label\nOther,b\n{TEXT},a\n", "label", [(TEXT, "last")]),
    "target word": ("a.csv", f"text,target index,label\n{TEXT},2,a\n", "label", [("distant", "last")]),
    "characters": ("a.csv", f"text,start,end,label\n{TEXT},3,14,a\n", "label", [("phants reme", "mean")]),
}


def features(store, task, **selection):
    source = source_of(store)
    site = choose_sites(source, Selection(**selection))[0]
    subset = sample_for(source, site.plan, task, selection.get("where"), "test")[1]
    subset = subset.rows_in(source, site.plan, selection.get("pool"))
    with array_backend(None) as backend:
        layers = site.features([(source, site.plan)], site.layers)
        return np.stack([np.concatenate([block.values for block in layer.blocks(subset, backend)]) for layer in layers])


@pytest.mark.parametrize("model", ["gpt2", "bert"])
@pytest.mark.parametrize("case", CASES)
def test_features(case, model, tiny, write, store):
    name, content, task, parts = CASES[case]
    extract_activations(tiny(model), write(name, content), store, final_norm=True)
    plain = Plain(tiny(model))
    a, *others = (plain.pooled(TEXT, TEXT.index(words), TEXT.index(words) + len(words), pool) for words, pool in parts)
    expected = np.concatenate([a, others[0], a * others[0], abs(a - others[0])], axis=1) if others else a
    assert relative_error(features(store, task)[:, -1], expected) < 1e-4


def test_where_picks_examples_by_their_columns_and_tokens_by_theirs(tiny, write, store):
    extract_activations(tiny("bert"), write("a.conllu", conllu(TREE)), store)
    rivers = Plain(tiny("bert")).pooled(TEXT, 27, 33, "mean")
    assert features(store, "ner", where="label == 'place'").shape[1] == 1
    assert features(store, "deprel", where="upos == 'ADJ'").shape[1] == 1
    assert relative_error(features(store, "ner", where="upos == 'NOUN'")[:, -1], rivers) < 1e-4


def test_each_head_of_a_pair_is_a_pair_of_that_head(tiny, write, store):
    extract_activations(tiny("gpt2"), write("a.conllu", conllu(TREE)), store, components="attn")
    each, third = (features(store, "deprel", component="attn", heads=heads) for heads in ("each", [2]))
    np.testing.assert_array_equal(each[..., 64:96], third)


def test_every_column_of_a_target_table_can_filter_words(tiny, store):
    table = pd.DataFrame({"Sentence": [TEXT] * 2, "Target Index": [0, 1], "Category": ["Noun", "Verb"]})
    opened = extract_activations(tiny("gpt2"), table, store, unit="word", where="Category != ''")
    assert opened.select(where="Category == 'Verb'")["form"].values.tolist() == ["remember"]
    assert features(store, "Category").shape[1] == opened.info()["models"]["gpt2"]["rows"] == 2
