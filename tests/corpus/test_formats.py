import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.corpus.formats.columns import decode_tags
from tests.support.data import conllu, spans_of

SPR_HEADER = "Split\tSentence.ID\tPred.Token\tArg.Phrase\tArg.Tokens.Begin\tArg.Tokens.End\tProperty\tResponse\n"
UP_HEADER = "# global.columns = ID UP:PRED UP:ARGHEADS UP:ARGSPANS\n"
TREEBANK = conllu(["# sent_id = s1", "1|Hi"], ["# sent_id = s2", "1|The", "2|cat", "3|sat"])


def test_plain_text_is_one_text_a_line(write):
    corpus = load_corpus(write("a.txt", "\ufeffOne two\r\n\r\n  # three \r\n"))
    assert corpus.texts["text"].tolist() == ["One two", "# three"]
    assert corpus.words["form"].tolist() == ["One", "two", "#", "three"]


@given(st.lists(st.tuples(st.sampled_from(["O", "PER", "LOC"]), st.integers(1, 3)), max_size=8))
def test_every_tagging_scheme_gives_the_same_entities(runs):
    schemes, expected = {"iob1": [], "iob2": [], "bioes": []}, []
    for index, (label, size) in enumerate(runs):
        follows_same = index > 0 and runs[index - 1][0] == label
        prefixes = {"iob1": "IB"[follows_same] + "I" * (size - 1), "iob2": "B" + "I" * (size - 1)}
        prefixes["bioes"] = "S" if size == 1 else "B" + "I" * (size - 2) + "E"
        expected += [(len(schemes["iob1"]), len(schemes["iob1"]) + size - 1, label)] * (label != "O")
        for name, tags in schemes.items():
            tags += ["O" if label == "O" else f"{prefix}-{label}" for prefix in prefixes[name]]
    assert [decode_tags(tags) for tags in schemes.values()] == [expected] * 3


def test_conll_columns(write):
    content = "-DOCSTART- -X- -X- O\nJosé NNP B-NP B-PER\nLuis NNP I-NP I-PER\n\n# SYM O O\n".encode("latin-1")
    with pytest.raises(ActstoreError, match=r"line 2: .*--encoding"):
        load_corpus(write("esp.testa", content))
    corpus = load_corpus(write("esp.testa", content), encoding="latin-1")
    assert corpus.texts["text"].tolist() == ["José Luis", "#"]
    assert corpus.texts["split"].tolist() == ["dev", "dev"]
    assert spans_of(corpus, "ner") == [("José Luis", "PER")]


def test_trees(write):
    trees = "( (S (NP-SBJ=1 (-NONE- *))\n (VP (VB Call) (NP-1 (NN friend-LRB-s-RRB-)))))\n(ROOT (INTJ (UH Hi)))"
    corpus = load_corpus(write("a.txt", trees))
    assert spans_of(corpus, "constituent") == [
        ("Call friend(s)", "S"),
        ("Call friend(s)", "VP"),
        ("friend(s)", "NP"),
        ("Hi", "INTJ"),
    ]


def test_semeval(write):
    corpus = load_corpus(
        write(
            "TRAIN_FILE.TXT",
            '1\t"A "big" <e2>cup</e2> of<e1>tea</e1>."\r\nContent-Container(e1,e2)\r\nComment:\r\n\r\n',
        )
    )
    assert corpus.texts["text"].tolist() == ['A "big" cup oftea.']
    assert spans_of(corpus, "relation") == [("tea", "cup", "Content-Container(e1,e2)")]


@pytest.mark.parametrize(("labels", "expected"), [(["A", ["B"]], ["A", "B"]), ([[], ["b", "a"]], ["[]", '["a", "b"]'])])
def test_edge_probing_lines(write, labels, expected):
    targets = [{"span1": [0, 2], "span2": [2, 3], "label": label} for label in labels]
    corpus = load_corpus(write("a.jsonl", json.dumps({"text": "The cat sat", "targets": targets})))
    assert spans_of(corpus, "edges") == [("The cat", "sat", label) for label in expected]


