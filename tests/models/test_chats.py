import json
import re

import numpy as np
import pandas as pd
import pytest
import transformers

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.extract import extract_activations
from actstore.models.text.tokenising import tokenise
from tests.support.models import Plain, byte_level_tokenizer, relative_error, tiny_model

TEMPLATES = {
    "headers": "<s>{% for m in messages %}{{ m.role }}\n{{ m.content | trim }}</s>{% endfor %}",
    "inline": "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
    "dated": "Today is {{ strftime_now('%Y') }}. beta\n"
    "{% for m in messages %}{{ m.content.split('</think>')[-1] }}\n{% endfor %}",
    "none": None,
}


def chat(*contents):
    return [{"role": ["user", "assistant"][turn % 2], "content": content} for turn, content in enumerate(contents)]


def said(store, model, where):
    return byte_level_tokenizer().decode(store.select(model, unit="subword", where=where)["token_id"].values).strip()


def test_models_with_different_templates_share_a_store(store):
    chats = [chat(" alpha assistant ", "beta", "user", "gamma delta")]
    for name, template in TEMPLATES.items():
        tokenizer = byte_level_tokenizer(adds_bos=True, chat_template=template)
        opened = extract_activations(tiny_model("llama"), chats, store, tokenizer=tokenizer, name=name, bos=True)
        assert said(opened, name, "role == 'assistant' and turn == 1") == "beta"
        assert said(opened, name, "turn == 0") == "alpha assistant"
        assert said(opened, name, "last_turn") == "gamma delta"
        assert said(opened, name, "lower == 'user'") == "user"
        tokens = opened.select(name, unit="subword")
        assert np.flatnonzero(tokens["token_id"] == 0).tolist() == [0]
        assert tokens["special"].values.tolist() == np.isin(tokens["token_id"], [0, 1]).tolist()
    assert opened.select(unit="text", where="role == 'assistant'", pool="mean").shape == (4, 4, 1, 32)


def test_a_template_that_drops_part_of_a_message(store):
    tokenizer = byte_level_tokenizer(chat_template=TEMPLATES["dated"])
    opened = extract_activations(
        tiny_model("llama"), [chat("a", "<think> beta </think> beta")], store, tokenizer=tokenizer
    )
    assert said(opened, None, "role == 'assistant'") == "beta"
    assert np.isnan(opened.select(layers=0).values[0, 0, :, 0]).tolist() == [False, True, True, True, False]


def test_the_assistant_mean_is_that_of_plain_transformers(tiny, store):
    tokenizer = byte_level_tokenizer(chat_template=TEMPLATES["headers"])
    settings = {"unit": "text", "pool": "mean", "where": "role == 'assistant'", "final_norm": True}
    opened = extract_activations(tiny("gpt2"), [chat("alpha", "beta gamma")], store, tokenizer=tokenizer, **settings)
    rendered = "<s>user\nalpha</s>assistant\nbeta gamma</s>"
    expected = Plain(tiny("gpt2")).pooled(rendered, rendered.index("beta"), len(rendered) - 4, "mean")
    assert relative_error(opened.select()[0, :, 0], expected) < 1e-4


def test_a_stock_template():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = tokenise(load_corpus([chat("alpha", "beta")]), tokenizer, "natural", tokenizer.bos_token_id).tokens
    assert tokens["token_id"].tolist() == tokenizer.apply_chat_template(chat("alpha", "beta"))["input_ids"]
    assert tokenizer.decode(tokens["token_id"][tokens["role"] == "assistant"].tolist()) == "beta"
    assert tokenizer.decode(tokens["token_id"][tokens["special"]].tolist()) == "<|im_start|><|im_end|>" * 3


