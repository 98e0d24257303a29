"""Architectures that no table lists: their parts are found by tracing."""

import re

import pytest
import torch
import transformers

from actstore import ActstoreError
from actstore.extract import extract_activations
from actstore.points import BASIC_COMPONENTS, COMPONENTS
from tests.support.architectures import LAYERS, MODEL_TYPES, TEXTS, build, by_hooks, outcome, tiny_settings
from tests.support.models import byte_level_tokenizer, relative_error, tiny_model

ALL = ",".join(BASIC_COMPONENTS)
_PLAIN = ("o_proj", "self_attn", r"[0-9]\.mlp")
_NORMED = ("o_proj", "post_attention_layernorm", "post_feedforward_layernorm")
# By the end of a module's name, from each family's source: the output projection, and what attention and the MLP add.
VARIED = {
    "gemma3": _NORMED,  # with a vision tower
    "olmo3": _NORMED,
    "phi3": _PLAIN,
    "gpt_oss": _PLAIN,
    "mixtral": _PLAIN,
    "deepseek_v3": _PLAIN,  # latent attention, and experts after a dense layer
    "cohere": _PLAIN,  # attention beside the MLP
    "granite": _PLAIN,  # each times 0.3
    "modernbert": ("attn.Wo", r"\.attn", r"\.mlp"),
    "falcon": ("self_attention.dense", "self_attention", r"\.mlp"),
    "llama4_text": ("o_proj", "self_attn", r"[0-9]\.feed_forward"),
    "electra": ("attention.output.dense", "attention.output.dense", r"[0-9]\.output.dense"),
}


def extracted(model, store, texts=TEXTS, **settings):
    return extract_activations(model, texts, store, tokenizer=byte_level_tokenizer(), name="m", **settings)


def values_of(store, component, **selection):
    return store.select(component=component, unit="subword", **selection)[0]


@pytest.mark.parametrize("model_type", VARIED)
def test_varied_architectures_give_what_their_own_modules_do(model_type, tmp_path, notices):
    assert outcome(model_type, tmp_path) == (ALL, "")
    assert "Batching changed" not in notices.text
    model, store = (
        build(model_type),
        extracted(tmp_path / "model", tmp_path / "again.zarr", components=BASIC_COMPONENTS),
    )
    for component, ending in zip(BASIC_COMPONENTS[1:], VARIED[model_type], strict=True):
        expected = by_hooks(model, ending, "input" if component == "attn" else "output")
        scale = 0.3 if model_type == "granite" and component != "attn" else 1
        assert relative_error(values_of(store, component), scale * expected) < 1e-3


@pytest.mark.slow
def test_every_architecture_is_right_or_refused(tmp_path):
    verdicts = {name: outcome(name, tmp_path / name, COMPONENTS)[0] for name in MODEL_TYPES}
    assert sum(verdict.startswith(ALL) for verdict in verdicts.values()) >= 100
    assert sum("mlp_hidden" in verdict for verdict in verdicts.values()) >= 120
    assert sum("router" in verdict for verdict in verdicts.values()) >= 20


def test_a_hybrid_has_attn_only_where_it_has_attention(store, notices):
    model = build("qwen3_next")
    opened = extracted(model, store, components=BASIC_COMPONENTS)
    heads = values_of(opened, "attn")
    assert heads["layer"].values.tolist() == [2, 4]
    assert relative_error(heads, by_hooks(model, "self_attn.o_proj", "input")) < 1e-3
    assert relative_error(values_of(opened, "attn_out"), by_hooks(model, "(linear|self)_attn", "output")) < 1e-3
    assert re.search("no attn at layers 1, ?3", notices.text)
    assert re.search("layers 1, ?3, attn_out holds what a convolution or state-space", notices.text)
    assert extracted(model, store, components="attn").select(component="attn").sizes["layer"] == 2
    with pytest.raises(ActstoreError, match="no attn to store"):
        extracted(model, store, components="attn", layers=[1])


def test_layers_with_other_heads_go_under_another_name(store, notices):
    model = build("gemma4_text")
    first = values_of(extracted(model, store, components="attn"), "attn")
    assert "another --name" in notices.text
    others = sorted(set(range(1, LAYERS + 1)) - set(first["layer"].values.tolist()))
    opened = extract_activations(
        model, TEXTS, store, tokenizer=byte_level_tokenizer(), name="wide", components="attn", layers=others
    )
    wide = values_of(opened, "attn", model="wide")
    assert wide.sizes["dim"] != first.sizes["dim"]
    assert relative_error(wide[0], by_hooks(model, rf"\.{others[0] - 1}.self_attn.o_proj", "input")[0]) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "component", "cause"),
    [
        ("mamba", "mlp_out", "no MLP adds"),
        ("mobilebert", "mlp_out", "not its input plus"),  # its attention acts through the MLP's output
        ("xlnet", "resid", "Cannot find the residual stream"),
    ],
)
def test_what_cannot_be_checked_is_refused_by_name(model_type, component, cause, store):
    with pytest.raises(ActstoreError, match=cause) as refusal:
        extracted(build(model_type), store, components=component)
    assert model_type in str(refusal.value)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_values_do_not_depend_on_the_length_of_other_texts(rope, sample, store):
    rope = {**rope, "rope_theta": 1e4}
    if rope["rope_type"] != "dynamic":
        rope["original_max_position_embeddings"] = 64
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**tiny_settings(transformers.LlamaConfig), rope_parameters=rope)
    model, tokenizer = transformers.LlamaModel(config).eval(), byte_level_tokenizer()
    ids = tokenizer(" ".join(sample.texts["text"][:40]))["input_ids"]
    texts = [tokenizer.decode(ids[:length]) for length in (60, 70, 30, 64, 65, 5, 250)]
    opened = extracted(model, store, texts, layers=[2])
    for number, text in enumerate(texts):
        with torch.no_grad():
            alone = model(torch.tensor([tokenizer(text)["input_ids"]]), output_hidden_states=True).hidden_states[2]
        assert relative_error(values_of(opened, "resid", where=f"text == {number}"), alone) < 1e-3


@pytest.mark.parametrize("model_type", ["camembert", "mpnet", "data2vec-text"])
def test_windows_fit_where_positions_start_at_two(model_type, sample, store):
    text = " ".join(sample.texts["text"][:30])
    model, ids = build(model_type), byte_level_tokenizer()(text)["input_ids"]
    opened = extracted(model, store, [text], layers=[1])
    with torch.no_grad():
        first_window = model(torch.tensor([ids[:254]]), output_hidden_states=True).hidden_states[1]
    assert len(ids) > 256
    assert relative_error(values_of(opened, "resid")[:, :100], first_window[:, :100]) < 1e-3


def test_a_second_component_of_a_stored_model_is_checked_too(store):
    model = tiny_model("llama")
    extracted(model, store)
    assert (
        relative_error(
            values_of(extracted(model, store, components="mlp_out"), "mlp_out"), by_hooks(model, r"\.mlp", "output")
        )
        < 1e-4
    )
