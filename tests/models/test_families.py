import numpy as np
import pytest
import torch

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.extract import extract_activations
from actstore.models.weights import loading
from actstore.points import BASIC_COMPONENTS
from tests.support.models import (
    CONFIGS,
    LAYERS,
    Plain,
    byte_level_tokenizer,
    relative_error,
    tiny_model,
)

REAL = {
    "openai-community/gpt2": 1e-4,
    "google-bert/bert-base-uncased": 1e-4,
    "EleutherAI/pythia-70m": 1e-3,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 1e-4,
    "google-t5/t5-small": 1e-4,
}
MORE_REAL = [
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
    "FacebookAI/roberta-base",
    "distilbert/distilbert-base-uncased",
]


def worst_errors(name, texts, store):
    opened, plain = extract_activations(name, texts, store, components=BASIC_COMPONENTS, final_norm=True), Plain(name)
    expected = [plain.components(text) for text in texts]
    return {
        component: relative_error(
            opened.select(component=component, unit="subword")[0], np.concatenate([e[component] for e in expected], 1)
        )
        for component in BASIC_COMPONENTS
    }


@pytest.fixture
def texts(sample):
    return [*sample.texts["text"][:8], "Hi", " ".join(sample.texts["text"][8:10])]


@pytest.mark.parametrize("family", CONFIGS)
def test_tiny_models_give_what_transformers_gives_text_by_text(family, tiny, texts, store, notices):
    assert max(worst_errors(tiny(family), texts, store).values()) < 1e-4
    assert "Batching changed" not in notices.text


@pytest.mark.parametrize("name", [*REAL, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_REAL)])
def test_real_models_give_what_transformers_gives_text_by_text(name, texts, store):
    errors = worst_errors(name, texts, store)
    assert errors["resid"] < REAL.get(name, 1e-4)
    assert max(errors.values()) < 10 * REAL.get(name, 1e-4)


@pytest.mark.parametrize("family", ["olmo2", "gemma2", "gpt_neox", "t5"])
def test_contributions_add_up_to_the_residual_stream(family, tiny, texts, store):
    opened = extract_activations(tiny(family), texts, store, components="resid,attn_out,mlp_out")
    resid, attention, mlp = (
        opened.select(component=component, unit="subword").values[0] for component in ("resid", "attn_out", "mlp_out")
    )
    assert relative_error(resid[:-1] + attention + mlp, resid[1:]) < 1e-5


def test_pieces_that_do_not_rebuild_a_block_are_refused(texts, store):
    model = tiny_model("llama")
    model.model.layers[1].register_forward_hook(lambda _module, _inputs, output: output * 1.01)
    with pytest.raises(ActstoreError, match="do not add up to its residual stream at layer 2"):
        extract_activations(model, texts, store, tokenizer=byte_level_tokenizer(), components="attn_out")
    assert not store.exists()


def test_heads_that_do_not_project_to_what_attention_adds_are_refused(texts, store):
    model = tiny_model("llama")
    # Tracing takes a clamp for a guard against overflow, so only the numbers can show this one.
    model.model.layers[0].self_attn.register_forward_hook(lambda _m, _i, output: (output[0].clamp(max=0), None))
    with pytest.raises(ActstoreError, match=r"Projecting attn .* at layer 1"):
        extract_activations(model, texts, store, tokenizer=byte_level_tokenizer(), components="attn")


def test_packing_is_given_up_where_it_changes_values(tiny, texts, store, monkeypatch, notices):
    monkeypatch.setattr(loading, "first_position_in", lambda _: 0)  # RoBERTa's start at 2
    assert max(worst_errors(tiny("roberta"), texts[:-1], store).values()) < 1e-4
    assert "sorted by length" in notices.text


def test_the_last_layer_is_raw_unless_the_final_norm_is_asked_for(tiny, store):
    plain, text = Plain(tiny("llama")), "The cat sat."
    normed = plain.hidden_states(plain.tokenizer(text)["input_ids"])[-1]
    raw = extract_activations(tiny("llama"), [text], store).select(layers=LAYERS, unit="subword").values[0, 0]
    assert relative_error(raw, normed) > 0.1
    assert relative_error(plain.model.norm(torch.tensor(raw)).detach(), normed) < 1e-5


def test_heads_of_grouped_query_attention_project_to_its_output(tiny, sample, store):
    opened = extract_activations(
        tiny("qwen3"), load_corpus(sample, limit=5), store, components="attn,attn_out", layers=[2]
    )
    heads = opened.select(component="attn")
    assert heads["head"].values.tolist() == np.repeat(range(4), 12).tolist()
    weight = Plain(tiny("qwen3")).model.layers[1].self_attn.o_proj.weight.detach().numpy()
    assert relative_error(heads.values @ weight.T, opened.select(component="attn_out")) < 1e-5
    by_head = heads.values.reshape(1, 1, -1, 4, 12)
    np.testing.assert_array_equal(
        opened.select(component="attn", heads=[3, 0]), by_head[..., [3, 0], :].reshape(1, 1, -1, 24)
    )
    np.testing.assert_allclose(opened.select(component="attn", heads="mean"), by_head.mean(3), atol=1e-6)


def test_a_small_leak_between_packed_texts_is_not_taken_for_the_rounding_of_sixteen_bits(texts, store, notices):
    model = tiny_model("llama").to(torch.bfloat16)
    settings = {"tokenizer": byte_level_tokenizer(), "layers": 2}
    extract_activations(model, texts, store, name="sound", **settings)
    assert "Batching changed" not in notices.text

    def leak(_module, _inputs, output):
        return output + 0.004 * output.cumsum(1) / torch.arange(1, output.shape[1] + 1)[:, None].bfloat16().sqrt()

    model.model.layers[0].register_forward_hook(leak)
    extract_activations(model, texts, store, name="leaking", **settings)
    assert "sorted by length" in notices.text
