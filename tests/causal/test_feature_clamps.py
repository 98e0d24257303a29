"""`Clamp` on an autoencoder's feature, against a plain hook that decodes the clamped features and adds the error."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from actstore import ActstoreError, editing, encode, extract_activations, fit_probes, intervene, load_probe, open_store
from actstore.causal import Add, Clamp, load_edit
from actstore.corpus import SAMPLE
from tests.workflows.test_encode import sae_lens_sae, sparsify_coder, sparsify_features

TEXT = "The keys near the house"


def clamped_by_hand(model, ids, features_of, decode, feature, bounds):
    def hook(_module, _inputs, values):
        features = features_of(values[0])
        error = values[0] - decode(features)
        features[:, feature] = features[:, feature].clamp(*bounds)
        return (decode(features) + error)[None]

    with model.transformer.h[1].register_forward_hook(hook), torch.no_grad():
        return model(ids).logits


@pytest.fixture
def model_and_ids(tiny):
    ids = AutoTokenizer.from_pretrained(tiny("gpt2"))(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(tiny("gpt2")), ids


@pytest.mark.parametrize("library", ["sae-lens", "sparsify"])
def test_a_clamped_feature_equals_a_plain_hook(library, model_and_ids, tiny, tmp_path, store):
    model, ids = model_and_ids
    folder = tmp_path / "h.1"
    if library == "sae-lens":
        sae = sae_lens_sae(rescale_acts_by_decoder_norm=True)
        sae.save_model(folder)
        features_of, decode = sae.encode, sae.decode
    else:
        sae = sparsify_coder()
        sae.save_to_disk(folder)
        features_of, decode = (lambda rows: sparsify_features(sae, rows)), (lambda features: features @ sae.W_dec)
    with torch.no_grad():
        plain = model(ids).logits
        rows = extract_activations(tiny("gpt2"), [TEXT], store).select(layers=2, unit="subword").values[0, 0]
        feature = int(features_of(torch.tensor(rows)).sum(dim=0).argmax())

    for low, high in ((None, 0.0), (3.0, 3.0)):
        expected = clamped_by_hand(model, ids, features_of, decode, feature, (low, high))
        assert not torch.allclose(expected, plain, atol=1e-3)
        Clamp(folder, low=low, high=high, feature=feature).save(tmp_path / "clamp.safetensors")
        for edit in (Clamp(sae, 2, low, high, feature=feature), load_edit(tmp_path / "clamp.safetensors")):
            with editing(model, [edit]), torch.no_grad():
                assert torch.allclose(model(ids).logits, expected, atol=1e-4)

    prompts = pd.DataFrame({"text": [TEXT], "answer": " a", "distractor": " the"})
    effects = intervene(tiny("gpt2"), prompts, [edit], controls=2).table("interventions")
    answer, distractor = AutoTokenizer.from_pretrained(tiny("gpt2"))(" a the").input_ids
    edited = effects.query("edit != 'none' and control == ''")["logit_diff"].item()
    assert edited == pytest.approx(float(expected[0, -1, answer] - expected[0, -1, distractor]), abs=1e-4)
    control = edit.control(np.random.default_rng(0), edit.width)
    assert np.linalg.norm(control.arrays["write"]) == pytest.approx(np.linalg.norm(edit.arrays["write"]), rel=1e-5)


def test_what_cannot_be_clamped_or_saved_is_refused(tmp_path):
    with pytest.raises(ActstoreError, match="no feature 96"):
        Clamp(sae_lens_sae(), high=0, feature=96)
    with pytest.raises(ActstoreError, match="one feature"):
        Clamp(sae_lens_sae(), high=0, feature=[1, 2])
    with pytest.raises(ActstoreError, match="which `feature`"):
        Clamp(sae_lens_sae(), 1, high=0)
    with pytest.raises(ActstoreError, match="rescales its inputs"):
        Clamp(sae_lens_sae(normalize_activations="layer_norm"), high=0, feature=1)
    with pytest.raises(ActstoreError, match="decodes to where it reads"):
        Clamp(sparsify_coder(transcode=True), 1, high=0, feature=1)
    with pytest.raises(ActstoreError, match="give Clamp the folder"):
        Clamp(sae_lens_sae(), high=0, feature=1).save(tmp_path / "clamp.safetensors")

    sae_lens_sae().save_model(tmp_path / "sae")
    Clamp(tmp_path / "sae", high=0, feature=1).save(tmp_path / "clamp.safetensors")
    sae_lens_sae("JumpReLUSAE").save_model(tmp_path / "sae")
    with pytest.raises(ActstoreError, match="no longer the autoencoder"):
        load_edit(tmp_path / "clamp.safetensors")


def test_a_probe_of_features_has_no_direction_in_the_model(tiny, store, tmp_path):
    extract_activations(tiny("gpt2"), SAMPLE, store, layers=2, limit=60)
    encode(store, sae_lens_sae(), name="sae")
    fit_probes(open_store(store), "Number", model="sae", out=tmp_path / "out")
    with pytest.raises(ActstoreError, match="no direction in the model"):
        Add(load_probe(tmp_path / "out"))
