"""Neurons, the stream in mid-block, routers and module paths: stored, edited, patched and watched."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from actstore import ActstoreError
from actstore.causal import Ablate, Add, patch
from actstore.extract import estimate_extraction, extract_activations
from actstore.models.anatomy import dissecting
from actstore.models.anatomy.parts import HookPoint, Router
from actstore.probes import fit_probes, load_probe
from actstore.workflows import Monitor, score
from tests.support.architectures import TEXTS, build, by_hooks
from tests.support.models import byte_level_tokenizer, relative_error, tiny_model


def extracted(model, store, name="m", **settings):
    return extract_activations(model, TEXTS, store, tokenizer=byte_level_tokenizer(), name=name, **settings)


def values_of(store, component, model="m"):
    return store.select(model, component, unit="subword")[0]


@pytest.mark.parametrize(
    ("model_type", "mid", "neurons"),
    [
        ("gpt2", "ln_2", "mlp.c_proj"),
        ("granite", "post_attention_layernorm", "down_proj"),  # whose attention is scaled
        ("olmo2", r"\.mlp", "down_proj"),  # which has no norm before its MLP
        ("bert", "intermediate", r"[0-9]\.output.dense"),
    ],
)
def test_neurons_and_the_middle_equal_plain_hooks(model_type, mid, neurons, store):
    model = build(model_type)
    opened = extracted(model, store, components="resid_mid,mlp_hidden")
    assert relative_error(values_of(opened, "resid_mid"), by_hooks(model, mid, "input")) < 1e-4
    assert relative_error(values_of(opened, "mlp_hidden"), by_hooks(model, neurons, "input")) < 1e-4


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text"])
def test_router_gives_the_logits_that_transformers_reports(model_type, store):
    model = build(model_type)
    stored = values_of(extracted(model, store, components="router"), "router")
    ids = torch.tensor([byte_level_tokenizer()(TEXTS[0])["input_ids"]])
    with torch.no_grad():
        expected = torch.stack(model.base_model(ids, output_router_logits=True).router_logits)
    assert relative_error(stored[:, : ids.shape[1]], expected) < 1e-4


def test_dense_layers_have_neurons_and_the_others_a_router(store, notices):
    opened = extracted(build("deepseek_v3"), store, components="mlp_hidden,router")
    assert values_of(opened, "mlp_hidden")["layer"].values.tolist() == [1]
    assert values_of(opened, "router")["layer"].values.tolist() == [2, 3, 4]
    assert "no router at layers 1" in notices.text


def test_a_router_that_steers_nothing_is_refused(store, monkeypatch):
    model = build("mixtral")
    for block in model.model.layers:
        block.decoy = torch.nn.Linear(32, 4)
        block.mlp.register_forward_pre_hook(lambda _, inputs, block=block: block.decoy(inputs[0]).shape and None)
    as_block = dissecting._Call.as_block

    def with_decoy(call):
        call.router = Router(HookPoint(call.entry.module.decoy, "output"), 4)
        return as_block(call)

    monkeypatch.setattr(dissecting._Call, "as_block", with_decoy)
    with pytest.raises(ActstoreError, match="does not change what its experts add"):
        extracted(model, store, components="router")


def test_paths_of_a_saved_gpt2_see_through_its_fused_kernel_and_its_missing_head(tiny, store):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    paths = {"mlp.c_fc": "c_fc", "transformer.h[1].mlp.act": r"h\.1\.mlp\.act", "ln_f": "ln_f", "wte": "wte"}
    opened = extracted(tiny("gpt2"), store, components=list(paths))
    for path, ending in paths.items():
        assert relative_error(values_of(opened, path), by_hooks(model, ending, "output")) < 1e-4
    assert [values_of(opened, path)["layer"].values.tolist() for path in paths] == [[1, 2, 3], [2], [3], [0]]
    logits = values_of(extracted(tiny("gpt2"), store, components="lm_head", layers=1), "lm_head")
    assert relative_error(logits, by_hooks(model, "lm_head", "output")) < 1e-4


def test_a_path_within_a_shared_block_and_one_that_some_blocks_lack(tmp_path):
    albert = build("albert")
    stored = values_of(
        extracted(albert, tmp_path / "a.zarr", components="albert_layers[0].ffn"), "albert_layers[0].ffn"
    )
    assert relative_error(stored, by_hooks(albert, r"\.ffn", "output")) < 1e-4
    hybrid = build("qwen3_next")
    stored = values_of(extracted(hybrid, tmp_path / "b.zarr", components="self_attn.q_norm"), "self_attn.q_norm")
    assert stored["layer"].values.tolist() == [2, 4]
    assert stored.sizes["dim"] == 32  # its four heads side by side


@pytest.mark.parametrize(("component", "width", "n_layers"), [("mlp_hidden", 48, 3), ("layers[1].mlp.up_proj", 48, 1)])
def test_a_dry_run_counts_the_true_width(component, width, n_layers, tiny, store):
    estimate = estimate_extraction(tiny("llama"), TEXTS, store, components=component)
    assert estimate.disk_bytes == estimate.tokens * n_layers * width * 4


@pytest.mark.parametrize(
    ("family", "component", "message"),
    [
        ("gpt2", "router", "no mixture of experts"),
        ("gpt2", "mlp.c_fx", "Did you mean 'mlp.c_fc'"),
        ("gpt2", "hook_resid_mid", "--backend transformer-lens"),
        ("gpt2", "wpe", "not one vector per token"),
        ("gpt2", "h", "never calls h"),
        ("gpt_neox", "resid_mid", "reads what its attention has added"),
    ],
)
def test_what_a_model_lacks_is_refused_before_anything_is_stored(family, component, message, tiny, store):
    with pytest.raises(ActstoreError, match=message):
        extracted(tiny(family), store, components=component)
    assert not (store / "models").exists()


def test_an_edit_in_mid_block_reaches_the_stream_as_well_as_the_mlp(store):
    model = tiny_model("llama")
    vector = np.linspace(-3, 3, 32, dtype=np.float32)
    extracted(model, store, components="attn_out")
    edits = [Add(vector, 2, component="resid_mid")]
    opened = extracted(model, store, "edited", edits=edits, components="resid,attn_out,resid_mid")
    attention = model.model.layers[1].self_attn
    with attention.register_forward_hook(lambda _, __, output: (output[0] + torch.tensor(vector), None)):
        expected = by_hooks(model, r"layers\.[0-9]", "output")
        middle = by_hooks(model, "post_attention_layernorm", "input")
    assert relative_error(values_of(opened, "resid", "edited")[1:], expected) < 1e-4
    assert relative_error(values_of(opened, "resid_mid", "edited"), middle) < 1e-4
    assert relative_error(values_of(opened, "attn_out", "edited")[1], values_of(opened, "attn_out")[1]) < 1e-6


def test_an_edit_of_a_router_changes_the_experts(store):
    model = build("gpt_oss")
    shift = np.array([9, 0, -9, 0], np.float32)
    opened = extracted(model, store, edits=[Add(shift, 2, component="router")], components="resid,router")
    with torch.no_grad():
        model.model.layers[1].mlp.router.bias += torch.tensor(shift)
    assert relative_error(values_of(opened, "resid")[1:], by_hooks(model, r"layers\.[0-9]", "output")) < 1e-4
    assert relative_error(values_of(opened, "router"), by_hooks(model, "router", "output")) < 1e-4


def test_edits_that_do_not_fit_are_refused(tiny, store):
    for edit, message in (
        (Add(np.ones(32), 1, component="mlp_hidden"), "width 32, but the model's have 128"),
        (Ablate(1, "h[1].mlp"), r"no h\[1\].mlp layer 1"),
        (Ablate(3, "lm_head"), "output head"),
    ):
        with pytest.raises(ActstoreError, match=message):
            extracted(tiny("gpt2"), store, edits=[edit])


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_patching_neurons_or_a_path_equals_patching_what_they_become(method):
    pairs = pd.DataFrame({"text": ["a b c d"], "corrupted": ["a e c d"], "answer": [" a"], "distractor": [" e"]})
    components = "resid,mlp_out,mlp_hidden,mlp.down_proj,embed_tokens"
    results = patch(tiny_model("llama"), pairs, tokenizer=byte_level_tokenizer(), component=components, method=method)
    table = results.table("patching")
    effects = {name: rows["effect"].to_numpy() for name, rows in table.groupby("component")}
    assert np.abs(effects["mlp_out"]).max() > 0.01
    np.testing.assert_allclose(effects["mlp_hidden"], effects["mlp_out"], atol=1e-4)
    np.testing.assert_allclose(effects["mlp.down_proj"], effects["mlp_out"], atol=1e-4)
    embeddings = table.query("component == 'resid' and layer == 0")["effect"]
    np.testing.assert_allclose(effects["embed_tokens"], embeddings, atol=1e-4)


def test_routers_are_patched_where_a_model_has_them():
    pairs = pd.DataFrame({"text": ["a b c d"], "corrupted": ["a e c d"], "answer": [" a"], "distractor": [" e"]})
    table = patch(build("deepseek_v3"), pairs, tokenizer=byte_level_tokenizer(), component="router").table("patching")
    assert sorted(set(table["layer"])) == [2, 3, 4]
    assert table["effect"].abs().max() > 1e-3


@pytest.mark.slow
def test_a_probe_of_neurons_scores_new_text_and_watches_a_model(tiny, sample, store, tmp_path):
    opened = extract_activations(tiny("gpt2"), sample, store, components="mlp_hidden", layers=2, limit=60)
    fit_probes(opened, "upos", out=tmp_path / "r", component="mlp_hidden", positive="NOUN", control="none")
    probe = load_probe(tmp_path / "r")
    text = sample.texts["text"][0]
    live = score(probe, [text], unit="subword")["score"]
    np.testing.assert_allclose(live, score(probe, opened, unit="subword", where="text == 0")["score"], atol=1e-3)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    with Monitor(probe, model) as monitor, torch.no_grad():
        model(torch.tensor([byte_level_tokenizer()(text)["input_ids"]]))
    np.testing.assert_allclose(monitor.scores[0], live, atol=1e-3)
