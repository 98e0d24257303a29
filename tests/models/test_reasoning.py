"""Reasoning and tool calls get their labels, and a template gets its options."""

import json

import pytest

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.extract import extract_activations
from actstore.models.choosing import one_model
from actstore.models.settings import ModelSettings
from actstore.probes import fit_probes, load_probe
from actstore.workflows import score
from tests.support.chats import STYLES, TOOLS, chat_tokenizer
from tests.support.models import tiny_model

ASKED = {"role": "user", "content": "Is it cold?"}
OPENING = STYLES["llama3"].replace("\n\n{% endif %}", "\n\n<think>\n{% endif %}")


def parts_of(row, tokenizer):
    """What the assistant's tokens spell, for each kind of part that has any."""
    from actstore.corpus.load import read_corpus
    from actstore.corpus.settings import FileSettings

    source = one_model(tiny_model("llama"), ModelSettings(), tokenizer)
    tokens = source.align(read_corpus([row], FileSettings(), vocabulary=lambda: source.vocabulary)).tokens
    said = tokens[tokens["role"] == "assistant"].groupby("message_part", observed=True)["token_id"]
    return {kind: tokenizer.decode(ids.tolist()).strip() for kind, ids in said}


CALL = '<tool_call>{"name": "f"}</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>hm"
REPLIES = [
    ("llama3", "<think>hm</think> so", {"reasoning": "<think>hm</think>", "content": "so"}),
    ("llama3", "<think>cut off", {"reasoning": "<think>cut off"}),
    ("llama3", "[THINK]hm[/THINK] so", {"reasoning": "[THINK]hm[/THINK]", "content": "so"}),
    ("llama3", "Use <think> and </think> tags", {"content": "Use <think> and </think> tags"}),
    ("llama3", f"hm</think> so {CALL}", {"reasoning": "hm</think>", "content": "so", "tool_call": CALL}),
    ("llama3", "so\n<tool_call>cut", {"content": "so", "tool_call": "<tool_call>cut"}),
    ("mistral", "so[TOOL_CALLS]f()", {"content": "so", "tool_call": "f()"}),
]


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize(("style", "reply", "parts"), REPLIES)
def test_tags_mark_the_parts_of_a_message(style, reply, parts, as_ids):
    tokenizer = chat_tokenizer(style)
    row = {"messages": [ASKED, {"role": "assistant", "content": reply}]}
    if as_ids:
        row = {"messages": [ASKED], "token_ids": tokenizer(reply)["input_ids"]}
    assert parts_of(row, tokenizer) == parts


@pytest.mark.parametrize(
    ("style", "special", "reply", "parts"),
    [
        (OPENING, (), "cut off", {"reasoning": "cut off"}),
        (OPENING, ("<think>", "</think>"), "hm</think>so", {"reasoning": "hm", "content": "so"}),
        ("qwen3", ("<think>", "</think>"), "<think>hm</think>so<|im_end|>", {"reasoning": "hm", "content": "so"}),
        ("gpt-oss", (), ANALYSIS, {"": "analysis", "reasoning": "hm"}),
        (
            "gpt-oss",
            (),
            f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>so<|return|>",
            {"": "analysisassistantfinal", "reasoning": "hm", "content": "so"},
        ),
        (
            "gpt-oss",
            (),
            "<|channel|>commentary to=functions.f<|message|>{}<|call|>",
            {"": "commentary to=", "tool_call": "functions.f{}"},
        ),
    ],
)
def test_a_reply_is_labelled_by_special_tokens_channels_and_its_prompt(style, special, reply, parts):
    tokenizer = chat_tokenizer(style, special=special)
    assert parts_of({"messages": [ASKED], "token_ids": tokenizer(reply)["input_ids"]}, tokenizer) == parts


