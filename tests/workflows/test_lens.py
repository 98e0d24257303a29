"""`lens`, against plain transformers and scikit-learn."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import transformers
from sklearn.linear_model import Ridge

from actstore import ActstoreError, open_store
from actstore.cli import main
from actstore.compute import onednn
from actstore.extract import add_activations, extract_activations
from actstore.lenses import analysis
from actstore.models.backends import head
from actstore.models.finding.checkpoints import Checkpoint
from actstore.results import open_results
from actstore.workflows import lens
from tests.support.architectures import MODEL_TYPES, TEXTS, build
from tests.support.models import byte_level_tokenizer, tiny_model

MEASURES = ["kl", "agreement", "loss"]
FINAL_NORMS = {"gpt2": "transformer.ln_f", "llama": "model.norm", "gemma2": "model.norm", "granite": "model.norm"}


def saved(model, folder):
    """With a final norm that does something, and logits that are large enough for a soft cap to matter."""
    with torch.no_grad():
        for weight in model.get_submodule(FINAL_NORMS[model.config.model_type]).parameters():
            weight += torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def plain_logits(model, text):
    """A text's ids, and its (layer, token, vocabulary) logits: the model's own, with each layer put before its norm."""
    ids = torch.tensor([byte_level_tokenizer()(text)["input_ids"]])
    norm = model.get_submodule(FINAL_NORMS[model.config.model_type])
    with torch.no_grad():
        own = model(ids, output_hidden_states=True)
        by_layer = []
        for state in own.hidden_states[:-1]:
            with norm.register_forward_pre_hook(lambda *_, state=state: (state,)):
                by_layer.append(model(ids).logits)
    return ids[0], torch.cat([*by_layer, own.logits]).double()


def plain_measures(ids_and_logits):
    """(layer, measure), from each text's ids and logits."""
    logprobs = torch.cat([logits for _, logits in ids_and_logits], 1).log_softmax(2)
    kl = (logprobs[-1].exp() * (logprobs[-1] - logprobs)).sum(2).mean(1)
    agreement = (logprobs.argmax(2) == logprobs[-1].argmax(1)).double().mean(1)
    losses = [-logits.log_softmax(2)[:, torch.arange(len(ids) - 1), ids[1:]] for ids, logits in ids_and_logits]
    return torch.stack([kl, agreement, torch.cat(losses, 1).mean(1)], 1).numpy()


@pytest.mark.parametrize(
    ("make", "final_norm", "uses_onednn"),
    [
        (partial(tiny_model, "gpt2"), False, True),
        (partial(tiny_model, "llama"), True, False),
        (partial(tiny_model, "gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=None), False, True),
    ],
    ids=["gpt2", "llama", "soft-capped"],
)
def test_the_logit_lens_equals_plain_transformers(make, final_norm, uses_onednn, store, tmp_path, monkeypatch):
    model = make()
    monkeypatch.setattr(head, "_LOGITS_IN_CPU_CACHE", 1)  # so that the vocabulary comes in several blocks
    monkeypatch.setenv(onednn.SWITCH, str(int(uses_onednn)))
    extract_activations(saved(model, tmp_path / "m"), TEXTS, store, final_norm=final_norm)
    results = lens(store)
    plain = [plain_logits(model, text) for text in TEXTS]
    np.testing.assert_allclose(results.table("lens")[MEASURES], plain_measures(plain), atol=1e-4)
    assert results.table("lens")["kl"].iloc[-1] == 0

    shown = results.table("lens_tokens").query("text == 2")
    probabilities, likeliest = plain[2][1].softmax(2).flatten(0, 1).max(1)
    np.testing.assert_allclose(shown["probability"], probabilities, atol=1e-4)
    assert shown["likeliest"].tolist() == byte_level_tokenizer().batch_decode(likeliest[:, None])


def test_no_block_is_read_from_the_checkpoint(store, tmp_path, monkeypatch):
    folder = saved(tiny_model("llama"), tmp_path / "m")
    monkeypatch.setattr(Checkpoint, "stamp", "unchanged")
    extract_activations(folder, TEXTS, store)
    expected = lens(store).table("lens")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if ".layers." not in name}
    safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})
    pd.testing.assert_frame_equal(lens(store).table("lens"), expected)


def test_the_ridge_map_is_fitted_on_train_and_measured_on_test(sample, store, tmp_path, monkeypatch):
    model = tiny_model("gpt2")
    texts = pd.DataFrame({"text": sample.texts["text"][:60], "split": ["train"] * 50 + ["test"] * 10})
    opened = extract_activations(saved(model, tmp_path / "m"), texts, store)
    monkeypatch.setattr(analysis, "RidgeProblem", partial(analysis.RidgeProblem, alpha=0.5))
    table = lens(store, layers=1, map="ridge,none").table("lens").set_index("map")

    train = opened.select(layers=[1, 3], unit="subword", where="text < 50").values[0].astype(float)
    ridge = Ridge(alpha=0.5).fit(*train)
    plain, mapped = [], []
    for number in range(50, 60):
        ids, logits = plain_logits(model, texts["text"][number])
        rows = opened.select(layers=1, unit="subword", where=f"text == {number}").values[0, 0]
        with torch.no_grad():
            predicted = model.lm_head(model.transformer.ln_f(torch.tensor(ridge.predict(rows)).float()))
        plain.append((ids, logits))
        mapped.append((ids, torch.stack([predicted.double(), logits[-1]])))
    np.testing.assert_allclose(table.loc["ridge", MEASURES].astype(float), plain_measures(mapped)[0], atol=1e-3)
    np.testing.assert_allclose(table.loc["none", MEASURES].astype(float), plain_measures(plain)[1], atol=1e-3)
    assert table["n_texts"].tolist() == [10, 10]