def test_spr2_holds_at_a_mean_rating_of_four(write):
    ratings = [
        ("volition", 3),
        ("volition", 5),
        ("sentient", 5),
        ("sentient", 2),
        ("awareness", "nan"),
        ("awareness", 4),
    ]
    rows = "".join(f"dev\ten-ud-dev.conllu 2\t2\tthe cat\t0\t1\t{name}\t{rating}\n" for name, rating in ratings)
    corpus = load_corpus([write("en-ud-dev.conllu", TREEBANK), write("roles.tsv", SPR_HEADER + rows)])
    assert spans_of(corpus, "spr") == [("sat", "The cat", '["awareness", "volition"]')]
    with pytest.raises(ActstoreError, match=r"does not line up.*English 1\.2"):
        load_corpus([write("en-ud-dev.conllu", TREEBANK.replace("cat", "dog")), write("roles.tsv", SPR_HEADER + rows)])


def test_stand_off_propositions(write):
    stand_off = write("a.conllup", UP_HEADER + "# sent_id = s2\n1\t_\t_\t_\n2\t_\t_\t_\n3\tsit.01\tA1:2\tA1:1-2\n")
    assert spans_of(load_corpus([stand_off, write("a.conllu", TREEBANK)]), "srl") == [("sat", "The cat", "A1")]
    with pytest.raises(ActstoreError, match=r"no text\. It needs the Universal Dependencies 2\.9"):
        load_corpus(stand_off)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "a N O\nb O\n", "line 2: expected 3 columns"),
        ("a.conll", "a N O\nb N PER\n", "line 2: the last column"),
        ("a.ptb", "(S (NN a))\n(S (NN b)\n", "line 2: .*closing bracket"),
        ("a.ptb", "(S (NN a)))", r"line 1: '\)' stands outside"),
        ("a.ptb", "(S " * 2000, "limit of 1000"),
        ("a.txt", '1\t"<e1>a</e1> b"\nOther\n', "line 1: .*<e2>"),
        ("a.jsonl", '{"text": "a", "targets": [{"span1": [0, 2], "label": "x"}]}', "line 1: .*1 words"),
        ("a.jsonl", '{"text": "a"}\n{"text": }', "line 2: this is not JSON"),
        ("a.jsonl", '{"text": ' + "[" * 100_000 + "}", "line 1: .*nested too deeply"),
        ("a.ods", "PK", "Save it as .xlsx or CSV"),
        ("a.dat", "what", "--format"),
        ("a.txt.gz", "not gzip", "Cannot read"),
        ("a.txt", "\n\n", "no text"),
    ],
    ids=range(13),
)
def test_bad_input(write, name, content, message):
    with pytest.raises(ActstoreError, match=message):
        load_corpus(write(name, content))


def test_splits_come_from_the_argument_the_file_or_its_folder(write):
    names = ["x-TRAIN.txt", "Valid/a.txt", "ned.testb.txt", "contest.txt", "train_test.txt"]
    files = [write(name, f"text {index}") for index, name in enumerate(names)]
    corpus = load_corpus([*files, f"ood={write('test.txt', 'text')}"])
    assert corpus.texts["split"].tolist() == ["train", "dev", "test", "", "", "ood"]


def test_a_folder_stands_for_its_data_files(write):
    for name in ("set/dev/b.txt", "set/dev/a.txt", "set/README.md", "set/LICENSE.txt", "set/.hidden"):
        folder = write(name, name).parent
    assert load_corpus(folder).texts["text"].tolist() == ["set/dev/a.txt", "set/dev/b.txt"]


def test_a_list_is_texts_unless_it_names_files(write):
    assert len(load_corpus(["The cat sat.", "See notes.txt", "and/or more"]).texts) == 3
    for data in (["trian.conllu"], [str(write("a.txt", "a")), "dev.txt"], "The cat sat."):
        with pytest.raises(ActstoreError, match="No file"):
            load_corpus(data)
