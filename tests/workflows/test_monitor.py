import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from actstore import ActstoreError
from actstore.extract import extract_activations
from actstore.probes import fit_probes, load_probe
from actstore.workflows import Monitor, score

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
