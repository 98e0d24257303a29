"""Plans for the models and GPUs that people have. Each must fit, or be refused with advice that works."""

import re
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pytest
import transformers

from actstore.compute import cluster
from actstore.compute.hardware import Hardware
from actstore.extract import ExtractSettings, models
from actstore.extract.run import plan_extraction
from actstore.models.choosing import one_model
from actstore.models.memory.capacity import Workload, plan_memory
from actstore.models.memory.footprint import Quantisation
from actstore.models.running import engines
from actstore.models.settings import ModelSettings
from actstore.models.structure import classes
from actstore.models.structure.architecture import Architecture
from actstore.store.corpus.staging import staging_for
from actstore.store.io.files import Files
from benchmarks.synthetic import LLAMA_8B
from tests.support.models import byte_level_tokenizer

GB, MIB = 10**9, 1 << 20
HOST_BYTES = 128 * GB


class Gpu(NamedTuple):
    size: int
    capability: tuple[int, int]


GPUS = {
    "H100": Gpu(81559 * MIB, (9, 0)),
    "A100": Gpu(40960 * MIB, (8, 0)),
    "L40S": Gpu(46068 * MIB, (8, 9)),
    "RTX 4090": Gpu(24564 * MIB, (8, 9)),
    "T4": Gpu(15360 * MIB, (7, 5)),
    "V100": Gpu(16384 * MIB, (7, 0)),
}
_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
_QWEN = {"intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936, "head_dim": 128}
_GEMMA = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "num_attention_heads": 16}
_GEMMA_VISION = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
# Each model's config, and its published number of weights in billions.
MODELS = {
    "Llama-3.1-8B": ("llama", "LlamaForCausalLM", LLAMA_8B, 8.03),
    "Llama-3.1-70B": ("llama", "LlamaForCausalLM", LLAMA_8B | _LLAMA_70B, 70.6),
    "Qwen3-8B": ("qwen3", "Qwen3ForCausalLM", LLAMA_8B | _QWEN, 8.19),
    "Gemma-3-12B": (
        "gemma3",
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _GEMMA | {"num_key_value_heads": 8, "sliding_window": 1024},
            "vision_config": _GEMMA_VISION | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
        12.2,
    ),
    "GPT-OSS-20b": (
        "gpt_oss",
        "GptOssForCausalLM",
        {"num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
        20.9,
    ),
}


@cache
def described(name):
    """Its architecture and footprint, on a machine without the MXFP4 kernels and with PyTorch 2.13."""
    model_type, saved_by, shape, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, architectures=[saved_by], **shape)
    empty, architecture = classes.empty_model(transformers.AutoModel, config), Architecture.of(config)
    attention = replace(classes.describe_attention(empty, architecture), needs_flash=True)
    footprint = classes.footprint_of(empty, config, "bfloat16", attention)
    quantisation = footprint.quantisation and replace(footprint.quantisation, missing_package="kernels")
    return architecture, replace(footprint, quantisation=quantisation)


