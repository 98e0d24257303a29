import gzip

import conllu as reference
import pytest

from actstore import ActstoreError
from actstore.corpus import SAMPLE, load_corpus
from tests.support.data import conllu, spans_of

ZUM = [
    "1|Er|er|PRON",
    "2-3|zum",
    "2|zu|zu|ADP",
    "3|dem|der|DET",
    "3.1|ging",
    "4|25 785|25 785|NUM;SpaceAfter=No",
    "5|.|.|PUNCT",
]


def written(corpus):
    return [corpus.texts["text"][w.text][w.start : w.end] for w in corpus.words.itertuples()]


def test_multiword_tokens_empty_nodes_and_forms_with_spaces(write):
    corpus = load_corpus(write("a.conllu", conllu(ZUM, ["1-2|don't", "1|do", "2|n't"])))
    assert corpus.texts["text"].tolist() == ["Er zum 25 785.", "don't"]
    assert corpus.words["form"].tolist() == ["Er", "zu", "dem", "25 785", ".", "do", "n't"]
    assert written(corpus) == ["Er", "zum", "zum", "25 785", ".", "do", "n't"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.rstrip("\n").encode(),
        lambda text: ("\n\n" + text.replace("\n\n", "\n \n\n")).encode(),
    ],
)
def test_files_as_people_save_them(write, resave):
    text = conllu(ZUM, ZUM[:1])
    clean, saved = load_corpus(write("a.conllu", text)), load_corpus(write("b.CONLLU.gz", gzip.compress(resave(text))))
    assert saved.identity == clean.identity
    assert saved.words.equals(clean.words)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# text = a\n1\ta\ta\n", "line 2: CoNLL-U has 10"),
        (conllu(["1|a", "3|b"]), "line 2: expected word ID 2"),
        (conllu(["1|a", "1|b"]), "blank line"),
        (conllu(["1|a|a|X|_|_|7"]), "line 1: HEAD"),
        (conllu(["1|a|a|X|_|Plural"]), "line 1: FEATS"),
        (conllu(["1-2|ab", "1|a"]), "line 1: the sentence ends"),
        (conllu(["1|a;Entity=(1-person"]), "line 1: Entity= opens 1"),
        (conllu(["1|a;_\textra"]), "line 1: this line has 11 columns"),
        (conllu(["1|a", "2|é"]).encode("latin-1"), "line 2: .*--encoding"),
    ],
)
def test_malformed_files_are_refused_by_name_and_line(write, content, message):
    with pytest.raises(ActstoreError, match=f"bad.conllu.*{message}"):
        load_corpus(write("bad.conllu", content))


def test_nested_entities_and_documents(write):
    first = [
        "# newdoc id = d1",
        "# global.Entity = GRP-etype-other",
        "1|My;Entity=(1-animal-x(2-person-y)",
        "2|cat;Entity=1)",
    ]
    path = write("a.conllu", conllu(first, ["1|It;Entity=(1-animal-z)", "2|sat"], ["# newdoc", "1|Bye"]))
    expected = [("My", "person"), ("My cat", "animal"), ("It", "animal")]
    assert spans_of(load_corpus(path), "ner") == expected
    documents = load_corpus(path, context="document")
    assert documents.texts["text"].tolist() == ["My cat It sat", "Bye"]
    assert spans_of(documents, "ner") == expected
    assert written(documents) == ["My", "cat", "It", "sat", "Bye"]


def test_universal_propositions_columns(write):
    lines = ["1|She;_\t_\tARG0\tARG0", "2|wants;_\twant.01\tV\t_", "3|leaving;_\tleave.01\tARG1\tV"]
    corpus = load_corpus(write("a.conllu", conllu(lines, ["1|Hi;_\t_\t"])))
    assert spans_of(corpus, "srl") == [
        ("wants", "She", "ARG0"),
        ("wants", "leaving", "ARG1"),
        ("leaving", "She", "ARG0"),
    ]


def test_the_sample_reads_as_the_conllu_package_reads_it(sample):
    sentences = reference.parse(SAMPLE.read_text())
    words = [word for sentence in sentences for word in sentence if isinstance(word["id"], int)]
    assert len(sentences) >= 300
    assert "model-labelled" in SAMPLE.read_text()[:500].lower()
    assert sample.texts["text"].tolist() == [sentence.metadata["text"] for sentence in sentences]
    for column in ("form", "lemma", "upos"):
        assert sample.words[column].tolist() == [word[column] for word in words]
    assert sample.words["Number"].tolist() == [(word["feats"] or {}).get("Number", "") for word in words]
