import numpy as np
import pandas as pd
import pytest

from actstore.extract import add_activations, extract_activations
from actstore.probes import compare, fit_pca, fit_probes, steer
from actstore.probes.methods import inputs, ridge_systems
from tests.support.data import given_splits, planted_classes

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["float16", "float32"])
def planted(request, tmp_path_factory):
    values, labels = planted_classes(6000, 24, 400, layers=2, offset=5)
    values[:, 3] *= 500
    columns = {
        "many": labels,
        "two": labels < "c0200",
        "size": values[0, :, 0],
        "tags": [[label[-1], label[-2]] for label in labels],
    }
    table = pd.DataFrame({"text": [f"t {n}" for n in range(6000)], "split": given_splits(6000), **columns})
    path = tmp_path_factory.mktemp("planted") / "s.zarr"
    return add_activations(values.astype(request.param), path, name="m", data=table, unit="text")


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    values, labels = planted_classes(1200, 8, 2, layers=3, noise=0.7)
    table = pd.DataFrame({"text": [f"w{n}" for n in range(1200)], "target index": 0, "label": labels})
    path = tmp_path_factory.mktemp("words") / "s.zarr"
    return add_activations(values.astype(np.float16), path, name="m", data=table, pool="mean")


ANALYSES = {
    "ridge": lambda store, gpus: fit_probes(store, "many,two,size:regression,tags", layers=1, gpus=gpus).scores,
    "no intercept": lambda store, gpus: fit_probes(store, "many,two", alpha=1, intercept=False, gpus=gpus).scores,
    "pca": lambda store, gpus: fit_pca(store, gpus=gpus).dimensionality,
    "cka": lambda store, gpus: compare(store, gpus=gpus).similarity,
}


@pytest.mark.parametrize("analysis", ANALYSES)
def test_cupy_gives_the_results_of_numpy(analysis, planted, cupy_gpus, monkeypatch, notices):
    monkeypatch.setattr(ridge_systems, "WIDEST_SYMMETRIC", 10)
    on_gpu = ANALYSES[analysis](planted, cupy_gpus)
    assert "Computing on GPU 0" in notices.text
    pd.testing.assert_frame_equal(on_gpu, ANALYSES[analysis](planted, "none"), atol=2e-3)


def test_heads_and_pairs(tiny, sample, store, cupy_gpus):
    texts = sample.texts["text"][sample.texts["text"].str.len() > 20]
    pairs = pd.DataFrame({"text": texts, "start": 0, "end": 3, "start2": 8, "end2": 16, "label": texts < "M"})
    opened = extract_activations(tiny("gpt2"), pairs, store, components="attn", layers=2, dtype="float16", gpus="none")
    for heads in ("mean", [0, 2]):
        on_gpu, on_cpu = (
            fit_probes(opened, "label", component="attn", heads=heads, gpus=gpus) for gpus in (cupy_gpus, "none")
        )
        assert "start2" in on_gpu.examples
        pd.testing.assert_frame_equal(on_gpu.predictions, on_cpu.predictions, atol=1e-3)


def test_logistic_and_class_means(words, cupy_gpus):
    on_gpu, on_cpu = (
        fit_probes(words, "label", "logistic,mean-diff", layers=2, gpus=gpus).scores for gpus in (cupy_gpus, "none")
    )
    assert on_gpu["accuracy"].tolist() == pytest.approx(on_cpu["accuracy"].tolist(), abs=0.005)


@pytest.mark.parametrize("probe", ["mlp", "mix", "bilstm", "bilstm-mix"])
def test_trained_probes(probe, words, torch_gpus, monkeypatch):
    monkeypatch.setattr(inputs, "BUFFER_BYTES", 1)  # the CPU then reads rows again, and a GPU keeps them
    settings = {"layers": 2, "hidden": 8, "epochs": 3, "learning_rate": 0.01, "control": "none"}
    on_gpu, on_cpu = (fit_probes(words, "label", probe, gpus=gpus, **settings).scores for gpus in (torch_gpus, "none"))
    assert on_cpu["accuracy"].item() > 0.9
    assert on_gpu["accuracy"].item() == pytest.approx(on_cpu["accuracy"].item(), abs=0.03)


def test_steering(words, torch_gpus):
    on_gpu, on_cpu = (steer(words, "label", layers=2, epochs=3, gpus=gpus).steering for gpus in (torch_gpus, "none"))
    assert on_gpu["flip_rate"].tolist() == pytest.approx(on_cpu["flip_rate"].tolist(), abs=0.05)
