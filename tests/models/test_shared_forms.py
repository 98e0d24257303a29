"""Models as people share them: with adapters, with other heads or none, and quantised."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from actstore import ActstoreError
from actstore.extract import extract_activations
from actstore.models.backends.head import Head
from actstore.models.weights import adapters
from actstore.probes import fit_probes
from actstore.workflows import rank_analogies, score
from tests.support.models import byte_level_tokenizer, relative_error, save_tiny, tiny_config, tiny_model

TEXTS = ["The cat sat on the mat.", "It ran."]


def adapted(base, seed=0, loader=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, **options})
    return peft.get_peft_model(loader.from_pretrained(base), config).eval()


def error_against(store, model, label=None, layer=2):
    selection = store.select(label, layers=layer, unit="subword", where="text == 0")
    with torch.no_grad():
        ids = torch.tensor([selection["token_id"].values.tolist()])
        return relative_error(selection[0], model(input_ids=ids, output_hidden_states=True).hidden_states[layer])


def with_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def test_every_way_to_give_an_adapter_is_one_model(tiny, tmp_path, store):
    base, tuned = tiny("llama"), adapted(tiny("llama"))
    tuned.save_pretrained(tmp_path / "lora")
    tuned.save_pretrained(shutil.copytree(base, tmp_path / "beside"))
    extract_activations(base, TEXTS, store)
    extract_activations(tmp_path / "lora", TEXTS, store, components="resid,attn,attn_out")
    extract_activations(tmp_path / "beside", TEXTS, store)
    extract_activations(base, TEXTS, store, adapter=tmp_path / "lora")
    opened = extract_activations(tuned, TEXTS, store, name="loaded")
    assert error_against(opened, tuned, "llama") > 0.1
    for label in ("lora", "beside", "llama+lora", "loaded"):
        assert error_against(opened, tuned, label) < 1e-4
    extract_activations(tuned, TEXTS, store, name="lora", components="mlp_out")  # taken for the same model


def test_another_adapter_under_the_same_label_is_refused(tiny, tmp_path, store):
    adapted(tiny("llama")).save_pretrained(tmp_path / "lora")
    extract_activations(tmp_path / "lora", TEXTS, store)
    with_config(tmp_path / "lora", "adapter_config.json", lora_alpha=64)
    with pytest.raises(ActstoreError, match="other values"):
        extract_activations(tmp_path / "lora", TEXTS, store)
    adapted(tiny("llama"), seed=1).save_pretrained(tmp_path / "lora")
    with pytest.raises(ActstoreError, match="other weights"):
        extract_activations(tmp_path / "lora", TEXTS, store)


def test_adapters_in_checkpoint_folders_are_revisions(tiny, tmp_path, store):
    models = {step: adapted(tiny("llama"), seed=step) for step in (20, 100)}
    for step, model in models.items():
        model.save_pretrained(tmp_path / "run" / f"checkpoint-{step}")
    opened = extract_activations(tmp_path / "run", TEXTS, store)
    assert opened.select("run")["step"].values.tolist() == [20, 100]
    for step, model in models.items():
        assert error_against(opened, model, f"run@checkpoint-{step}") < 1e-4


@pytest.mark.parametrize(
    ("family", "loader", "task"),
    [
        ("bert", transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
        ("bert", transformers.AutoModel, "FEATURE_EXTRACTION"),
        ("gpt2", transformers.AutoModelForCausalLM, "CAUSAL_LM"),
        ("t5", transformers.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM"),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_that_were_trained_with_any_head(family, loader, task, tiny, tmp_path, store):
    tuned = adapted(tiny(family), loader=loader, task_type=task, target_modules=None)
    tuned.save_pretrained(tmp_path / "lora")
    runs = tuned.get_encoder() if family == "t5" else tuned
    assert error_against(extract_activations(tmp_path / "lora", TEXTS, store), runs) < 1e-4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens"]}]
)
def test_adapters_of_a_grown_table_of_embeddings(options, tiny, tmp_path, store, write):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    base.resize_token_embeddings(704, mean_resizing=False)
    tuned = peft.get_peft_model(
        base, peft.LoraConfig(**{"target_modules": ["q_proj"], **options}, init_lora_weights=False)
    )
    for name, weight in tuned.named_parameters():
        if "modules_to_save" in name:
            weight.data *= torch.rand_like(weight)
    tuned.eval().save_pretrained(tmp_path / "lora")
    assert error_against(extract_activations(tmp_path / "lora", TEXTS, store), tuned) < 1e-4
    tuned.merge_and_unload().save_pretrained(shutil.copytree(tiny("llama"), tmp_path / "merged"))
    words = write("a.txt", "the and of to\nof to in a\n")
    kept, merged = (rank_analogies(tmp_path / name, words).table("analogies") for name in ("lora", "merged"))
    assert kept["rank_subwords"].tolist() == merged["rank_subwords"].tolist()


def test_a_probe_of_an_adapted_model_scores_with_that_adapter(tiny, sample, tmp_path, store):
    adapted(tiny("llama")).save_pretrained(tmp_path / "lora")
    opened = extract_activations(tiny("llama"), sample, store, adapter=tmp_path / "lora", layers=2, limit=60)
    results = fit_probes(opened, "upos", out=tmp_path / "results", alpha=1, control="none")
    stored = results.table("predictions").merge(results.examples, on=["run", "task", "example"])
    both = stored.merge(score(results.path, sample, limit=60), on=["text", "start"])
    np.testing.assert_allclose(both["score_y"], both["score_x"], atol=1e-3)
    assert len(both) == len(stored)
    with pytest.raises(ActstoreError, match="different model"):
        score(results.path, TEXTS, model=str(tiny("llama")))


def test_adapters_that_cannot_be_applied_are_refused(tiny, tmp_path, store, monkeypatch):
    adapted(tiny("llama")).save_pretrained(tmp_path / "lora")
    shallow = save_tiny(tmp_path / "shallow", "llama", num_hidden_layers=2)
    with pytest.raises(ActstoreError, match="does not fit this model"):
        extract_activations(shallow, TEXTS, store, adapter=tmp_path / "lora")
    with pytest.raises(ActstoreError, match=r"has no adapter_config\.json"):
        extract_activations(shallow, TEXTS, store, adapter=tiny("llama"))
    prompts = peft.get_peft_model(
        tiny_model("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ActstoreError, match="acts on the prompt"):
        extract_activations(prompts, TEXTS, store, tokenizer=byte_level_tokenizer())
    with_config(tmp_path / "lora", "adapter_config.json", base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(ActstoreError, match="--model BASE --adapter"):
        extract_activations(tmp_path / "lora", TEXTS, store)
    monkeypatch.setattr(adapters, "find_spec", lambda _: None)
    with pytest.raises(ActstoreError, match="peft extra"):
        extract_activations(tiny("llama"), TEXTS, store, adapter=tmp_path / "lora")
    assert not store.exists()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("t5", "T5EncoderModel"),
        ("bert", "BertForTokenClassification"),
        ("roberta", "RobertaForQuestionAnswering"),
        ("llama", "LlamaForSequenceClassification"),
    ],
)
def test_checkpoints_of_any_class(family, name, tmp_path, store):
    torch.manual_seed(0)
    model = getattr(transformers, name)(tiny_config(family)).eval()
    model.save_pretrained(save_tiny(tmp_path / "saved", family))
    assert error_against(extract_activations(tmp_path / "saved", TEXTS, store), model) < 1e-4


@pytest.mark.parametrize("inner", ["", "0_Transformer"])
def test_sentence_transformers_folders(inner, tmp_path, store):
    save_tiny(tmp_path / "embedder" / inner, "bert")
    (tmp_path / "embedder" / "1_Pooling").mkdir()
    (tmp_path / "embedder" / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (tmp_path / "embedder" / "modules.json").write_text(json.dumps([{"path": inner}, {"path": "1_Pooling"}]))
    assert (
        error_against(extract_activations(tmp_path / "embedder", TEXTS, store), tiny_model("bert"), "embedder") < 1e-4
    )


def test_a_tokenizer_from_the_folder_above_is_named_unless_that_is_a_training_run(tmp_path, store, notices):
    byte_level_tokenizer().save_pretrained(tmp_path)
    for name in ("checkpoint-5", "other"):
        tiny_model("gpt2").save_pretrained(tmp_path / name)
        extract_activations(tmp_path / name, TEXTS, store)
        assert ("folder above" in notices.text) == (name == "other")


@pytest.mark.parametrize(
    ("quantisation", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "optimum|gptqmodel"),
        ({"quant_method": "exl2", "bits": 4}, "exl2, which transformers cannot load"),
    ],
)
def test_a_quantised_checkpoint_names_what_it_needs(quantisation, named, tmp_path, store):
    folder = with_config(save_tiny(tmp_path / "small", "llama"), quantization_config=quantisation)
    with pytest.raises(ActstoreError, match=named):
        extract_activations(folder, TEXTS, store)


def test_a_quantised_checkpoint_is_loaded_as_transformers_loads_it_and_recorded(tmp_path, store):
    folder, model = save_tiny(tmp_path / "fp8", "llama"), tiny_model("llama")
    weights = model.state_dict()
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 100).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 8 for size in weights[name].shape], 0.01)
    model.save_pretrained(folder, state_dict=weights)
    with_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    opened = extract_activations(folder, TEXTS, store)
    assert error_against(opened, transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)) < 1e-4
    assert 1e-3 < error_against(opened, model) < 0.5
    assert "fp8, 8 bits" in json.dumps(opened.info())


def logprob_error(store, model):
    selection = store.select(component="logprob", unit="subword", where="text == 0")
    ids = torch.tensor(selection["token_id"].values).long()
    with torch.no_grad():
        expected = model(input_ids=ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])
    return np.abs(selection.values[0, 0, 1:] - expected.numpy()).max()


@pytest.mark.parametrize("is_saved_whole", [True, False])
def test_an_adapter_that_trains_only_its_new_tokens(is_saved_whole, tmp_path, store):
    tokenizer = byte_level_tokenizer()
    base = save_tiny(tmp_path / "base", "llama", tie_word_embeddings=True)
    tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), 702)])
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(702, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, trainable_token_indices=[700, 701])
    tuned = peft.get_peft_model(model, config).eval()
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=is_saved_whole)
    tokenizer.save_pretrained(tmp_path / "lora")
    opened = extract_activations(tmp_path / "lora", ["a <700> b <701> c"], store, components="logprob")
    assert logprob_error(opened, tuned) < 1e-3


def test_an_adapter_with_the_module_names_of_an_older_transformers(tmp_path, store):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=vision | {"model_type": "clip_vision_model"},
        text_config=tiny_config("llama"),
        image_token_index=699,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    byte_level_tokenizer().save_pretrained(tmp_path / "base")
    tuned = adapted(tmp_path / "base", loader=transformers.LlavaForConditionalGeneration, target_modules=["v_proj"])
    tuned.save_pretrained(tmp_path / "lora")
    path = tmp_path / "lora/adapter_model.safetensors"
    moves = {"model.model.language_model.": "model.language_model.model.", "model.model.vision": "model.vision"}
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    for new, old in moves.items():
        weights = {name.replace(new, old): weight for name, weight in weights.items()}
    save_file(weights, path)
    assert error_against(extract_activations(tmp_path / "lora", TEXTS, store), tuned) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "squash",
    [lambda z: 30 * (z / 30).tanh(), lambda z: z / 8, lambda z: 4 * (z / 10).tanh()],
    ids=["cap", "scale", "both"],
)
def test_a_heads_cap_and_scale_are_found_whatever_its_config_says(squash, dtype):
    model = tiny_model("llama").to(dtype)

    def after(_module, _inputs, output):
        output.logits = squash(output.logits)

    model.register_forward_hook(after)
    head = Head(model, {"input_ids": torch.arange(5)[None]})
    rows = 30 * torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    with torch.no_grad():
        expected = squash(model.lm_head(rows).float())
        assert relative_error(head.logits(rows), expected) < (1e-5 if dtype == torch.float32 else 1e-2)
