"""Chats that are spread over columns, nested fields, and tables with a word on each row."""

import json
import re
import shlex

import pandas as pd
import pytest

from actstore import ActstoreError, open_store
from actstore.causal import preview_prompts
from actstore.corpus import load_corpus
from actstore.extract import extract_activations
from actstore.store import annotate
from actstore.store.corpus.root import read_manifest
from actstore.store.io.files import Files
from tests.support.models import byte_level_tokenizer, tiny_model
from tests.support.reference import DOCS

DOCUMENTED = re.findall(r"^\| [^|]+ \| `(\{.*\})` \| ?`?([^|`]*)`? \| (.*) \|$", (DOCS / "data.md").read_text(), re.M)
ASKED = [{"role": "user", "content": "Hi there"}]


def messages_of(corpus):
    said = []
    for turn in corpus.spans["turns"].to_dict("records"):
        speaker = f"{turn['role']}'s {turn['part']}" if turn.get("part") else turn["role"]
        said.append(f"{speaker}: {corpus.texts['text'][turn['text']][turn['start'] : turn['end']]}")
    return "; ".join(said)


def saved(rows, ending, write):
    table, path = pd.DataFrame(rows), write(f"rows.{ending}", "")
    if ending == "csv":
        table.map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell)).to_csv(path, index=False)
    elif ending == "parquet":
        table.to_parquet(path)
    else:
        table.to_json(path, orient="records", lines=True)
    return path


def test_the_manual_lists_the_layouts():
    assert len(DOCUMENTED) == 11


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("row", "flags", "messages"), DOCUMENTED)
def test_each_layout_in_the_manual_is_read_as_it_says(row, flags, messages, ending, write):
    words = shlex.split(flags)
    settings = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert messages_of(load_corpus(saved([json.loads(row)], ending, write), **settings)) == messages


def test_alpaca_rows_with_and_without_an_input_and_a_history():
    rows = [{"instruction": "Add", "input": "1 2", "output": "3", "history": [["Hi", "Yes?"]], "system": "Count."}]
    rows.append({"instruction": "Sing", "context": "a song", "output": "La"})
    said = (
        "system: Count.; user: Hi; assistant: Yes?; user: Add\n\n1 2; assistant: 3; user: Sing\n\na song; assistant: La"
    )
    assert messages_of(load_corpus(rows)) == said


def test_a_preference_that_has_its_own_prompt_does_not_get_it_twice():
    row = {"prompt": "Hi there", "chosen": [*ASKED, {"role": "assistant", "content": "Yes?"}]}
    row["rejected"] = [{"role": "assistant", "content": "No."}]
    said = "user: Hi there; assistant: Yes?; user: Hi there; assistant: No."
    assert messages_of(load_corpus([row], text_column="chosen,rejected")) == said


@pytest.mark.parametrize(
    ("row", "settings", "unread"),
    [
        ({"prompt": "Once upon", "completion": " a time"}, {}, ["completion"]),
        ({"text": "Hi there", "system": "Be brief."}, {}, ["system"]),
        ({"text": "Hi there", "system": "gpt-4", "response": "yes"}, {}, []),
        ({"messages": [{"role": "system", "content": "Fib."}, *ASKED], "system": "Be brief."}, {}, ["system"]),
        ({"messages": [{"role": "system", "content": "Be brief."}, *ASKED], "system": "Be brief."}, {}, []),
        ({"prompt": ASKED, "chosen": "Oh yes", "rejected": "Oh no"}, {}, ["chosen", "rejected"]),
        ({"prompt": "Hi there", "chosen": "Oh yes"}, {"text_column": "chosen"}, ["prompt"]),
        ({"question": "Hi there", "chosen": "Oh yes"}, {"text_column": "chosen"}, ["question"]),
        ({"messages": ASKED, "chosen": "Oh yes"}, {"text_column": "chosen"}, []),
        ({"prompt": ASKED, "completion": "Oh yes"}, {"text_column": "prompt"}, []),
        ({"text": "Hi there", "input_ids": [4, 5]}, {}, ["input_ids"]),
    ],
)
def test_a_column_that_the_model_will_not_read_is_named(row, settings, unread, notices):
    load_corpus([row], **settings)
    assert re.findall(r"does not read the column (\w+)", notices.text) == unread


def test_a_model_that_continues_a_prompt_is_not_given_its_completion(notices):
    rows = [{"prompt": ASKED, "completion": "Oh yes", "answer": "A"}]
    shown = preview_prompts(tiny_model("llama"), rows, tokenizer=byte_level_tokenizer())
    assert r"'User: Hi there\n\nAssistant:'" in shown
    assert "['Ġ', 'A']" in shown
    assert "does not read the column completion" in notices.text


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_nested_fields_become_columns(ending, write):
    facts = [("Ann", "Oslo", "a"), ("Bo", "Rome", "b")]
    rows = [{"Fact": {"prompt": "{} lives in", "who": who, "is": [{"str": at}]}, "id": n} for who, at, n in facts]
    columns = "text=fact.prompt,subject=Fact.who,city=fact.is.0.str,code=id"
    texts = load_corpus(saved(rows, ending, write), columns=columns).texts
    assert texts.drop(columns="split").to_dict("list") == {
        "text": ["Ann lives in", "Bo lives in"],
        "subject": ["Ann", "Bo"],
        "city": ["Oslo", "Rome"],
        "code": ["a", "b"],
    }


def test_a_nested_chat_brings_its_tools_and_options():
    body = {"messages": ASKED, "tools": [{"name": "f"}], "chat_template_kwargs": {"enable_thinking": False}}
    turn = load_corpus([{"body": body}], text_column="body.messages").spans["turns"].iloc[0]
    assert (turn["tools"], turn["template_options"]) == ('[{"name": "f"}]', '{"enable_thinking": false}')


