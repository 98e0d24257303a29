import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from actstore import ActstoreError
from actstore.causal import Ablate, intervene
from actstore.compute import hardware
from actstore.compute.hardware import Hardware
from actstore.corpus import SAMPLE
from actstore.extract import estimate_extraction, extract_activations
from actstore.models import sources
from actstore.models.finding.checkpoints import find_checkpoints
from actstore.models.memory.capacity import Workload, plan_memory
from actstore.models.settings import ModelSettings
from actstore.models.weights import loading
from benchmarks.synthetic import LLAMA_8B
from tests.support.models import byte_level_tokenizer, relative_error, save_tiny, tiny_config, tiny_model

GB = 10**9
WORKLOAD = Workload(4096, 200, lambda dtype: 10**8)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    """A config and a tokenizer, with no weights."""
    folder = tmp_path_factory.mktemp("models") / "llama-8b"
    transformers.LlamaConfig(**LLAMA_8B, dtype="bfloat16", architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def weights(llama_8b):
    return footprint_of(llama_8b, transformers.AutoConfig.from_pretrained(llama_8b))


@pytest.fixture
def machine(monkeypatch):
    return lambda size: monkeypatch.setattr(hardware, "free_memory", lambda: size)


@pytest.mark.parametrize(
    ("machine_", "dtype", "placed_on"),
    [
        (Hardware(64 * GB), "float32", []),
        (Hardware(24 * GB), "bfloat16", []),
        (Hardware(12 * GB), "bfloat16", ["cpu"]),
        (Hardware(64 * GB, 0, 80 * GB), "bfloat16", []),
        (Hardware(64 * GB, 0, 12 * GB), "bfloat16", [0, "cpu"]),
        (Hardware(64 * GB, 0, 12 * GB, 2, {1: 12 * GB, 3: 12 * GB}), "bfloat16", [1, 3, "cpu"]),
    ],
)
def test_the_first_plan_that_fits_is_chosen(machine_, dtype, placed_on, weights):
    plan = plan_memory(weights, WORKLOAD, machine_, ModelSettings(), None)
    assert (plan.compute_dtype, list(plan.weight_limits), plan.refusal) == (dtype, placed_on, None)
    assert bool(plan.gpu_groups) == (len(placed_on) == 3)
    assert bool(plan.choice) == (bool(placed_on) or machine_.host_bytes == 24 * GB)
    assert plan.device_room >= plan.batch_bytes(WORKLOAD, 256) + WORKLOAD.min_buffer_bytes(dtype)


def test_weights_are_counted_as_published_and_as_quantised(llama_8b, weights):
    assert weights.saved == 8_030_261_248
    config = transformers.AutoConfig.from_pretrained(llama_8b)
    config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    assert 4.5 * GB < footprint_of(llama_8b, config).bytes_in("bfloat16") < 5.5 * GB


def test_the_headline_command_plans_within_24_gb(llama_8b, store, machine, notices):
    machine(23 * GB)
    estimate = estimate_extraction(llama_8b, None, store, components="resid,attn")
    assert 15 * GB < estimate.memory_bytes < 22 * GB
    assert "the checkpoint's own bfloat16" in notices.text


def test_a_gpu_run_is_costed_from_a_login_node(llama_8b, store, machine):
    if torch.cuda.device_count():
        pytest.skip("needs a machine without a GPU")
    machine(2 * GB)
    estimate = estimate_extraction(llama_8b, SAMPLE, store, gpus="0,1")
    assert estimate.disk_bytes == estimate.tokens * 33 * 4096 * 2
    assert 15 * GB < estimate.gpu_bytes < 24 * GB
    assert "of GPU memory" in str(estimate)


@pytest.mark.parametrize(
    ("size", "texts", "settings", "advice"),
    [
        (2 * GB, ["A cat"], {}, "Ask for more memory"),
        (4 * GB, [" the" * 8000], {"layers": [1]}, "--max-length 4096"),
        (20 * GB, ["A cat"], {"random_init": True, "compute_dtype": "float32"}, "--compute-dtype bfloat16"),
    ],
)
def test_what_cannot_fit_is_refused_before_loading(size, texts, settings, advice, llama_8b, store, machine, notices):
    machine(size)
    with pytest.raises(ActstoreError, match=f"does not fit.*{advice}"):
        extract_activations(llama_8b, texts, store, gpus="none", **settings)
    assert not store.exists()
    assert estimate_extraction(llama_8b, texts, store, gpus="none", **settings).tokens
    assert "does not fit on this machine" in notices.text


def test_a_resumed_store_keeps_its_compute_type_on_any_machine(store, tmp_path, machine, notices):
    folder = tmp_path / "deep"
    tiny_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=8).bfloat16().save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    machine(26 * 10**6)
    whole = extract_activations(folder, SAMPLE, tmp_path / "whole.zarr", limit=10, gpus="none", partition_rows=64)
    assert whole.info()["models"]["deep"]["recipe"]["compute_dtype"] == "bfloat16"
    for size, said in ((GB, "Computing"), (14 * 10**6, "offloaded")):
        shutil.copytree(tmp_path / "whole.zarr", store, dirs_exist_ok=True)
        (store / "models/deep/records/1.json").unlink()
        machine(size)
        assert relative_error(extract_activations(folder, None, store, gpus="none").select(), whole.select()) < 0.25
        assert said in notices.text


