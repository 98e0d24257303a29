"""Files of format 1, as the product wrote them, must open in every later release. Never write them anew.

They hold a tiny GPT-2 with random weights over 30 sentences of the sample, with `ridge` and `mlp` probes and PCA.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from actstore import open_store
from actstore.extract import extract_activations
from actstore.probes import compare, fit_pca, fit_probes, load_probe, open_results
from actstore.report import write_report
from actstore.store import annotate, verify_store
from actstore.store.activations.reader import LayerReader
from tests.support.data import snapshot


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "format_1")


def test_the_store_is_whole(folder):
    assert verify_store(folder / "store.zarr").ok
    np.testing.assert_array_equal(
        open_store(folder / "store.zarr").select(where="upos == 'VERB'"), np.load(folder / "verbs.npy")
    )


def test_the_results_open_and_are_known_as_done(folder, notices):
    results = open_results(folder / "results")
    assert (len(results.scores), len(results.summary), len(results.dimensionality)) == (4, 2, 2)
    fit_probes(folder / "store.zarr", "upos", "ridge,mlp", out=results.path, hidden=8)
    assert "4 of 4 results are already" in notices.text
    assert "F1 by class" in write_report(results, full=True).read_text()


def test_a_saved_probe_gives_the_stored_predictions(folder):
    probe, results = load_probe(folder / "results", probe="ridge", layer=1), open_results(folder / "results")
    stored = results.table("predictions", probe="ridge", layer=1)
    values = open_store(folder / "store.zarr").select(layers=1).values[0, 0, stored["example"]]
    classes = (values @ probe.arrays["weight"].T + probe.arrays["bias"]).argmax(axis=1)
    assert np.array(probe.description["labels"])[classes].tolist() == stored["predicted"].tolist()
    assert load_probe(folder / "results", probe="mlp").arrays["hidden_weight"].shape == (8, 8)


def test_reading_changes_no_file(folder):
    before = snapshot(folder)
    results = open_results(folder / "results")
    assert (len(results.predictions) > 0, results.scores["superseded"].any()) == (True, False)
    assert open_store(folder / "store.zarr").info()["models"]["gpt2"]["complete"]
    assert snapshot(folder) == before


def test_both_take_further_work_and_lose_nothing(folder, tiny):
    store, out = folder / "store.zarr", folder / "results"
    before = {name: open_results(out).table(name) for name in ("scores", "predictions", "dimensionality", "variance")}
    extract_activations(tiny("bert"), None, store, layers=1)
    annotate(store, open_store(store).texts[["text"]].assign(mood=["x", "y"] * 15))
    analyses = {"scores": partial(fit_probes, tasks="upos,mood"), "dimensionality": fit_pca, "similarity": compare}
    for name, analysis in analyses.items():
        used, fresh = (analysis(store, layers=1, out=where).table(name) for where in (out, None))
        pd.testing.assert_frame_equal(used.drop(columns="run"), fresh.drop(columns="run"))
    assert verify_store(store).ok
    for name, earlier in before.items():
        kept = earlier.drop(columns=["superseded", "delta", "separability_gap"], errors="ignore")
        assert len(kept.merge(open_results(out).table(name))) == len(kept)


def test_results_are_not_taken_for_those_of_other_values_under_the_same_names(folder, monkeypatch, notices):
    read = LayerReader.read
    monkeypatch.setattr(LayerReader, "read", lambda *given: np.square(values := read(*given), out=values))
    earlier = open_results(folder / "results").table("scores", probe="ridge")
    later = fit_probes(folder / "store.zarr", "upos", out=folder / "results", hidden=8).scores
    assert "already" not in notices.text
    assert later["accuracy"].tolist() != earlier["accuracy"].tolist()
    assert open_results(folder / "results").table("scores", probe="ridge")["superseded"].sum() == 2
