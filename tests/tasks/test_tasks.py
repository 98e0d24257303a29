import numpy as np
import pandas as pd
import pytest

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.tasks.catalogue import find_task
from actstore.tasks.labels import Labels
from actstore.tasks.overview import describe_tasks
from tests.support.data import conllu

TREE = ["1|The|_|_|_|_|3|det", "2|old|_|_|_|_|3|amod", "3|cat|_|_|_|_|4|nsubj", "4|sat|_|_|_|_|0|root"]


def listed(corpus, task):
    examples = find_task(corpus, task).build()
    return list(zip(examples.forms(), examples.labels, strict=True))


def test_inflection_and_lemma(write):
    words = [
        ("cats", "cat", "NOUN", "Number=Plur", "plural"),
        ("ко́т", "кот", "NOUN", "_", "singular"),
        ("older", "old", "ADJ", "Degree=Cmp", "comparative"),
        ("oldest", "old", "ADJ", "Degree=Sup", "superlative"),
        ("old", "old", "ADJ", "Number=Plur", "positive"),
        ("sat", "sit", "VERB", "Tense=Past", "past"),
        ("'s", "be", "VERB", "Number=Sing@Person=3@Tense=Pres", "3rd_pers"),
        ("sit", "sit", "VERB", "Number=Plur@Person=3@Tense=Pres", "base"),
        ("e-mail", "email", "NOUN", "_", None),
        ("x", "_", "NOUN", "_", None),
        ("is", "be", "AUX", "Tense=Past", None),
    ]
    lines = [f"{n}|{form}|{lemma}|{upos}|_|{feats}" for n, (form, lemma, upos, feats, _) in enumerate(words, start=1)]
    corpus = load_corpus(write("a.conllu", conllu(lines).replace("@", "|")))
    assert listed(corpus, "inflection") == [(word[0], word[4]) for word in words if word[4]]
    assert listed(corpus, "Lemma") == [(word[0], word[1]) for word in words if word[4]]


@pytest.mark.parametrize("context", ["text", "document"])
def test_dependency_pairs(write, context):
    corpus = load_corpus(write("a.conllu", conllu(["# newdoc", *TREE], TREE)), context=context)
    assert listed(corpus, "deprel") == [("cat | The", "det"), ("cat | old", "amod"), ("sat | cat", "nsubj")] * 2
    assert listed(corpus, "deprel:subtree")[2::3] == [("sat | The old cat", "nsubj")] * 2


def test_a_cycle_is_refused(write):
    corpus = load_corpus(write("a.conllu", conllu(["1|a|_|_|_|_|2|x", "2|b|_|_|_|_|1|x", "3|c|_|_|_|_|1|x"])))
    with pytest.raises(ActstoreError, match="cycle"):
        listed(corpus, "deprel:subtree")


def test_non_entities_fill_the_gaps_in_spans_of_up_to_three_words(write):
    sentence = "".join(f"w{n} {'B-PER' if n == 9 else 'O'}\n" for n in range(20)) + "\n"
    spans = listed(load_corpus(write("a.conll", sentence * 5)), "ner:negatives")
    assert " ".join(form for form, _ in spans).split() == [f"w{n}" for n in range(20)] * 5
    assert {form for form, label in spans if label != "O"} == {"w9"}
    assert {len(form.split()) for form, label in spans if label == "O"} == {1, 2, 3}


def test_coreference_pairs_are_balanced_right_and_close(write):
    sentences = [
        ["# newdoc"] * (n % 150 == 0) + [f"1|e{n % 7};Entity=({n % 7}-thing)", "2|x", "3|y"] for n in range(300)
    ]
    path = write("a.conllu", "# global.Entity = eid-etype\n" + conllu(*sentences))
    with pytest.raises(ActstoreError, match="--context document"):
        listed(load_corpus(path), "coref")
    corpus = load_corpus(path, context="document")
    pairs, examples = listed(corpus, "coref"), find_task(corpus, "coref").build()
    assert all((form[:2] == form[-2:]) == (label == "1") for form, label in pairs)
    assert np.mean(examples.labels == "1") == 0.5
    first, stop = corpus.words_in(examples.text, examples.parts[0].start, examples.parts[1].end)
    assert 190 < (stop - first).max() <= 200


@pytest.mark.parametrize("numbers", [np.arange(30) / 2, ["NA", *map(str, range(29))]])
def test_many_numbers_are_refused_unless_typed(numbers):
    column = load_corpus(pd.DataFrame({"text": "a", "size": numbers})).texts["size"].array
    with pytest.raises(ActstoreError, match="size:regression"):
        Labels.of("size", [column], None)
    assert len(Labels.of("size", [column], "class").names) == 30


def test_an_unknown_task_lists_the_choices_and_what_it_needs(sample):
    with pytest.raises(ActstoreError, match=r"Did you mean 'upos'.*inflection"):
        find_task(sample, "pos")
    with pytest.raises(ActstoreError, match="needs bracketed trees"):
        find_task(sample, "constituent")


def test_overview():
    table = pd.DataFrame({"text": list("abc"), "Tags": [["x"], ["x", "y"], None], "split": ["train", "test", "test"]})
    expected = {"shape": "text", "kind": "set", "examples": 2, "n_labels": 2, "labels": {"x": 2, "y": 1}}
    assert describe_tasks(load_corpus(table)) == {"tags": {**expected, "splits": {"train": 1, "test": 1}}}


def test_inflection_words_of_gum(corpora):
    examples = find_task(load_corpus(corpora / "ud/en_gum-2.5"), "lemma").build()
    table = pd.DataFrame({"form": examples.forms(), "lemma": examples.labels}).astype(str)
    in_ascii = table[table["form"].str.isascii() & table["lemma"].str.isascii()]
    assert (len(in_ascii), in_ascii["lemma"].nunique()) == (35269, 6442)


def test_a_column_of_vectors_is_no_task_and_says_so_briefly():
    vectors = np.random.default_rng(0).normal(size=(30, 50)).tolist()
    corpus = load_corpus(
        pd.DataFrame({"text": list(map(str, range(30))), "voxels": vectors, "tags": [[1, 2], [3]] * 15})
    )
    assert list(describe_tasks(corpus)) == ["tags"]
    with pytest.raises(ActstoreError, match=r"^voxels holds lists of numbers.{,200}$"):
        Labels.of("voxels:regression", [corpus.texts["voxels"].array], "regression")
    with pytest.raises(ActstoreError, match=r"^tags:regression needs numbers, but tags holds"):
        Labels.of("tags:regression", [corpus.texts["tags"].array], "regression")