@pytest.mark.parametrize(
    ("style", "spelt"),
    [("llama3", 'weather", "arguments": {"city": "Oslo"}}'), ("gpt-oss", 'weathercommentary json{"city": "Oslo"}')],
)
@pytest.mark.parametrize("layout", ["openai", "inspect", "anthropic"])
def test_a_tool_call_is_written_once_and_ends_before_its_result(style, spelt, layout):
    arguments = {"city": "Oslo"}
    fields = {
        "openai": {"tool_calls": [{"function": {"name": "weather", "arguments": json.dumps(arguments)}}]},
        "inspect": {"tool_calls": [{"id": "1", "function": "weather", "arguments": arguments}]},
        "anthropic": {"content": [{"type": "tool_use", "id": "1", "name": "weather", "input": arguments}]},
    }[layout]
    result = {"role": "tool", "content": "cold"}
    if layout == "anthropic":
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "cold"}]}
    row = {"messages": [ASKED, {"role": "assistant", **fields}, result]}
    assert parts_of(row, chat_tokenizer(style)) == {"tool_call": spelt}


def test_a_template_that_needs_the_arguments_as_text_gets_them_so():
    template = "{% for m in messages %}{% for c in m.tool_calls or [] %}{{ 'f ' + c.function.arguments }}{% endfor %}"
    row = {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a":1}'}}]}]}
    assert parts_of(row, chat_tokenizer(template + "{% endfor %}")) == {"tool_call": '{"a":1}'}


def test_a_role_and_tools_that_the_template_skips_are_named(notices):
    template = "{% for m in messages if m.role != 'developer' %}{{ m.content }}{% endfor %}"
    row = {"messages": [{"role": "developer", "content": "Fib."}, ASKED], "tools": TOOLS}
    parts_of(row, chat_tokenizer(template))
    assert "leaves out some messages of the role developer" in notices.text
    assert "leaves out the tools" in notices.text


def test_template_options_belong_to_the_model_through_appends_and_probes(store, tmp_path, notices):
    template = "{% for m in messages %}{{ mood }} {{ m.content }}{% endfor %}"
    model, tokenizer = tiny_model("llama"), chat_tokenizer(template)
    rows = [{"messages": [{"role": "user", "content": f"It is {n}"}], "odd": n % 2} for n in range(40)]

    def extract(rows, **settings):
        return extract_activations(model, rows, store, tokenizer=tokenizer, layers=1, **settings)

    extract(rows[:30], template_options='{ "mood": "calm" }')
    extract(rows[:30], template_options={"mood": "calm"})
    with pytest.raises(ActstoreError, match=r"give --template-options '\{\"mood\": \"calm\"\}'"):
        extract(rows[:30])
    opened = extract([*rows[30:], rows[0] | {"chat_template_kwargs": {"mood": "wild"}}], append=True)
    for text, spelt in {0: "calm It is 0", 35: "calm It is 35", 40: "wild It is 0"}.items():
        assert tokenizer.decode(opened.select(unit="subword", where=f"text == {text}")["token_id"].values) == spelt

    probe = load_probe(fit_probes(opened, "odd", control="none", out=tmp_path / "results").path)
    scores = score(probe, rows, model=model, tokenizer=tokenizer)["score"]
    assert scores.tolist() == pytest.approx(score(probe, opened)["score"][:40].tolist(), abs=1e-3)
    assert "other --template-options" not in notices.text
    other = score(probe, rows, model=model, tokenizer=tokenizer, template_options={"mood": "wild"})["score"]
    assert other[0] == pytest.approx(score(probe, opened)["score"][40], abs=1e-3)
    assert "other --template-options" in notices.text


def test_options_that_cannot_work_are_refused_or_named(notices):
    def align(data, options):
        source = one_model(tiny_model("llama"), ModelSettings(template_options=options), chat_tokenizer("qwen3"))
        return source.align(load_corpus(data))

    for options in ("enable_thinking=false", "[1]"):
        with pytest.raises(ActstoreError, match="must be a JSON object"):
            align([[ASKED]], options)
    with pytest.raises(ActstoreError, match="add_generation_prompt cannot be an option"):
        align([[ASKED]], {"add_generation_prompt": False})
    with pytest.raises(ActstoreError, match="row 0: chat_template_kwargs must be a JSON object"):
        align([{"messages": [ASKED], "chat_template_kwargs": "no"}], None)
    align([[ASKED]], {"enable_thinkin": False})
    assert "has no option enable_thinkin," in notices.text
    align(["A plain text"], {"enable_thinking": False})
    assert "these texts are not chats" in notices.text
