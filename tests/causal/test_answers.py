"""Where an answer is read, and as which tokens."""

import numpy as np
import pytest
import torch

from actstore import ActstoreError
from actstore.causal import Add, intervene, patch, preview_prompts
from actstore.cli import main
from actstore.models.text.continuations import with_spaces
from tests.seams.test_chats import preference
from tests.support.chats import chat_tokenizer
from tests.support.models import WIDTH, tiny_model

ASKED = {"role": "user", "content": "Is it red?"}


def logit_diffs(rows, tokenizer, edits=None, **settings):
    edits = edits or [Add(np.ones(WIDTH), 1)]
    results = intervene(tiny_model("llama"), rows, edits, controls=0, tokenizer=tokenizer, **settings)
    return results.table("interventions")["logit_diff"].tolist()


@pytest.mark.parametrize(
    ("text", "answers", "spaced"),
    [
        ("It costs", ["$5", "-3"], [" $5", " -3"]),
        ("2 + 2 =", ["4", ".5"], [" 4", " .5"]),
        ("Is it red?", ["Yes", "."], [" Yes", "."]),
        ("It is Ann", ["'s", ","], ["'s", ","]),
        ('He said "no"', ["twice"], [" twice"]),
        ("The key", ["s", " is"], ["s", " is"]),
        *[(text, ["Yes"], [" Yes"]) for text in ("Answer:", "Hi", "Ответ", "a ->")],
        *[(text, ["Yes"], ["Yes"]) for text in ("So <answer>", "So **", 'So {"answer":"', "So x=")],
        *[(text, ["A"], ["A"]) for text in ("I choose (", 'He said "', "It is ", "Q: a\n", "It costs $", "A well-")],
        *[(text, ["4"], ["4"]) for text in ("2+2=", "Q: 首都是", "Q: 好。")],
    ],
)
def test_a_space_goes_only_between_words(text, answers, spaced):
    assert with_spaces(text, answers) == spaced


def test_each_row_gets_its_own_space_unless_that_is_turned_off(notices):
    tokenizer, model = chat_tokenizer(None, "eos"), tiny_model("llama")
    rows = [{"text": "2 less 5 is", "answer": "-3", "distractor": "3"}]
    rows.append({"text": "It costs $", "answer": "9", "distractor": "7"})
    second = preference(model, tokenizer, "<s> It costs $", "9", "7")
    for space, exact in ((" ", False), ("", True)):
        first = preference(model, tokenizer, "<s> 2 less 5 is", f"{space}-3", f"{space}3")
        assert logit_diffs(rows, tokenizer, exact_answers=exact)[0] == pytest.approx((first + second) / 2, abs=1e-3)
    assert notices.text.count("A space is put before the answers of 1 of 2 texts") == 1


def test_an_answer_that_merges_with_its_text_is_read_from_the_token_before(notices):
    tokenizer, model = chat_tokenizer(None, "space"), tiny_model("llama")
    assert tokenizer.tokenize("It is th")[-1] != tokenizer.tokenize("It is the")[-1] == "▁the"
    found = logit_diffs([{"text": "It is th", "answer": "e", "distractor": "zz"}], tokenizer, exact_answers=True)[0]
    assert found == pytest.approx(preference(model, tokenizer, "<s> It is th", "e", "zz"), abs=1e-3)
    assert "joins the end of 1 texts" in notices.text


def test_a_filter_sees_the_tokens_of_an_answer_as_those_of_a_reply():
    tokenizer, model = chat_tokenizer("llama3"), tiny_model("llama")
    vector = np.random.default_rng(0).normal(size=WIDTH).astype(np.float32)
    text = tokenizer.apply_chat_template([ASKED], add_generation_prompt=True, tokenize=False)
    length = len(tokenizer(text)["input_ids"])
    starts = {"position >= 0": 0, "last or generated": length - 1, "generated": length, "role == 'assistant'": length}
    edits = [Add(vector, 1, where=where, name=where) for where in starts]
    found = logit_diffs([{"messages": [ASKED], "answer": "zebras do", "distractor": "quux"}], tokenizer, edits)
    for start, value in zip(starts.values(), found[1:], strict=True):

        def steer(_module, _inputs, output, start=start):
            return output + (torch.arange(output.shape[1]) >= start)[:, None] * torch.tensor(vector)

        with model.model.layers[0].register_forward_hook(steer):
            assert value == pytest.approx(preference(model, tokenizer, text, "zebras do", "quux"), abs=1e-3)


