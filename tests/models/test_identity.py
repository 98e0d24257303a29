"""A model is its weights and what it computes with them, whatever class wraps it."""

import hashlib
import json

import numpy as np
import pytest
import transformers
from crc32c import crc32c

from actstore import ActstoreError, open_store
from actstore.extract import extract_activations
from actstore.models.weights.fingerprints import fingerprints
from actstore.probes import fit_probes
from actstore.store import remove_model
from actstore.workflows import score
from tests.support.data import snapshot
from tests.support.models import byte_level_tokenizer, save_tiny, tiny_model, wordpiece_tokenizer

WRAPPERS = {
    "gpt2": ["AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"],
    "bert": ["AutoModel", "AutoModelForMaskedLM"],
    "t5": ["AutoModel", "AutoModelForSeq2SeqLM", "AutoModelForTextEncoding"],
}


@pytest.fixture(scope="module")
def data(sample):
    return sample.keep_texts(np.arange(len(sample.texts)) % 10 == 0)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shift_second_block(model):
    return model.transformer.h[1].mlp.register_forward_hook(lambda _module, _inputs, output: output + 0.5)


@pytest.mark.parametrize("family", WRAPPERS)
def test_one_checkpoint_is_one_model_in_any_wrapper(family, tiny, data, store, notices):
    extract_activations(tiny(family), data, store, name="m")
    for wrapper in WRAPPERS[family]:
        extract_activations(getattr(transformers, wrapper).from_pretrained(tiny(family)), data, store, name="m")
    assert notices.text.count("m is already in") == len(WRAPPERS[family])


@pytest.mark.parametrize("layers", ["1-2", "1-3"], ids=["repeated", "added to"])
def test_another_config_for_the_same_weights_is_refused(layers, data, store, tmp_path):
    folder = save_tiny(tmp_path / "m", "gpt2")
    extract_activations(folder, data, store, layers="1-2")
    before = snapshot(store)
    change_config(folder, activation_function="relu")
    with pytest.raises(ActstoreError, match="other values at resid layer 1"):
        extract_activations(folder, data, store, layers=layers)
    assert snapshot(store) == before


def test_a_change_of_config_that_changes_no_value_is_the_same_model(data, store, tmp_path, notices):
    folder = save_tiny(tmp_path / "m", "gpt2")
    extract_activations(folder, data, store)
    change_config(folder, resid_pdrop=0.5)
    extract_activations(folder, data, store)
    assert "nothing to do" in notices.text


def test_a_hook_on_a_loaded_model_is_noticed(data, store, tmp_path):
    model, settings = tiny_model("gpt2"), {"name": "m", "tokenizer": byte_level_tokenizer()}
    results = fit_probes(extract_activations(model, data, store, **settings), "upos", layers=3)
    with shift_second_block(model):
        with pytest.raises(ActstoreError, match="other values at resid layer 2"):
            extract_activations(model, data, store, **settings)
        with pytest.raises(ActstoreError, match="different model from the one that was probed"):
            score(results.path, ["A cat"], model=model, tokenizer=settings["tokenizer"])
        hooked = extract_activations(model, ["A cat sat."], tmp_path / "hooked.zarr", **settings)
    with pytest.raises(ActstoreError, match="other values at resid layer 2"):
        fit_probes(store, "upos", calibrate=hooked, positive="NOUN")
    assert len(score(results.path, ["A cat"], model=model, tokenizer=settings["tokenizer"])) == 2


def test_another_tokenizer_is_refused(tiny, data, store):
    results = fit_probes(extract_activations(tiny("gpt2"), data, store), "upos", layers=1)
    with pytest.raises(ActstoreError, match="other tokens"):
        extract_activations(tiny("gpt2"), data, store, tokenizer=wordpiece_tokenizer())
    with pytest.raises(ActstoreError, match="another tokenizer"):
        score(results.path, ["A cat"], tokenizer=wordpiece_tokenizer())


def test_a_removal_that_was_cut_short_can_be_finished(tiny, data, store):
    extract_activations(tiny("gpt2"), data, store)
    for path in (store / "models/gpt2/plan.json", *(store / "models/gpt2/records").iterdir()):
        path.unlink()
    (store / "models/gpt2/records").rmdir()
    remove_model(store, "gpt2")
    assert (open_store(store).models, (store / "models/gpt2").exists()) == ([], False)


def test_the_fingerprints_of_the_first_release_are_known():
    def released(module):
        sums = {name: crc32c(weight.detach().numpy().tobytes()) for name, weight in module.named_parameters()}
        return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()[:32]

    with_head, with_pooler = tiny_model("llama"), tiny_model("bert")
    assert {released(with_head), released(with_head.model)} <= set(fingerprints(with_head))
    assert released(with_pooler) in fingerprints(with_pooler)
