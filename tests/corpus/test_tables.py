import json

import datasets
import pandas as pd
import pytest

from actstore import ActstoreError
from actstore.corpus import load_corpus
from tests.support.data import spans_of

CLEAN = 'statement,label,size\n"Paris, France",yes,1.5\nOslo,no,2\n'
RECORDS = [{"statement": "Paris, France", "label": "yes", "size": 1.5}, {"statement": "Oslo", "label": "no", "size": 2}]
AWKWARD = ["null", "NA", "nan", "None", '"', "#", "_", "=1+1", "<b>"]


def content(corpus):
    return corpus.texts.drop(columns="split").to_dict("list")


EXPECTED = {"text": ["Paris, France", "Oslo"], "label": ["yes", "no"], "size": [1.5, 2.0]}


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.csv", CLEAN),
        ("a.csv", "statement;label;size\nParis, France;yes;1,5\nOslo;no;2\n"),
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", "\n" + CLEAN.replace("\nOslo", "\n,,\n\nOslo") + ",,\n"),
        ("a.csv", "Cities, as of 2024\nStatement\n\n" + CLEAN),
        ("a.csv", "sep=,\n" + CLEAN.replace("statement,label,size", " STATEMENT , Label,Size")),
        ("a.csv", CLEAN.replace("\n", ",,\n")),
        ("a.csv", 'statement, label, size\n"Paris, France", yes, 1.5\nOslo, no, 2'),
        ("a.tsv", "statement\tlabel\tsize\nParis, France\tyes\t1.5\nOslo\tno\t2\n"),
        ("a.txt", 'statement\tlabel\tsize\n"Paris, France"\tyes\t1.5\nOslo\tno\t2\n'),
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("a.parquet", pd.DataFrame(RECORDS).to_parquet()),
    ],
    ids=range(13),
)
def test_a_table_reads_the_same_however_it_was_saved(write, name, saved):
    assert content(load_corpus(write(name, saved))) == EXPECTED


def test_tables_in_memory():
    dataset = datasets.Dataset.from_list(RECORDS)
    for data in (pd.DataFrame(RECORDS, index=[7, 7]), dataset, RECORDS, pd.DataFrame(RECORDS).to_dict("list")):
        assert content(load_corpus(data)) == EXPECTED
    by_split = load_corpus(datasets.DatasetDict(train=dataset.select([1]), validation=dataset.select([0])))
    assert by_split.texts[["text", "split"]].values.tolist() == [["Oslo", "train"], ["Paris, France", "dev"]]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_words_that_look_like_missing_values_or_markup_stay_text(write, separator):
    table = pd.DataFrame({"text": AWKWARD, "label": AWKWARD})
    assert content(load_corpus(write("a.csv", table.to_csv(index=False, sep=separator)))) == table.to_dict("list")


def test_unquoted_tsv_keeps_its_quotation_marks(write):
    corpus = load_corpus(write("a.tsv", 'text\tlabel\n"Stop\ta\nhe said"\tb\n'))
    assert content(corpus) == {"text": ['"Stop', 'he said"'], "label": ["a", "b"]}


def test_codes_and_thousands_stay_text(write, notices):
    corpus = load_corpus(write("a.csv", "text;code;count;flag;Layer\na;007;1,200;TRUE;1\nb;7;3;false;2\n"))
    assert content(corpus) == {
        "text": ["a", "b"],
        "code": ["007", "7"],
        "count": ["1,200", "3"],
        "flag": [True, False],
        "col_layer": [1, 2],
    }
    assert "count is kept as text, since '1,200'" in notices.text


def test_target_words_share_their_text_and_label_their_word(write):
    rows = "Sentence,Target Index,Tense,Split\nI ran home,1,past,train\nI run,1,now,test\nI ran home,2,none,test\n"
    corpus = load_corpus(write("a.csv", rows))
    assert corpus.texts["text"].tolist() == ["I ran home", "I run"]
    assert corpus.words["tense"].tolist() == ["", "past", "none", "", "now"]
    assert corpus.spans["target_words"]["split"].tolist() == ["train", "test", "test"]


def test_character_spans():
    corpus = load_corpus(
        pd.DataFrame({"text": [" in New York"] * 2, "start": [4, 1], "end": [12, 3], "label": ["a", "b"]})
    )
    assert len(corpus.texts) == 1
    assert spans_of(corpus, "target_spans") == [("New York", "a"), ("in", "b")]


def test_chats_in_either_spelling(write):
    messages = [{"role": "user", "content": "alpha"}, {"role": "assistant", "content": "beta"}]
    shared = [{"from": "human", "value": "alpha"}, {"from": "gpt", "value": "beta"}]
    as_csv = write("a.csv", pd.DataFrame({"messages": [json.dumps(messages)]}).to_csv(index=False))
    corpora = [load_corpus(data) for data in ([messages], [{"conversations": shared}], as_csv)]
    assert len({corpus.identity for corpus in corpora}) == 1
    assert corpora[0].spans["turns"]["role"].tolist() == ["user", "assistant"]
    assert load_corpus(["alpha\n\nbeta"]).identity != corpora[0].identity


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("body,label\na,b\n", "'body', 'label'.*--text-column"),
        ("sentence,prompt\na,b\n", "sentence and prompt"),
        ("text,label\na, b,c\n", "line 2: the header has 2 columns, but this row has 3"),
        ("text,label\na,b\nc\n", "line 3: the header has 2"),
        ('text,label\na,b\n"c,d\ne,f\n', "line 3: a quoted cell"),
        ("text,label\n,b\n", "line 2: the text is empty"),
        ("text,Label,label\na,b,c\n", "line 1: .*both be named label"),
        ("text,target index\na b,2\n", "line 2: target_index is 2, but the text has 2 words"),
        ("text,target index\na b,x\n", "line 2: target_index must be a whole number"),
        ("text,target index,word form\nI ran home,2,ran\n", "line 2: the target is 'home'.*from 0"),
        ("text,start,end,span\nI ran home,2,4,ran\n", "line 2: the target is 'ra'.*leave out the end"),
        ("text,start,end\nabc,2,9\n", "line 2: 2 to 9 is no span"),
        ("messages\nhello\n", "line 2: a chat must be"),
    ],
)
def test_bad_tables(write, saved, message):
    with pytest.raises(ActstoreError, match=f"bad.csv.*{message}"):
        load_corpus(write("bad.csv", saved))


def test_a_footer_and_labels_that_differ_only_in_case_draw_warnings(write, notices):
    load_corpus(write("a.csv", "text,mood\na,Good\nb,good\nTotal,\n"))
    assert "line 4: 'Total' is read as a text" in notices.text
    assert "'Good' and 'good'" in notices.text
