import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from actstore import ActstoreError, open_store
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.store import remove_model, verify_store
from actstore.store.io.files import Files
from actstore.store.io.locks import model_lock

MOMENTS = np.random.default_rng(0).random(20).tolist()
SURVIVED = {
    "failed": True,
    "read as whole in between": False,
    "resumed to the clean values": True,
    "files written by a second rerun": 0,
    "partial files left": 0,
}


@pytest.mark.parametrize("moments", [MOMENTS[:1], pytest.param(MOMENTS[1:], marks=pytest.mark.slow)], ids=["1", "19"])
def test_an_extraction_that_is_cut_short_resumes(moments, tiny, tmp_path):
    command = [sys.executable, "-m", "tests.support.crashing", tiny("gpt2"), tmp_path, *map(str, moments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    expected = {fault: [SURVIVED] * len(moments) for fault in ("kill", "full disk", "ctrl-c")}
    appended = {"read as its manifest says": True, "resumed to the clean values": True}
    expected["append"] = [{"failed": True, **appended, "files written by a second rerun": 0}] * len(moments)
    assert json.loads(done.stdout.splitlines()[-1]) == expected, done.stderr


def test_a_store_without_its_corpus_resumes_only_with_that_corpus(tiny, store, tmp_path):
    for path, data in ((store, None), (tmp_path / "own.zarr", ["The cat sat."])):
        expected = extract_activations(tiny("gpt2"), data, path, limit=3).select().values
        shutil.rmtree(path / "models")
        (path / "corpus/manifest.json").unlink()
        if data:
            with pytest.raises(ActstoreError, match="again, with its --data"):
                extract_activations(tiny("gpt2"), None, path, limit=3)
        np.testing.assert_array_equal(extract_activations(tiny("gpt2"), data, path, limit=3).select(), expected)


def test_one_writer_per_model_and_a_dead_one_blocks_nobody(tiny, store):
    extract_activations(tiny("gpt2"), ["The cat sat."], store, layers=0)
    holding = (
        "import sys, time; from actstore.store.io.locks import *; from actstore.store.io.files import Files\n"
        "with model_lock(Files(sys.argv[1]), 'gpt2'): print(flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", holding, store], stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            for change in (lambda: extract_activations(tiny("gpt2"), None, store), lambda: remove_model(store, "gpt2")):
                with pytest.raises(ActstoreError, match="Another process is writing gpt2"):
                    change()
            assert extract_activations(tiny("bert"), None, store).select("gpt2").sizes["layer"] == 1
        finally:
            holder.send_signal(signal.SIGKILL)
    assert extract_activations(tiny("gpt2"), None, store).select("gpt2").sizes["layer"] == 4


@pytest.mark.slow
def test_different_models_are_extracted_into_one_new_store_at_once(tiny, tiny_store, store):
    command = [
        sys.executable,
        "-m",
        "actstore",
        "extract",
        "--store",
        store,
        "--data",
        SAMPLE,
        "--partition-rows",
        "2048",
    ]
    with (
        subprocess.Popen([*command, "--model", tiny("gpt2")]) as one,
        subprocess.Popen([*command, "--model", tiny("bert")]) as other,
    ):
        assert (one.wait(), other.wait()) == (0, 0)
    assert verify_store(store).ok
    np.testing.assert_allclose(open_store(store).select(), open_store(tiny_store).select(), atol=1e-4)


def test_finished_models_can_be_read_beside_an_unfinished_one(tiny, store):
    extract_activations(tiny("gpt2"), ["The cat sat."], store)
    opened = extract_activations(tiny("bert"), None, store)
    (store / "models/bert/records/0.json").unlink()
    with model_lock(Files(store), "bert"):
        assert np.isfinite(opened.select("gpt2")).all()
        assert [model["complete"] for model in opened.info()["models"].values()] == [False, True]
    remove_model(store, "bert")
    assert opened.models == ["gpt2"]
    assert verify_store(store).ok
