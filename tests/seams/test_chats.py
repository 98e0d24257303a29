"""Every command reads a chat as `apply_chat_template` does, for drawn chats, templates and tokenizers."""

import os
import random

import numpy as np
import pytest
import torch

from actstore.causal import Add, intervene, patch
from actstore.extract import extract_activations
from actstore.probes import fit_probes, load_probe
from actstore.workflows import generate, score
from tests.support.chats import HABITS, STYLES, chat_tokenizer, draw_chat
from tests.support.models import WIDTH, tiny_model

QUICK = {("qwen3", "plain"), ("mistral", "eos"), ("gpt-oss", "space")}
CASES = [
    pytest.param(style, habit, marks=() if (style, habit) in QUICK else pytest.mark.slow)
    for style in STYLES
    for habit in HABITS
]


def rendered(tokenizer, served, is_open):
    has_begun = served["conversation"][-1]["role"] == "assistant"
    ending = {"add_generation_prompt": not has_begun, "continue_final_message": has_begun and is_open}
    return tokenizer.apply_chat_template(**served, **ending, tokenize=False)


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@torch.no_grad()
def preference(model, tokenizer, text, answer, distractor):
    """The log-probability of the whole text with its answer, less that of the whole text with its distractor."""
    sequences = [ids_of(tokenizer, text + ending) for ending in (answer, distractor)]
    start = len(os.path.commonprefix(sequences))  # noqa: RUF071
    logprobs = []
    for ids in sequences:
        table = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        logprobs.append(sum(table[place - 1, ids[place]].item() for place in range(start, len(ids))))
    return logprobs[0] - logprobs[1]


def stored_ids(store, where):
    return store.select(unit="subword", where=where)["token_id"].values.tolist()


@pytest.mark.parametrize(("style", "habit"), CASES)
def test_all_commands_read_the_ids_of_transformers(style, habit, tmp_path):
    draw = random.Random(style + habit)
    tokenizer, model = chat_tokenizer(style, habit), tiny_model("llama", max_position_embeddings=512)
    rows, served = zip(*(draw_chat(draw, ends_with) for ends_with in ["user", "assistant"] * 12), strict=True)
    rows = [row | {"odd": n // 2 % 2} for n, row in enumerate(rows)]
    closed = [ids_of(tokenizer, rendered(tokenizer, chat, is_open=False)) for chat in served]
    opened = [rendered(tokenizer, chat, is_open=True) for chat in served[:4]]

    store = extract_activations(model, rows, tmp_path / "read.zarr", tokenizer=tokenizer, layers=2)
    assert stored_ids(store, None) == [token for ids in closed for token in ids]

    probe = load_probe(fit_probes(store, "odd", control="none", out=tmp_path / "results").path)
    scores = score(probe, rows, model=model, tokenizer=tokenizer)["score"]
    np.testing.assert_allclose(scores, score(probe, store)["score"], atol=1e-3)

    replies = generate(model, rows[:4], tmp_path / "replies.zarr", tokenizer=tokenizer, max_new_tokens=3, layers=2)
    for text, prompt in enumerate(ids_of(tokenizer, string) for string in opened):
        written = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0].tolist()
        assert stored_ids(replies, f"text == {text} and not generated") == prompt
        assert stored_ids(replies, f"text == {text}") == written

    # A begun reply needs a space before its next word. A new one gets a space only from Mistral's template.
    spaces = [" " if chat["conversation"][-1]["role"] == "assistant" or style == "mistral" else "" for chat in served]
    prompts = [row | {"answer": "yes indeed", "distractor": "no"} for row in rows[:4]]

    def mean_preference(strings):
        pairs = zip(strings, spaces, strict=False)
        return np.mean([preference(model, tokenizer, text, f"{gap}yes indeed", f"{gap}no") for text, gap in pairs])

    table = intervene(model, prompts, [Add(np.ones(WIDTH), 1)], controls=0, tokenizer=tokenizer).table("interventions")
    assert table["logit_diff"][0] == pytest.approx(mean_preference(opened), abs=1e-3)

    def n_tokens(letter):
        return [len(ids_of(tokenizer, text)) for text in (f"{letter} ", f" {letter} ")]

    other = next(letter for letter in "IBCDEFGHJK" if n_tokens(letter) == n_tokens("A"))

    def corrupt(messages):
        return [
            {**m, "content": m["content"].replace("A ", f"{other} ")} if m["role"] == "user" else m for m in messages
        ]

    pairs = [row | {"corrupted": corrupt(row["messages"])} for row in prompts]
    corrupted = [rendered(tokenizer, chat | {"conversation": corrupt(chat["conversation"])}, True) for chat in served]
    table = patch(model, pairs, component="attn", layers=1, tokenizer=tokenizer).table("patching")
    assert table["clean"][0] == pytest.approx(mean_preference(opened), abs=1e-3)
    assert table["corrupted"][0] == pytest.approx(mean_preference(corrupted[:4]), abs=1e-3)
