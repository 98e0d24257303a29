"""Replies under edits, from `intervene` and from a user's own `generate`, against plain hooks without a cache."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from actstore import ActstoreError
from actstore.causal import Ablate, Add, Clamp, Together, editing, intervene
from actstore.cli import main
from actstore.extract import extract_activations
from actstore.probes import fit_probes, load_probe, open_results
from actstore.workflows import Monitor, generate
from tests.support.models import WIDTH, byte_level_tokenizer, tiny_model

VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
PROMPTS = ["She walked to the old station and", "Why", "A dog barked at"]
CHOSEN = {
    None: lambda place, n: place >= 0,
    "last": lambda place, n: place == n - 1,
    "generated": lambda place, n: place >= n,
    "last or generated": lambda place, n: place >= n - 1,
    "position == 1 or position > 8": lambda place, n: (place == 1) | (place > 8),
}


def blocks_of(model):
    return model.transformer.h if model.config.model_type == "gpt2" else model.model.layers


@torch.no_grad()
def steered_logits(model, ids, n_prompt, vector, where, layer=1):
    is_chosen = CHOSEN[where](torch.arange(len(ids)), n_prompt)
    with blocks_of(model)[layer - 1].register_forward_hook(lambda *call: call[2] + is_chosen[:, None] * vector):
        return model(torch.tensor([ids])).logits[0]


def steered_reply(model, prompt, vector, where, count=5, layer=1):
    ids = list(prompt)
    while len(ids) < len(prompt) + count and ids[-1] != model.config.eos_token_id:
        ids.append(int(steered_logits(model, ids, len(prompt), vector, where, layer)[-1].argmax()))
    return ids[len(prompt) :]


def padded(tokenizer, texts=PROMPTS):
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(texts, padding=True, padding_side="left", return_tensors="pt", return_token_type_ids=False)


def n_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize(("family", "where"), [("gpt2", "last or generated"), *(("llama", where) for where in CHOSEN)])
def test_editing_steers_generate_with_padding_and_with_or_without_the_cache(family, where):
    model, tokenizer = tiny_model(family), byte_level_tokenizer()
    inputs = padded(tokenizer)
    expected = [steered_reply(model, tokenizer(text)["input_ids"], 2 * VECTOR, where) for text in PROMPTS]
    plain, hooks_before = model.generate(**inputs, max_new_tokens=5), n_hooks(model)
    with editing(model, [Add(VECTOR, 1, 2, where=where)]):
        for options in ({}, {"use_cache": False}, {"cache_implementation": "static"}):
            written = model.generate(**inputs, max_new_tokens=5, **options)
            assert written[:, -5:].tolist() == expected != plain[:, -5:].tolist()
    assert (n_hooks(model), "generate" in vars(model)) == (hooks_before, False)
    assert torch.equal(model.generate(**inputs, max_new_tokens=5), plain)


@torch.no_grad()
def test_editing_holds_in_plain_calls_of_the_model_its_base_and_a_decoding_loop():
    model, ids = tiny_model("llama"), list(range(20, 29))
    expected = steered_logits(model, ids, 7, VECTOR, "last or generated")
    with editing(model, Add(VECTOR, 1, where="last or generated")):
        right_padded = model(torch.tensor([[*ids[:7], 1]]), torch.tensor([[1] * 7 + [0]])).logits[0, :7]
        from_base = model.lm_head(model.model(torch.tensor([ids[:7]])).last_hidden_state)[0]
        cache = model(torch.tensor([ids[:7]])).past_key_values
        steps = [model(torch.tensor([[token]]), past_key_values=cache).logits[0] for token in ids[7:]]
        with pytest.raises(ActstoreError, match="within `editing`"):
            extract_activations(model, PROMPTS, "memory://unused.zarr", tokenizer=byte_level_tokenizer())
    for found in (right_padded, from_base):
        np.testing.assert_allclose(found, expected[:7], atol=1e-4)
    np.testing.assert_allclose(torch.cat(steps), expected[7:], atol=1e-4)
    with pytest.raises(ActstoreError, match="cannot name role"), editing(model, Add(VECTOR, 1, where="role == 'a'")):
        pass


def test_a_monitor_beside_editing_sees_the_edited_values_in_either_order(tiny, tiny_store, tmp_path):
    probe = load_probe(fit_probes(tiny_store, "Number", model="gpt2", layers=2, control="none", out=tmp_path).path)
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2")), torch.tensor([[40, 41, 42]])
    with torch.no_grad():
        expected = probe.apply((model(ids, output_hidden_states=True).hidden_states[2] + VECTOR).numpy())
    with editing(model, Add(VECTOR, 2)), Monitor(probe, model) as inner:
        model.generate(ids, max_new_tokens=1)
    with Monitor(probe, model) as outer, editing(model, Add(VECTOR, 2)):
        model(ids)
    for monitor in (inner, outer):
        np.testing.assert_allclose(monitor.scores, expected, atol=1e-3)


def test_a_sweep_writes_the_replies_and_losses_of_plain_hooks(tmp_path):
    model, tokenizer, where = tiny_model("llama"), byte_level_tokenizer(), "last or generated"
    edits = [Add(VECTOR, 1, strength, where=where) for strength in (-2, 3)]
    settings = {"generate": 5, "tokenizer": tokenizer, "out": tmp_path}
    intervene(model, PROMPTS, [Add(-VECTOR, 1, strength, where=where) for strength in (-2, 3)], **settings)
    table = intervene(model, PROMPTS, edits, **settings).table("replies")
    assert table.groupby(["strength", "control"]).size().tolist() == [3] * 5
    for row in table.query("control == ''").itertuples():
        prompt = tokenizer(PROMPTS[row.text])["input_ids"]
        reply = steered_reply(model, prompt, row.strength * VECTOR, where)
        logits = steered_logits(model, prompt + reply, 0, 0, None)[len(prompt) - 1 : -1]
        assert row.reply == tokenizer.decode(reply).replace("\0", "\ufffd").rstrip("\ufffd")
        assert row.loss == pytest.approx(
            torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).item(), abs=1e-3
        )
    assert table.query("control != ''")["reply"].isin(table.query("control == ''")["reply"]).mean() < 0.5
    pd.testing.assert_frame_equal(intervene(model, PROMPTS, edits, **settings).table("replies"), table)
    everything = open_results(tmp_path).table("replies")
    assert (everything["run"].nunique(), everything["superseded"].any()) == (2, False)


def test_sampled_replies_have_the_seeds_of_generate_and_answers_are_measured_too(store):
    model, tokenizer = tiny_model("llama"), byte_level_tokenizer()
    rows = [{"text": text, "answer": " a", "distractor": " the"} for text in PROMPTS]
    edit = Together([Ablate(heads=["0.1", "1.2"]), Clamp(VECTOR, 2, 1, 1, where="generated")], name="both")
    results = intervene(
        model, rows, [edit, Add(VECTOR, 1, 0)], generate=6, temperature=1, tokenizer=tokenizer, controls=1
    )
    replies = results.table("replies").query("control == ''").groupby("edit")["reply"].agg(list)
    stored = generate(
        model, PROMPTS, store, tokenizer=tokenizer, max_new_tokens=6, temperature=1, edits=[edit], name="a"
    )
    assert replies["none"] == replies["add"] != replies["both"] == stored.texts["reply"].tolist()
    assert results.table("interventions")["logit_diff"].notna().all()


def test_the_command_steers_with_a_file_and_shows_the_replies_side_by_side(tiny, tmp_path, write, capsys):
    Add(VECTOR, 2, 2, name="calm").save(tmp_path / "calm.gguf")
    data = write("prompts.txt", "Say <b>hi</b>\n=1+1\n")
    flags = ["--model", str(tiny("llama")), "--data", str(data), "--out", str(tmp_path / "out"), "--generate", "4"]
    with pytest.raises(SystemExit) as stop:
        main(["intervene", "--vector", str(tmp_path / "calm.gguf"), "--strengths=-1,2", "--where", "generated", *flags])
    assert not stop.value.code
    table = open_results(tmp_path / "out").table("replies")
    model, tokenizer = tiny_model("llama"), byte_level_tokenizer(adds_bos=True)
    reply = steered_reply(model, tokenizer("=1+1")["input_ids"], 4 * VECTOR, "generated", 4, layer=2)
    row = table.query("strength == 2 and control == '' and text == 1").iloc[0]
    assert (row["prompt"], row["reply"]) == ("=1+1", tokenizer.decode(reply).rstrip("\ufffd"))
    assert "first reply" in capsys.readouterr().out
    page = (tmp_path / "out/report.html").read_text()
    assert "<th>plain</th><th>edited</th><th>random control</th>" in page
    assert "Say &lt;b&gt;hi" in page


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_reply_under_joint_edits_as_under_plain_hooks(name, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    width, head_width = model.config.hidden_size, 64
    vector, direction = torch.randn(2, width, generator=torch.Generator().manual_seed(0))
    unit = direction / direction.norm()
    heads = {10: [6, 8], 11: [0]}
    edit = Together([Ablate(heads=heads), Clamp(direction, 4, 5, 9), Add(vector, 6, 2, where="last or generated")])
    replies = intervene(name, PROMPTS, [edit], generate=6, controls=0, out=tmp_path).table("replies")
    with editing(model, [edit]):
        inputs = padded(tokenizer)
        written = [model.generate(**inputs, max_new_tokens=6, use_cache=cached)[:, -6:] for cached in (True, False)]

    blocks = blocks_of(model)
    blocks[3].register_forward_hook(
        lambda *call: call[2] + ((call[2] @ unit).clamp(5, 9) - call[2] @ unit)[..., None] * unit
    )
    for layer, numbers in heads.items():
        is_kept = ~torch.isin(torch.arange(width) // head_width, torch.tensor(numbers))
        projection = blocks[layer - 1].attn.c_proj if "gpt2" in name else blocks[layer - 1].self_attn.o_proj
        projection.register_forward_pre_hook(lambda _, x, is_kept=is_kept: x[0] * is_kept)
    prompts = tokenizer(PROMPTS)["input_ids"]
    expected = [steered_reply(model, ids, 2 * vector, "last or generated", 6, layer=6) for ids in prompts]
    assert written[0].tolist() == written[1].tolist() == expected
    assert replies.query("edit != 'none'")["reply"].tolist() == tokenizer.batch_decode(expected)
