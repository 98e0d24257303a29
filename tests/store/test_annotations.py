import numpy as np
import pandas as pd
import pytest

from actstore import ActstoreError, open_store
from actstore.corpus import load_corpus
from actstore.extract import add_activations, extract_activations
from actstore.query.store import source_of
from actstore.store import annotate
from tests.support.data import conllu, snapshot, spans_of, text_store

TREEBANK = conllu(
    ["# newdoc", "# sent_id = a", "1|Hi|hi|INTJ;SpaceAfter=No", "2|!|!|PUNCT"],
    ["# sent_id = b", "1|Ann|Ann|PROPN", "2|sat|sit|VERB"],
)


@pytest.mark.parametrize("context", ["text", "document"])
def test_trees_and_stand_off_files_join_a_store_without_a_model(context, tiny, write, store, notices):
    extract_activations(tiny("gpt2"), write("a.conllu", TREEBANK), store, context=context)
    before = snapshot(store / "models")
    annotate(store, write("a.ptb", "(S (NP (NNP Ann)) (VP (VBD sat))) (X (NN Other))"))
    annotate(store, write("b.ptb", "(INTJ (UH Hi) (. !))"))
    annotate(
        store,
        write(
            "a.conllup",
            "# global.columns = ID UP:PRED UP:ARGHEADS UP:ARGSPANS\n"
            "# sent_id = b\n1\t_\t_\t_\n2\tsit.01\tA1:1\tA1:1-1\n",
        ),
    )
    corpus = source_of(store).corpus()
    assert sorted(spans_of(corpus, "constituent")) == [("Ann", "NP"), ("Ann sat", "S"), ("Hi!", "INTJ"), ("sat", "VP")]
    assert spans_of(corpus, "srl") == [("sat", "Ann", "A1")]
    assert open_store(store).select()["xpos"].values.tolist() == ["UH", ".", "NNP", "VBD"]
    assert "1 of 2 texts are not in the store" in notices.text
    assert snapshot(store / "models") == before


def test_labels_of_texts_are_added_and_replaced_only_on_request(tiny, store, notices):
    extract_activations(tiny("gpt2"), pd.DataFrame({"text": ["a b", "c d", "e"], "mood": ["x", "y", ""]}), store)
    update = pd.DataFrame({"text": ["e", "c d"], "mood": ["z", "w"], "size": [1, 2]})
    annotate(store, update)
    assert open_store(store).texts[["mood", "size"]].fillna({"size": -1}).values.tolist() == [
        ["x", -1],
        ["y", 2],
        ["z", 1],
    ]
    assert "mood (1). --replace" in notices.text
    annotate(store, update, replace=True)
    assert open_store(store).texts["mood"].tolist() == ["x", "w", "z"]
    with pytest.raises(ActstoreError, match="None of the 2 texts"):
        annotate(store, ["not there", "nor this"])


def test_the_trees_of_gum_are_the_words_of_its_treebank(corpora):
    from actstore.corpus.transfer import transfer_annotations

    trees = load_corpus(corpora / "gum_const")
    joined = transfer_annotations(load_corpus(corpora / "ud/en_gum-2.16"), trees, overwrite=False)

    def unspaced(corpus):
        return sorted((text.replace(" ", ""), label) for text, label in spans_of(corpus, "constituent"))

    assert len(joined.spans["constituent"]) == len(trees.spans["constituent"])
    assert len(set(unspaced(joined)) ^ set(unspaced(trees))) < 10  # a few multiword tokens are not spelt by their words


def test_targets_gain_columns_and_rows_and_lose_nothing(tiny, store):
    rows = {"text": ["a b c"] * 2, "target index": [0, 1], "size": ["long", "short"], "split": ["train", "test"]}
    extract_activations(tiny("gpt2"), pd.DataFrame(rows), store)
    update = pd.DataFrame({"text": ["a b c"] * 2, "target index": [2, 1], "size": ["new", "S"], "mood": ["x", "y"]})
    for replace, second in ((False, "short"), (True, "S")):
        annotate(store, update, replace=replace)
        targets = source_of(store).corpus().spans["target_words"][["size", "mood", "split"]]
        assert targets.values.tolist() == [["long", "", "train"], [second, "y", "test"], ["new", "x", ""]]
        assert open_store(store).select()["size"].values.tolist() == ["long", second, "new"]


def test_a_repeated_command_keeps_corrections_and_a_changed_file_replaces_them(tiny, write, store):
    def moods_after_extracting(first_mood):
        file = write("a.csv", f"text,mood\na b,{first_mood}\nc d,y\n")
        return extract_activations(tiny("gpt2"), file, store).texts["mood"].tolist()

    moods_after_extracting("x")
    annotate(store, pd.DataFrame({"text": ["c d"], "mood": ["corrected"]}), replace=True)
    before = snapshot(store)
    assert moods_after_extracting("x") == ["x", "corrected"]
    assert snapshot(store) == before
    assert moods_after_extracting("z") == ["z", "y"]


def test_a_number_keeps_one_spelling_when_a_stray_word_makes_its_column_text(store, write, notices):
    stored = write("stored.csv", "text,size\na,1.50\nb,2.50\nc,3.50\nd,2.50\ne,\nf,\n")
    add_activations(np.zeros((6, 2), np.float32), store, name="m", data=stored, unit="text")
    annotate(store, write("first.csv", "text,size\na,1.50\nb,2.50\ne,absent\n"))
    annotate(store, write("second.csv", "text,size\nd,2.50\ne,absent\nf,3.50\n"))
    assert open_store(store).texts["size"].tolist() == ["1.5", "2.5", "3.5", "2.5", "absent", "3.5"]
    assert "Kept the stored values" not in notices.text


@pytest.mark.filterwarnings("error::pandas.errors.PerformanceWarning")
def test_many_columns_are_added_and_replaced_without_a_warning(store):
    texts = text_store(store, np.zeros((4, 2))).texts[["text"]]
    for shift in (0, 1):
        columns = pd.DataFrame(np.arange(600).reshape(4, 150) + shift).add_prefix("v")
        annotate(store, texts.join(columns), replace=True)
    add_activations(np.zeros((4, 2), np.float32), store, name="m", data=texts.join(columns + 1), unit="text")
    assert open_store(store).texts["v149"].tolist() == [151, 301, 451, 601]


def test_a_value_that_is_turned_down_leaves_its_column_of_numbers_alone(store, notices):
    texts = text_store(store, np.ones((4, 2)), count=[0, 1, 0, 1]).texts["text"]
    stray = pd.DataFrame({"text": texts[:1], "count": ["unsure"]})
    annotate(store, stray)
    assert open_store(store).texts["count"].tolist() == [0, 1, 0, 1]
    annotate(store, stray, replace=True)
    assert "count held numbers, and is now a column of text" in notices.text


def test_stated_splits_are_not_dropped_in_silence(tiny, write, store, notices):
    extract_activations(tiny("gpt2"), ["The cat", "A dog"], store, layers=1)
    stated, named = write("a.csv", "text,y\nThe cat,1\n"), write("test.csv", "text,y\nA dog,2\n")
    annotate(store, [f"train={stated}", named])
    assert "no splits are taken" in notices.text
    annotate(store, [f"train={stated}", f"test={named}"])
    assert open_store(store).texts["split"].tolist() == ["train", "test"]
