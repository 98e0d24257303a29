"""Datasets as they are published: in several files, with several texts to a row, in workbooks, or with no header."""

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.extract import add_activations, extract_activations
from actstore.probes import fit_probes
from tests.support.data import given_splits, planted_classes, spans_of, text_store
from tests.support.models import Plain, relative_error


def rows(corpus, *columns):
    return corpus.texts[list(columns)].values.tolist()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, content in sheets.items():
        sheet = book.create_sheet(name)
        for row in content:
            sheet.append(row)
    book.save(path)
    return path


def test_a_folder_from_save_to_disk_without_the_caches_in_it(tmp_path):
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, 1]})
    datasets.DatasetDict(train=dataset, validation=dataset.select([1])).save_to_disk(
        tmp_path / "set", num_shards={"train": 2}
    )
    datasets.load_from_disk(tmp_path / "set").map(lambda _: {"label": 7})
    assert list((tmp_path / "set").rglob("cache-*"))
    expected = [["a", 1, "train"], ["b", 0, "train"], ["c", 1, "train"], ["b", 0, "dev"]]
    assert rows(load_corpus(tmp_path / "set"), "text", "label", "split") == expected
    assert rows(load_corpus(tmp_path / "set" / "train"), "text", "label", "split") == expected[:3]


def test_several_text_columns_give_a_text_each_and_stay_together_in_splits(store):
    table = pd.DataFrame({name: [f"{name} {n}" for n in range(60)] for name in ("Good", "Bad")} | {"kind": "x"})
    corpus = load_corpus(table, text_column="good,Bad")
    assert rows(corpus, "text", "source_column", "source_row", "kind")[:3] == [
        ["Good 0", "good", 0, "x"],
        ["Bad 0", "bad", 0, "x"],
        ["Good 1", "good", 1, "x"],
    ]
    values = np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
    results = fit_probes(add_activations(values, store, name="m", data=corpus, unit="text"), "source_column")
    tested = results.examples.merge(results.table("predictions"), on=["run", "task", "example"])
    assert set(corpus.texts["source_row"][tested["text"].unique()].value_counts()) == {2}


def test_blimp(corpora):
    texts = load_corpus(corpora / "blimp", text_column="sentence_good,sentence_bad").texts
    assert (len(texts), texts["source_row"].nunique()) == (2000, 1000)


def test_one_file_or_folder_per_class_is_a_label(write):
    files = [write(f"flat/{name}.txt", f"{name} one\n") for name in ("true_train", "false_train", "true_test")]
    expected = [["true", "train"], ["false", "train"], ["true", "test"]]
    assert rows(load_corpus(files), "source_file", "split") == expected
    reviews = [write(f"reviews/{name}/{n}.txt", "text") for n, name in enumerate(("neg", "pos"))]
    assert load_corpus(reviews[0].parents[1]).texts["source_folder"].tolist() == ["neg", "pos"]
    imdb = [write(f"imdb/{split}/{name}/1.txt", "text") for split in ("test", "train") for name in ("neg", "pos")]
    assert rows(load_corpus(imdb[0].parents[2]), "source_folder", "split")[1:3] == [["pos", "test"], ["neg", "train"]]
    assert "source_file" not in load_corpus([write(f"set_{split}.txt", "a") for split in ("train", "test")]).texts


def test_pairs_of_sentences_reach_the_model_with_their_token_types(tiny, store):
    table = pd.DataFrame({"premise": ["the cat sat", "a man ran home"], "hypothesis": ["it did", "he was out"]})
    opened, plain = (
        extract_activations(tiny("bert"), table, store, text_column="premise+hypothesis"),
        Plain(tiny("bert")),
    )
    for text, pair in enumerate(table.values):
        encoded = plain.tokenizer(*pair, return_tensors="pt", return_token_type_ids=True)
        with torch.no_grad():
            expected = torch.cat(plain.model(**encoded, output_hidden_states=True).hidden_states)
        selection = opened.select(unit="subword", where=f"text == {text}")
        assert selection["token_type_id"].values.tolist() == encoded["token_type_ids"][0].tolist()
        assert relative_error(selection[0], expected) < 1e-4
    last_word = opened.select(where="text == 1 and form == 'out'")
    assert relative_error(last_word[0, :, 0], expected[:, -2]) < 1e-4
    assert encoded["token_type_ids"].any()