def test_errors_list_the_nested_fields():
    rows = [{"body": {"messages": ASKED}}]
    with pytest.raises(ActstoreError, match=r"a nested field: body\.messages"):
        load_corpus(rows)
    with pytest.raises(ActstoreError, match=r"no field 'body\.message'. It has: body, body\.messages"):
        load_corpus(rows, text_column="body.message")
    with pytest.raises(ActstoreError, match="Write each name once"):
        load_corpus(rows, columns="text")


def test_input_ids_are_read_without_their_padding(store):
    rows = [{"input_ids": [1, 1, 40, 41], "attention_mask": [0, 0, 1, 1], "labels": [-100, -100, 40, 41], "odd": 1}]
    rows.append({"input_ids": [0, 50, 51, 52], "attention_mask": [1, 1, 1, 1], "labels": [0, 50, 51, 52], "odd": 0})
    opened = extract_activations(tiny_model("llama"), rows, store, tokenizer=byte_level_tokenizer(), layers=0)
    assert opened.select(unit="subword")["token_id"].values.tolist() == [40, 41, 0, 50, 51, 52]
    assert opened.texts["odd"].tolist() == [1, 0]
    assert "labels" not in opened.texts


WORD_ROWS = (
    "item\tzone\tword\trt\n2\t1\tIt\t5\n1\t2\tcat,\t2.5\n1\t1\tThe\t1\n2\t2\tran.\t6\n1\t3\ttoo\t3\n1\t3\ttoo\t4\n"
)


@pytest.mark.parametrize("ending", ["tsv", "tok", "jsonl"])
@pytest.mark.usefixtures("small_segments")
def test_rows_of_words_become_texts_whose_words_they_label(ending, write, store, monkeypatch):
    monkeypatch.setattr("actstore.corpus.datafile.PORTION_CHARACTERS", 60)
    path = write(f"times.{ending}", WORD_ROWS)
    if ending == "jsonl":
        pd.read_csv(path, sep="\t").to_json(path, orient="records", lines=True)
    corpus = load_corpus(path)
    assert corpus.texts["text"].tolist() == ["It ran.", "The cat, too"]
    assert corpus.words["rt"].tolist()[:4] == [5, 6, 1, 2.5]
    targets = corpus.spans["target_words"]
    assert targets.loc[(targets["text"] == 1) & (targets["start"] == 9), "rt"].tolist() == [3, 4]


def test_rows_of_words_that_do_not_make_one_text_are_refused_or_named(write, notices):
    with pytest.raises(ActstoreError, match="line 8: 'two' and 'too' have the same zone"):
        load_corpus(write("clash.tsv", WORD_ROWS + "1\t3\ttwo\t4\n"))
    with pytest.raises(ActstoreError, match="--columns text_id=NAME"):
        load_corpus([{"word": "a", "story": 1, "sent_id": 1}])
    with pytest.raises(ActstoreError, match="the same split"):
        load_corpus([{"word": split, "item": 1, "split": split} for split in ("train", "test")])
    load_corpus(write("gap.tsv", WORD_ROWS + "1\t5\tlate\t4\n"))
    assert "zone skips a number in 1 places" in notices.text
    splits = load_corpus([{"word": word, "item": item, "split": split} for item, split, word in ("1ax", "1ay", "2bx")])
    assert splits.texts["split"].tolist() == ["a", "b"]


def test_readers_rows_are_annotated_by_reader_and_never_replaced_by_an_append(store):
    def rows(*readers):
        words = list(enumerate(["The", "cat", "ran"]))
        return [
            {"item": 1, "zone": n, "word": word, "reader": who, "rt": ord(who) + n}
            for who in readers
            for n, word in words
        ]

    def extract(data, **settings):
        return extract_activations(
            tiny_model("llama"), data, store, tokenizer=byte_level_tokenizer(), layers=0, **settings
        )

    extract(rows("a", "b"))
    with pytest.raises(ActstoreError, match="an append adds only texts"):
        extract(rows("c"), append=True)
    annotate(store, [row | {"native": row["reader"] == "a"} for row in rows("c", "b", "a")])
    annotate(
        store, [{"item": 1, "zone": row["zone"], "word": row["word"], "third": row["zone"] == 2} for row in rows("a")]
    )
    targets = read_manifest(Files(store)).read(Files(store).read_table).spans["target_words"].astype(str)
    assert targets.query("native == 'True'")["reader"].tolist() == ["a"] * 3
    assert sorted(targets.query("third == 'True'")["reader"]) == ["a", "b", "c"]
    with pytest.raises(ActstoreError, match="every word has several rows"):
        load_corpus(pd.DataFrame(rows("a", "b")).drop(columns="zone"))


def test_chats_with_the_same_words_are_annotated_by_their_roles_and_options(store):
    def chat(*roles, **row):
        return {"messages": [{"role": role, "content": text} for role, text in zip(roles, "ab", strict=True)], **row}

    rows = [chat("system", "user"), chat("user", "assistant"), chat("system", "user", chat_template_kwargs={"x": 1})]
    extract_activations(tiny_model("llama"), rows, store, tokenizer=byte_level_tokenizer(), layers=0)
    annotate(store, [row | {"number": n} for n, row in enumerate(rows)][::-1])
    assert open_store(store).texts["number"].tolist() == [0, 1, 2]


def test_a_tools_whole_numbers_stay_whole_in_parquet(write):
    def calling(**arguments):
        return {
            "messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
        }

    corpus = load_corpus(saved([calling(a=1), calling(b="x")], "parquet", write))
    assert corpus.texts["text"].str.strip().tolist() == ['f {"a": 1}', 'f {"b": "x"}']