@pytest.mark.slow
def test_the_command_reports_reuses_and_follows_an_append(store, tmp_path, notices, small_segments):
    model = tiny_model("gpt2")
    folder, out = saved(model, tmp_path / "m"), tmp_path / "results"
    extract_activations(folder, TEXTS[:3], store)
    add_activations(np.ones((3, 2), np.float32), store, name="array", unit="text")
    lens(store, out=out, layers=[1])
    with pytest.raises(SystemExit) as stop:
        main(["lens", str(store), "--out", str(out)])
    assert not stop.value.code
    assert "1 of 4 results are already" in notices.text
    assert "Likeliest tokens of" in (out / "report.html").read_text()
    extract_activations(folder, TEXTS[3:], store, append=True)
    table = lens(store, out=out).table("lens")
    plain = [plain_logits(model, text) for text in TEXTS]
    np.testing.assert_allclose(table[MEASURES], plain_measures(plain), atol=1e-4)
    assert len(open_results(out).table("lens").query("not superseded")) == 4
    later = lens(store, where="text >= 3").table("lens")
    np.testing.assert_allclose(later[MEASURES], plain_measures(plain[3:]), atol=1e-4)


@pytest.mark.slow
def test_weights_that_have_moved_or_are_loaded_must_be_the_stored_ones(store, tmp_path):
    model = tiny_model("llama")
    extract_activations(saved(model, tmp_path / "m"), TEXTS, store, unit="word")
    expected = lens(store).table("lens")[MEASURES]
    moved = shutil.move(tmp_path / "m", tmp_path / "moved")
    loaded = {"weights": model, "tokenizer": byte_level_tokenizer(), "out": tmp_path / "results"}
    for settings in ({"weights": moved}, loaded):
        np.testing.assert_allclose(lens(store, **settings).table("lens")[MEASURES], expected, atol=1e-5)
    with torch.no_grad():
        model.lm_head.weight *= 2  # which no fingerprint covers
    assert not np.allclose(lens(store, **loaded).table("lens")["loss"], expected["loss"])
    with pytest.raises(ActstoreError, match="not the weights of m"):
        lens(store, weights=tiny_model("llama", seed=1))


@pytest.mark.parametrize(
    ("extraction", "settings", "message"),
    [
        ({"layers": 1}, {}, "extract --layers 3"),
        ({"unit": "word", "pool": "mean"}, {}, "single tokens"),
        ({}, {"component": "attn"}, "Unknown component for a lens"),
        ({}, {"map": "tuned"}, "Unknown map"),
        ({}, {"where": "text > 9"}, "No token"),
    ],
)
def test_what_a_lens_cannot_read_is_refused(extraction, settings, message, tiny, store):
    extract_activations(tiny("gpt2"), TEXTS[:2], store, **extraction)
    with pytest.raises(ActstoreError, match=message):
        lens(store, **settings)


def last_layer_outcome(model_type, folder):
    """Whether the lens at the last layer predicts what the model does. None if it is refused, or cannot be built."""
    tokenizer = byte_level_tokenizer()
    try:
        model = build(model_type)
        model.save_pretrained(folder / "m")
        tokenizer.save_pretrained(folder / "m")
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([tokenizer(TEXTS[2])["input_ids"]])).logits[0]
    except Exception:  # transformers itself cannot run it at this size
        return None
    try:
        extract_activations(folder / "m", TEXTS[2:3], folder / "s.zarr", tokenizer=tokenizer)
        last = open_store(folder / "s.zarr").select()["layer"].values[-1]
        shown = lens(folder / "s.zarr", layers=[last], tokenizer=tokenizer).table("lens_tokens")
    except ActstoreError:
        return None
    return np.allclose(shown["probability"], logits.softmax(1).amax(1), rtol=2e-3)


@pytest.mark.slow
def test_every_architecture_is_read_rightly_or_refused(tmp_path):
    outcomes = {name: last_layer_outcome(name, tmp_path / name) for name in MODEL_TYPES}
    assert [name for name, outcome in outcomes.items() if outcome is False] == []
    assert sum(map(bool, outcomes.values())) >= 150


@pytest.mark.slow
def test_the_lens_of_gpt2_itself_equals_plain_transformers(store, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    extract_activations("gpt2", TEXTS, store)
    plain = []
    for text in TEXTS:
        ids = torch.tensor([tokenizer(text)["input_ids"]])
        with torch.no_grad():
            own = model(ids, output_hidden_states=True)
            earlier = model.lm_head(model.transformer.ln_f(torch.cat(own.hidden_states[:-1])))
        plain.append((ids[0], torch.cat([earlier, own.logits]).double()))
    table = lens(store, workers=2).table("lens")
    np.testing.assert_allclose(table[MEASURES], plain_measures(plain), rtol=1e-4, atol=1e-4)