def test_a_chat_that_the_template_refuses(store):
    tokenizer = byte_level_tokenizer(chat_template="{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ActstoreError, match="refuses chat 0: Roles must alternate"):
        extract_activations(tiny_model("llama"), [chat("a")], store, tokenizer=tokenizer)


WHOLE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}{{ m.role }} {{ m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>"
    "{% endfor %}</s>{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"city": {"type": "string"}}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
WITH_TOOLS = [
    {"role": "user", "name": "ann", "content": "Is it cold?"},
    {"role": "assistant", "content": None, "reasoning_content": "I should look", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "content": "minus four"},
    {"role": "assistant", "content": "It is."},
]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_every_field_reaches_the_template_and_can_be_selected(ending, tmp_path, store):
    table = pd.DataFrame({"messages": [WITH_TOOLS, chat("a", "b")], "tools": [TOOLS, None]})
    path, tokenizer = tmp_path / f"chats.{ending}", byte_level_tokenizer(chat_template=WHOLE)
    {
        "jsonl": lambda: table.to_json(path, orient="records", lines=True),
        "parquet": lambda: table.to_parquet(path),
        "csv": lambda: table.map(json.dumps).to_csv(path, index=False),
    }[ending]()
    opened = extract_activations(tiny_model("llama"), path, store, tokenizer=tokenizer)
    messages = [{**message, "content": message["content"] or ""} for message in WITH_TOOLS]
    ids = opened.select(unit="subword", where="text == 0")["token_id"].values.tolist()
    assert ids == tokenizer.apply_chat_template(messages, tools=TOOLS)["input_ids"]
    assert said(opened, None, "message_part == 'reasoning'") == "I should look"
    assert re.fullmatch('weather {"city": "Oslo"?}?', said(opened, None, "message_part == 'tool_call'"))
    assert said(opened, None, "role == 'tool'") == "minus four"
    assert said(opened, None, "text == 0 and role == 'assistant' and message_part == 'content'") == "It is."
    assert np.isfinite(opened.select(unit="text", where="message_part == 'reasoning'", pool="mean")[0, :, 0]).all()


def test_chats_that_differ_only_in_a_further_field_do_not_share_a_store(store):
    def extract(name, **row):
        tokenizer = byte_level_tokenizer(chat_template=WHOLE)
        extract_activations(
            tiny_model("llama"), [{"messages": chat("a", "b"), **row}], store, tokenizer=tokenizer, name=name
        )

    extract("first", tools=TOOLS)
    extract("second", tools=TOOLS)
    for other in (
        {},
        {"tools": TOOLS * 2},
        {"tools": TOOLS, "messages": [{**m, "name": "bo"} for m in chat("a", "b")]},
    ):
        with pytest.raises(ActstoreError, match="other tools, or other fields"):
            extract("third", **other)


def test_reasoning_within_the_content_can_be_selected_too(store):
    tokenizer = byte_level_tokenizer(chat_template=TEMPLATES["headers"])
    chats = [chat("a", "<think> beta </think> gamma")]
    opened = extract_activations(tiny_model("llama"), chats, store, tokenizer=tokenizer)
    assert said(opened, None, "message_part == 'reasoning'") == "<think> beta </think>"
    assert said(opened, None, "role == 'assistant' and message_part == 'content'") == "gamma"


def test_a_template_that_leaves_out_reasoning_is_named(store, notices):
    tokenizer = byte_level_tokenizer(chat_template=TEMPLATES["headers"])
    extract_activations(tiny_model("llama"), [WITH_TOOLS], store, tokenizer=tokenizer)
    assert "leaves out the reasoning" in notices.text
    assert "leaves out the tool call" in notices.text


@pytest.mark.parametrize(
    "template",
    [TEMPLATES["headers"], "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}</s>{% endfor %}"],
    ids=["takes strings", "takes parts"],
)
def test_content_in_parts_reads_as_its_text_does(template):
    tokenizer, parts = (
        byte_level_tokenizer(chat_template=template),
        [{"type": "text", "text": t} for t in ("a ", "cat")],
    )
    in_parts, whole = (tokenise(load_corpus([chat(c, "dog")]), tokenizer, "natural", None) for c in (parts, "a cat"))
    assert "a cat" in tokenizer.decode(whole.tokens["token_id"].tolist())
    pd.testing.assert_frame_equal(in_parts.tokens, whole.tokens)


def test_images_are_refused():
    with pytest.raises(ActstoreError, match="Images"):
        load_corpus([chat([{"type": "text", "text": "a"}, {"type": "image", "url": "cat.png"}])])