def test_running_out_of_memory_while_loading_is_a_short_message(tiny, store, monkeypatch):
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda *_, **__: torch.empty(1 << 50))
    with pytest.raises(ActstoreError, match=r"Out of memory while loading.*--max-memory"):
        extract_activations(tiny("gpt2"), ["A cat"], store)


def test_a_text_too_long_for_eager_attention_is_refused_at_once_wherever_it_is(
    tmp_path, store, machine, small_segments
):
    folder = save_tiny(tmp_path / "eager", "gemma2", max_position_embeddings=8192)
    texts = [f"Sentence number {number} is a short one." for number in range(40)] + [" the" * 4000]
    machine(GB // 4)
    with pytest.raises(ActstoreError, match=r"for a text of 4,000 tokens.*--max-length 2048"):
        extract_activations(folder, texts, store, gpus="none")
    assert not store.exists()
    assert extract_activations(folder, texts, store, gpus="none", max_length=2048, layers=0).texts.shape[0] == 41


def test_a_loaded_model_is_refused_such_a_text_too(store, monkeypatch):
    model = tiny_model("gemma2", max_position_embeddings=8192)
    monkeypatch.setattr(sources, "free_memory", lambda: GB // 4)
    with pytest.raises(ActstoreError, match=r"text of 4,000 tokens.*--max-length 2048"):
        extract_activations(model, [" the" * 4000], store, tokenizer=byte_level_tokenizer())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_config_without_a_type_takes_that_of_the_weights(dtype, tmp_path):
    tiny_model("llama").to(getattr(torch, dtype)).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.dtype = None
    assert footprint_of(tmp_path, config).saved_dtype == dtype


def test_mxfp4_without_its_kernels_is_counted_as_it_really_loads(tmp_path, store, notices, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_kernels_available", lambda: False)
    config = tiny_config("llama", model_type="gpt_oss", intermediate_size=64, num_local_experts=4, head_dim=8)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = model.state_dict()
    for name in [name for name, weight in weights.items() if weight.ndim == 3]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 121, dtype=torch.uint8)
    folder = tmp_path / "oss"
    byte_level_tokenizer().save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config.dtype, config.quantization_config = None, {"quant_method": "mxfp4"}
    config.save_pretrained(folder)

    plain = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    plan = plan_memory(footprint_of(folder, config), Workload(32, 10), Hardware(GB), ModelSettings(), None)
    assert plan.weight_bytes == sum(weight.nbytes for weight in plain.parameters())
    stored = extract_activations(folder, ["The cat sat."], store, final_norm=True).select(unit="subword", layers=3)
    assert "dequantised to" in notices.text
    assert "kernels is not installed" in notices.text
    with torch.no_grad():
        expected = plain(torch.tensor(stored["token_id"].values[None])).last_hidden_state
    assert relative_error(stored[0], expected) < 1e-4


def footprint_of(folder, config):
    return loading.outline(find_checkpoints(str(folder), None)[0], config, ModelSettings(), with_head=False)[1]


def test_advice_is_what_the_command_can_follow(tmp_path, store, machine):
    folder, long = save_tiny(tmp_path / "eager", "gemma2", max_position_embeddings=8192), " the" * 4000
    extract_activations(folder, ["A cat"], store, gpus="none")
    machine(GB // 4)
    with pytest.raises(ActstoreError, match=r"It would fit with texts of at most 2048 tokens\.$"):
        extract_activations(folder, [long], store, gpus="none", append=True)
    with pytest.raises(ActstoreError, match=r"It would fit with texts of at most 2048 tokens\.$"):
        intervene(folder, [long], [Ablate(1)], gpus="none")


def test_a_max_memory_that_cannot_be_kept_is_not_given_as_the_estimate(llama_8b, store, notices):
    assert estimate_extraction(llama_8b, ["A cat"], store, max_memory="1MB", gpus="none").memory_bytes > 2 * 10**6
    assert "over --max-memory" in notices.text