def test_a_masked_model_is_patched_at_the_texts_own_positions(headed):
    row = {"text": "the [MASK] ran far", "corrupted": "the [MASK] was far", "answer": "cat", "distractor": "old dog"}
    table = patch(headed("bert"), [row], layers=0).table("patching")
    assert table.loc[table["effect"].abs() > 1e-3, "token"].tolist() == ["ran / was"]
    assert table["effect"].sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("style", "options", "warning"),
    [
        ("gpt-oss", None, "replies start with '<|channel|>final<|message|>'"),
        ("qwen3", None, "replies start with '<think>"),
        ("qwen3", {"enable_thinking": False}, None),
        (
            "{% for m in messages %}{{ m.content }}{% endfor %}{{ '<think>' if add_generation_prompt }}",
            None,
            "reasoning",
        ),
    ],
)
def test_an_answer_that_is_read_before_a_replys_content_gets_a_warning(style, options, warning, notices):
    rows = [{"messages": [ASKED], "answer": "yes"}]
    preview_prompts(tiny_model("llama"), rows, tokenizer=chat_tokenizer(style), template_options=options)
    assert warning in notices.text if warning else "Warning" not in notices.text


def test_an_empty_begun_reply_keeps_the_templates_line_breaks():
    rows = [{"messages": [ASKED, {"role": "assistant", "content": ""}], "answer": "yes"}]
    assert r"assistant<|/header|>\n\n'" in preview_prompts(
        tiny_model("llama"), rows, tokenizer=chat_tokenizer("llama3")
    )


def test_a_corrupted_text_is_read_as_its_clean_one_is(headed, write):
    path = write("facts.csv", 'text,corrupted,subject,answer\n" {} was in"," {} was the ",It, a\n')
    found = patch(headed("gpt2"), path, layers=0).table("patching")
    plain = patch(headed("gpt2"), [{"text": "It was in", "corrupted": "It was the", "answer": " a"}], layers=0)
    assert found["corrupted"].tolist() == pytest.approx(plain.table("patching")["corrupted"].tolist())
    with pytest.raises(ActstoreError, match="must be a whole chat"):
        patch(headed("gpt2"), [{"messages": [ASKED], "corrupted": "Is it blue?", "answer": "a"}])


def test_a_chat_that_ends_with_a_tool_call_has_no_place_for_an_answer():
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    with pytest.raises(ActstoreError, match="ends with a tool call"):
        logit_diffs([{"messages": [ASKED, calling], "answer": "yes"}], chat_tokenizer("llama3"))


def test_a_dry_run_shows_the_text_and_the_place_of_its_answers(tmp_path, write, capsys):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    chat_tokenizer("gemma").save_pretrained(tmp_path / "model")
    chat = '[{"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "It is"}]'
    path = write("pairs.jsonl", f'{{"messages": {chat}, "corrupted": {chat}, "answer": "the", "distractor": "a"}}')
    shown = {}
    for command, flag in (("patch", "--out"), ("extract", "--store"), ("generate", "--store")):
        with pytest.raises(SystemExit) as stop:
            main([command, "--model", f"{tmp_path}/model", "--data", str(path), flag, f"{tmp_path}/out", "--dry-run"])
        assert not stop.value.code
        shown[command] = capsys.readouterr().out
    begun = r"'<s><start_of_turn>user\nIs it?<end_of_turn>\n<start_of_turn>model\nIt is"
    assert f"{begun}'" in shown["patch"]
    assert f"{begun}'" in shown["generate"]
    assert rf"{begun}<end_of_turn>\n'" in shown["extract"]
    assert "The answer is read after the last of those, ' is', as the tokens ['Ġthe']" in shown["patch"]
    assert not (tmp_path / "out").exists()