def test_sets_without_a_header(write):
    senteval = load_corpus(write("tense.txt", 'tr\tPAST\t" He ran\nva\tPRES\tShe runs\nte\tPAST\tIt sat\n'))
    expected = [['" He ran', "PAST", "train"], ["She runs", "PRES", "dev"], ["It sat", "PAST", "test"]]
    assert rows(senteval, "text", "label", "split") == expected
    saved_again = load_corpus(write("tense.txt", 'tr;PAST;""" He ran"\nva;PRES;She runs\nte;PAST;It sat\n'))
    assert rows(saved_again, "text", "label", "split") == expected
    cola = write("cola.txt", "gj04\t1\tOne, two.\ngj04\t0\tThree four.\n")
    with pytest.raises(ActstoreError, match="--header-line 0"):
        load_corpus(cola)
    corpus = load_corpus(cola, header_line=0, text_column="column_3")
    assert rows(corpus, "text", "column_2") == [["One, two.", 1], ["Three four.", 0]]


def test_workbooks(tmp_path, notices):
    table = [["Cities"], [], ["Text", "Size", "Big", "Code"], ["Paris", 1.5, True, "007"], [], [1984, 2, False, "8"]]
    corpus = load_corpus(workbook(tmp_path / "a.xlsx", data=table, notes=[["made by", "us"]]))
    assert rows(corpus, "text", "size", "big", "code") == [["Paris", 1.5, True, "007"], ["1984", 2, False, "8"]]
    assert "leaving out the sheets that have no text column: notes" in notices.text
    by_sheet = workbook(tmp_path / "b.xlsx", Train=[["text"], ["a"]], Test=[["text"], ["b"]])
    assert rows(load_corpus(by_sheet), "text", "split") == [["a", "train"], ["b", "test"]]
    book = openpyxl.load_workbook(by_sheet)
    book["Test"].sheet_state = "hidden"
    book.save(by_sheet)
    assert rows(load_corpus(by_sheet), "text") == [["a"]]
    (tmp_path / "c.xlsx").write_text("text\na\n")
    with pytest.raises(ActstoreError, match="as an Excel workbook"):
        load_corpus(tmp_path / "c.xlsx")


def test_a_column_has_one_type_over_all_files(write):
    files = [write("a.csv", "text,code,flag\na,1.10,true\nb,1.1,false\n"), write("b.csv", "text,code,flag\nc,x,odd\n")]
    assert rows(load_corpus(files), "code", "flag") == [["1.10", "true"], ["1.1", "false"], ["x", "odd"]]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_offsets_count_the_spaces_that_a_cell_starts_with(write, separator):
    path = write("a.csv", "start,end,text\n2,5,  the cat \n".replace(",", separator))
    assert spans_of(load_corpus(path), "target_spans") == [("the", None)]


def test_numbers_with_a_few_na_are_never_compared_as_text(store, notices):
    opened = text_store(store, np.ones((1, 5, 2)), age=["9", "10", "NA", "100", "20"])
    assert "age holds numbers, but also 'NA'" in notices.text
    assert opened.select(unit="text", where="age > 15")["text"].values.tolist() == [3, 4]
    with pytest.raises(ActstoreError):
        opened.select(unit="text", where="age > '15'")


@pytest.mark.parametrize(
    ("saved", "flag"),
    [("id,kind\n1,text\n2,image\n", "--header-line"), ("text;a|text\nx;y|z\n", "--separator")],
)
def test_an_ambiguous_header_or_separator_names_its_flag(write, saved, flag):
    with pytest.raises(ActstoreError, match=flag):
        load_corpus(write("a.csv", saved))


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café"), ("utf-16", "café"), ("cp1251", "кафе")])
def test_the_error_names_the_encoding_that_a_file_really_has(write, encoding, text):
    path = write("a.csv", f"text,label\n{text},1\n".encode(encoding))
    with pytest.raises(ActstoreError, match=encoding):
        load_corpus(path)
    assert load_corpus(path, encoding=encoding).texts["text"].tolist() == [text]


@pytest.mark.parametrize("hidden", ["all", "some"])
def test_test_labels_that_train_never_has_are_named_and_not_scored(hidden, store, notices):
    values, labels = planted_classes(300, 8, 2, noise=0.1)
    splits = given_splits(300)
    labels[np.flatnonzero(splits == "test")[:: 1 if hidden == "all" else 2]] = "-1"
    scores = fit_probes(text_store(store, values, label=labels, split=splits), "label").scores
    assert scores["accuracy"].tolist() == [1]
    assert "'-1'" in notices.text
