"""Files of format 1, as the product wrote them, must open in every later release. Never write them anew.

They hold a tiny GPT-2 with random weights over 30 sentences of the sample, with `ridge` and `mlp` probes and PCA.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from actstore import open_store
from actstore.probes import fit_probes, load_probe, open_results
from actstore.report import write_report
from actstore.store import verify_store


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
