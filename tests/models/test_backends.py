import numpy as np
import pytest
import transformers

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.extract import extract_activations
from actstore.points import BASIC_COMPONENTS
from tests.support.models import Plain, relative_error

BACKENDS = ["transformer-lens", "nnsight"]


@pytest.fixture
def corpus(sample):
    return load_corpus(sample, limit=6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "pythia-70m"])
def test_the_three_backends_agree_on_real_models(name, corpus, store):
    for backend in ("hf", *BACKENDS):
        opened = extract_activations(name, corpus, store, name=backend, backend=backend, components=BASIC_COMPONENTS)
    for component in BASIC_COMPONENTS:
        hooked, *others = opened.select(["hf", *BACKENDS], component, unit="subword").values
        for values in others:
            assert np.linalg.norm(values - hooked) / np.linalg.norm(hooked) < 1e-3
            # Pythia's attention scores are so large that float32 rounding moves single heads by more than this.
            if name == "gpt2" or component == "resid":
                assert relative_error(values, hooked) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "olmo2", "gemma2", "bert"])
def test_backends_agree_on_tiny_models(family, backend, tiny, corpus, store):
    components = [*BASIC_COMPONENTS, "resid_mid", "mlp_hidden"]
    for label in ("hf", backend):
        opened = extract_activations(
            tiny(family), corpus, store, name=label, backend=label, components=components, final_norm=True
        )
    for component in components:
        assert relative_error(*opened.select(component=component).values) < 1e-3


@pytest.mark.parametrize(
    ("backend", "per_layer", "single"),
    [
        ("transformer-lens", "hook_resid_mid", "blocks.1.hook_mlp_out"),
        ("nnsight", "ln_2.input", "transformer.h[1].mlp"),
    ],
)
def test_hook_names_and_module_paths_are_components(backend, per_layer, single, tiny, corpus, store):
    components = ["resid", "attn_out", "mlp_out", per_layer, single]
    opened = extract_activations(tiny("gpt2"), corpus, store, backend=backend, components=components)
    resid, attention, mlp, middle, one = (opened.select(component=name) for name in components)
    assert relative_error(middle, resid.values[:, :-1] + attention.values) < 1e-5
    assert one["layer"].values.tolist() == [2]
    assert relative_error(one, mlp.sel(layer=[2])) < 1e-6
    with pytest.raises(ActstoreError, match="Unknown component 'nothing'"):
        extract_activations(tiny("gpt2"), corpus, store, backend=backend, components="nothing")


def test_attention_patterns_are_refused(tiny, corpus, store):
    with pytest.raises(ActstoreError, match="cannot be stored"):
        extract_activations(tiny("gpt2"), corpus, store, backend="transformer-lens", components="attn.hook_pattern")


def test_transformer_lens_reads_a_family_outside_the_table(tiny, store):
    opened = extract_activations(
        tiny("opt"), ["The cat sat."], store, backend="transformer-lens", components="resid,attn", final_norm=True
    )
    plain = Plain(tiny("opt"))
    assert (
        relative_error(
            opened.select(unit="subword")[0], plain.hidden_states(plain.tokenizer("The cat sat.")["input_ids"])
        )
        < 1e-4
    )
    assert opened.select(component="attn", heads=[1]).sizes["dim"] == 8


def test_models_that_are_already_loaded(tiny, corpus, store):
    from nnsight import TransformersModel
    from transformer_lens import TransformerBridge

    folder = str(tiny("gpt2"))
    loaded = {
        "plain": transformers.AutoModelForCausalLM.from_pretrained(folder),
        "bridge": TransformerBridge.boot_transformers(folder, device="cpu"),
        "envoy": TransformersModel(folder, task="text-generation", dispatch=True),
    }
    extract_activations(folder, corpus, store, components="resid,attn")
    for name, model in loaded.items():
        opened = extract_activations(model, corpus, store, name=name, components="resid,attn")
        for component in ("resid", "attn"):
            assert relative_error(*opened.select([name, "gpt2"], component, unit="subword").values) < 1e-4
