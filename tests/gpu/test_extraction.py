import numpy as np
import pandas as pd
import pytest
import torch

from actstore import ActstoreError, open_store
from actstore.corpus import SAMPLE, load_corpus
from actstore.extract import extract_activations
from actstore.extract.planning import ExtractionPlan
from actstore.probes import fit_probes
from actstore.store import verify_store
from actstore.store.activations import partitions
from actstore.workflows import score
from tests.support.models import byte_level_tokenizer, relative_error, save_tiny, tiny_model

pytestmark = pytest.mark.gpu


@pytest.fixture
def both(sample, store, torch_gpus, rehearsing):
    """Extracts on the GPU and on the CPU into one store."""

    def extract(model, data=None, on_gpu=(), **settings):
        data = load_corpus(sample, limit=60) if data is None else data
        extract_activations(model, data, store, name="cpu", gpus="none", **settings)
        opened = extract_activations(
            model, data, store, name="gpu", gpus=torch_gpus, partition_rows=64, **settings, **dict(on_gpu)
        )
        assert rehearsing or opened.info()["models"]["gpu"]["provenance"]["device"] == "cuda"
        return opened

    return extract


@pytest.mark.parametrize("family", ["llama", "bert", "gemma2", "t5"])
def test_cuda_gives_the_values_of_the_cpu(family, tiny, both):
    opened = both(tiny(family), components="resid,attn")
    for component in ("resid", "attn"):
        assert relative_error(*opened.select(component=component).values) < 1e-3


@pytest.mark.parametrize("pool", ["mean", "max"])
def test_pooling_on_the_device(pool, tiny, both):
    assert relative_error(*both(tiny("bert"), unit="word", pool=pool, dtype="float16").select().values) < 2e-3


def test_longer_texts_are_packed_and_written_past_the_cache(sample, both, store, tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "MOST_CACHED_BYTES", 0)
    folder = save_tiny(
        tmp_path / "wide", "llama", hidden_size=1024, max_position_embeddings=1024, initializer_range=0.02
    )
    texts = [" ".join(sample.texts["text"][first : first + 1 + first % 9]) for first in range(20)]
    assert relative_error(*both(folder, texts).select(unit="subword").values) < 1e-3
    assert verify_store(store).ok


def test_sixteen_bits_stay_close_and_pack(tiny, both, notices):
    opened = both(tiny("llama"), on_gpu={"compute_dtype": "bfloat16"})
    assert relative_error(opened.select("gpu"), opened.select("cpu")) < 0.15
    assert "slower" not in notices.text


def test_int8_is_packed_on_the_device(tiny, both):
    assert relative_error(*both(tiny("llama"), dtype="int8").select().values) < 0.03


def test_large_bfloat16_values_are_encoded_on_the_device(store, rehearsing):
    model = tiny_model("llama", hidden_size=128).to("cpu" if rehearsing else "cuda", torch.bfloat16)
    embeddings = model.get_input_embeddings().weight.data.mul_(1e6)
    stored = extract_activations(model, SAMPLE, store, tokenizer=byte_level_tokenizer(), limit=100, layers=0)
    rows = stored.select(unit="subword")
    np.testing.assert_array_equal(rows[0, 0], embeddings.float().cpu().numpy()[rows["token_id"].values])


def test_rows_can_be_gathered_on_the_host(tiny, both, monkeypatch):
    monkeypatch.setattr(ExtractionPlan, "gathers_on_host", True)
    assert relative_error(*both(tiny("bert"), unit="word", pool="mean").select().values) < 1e-3


def test_offloaded_weights(both, tmp_path):
    folder = save_tiny(tmp_path / "deep", "llama", num_hidden_layers=8)
    assert relative_error(*both(folder, on_gpu={"max_memory": "500kB"}).select().values) < 1e-3


def test_an_overflow_is_found_on_the_device(store, rehearsing):
    model = tiny_model("gpt2").to("cpu" if rehearsing else "cuda")
    model.transformer.h[1].mlp.c_proj.bias.data[0] = 1e5
    with pytest.raises(ActstoreError, match="resid layer 2 overflows"):
        extract_activations(model, ["The cat sat."], store, tokenizer=byte_level_tokenizer(), dtype="float16")


def test_a_store_of_the_cpu_is_added_to_and_its_probe_scores(tiny, store, torch_gpus):
    extract_activations(tiny("gpt2"), SAMPLE, store, layers=[2], gpus="none")
    results = fit_probes(extract_activations(tiny("gpt2"), None, store, gpus=torch_gpus), "upos", layers=2, gpus="none")
    on_gpu, on_cpu = (score(results.path, ["The cat sat"], gpus=gpus)["score"] for gpus in (torch_gpus, "none"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)


def test_workers_share_the_gpus(tiny, tiny_store, store, rehearsing):
    if rehearsing:
        pytest.skip("workers on a CPU have tests of their own")
    opened = extract_activations(
        tiny("gpt2"), SAMPLE, store, gpus="all", workers=2, partition_rows=512, batch_tokens=128
    )
    np.testing.assert_allclose(opened.select(), open_store(tiny_store).select("gpt2"), atol=1e-3)
    on_gpus, on_cpu = (
        fit_probes(opened, "upos", **place) for place in ({"gpus": "all", "workers": 2}, {"gpus": "none"})
    )
    pd.testing.assert_frame_equal(on_gpus.scores, on_cpu.scores, atol=2e-3)
