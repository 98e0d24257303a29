"""A second call with a loaded model repeats no proof, unless the model has changed in any way."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from transformers.models.llama import modeling_llama

from actstore import ActstoreError
from actstore.causal import Ablate, Add, editing, intervene, patch
from actstore.corpus import SAMPLE, load_corpus
from actstore.extract import extract_activations
from actstore.models.memory.capacity import Workload
from actstore.models.opening import open_model
from actstore.models.settings import ModelSettings
from actstore.models.sources import CallersModel
from actstore.models.text.batching import Batching
from actstore.models.text.windows import Window, Windows
from actstore.probes import fit_probes, load_probe
from actstore.workflows import Monitor, generate, score
from tests.support.models import WIDTH, byte_level_tokenizer, tiny_model

TEXTS = ["The cat sat on the mat.", "It ran."]
EDIT = Add(np.linspace(-1, 1, WIDTH), 1, 2.0)


@pytest.fixture
def passes(monkeypatch):
    """Has an entry for each forward pass of any model, without a hook on it."""
    counted = []
    call = torch.nn.Embedding.__call__
    monkeypatch.setattr(torch.nn.Embedding, "__call__", lambda *args: counted.append(1) or call(*args))
    return counted


def trial_of(model, ids=range(5, 17), components=("resid", "attn"), final_norm=False, **options):
    source = CallersModel(model, ModelSettings(final_norm=final_norm), None)
    source.reads_text = False
    windows = Windows(pd.DataFrame({"text": 0, "token_id": list(ids), "special": False}), source.max_length, True)
    with open_model(source, Workload(WIDTH, 0)) as opened:
        return opened.run_trial(windows, np.arange(1), components=components, **options)


def is_tried_again(model, passes, **options):
    passes.clear()
    trial_of(model, **options)
    return len(passes) > 1


def with_adapters():
    lora = partial(peft.LoraConfig, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), lora())
    model.add_adapter("other", lora())
    return model.eval()


def scale_output(module, _inputs, output):
    return output * 2


CHANGES = {
    "weights, unversioned": lambda model: model.model.layers[1].mlp.up_proj.weight.data.add_(0.1),
    "an embedding that no trial reads": lambda model: model.model.embed_tokens.weight.data[699].add_(1),
    "the head": lambda model: model.lm_head.weight.data.mul_(2),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(2),
    "a buffer that no trial reads": lambda model: model.model.rotary_emb.original_inv_freq.data.mul_(2),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "a window longer than the fixed input": lambda model: setattr(model.config, "sliding_window", 10),
    "a setting that no trial reads": lambda model: setattr(model.config, "attention_dropout", 0.5),
    "the attention": lambda model: model.set_attn_implementation("eager"),
    "the dtype": lambda model: model.bfloat16(),
    "a hook": lambda model: model.model.layers[0].mlp.register_forward_hook(scale_output),
    "a hook on the head": lambda model: model.lm_head.register_forward_hook(scale_output),
    "a forward": lambda model: setattr(model.model.layers[0].mlp, "forward", torch.sin),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_tried_as_a_new_one_is(change, passes):
    model = tiny_model("mistral")
    trial_of(model)
    assert not is_tried_again(model, passes)
    CHANGES[change](model)
    assert is_tried_again(model, passes)
    assert trial_of(model) == trial_of(copy.deepcopy(model))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_that_moved_to_a_gpu_is_tried_there():
    model = tiny_model("llama")
    assert trial_of(model).device == "cpu"
    assert trial_of(model.cuda()).device == "cuda"


def test_a_buffer_that_moved_to_another_device_is_noticed(passes):
    model = tiny_model("llama")
    trial_of(model)
    model.model.rotary_emb.original_inv_freq = model.model.rotary_emb.original_inv_freq.to("meta")
    assert is_tried_again(model, passes)


def test_a_switched_or_disabled_adapter_is_noticed(passes):
    model = with_adapters()
    first = trial_of(model).identity
    assert not is_tried_again(model, passes)
    model.set_adapter("other")
    other = trial_of(model).identity
    with model.disable_adapter():
        disabled = trial_of(model).identity
    model.set_adapter("default")
    assert first.difference_from(other, "float32")
    assert first.difference_from(disabled, "float32")
    assert other.difference_from(disabled, "float32")
    assert trial_of(model).identity == first


@pytest.mark.parametrize("kind", ["hook", "global hook", "method", "class"])
def test_code_whose_captured_strength_changes_is_noticed(kind, monkeypatch, request):
    """The leak from other rows changes nothing for one text alone, and so not the output for the fixed input."""
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp
    forward = type(mlp).forward
    strength = 0.0

    def leak(module, _inputs, output):
        return output + strength * (output.roll(1, 0) - output) if module is mlp else output

    def leaking_forward(self, values):
        return leak(self, None, forward(self, values))

    if kind == "hook":
        mlp.register_forward_hook(leak)
    elif kind == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(leak).remove)
    elif kind == "method":
        mlp.forward = leaking_forward.__get__(mlp)
    else:
        monkeypatch.setattr(type(mlp), "forward", leaking_forward)
    assert trial_of(model).allowed_batching.pads
    strength = 0.5
    assert not trial_of(model).allowed_batching.pads


def test_a_patched_library_function_and_autocast_are_noticed(monkeypatch, passes):
    model = tiny_model("llama")
    plain = trial_of(model).identity
    with torch.autocast("cpu", torch.bfloat16):
        assert is_tried_again(model, passes, components=["resid"])
    trial_of(model)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda values: values)
    assert trial_of(model).identity.difference_from(plain, "float32")


def test_the_hooks_that_transformers_leaves_on_a_model_do_not_stop_the_remembering(passes):
    model = tiny_model("llama")
    model(torch.tensor([[5, 6]]), output_hidden_states=True)
    trial_of(model)
    assert not is_tried_again(model, passes)


def test_a_trial_serves_only_for_what_it_showed(passes):
    model = tiny_model("llama")
    trial_of(model, ids=[7] * 12)
    assert is_tried_again(model, passes)  # one repeated token shows nothing
    assert not is_tried_again(model, passes, ids=range(100, 108))
    assert is_tried_again(model, passes, ids=range(100, 140))
    assert is_tried_again(model, passes, components=["mlp_out"])
    assert is_tried_again(model, passes, layers="1")
    assert is_tried_again(model, passes, final_norm=True)
    peaks = trial_of(model, ids=range(200, 212), needs_peaks=True).peaks
    assert peaks == trial_of(copy.deepcopy(model), ids=range(200, 212)).peaks != trial_of(model, needs_peaks=True).peaks


@pytest.mark.parametrize("without_head", [False, True])
def test_remembering_keeps_no_part_of_a_model_alive(without_head):
    model = tiny_model("llama").base_model if without_head else tiny_model("llama")
    trial_of(model, components=["attn", "mlp.up_proj"])
    parts = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(part() is not None for part in parts)


def test_intervene_runs_only_the_fixed_input_again_and_follows_changed_weights(passes):
    model = tiny_model("llama")
    tokenizer = byte_level_tokenizer()
    ids = tokenizer(TEXTS[0], return_tensors="pt")["input_ids"]

    def require_right_losses():
        with torch.no_grad():
            plain = model(ids, labels=ids).loss
            step = torch.linspace(-2, 2, WIDTH)
            with model.model.layers[0].register_forward_hook(lambda _module, _inputs, output: output + step):
                edited = model(ids, labels=ids).loss
        passes.clear()
        table = intervene(model, TEXTS[:1], [EDIT], tokenizer=tokenizer, controls=0).table("interventions")
        assert sorted(table["loss"]) == pytest.approx(sorted([plain.item(), edited.item()]), rel=1e-4)

    require_right_losses()
    require_right_losses()
    assert len(passes) == 3
    model.lm_head.weight.data += torch.randn_like(model.lm_head.weight)
    require_right_losses()
    assert len(passes) > 3


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    corpus = load_corpus(SAMPLE, limit=60)
    store = extract_activations(tiny_model("llama"), corpus, folder / "store", tokenizer=byte_level_tokenizer())
    fit_probes(store, "upos", positive="NOUN", layers=2, control="none", out=folder / "results")
    return folder / "results"


@pytest.fixture(scope="module")
def probe(results):
    return load_probe(results)


@pytest.mark.parametrize("command", ["score", "patch", "editing", "Monitor", "extract", "generate"])
def test_every_command_spares_the_trial_on_its_second_call(command, probe, passes, tmp_path):
    model = tiny_model("llama")
    tokenizer = byte_level_tokenizer()
    pairs = pd.DataFrame([{"text": "It is a", "corrupted": "It is I", "answer": " a", "distractor": " the"}])

    def enter(context):
        with context:
            pass

    call = {
        "score": lambda _: score(probe, TEXTS, model=model, tokenizer=tokenizer),
        "patch": lambda _: patch(model, pairs, layers=1, tokenizer=tokenizer),
        "editing": lambda _: enter(editing(model, [EDIT])),
        "Monitor": lambda _: enter(Monitor(probe, model, tokenizer=tokenizer)),
        "extract": lambda store: extract_activations(model, TEXTS, store, tokenizer=tokenizer),
        "generate": lambda store: generate(model, TEXTS, store, tokenizer=tokenizer, max_new_tokens=2),
    }[command]
    call(tmp_path / "first")
    n_first = len(passes)
    passes.clear()
    call(tmp_path / "second")
    assert len(passes) <= n_first - 5


def test_score_refuses_changed_weights_or_a_changed_tokenizer_on_its_second_call(probe):
    model = tiny_model("llama")
    tokenizer = byte_level_tokenizer()
    first = score(probe, TEXTS, model=model, tokenizer=tokenizer)
    pd.testing.assert_frame_equal(score(probe, TEXTS, model=model, tokenizer=tokenizer), first)
    tokenizer.add_tokens(["Cat sat"])
    with pytest.raises(ActstoreError, match="another tokenizer"):
        score(probe, TEXTS, model=model, tokenizer=tokenizer)
    model.model.norm.weight.data += 0.01
    with pytest.raises(ActstoreError, match="different model: its weights"):
        score(probe, TEXTS, model=model, tokenizer=byte_level_tokenizer())


@pytest.mark.parametrize("subfolder", ["", "checkpoint-5"])
def test_a_tokenizer_is_loaded_again_when_its_template_changes(subfolder, tmp_path):
    model = tiny_model("llama")
    model.config.name_or_path = str(tmp_path / subfolder)
    model.config.save_pretrained(tmp_path / subfolder)
    byte_level_tokenizer(chat_template="first").save_pretrained(tmp_path)

    def tokenizer():
        return CallersModel(model, ModelSettings(), None).tokenizer

    assert tokenizer() is tokenizer()
    (tmp_path / "chat_template.jinja").write_text("another")
    assert tokenizer().chat_template == "another"


def test_a_few_sentences_are_packed_into_even_rows():
    windows = [Window(np.full(11, number), np.arange(11)) for number in range(12)]
    (batch,) = Batching(2048, (128,), True).batches(windows)
    assert batch.ids.shape == (2, 66)
    assert np.bincount(batch.ids.ravel()).tolist() == [11] * 12


def test_a_mistyped_model_is_refused_without_pytorch(results, tmp_path):
    script = """
