from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from actstore import ActstoreError
from actstore.causal import Add, intervene
from actstore.extract import extract_activations
from actstore.probes import fit_probes, load_probe
from actstore.workflows import Monitor, score
from tests.support.models import tiny_config

PROMPTS = ["The cat", "She walked to the old station and", "Why"]
ENDS = list(range(1, 700, 9))


@pytest.fixture(scope="module")
def probes(tiny, sample, tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("monitor"), sample.texts["text"][:80]
    table = pd.DataFrame({"text": texts, "the": texts.str.contains(" the ")})
    store = extract_activations(tiny("llama"), table, folder / "s.zarr", components="resid,attn", final_norm=True)
    settings = {"out": folder, "max_steps": 5, "control": "none"}
    fit_probes(store, "the", "ridge,mix,attention", layers=3, unit="subword", **settings)
    fit_probes(store, "the", "logistic", component="attn", heads="1,2", layers=2, **settings)
    return [load_probe(folder, probe=name) for name in ("ridge", "mix", "attention", "logistic")]


@pytest.fixture
def model(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny("llama"))


@pytest.fixture
def inputs(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"), padding_side="left", pad_token="</s>")
    return {**tokenizer(PROMPTS, padding=True, return_tensors="pt"), "max_new_tokens": 9, "pad_token_id": 1}


def state(model):
    return [(set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]


@pytest.mark.parametrize("use_cache", [True, False])
def test_live_scores_equal_stored_ones_with_padding_and_early_ends(use_cache, probes, model, inputs, tiny, store):
    before, chunks = state(model), []
    expected = model.generate(**inputs, eos_token_id=ENDS)
    with Monitor(probes, model, on_token=chunks.append) as monitor:
        sequences = model.generate(**inputs, eos_token_id=ENDS, use_cache=use_cache)
    assert (sequences.tolist(), state(model)) == (expected.tolist(), before)
    np.testing.assert_array_equal(np.concatenate(chunks, axis=2), monitor.scores)
    generated = np.isin(sequences[:, -9:], ENDS)
    is_token = np.hstack([inputs["attention_mask"].bool(), generated.cumsum(1) - generated == 0])[:, :-1]
    assert not is_token[:, -1].all()
    np.testing.assert_array_equal(~np.isnan(monitor.scores[0]), is_token)
    rows = [{"token_ids": ids[:-1][keep].tolist()} for ids, keep in zip(sequences.numpy(), is_token, strict=True)]
    opened = extract_activations(tiny("llama"), rows, store, components="resid,attn", final_norm=True)
    for probe, live in zip(probes, monitor.scores, strict=True):
        stored = score(probe, opened, unit="subword", where="special or not special")["score"]
        np.testing.assert_allclose(live[is_token], stored, atol=1e-3)


def test_the_callback_stops_rows_or_everything(probes, model, inputs):
    length, calls = inputs["input_ids"].shape[1], []

    def stop_second_row(scores):
        calls.append(scores.shape)
        return np.array([False, len(calls) == 3, False])

    with Monitor(probes[0], model, stop_second_row) as monitor:
        sequences = model.generate(**inputs, min_new_tokens=9)
    assert calls == [(3, length), *[(3, 1)] * 8]
    assert (sequences[:, length:] != 1).sum(1).tolist() == [9, 3, 9]
    assert (~np.isnan(monitor.scores[:, length:])).sum(1).tolist() == [8, 3, 8]
    with Monitor(probes[0], model, lambda _: True) as monitor:
        assert model.generate(**inputs).shape[1] == length + 1
        model(torch.tensor([[5, 6]]))
    assert monitor.scores.shape == (1, 2)


def test_nothing_is_left_behind_after_an_error_and_other_weights_are_refused(probes, model, inputs, tiny):
    before = state(model)
    with pytest.raises(ZeroDivisionError), Monitor(probes[0], model, lambda _: 1 / 0):
        model.generate(**inputs)
    with pytest.raises(ActstoreError, match="no beams"), Monitor(probes[0], model):
        model.generate(**inputs, num_beams=2)
    assert state(model) == before
    with pytest.raises(ActstoreError, match="is a different model"):
        Monitor(probes[0], AutoModelForCausalLM.from_pretrained(tiny("llama", 1)))


def test_tokens_in_a_reused_cache_keep_their_columns(probes, model):
    first = model.generate(torch.tensor([[0, 70, 71]]), max_new_tokens=3, return_dict_in_generate=True)
    ids, n_cached = torch.cat([first.sequences, torch.tensor([[80, 81]])], dim=1), first.sequences.shape[1] - 1
    cache = first.past_key_values
    with Monitor(probes[0], model) as monitor:
        written = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=3)
        generating = monitor.scores
        model(written[:, -1:], past_key_values=cache)
        by_hand = monitor.scores
        model(written)
    expected = np.where(np.arange(written.shape[1]) < n_cached, np.nan, monitor.scores)
    np.testing.assert_allclose(generating, expected[:, :-1], atol=1e-4)
    np.testing.assert_allclose(by_hand, [[*[np.nan] * (written.shape[1] - 1), expected[0, -1]]], atol=1e-4)


def test_a_model_of_another_type_is_refused_for_its_type(probes, model):
    model = model.to(torch.bfloat16)
    for use in (
        lambda: Monitor(probes[0], model),
        lambda: score(probes[0], PROMPTS, model=model),
        lambda: intervene(model, PROMPTS, [Add(probes[0])], final_norm=True),
    ):
        with pytest.raises(ActstoreError, match=r"computes in bfloat16\. Load it in float32"):
            use()


def test_a_model_of_very_few_tokens_is_watched(store, tmp_path):
    inner = Tokenizer(WordLevel({word: id for id, word in enumerate("?abc")}, unk_token="?"))
    inner.pre_tokenizer = WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="?")
    config = tiny_config("gpt2")
    config.vocab_size = 4
    toy = AutoModelForCausalLM.from_config(config).eval()
    table = pd.DataFrame({"text": map(" ".join, product("abc", repeat=3)), "label": np.arange(27) % 2})
    fit_probes(extract_activations(toy, table, store, tokenizer=tokenizer, layers=1), "label", out=tmp_path / "r")
    probe = load_probe(tmp_path / "r")
    with Monitor(probe, toy, tokenizer=tokenizer) as monitor:
        states = toy(torch.tensor([[1, 2, 3]]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(monitor.scores, probe.apply(states[1].detach()), atol=1e-4)