def node(gpu, count=1, host_bytes=HOST_BYTES):
    """As `--gpus all` finds it."""
    size, capability = GPUS[gpu]
    if count == 1:
        return Hardware(host_bytes, 0, size, capability=capability)
    return Hardware(host_bytes // count, 0, size, count, dict.fromkeys(range(count), size), capability)


def plan_for(model, hardware, length=200, dtype=None, footprint=None):
    architecture, usual = described(model)
    return plan_memory(
        footprint or usual,
        Workload(architecture.width, length, is_new_extraction=True),
        hardware,
        ModelSettings(),
        dtype,
    )


def least_for_a_text(model, gpu, dtype, length):
    """Worked out apart from the planner: the scores that attention holds, and the MLP's three wide tensors."""
    architecture, value_bytes = described(model)[0], 4 if dtype == "float32" else 2
    scores = architecture.heads * length**2
    has_flash = value_bytes == 2 and GPUS[gpu].capability >= (8, 0)
    of_attention = 3 * value_bytes * scores if model == "GPT-OSS-20b" else 0 if has_flash else 8 * scores
    return of_attention + 3 * length * 3 * architecture.width * value_bytes


@pytest.mark.parametrize("model", MODELS)
def test_weights_are_counted_as_published(model):
    assert described(model)[1].saved == pytest.approx(MODELS[model][3] * 1e9, rel=0.005)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("model", MODELS)
def test_every_case_fits_or_gets_advice_that_works(model, gpu):
    def assert_fits(plan, length):
        assert plan.refusal is None
        all_weights = described(model)[1].loaded * (4 if plan.compute_dtype == "float32" else 2)
        on_gpus = [limit for place, limit in plan.weight_limits.items() if place != "cpu"] or [all_weights]
        assert max(on_gpus) + least_for_a_text(model, gpu, plan.compute_dtype, length) < GPUS[gpu].size
        assert sum(on_gpus) >= all_weights or "offloaded" in plan.choice

    for count in (1, 2, 8):
        assert_fits(plan_for(model, node(gpu, count)), 200)
        for length in (4096, 16384, 40000):
            plan = plan_for(model, node(gpu, count), length)
            if plan.refusal is None:
                assert_fits(plan, length)
                continue
            shorter = int(re.search(r"--max-length (\d+)", plan.refusal)[1])
            assert_fits(plan_for(model, node(gpu, count), shorter), shorter)
            assert plan_for(model, node(gpu, count), 2 * shorter).refusal
            if "--gpus none" in plan.refusal:
                assert plan_for(model, Hardware(HOST_BYTES), length).refusal is None


@pytest.mark.parametrize(
    ("model", "gpu", "count", "dtype", "copies", "gpus_each", "offloads"),
    [
        ("Llama-3.1-8B", "H100", 8, "bfloat16", 0, 0, False),
        ("Llama-3.1-8B", "RTX 4090", 1, "bfloat16", 0, 0, False),
        ("Llama-3.1-8B", "V100", 1, "float16", 0, 0, False),
        ("Llama-3.1-8B", "T4", 1, "float16", 0, 0, True),
        ("Qwen3-8B", "T4", 4, "float16", 2, 2, False),
        ("Llama-3.1-70B", "H100", 8, "bfloat16", 4, 2, False),
        ("Llama-3.1-70B", "H100", 3, "bfloat16", 1, 2, False),
        ("Llama-3.1-70B", "L40S", 8, "bfloat16", 2, 4, False),
        ("Llama-3.1-70B", "T4", 2, "float16", 1, 2, True),
        ("Gemma-3-12B", "A100", 1, "bfloat16", 0, 0, False),
        ("Gemma-3-12B", "V100", 2, "bfloat16", 1, 2, False),
        ("GPT-OSS-20b", "H100", 1, "bfloat16", 0, 0, False),
        ("GPT-OSS-20b", "RTX 4090", 1, "bfloat16", 0, 0, True),
    ],
)
def test_the_usual_cases(model, gpu, count, dtype, copies, gpus_each, offloads):
    plan = plan_for(model, node(gpu, count))
    assert (plan.compute_dtype, "offloaded" in plan.choice) == (dtype, offloads)
    assert [len(group) for group in plan.gpu_groups] == [gpus_each] * copies
    assert len({gpu for group in plan.gpu_groups for gpu in group}) == copies * gpus_each
    assert ("no bfloat16 instructions" in plan.choice) == (gpu in ("T4", "V100"))


def test_gpt_oss_is_planned_at_the_size_that_will_load():
    footprint = described("GPT-OSS-20b")[1]
    dequantised = plan_for("GPT-OSS-20b", node("H100"))
    assert dequantised.weight_bytes == pytest.approx(40.7 * GB, rel=0.01)
    assert "dequantised to 40.7 GB of bfloat16, since the package kernels" in dequantised.choice
    with_kernels = replace(footprint, quantisation=replace(footprint.quantisation, missing_package=None))
    assert plan_for("GPT-OSS-20b", node("RTX 4090"), footprint=with_kernels).weight_bytes < 14 * GB
    assert "compute capability 7.5" in plan_for("GPT-OSS-20b", node("V100"), footprint=with_kernels).choice
    assert re.search(r"10[3-7]\.\d GB of it for a text of 16,384", plan_for("GPT-OSS-20b", node("H100"), 16384).refusal)


@pytest.mark.parametrize(("gpu", "size"), [("H100", 8.5 * GB), ("RTX 4090", 8.5 * GB), ("A100", 15 * GB)])
def test_fp8_is_counted_at_full_size_where_it_is_dequantised(gpu, size):
    footprint = replace(described("Llama-3.1-8B")[1], quantisation=Quantisation("fp8", 8, 6_979_321_856))
    assert plan_for("Llama-3.1-8B", node(gpu), footprint=footprint).weight_bytes == pytest.approx(size, rel=0.01)


def test_float32_with_grouped_queries_is_planned_by_the_square():
    assert plan_for("Llama-3.1-8B", node("H100"), 32768).refusal is None
    assert "--compute-dtype bfloat16" in plan_for("Llama-3.1-8B", node("H100"), 32768, "float32").refusal


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "llama-8b"
    transformers.LlamaConfig(**LLAMA_8B, dtype="bfloat16", architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("gpu", "on_host"), [("H100", False), ("V100", True), ("T4", True)])
def test_a_small_gpu_does_not_decide_the_size_of_partitions(gpu, on_host, llama_8b, store, sample, monkeypatch):
    monkeypatch.setattr(models.Models, "hardware", node(gpu))
    settings = ExtractSettings(components="resid,attn")
    texts = [*sample.texts["text"]] * 4
    with staging_for(Files(store)) as staging:
        (plan,) = plan_extraction(models.Models(llama_8b, settings, None), texts, staging, settings)
        assert (plan.partition_rows, plan.gathers_on_host) == (4096, on_host)
        assert plan.estimate().gpu_bytes < GPUS[gpu].size


def test_each_copy_of_a_large_model_gets_a_worker_with_its_own_gpus(llama_8b, monkeypatch):
    class Started(Exception):
        pass

    def start(devices, *_):
        raise Started(devices)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2,1,0")
    monkeypatch.setattr(cluster, "local_workers", start)
    plan = plan_for("Llama-3.1-70B", node("H100", 8))
    assert (plan.gpu, list(plan.weight_limits)) == (0, [0, 1, "cpu"])
    with pytest.raises(Started) as started, engines.cluster_for(one_model(llama_8b, ModelSettings(), None), plan):
        pass
    assert started.value.args[0] == ["7,6", "5,4", "3,2", "1,0"]