import sys, numpy, pandas, pytest
from actstore import ActstoreError
from actstore.causal import Add, attention, intervene, patch
from actstore.extract import estimate_extraction, extract_activations
from actstore.workflows import generate, rank_analogies, score
pairs = pandas.DataFrame([{"text": "a", "corrupted": "b", "answer": " c", "distractor": " d"}])
for call in (
    lambda name: extract_activations(name, ["Hi."]),
    lambda name: estimate_extraction(name, ["Hi."]),
    lambda name: generate(name, ["Hi."]),
    lambda name: score(sys.argv[1], ["Hi."], model=name),
    lambda name: intervene(name, ["Hi."], [Add(numpy.ones(4), 1)]),
    lambda name: patch(name, pairs),
    lambda name: attention(name, ["Hi."]),
    rank_analogies,
):
    for name in ("./gtp2", "gtp2"):
        with pytest.raises(ActstoreError, match="gtp2"):
            call(name)
        assert not {"torch", "transformers"} & set(sys.modules), call.__code__.co_names
"""
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", script, results], cwd=tmp_path, env=offline, check=True)


@pytest.mark.parametrize("change", ["hook", "epsilon", "cap"])
def test_a_used_folder_notices_a_change_after_the_last_block(change, tmp_path):
    model = tiny_model("llama", model_type="gemma2", head_dim=8)
    texts = [f"The dog number {number} barks" for number in range(6)]  # enough for intervals, and without answers

    def loss(out):
        results = intervene(model, texts, [Ablate(1)], tokenizer=byte_level_tokenizer(), out=out)
        return results.table("interventions")["loss"].tolist()

    before = loss(tmp_path / "used")
    if change == "hook":
        model.model.norm.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    elif change == "epsilon":
        model.model.norm.eps = 1.0
    else:
        model.config.final_logit_softcapping = 0.1
    assert loss(tmp_path / "used") == loss(tmp_path / "empty") != before
