"""The docs' recipes on a real Slurm, with tiny models under the large ones' names and no more than the node has."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from actstore import open_store
from actstore.extract import extract_activations
from actstore.store import verify_store
from benchmarks.synthetic import LLAMA_8B, save_llama
from tests.support import slurm as slurm_support
from tests.support.reference import DOCS
from tests.support.slurm import FOR_SLURM, wait_until

pytestmark = pytest.mark.slow
SMALL_JOB = "--cpus-per-task=1", "--mem=3G"
MODELS = {"llama-3.1-8b": "llama", "qwen2.5-7b": "qwen2"}
SCRIPT, ARRAY_SCRIPT, JOBQUEUE_RECIPE = (
    block
    for block in re.findall(r"^```\w+\n(.*?)^```", (DOCS / "scaling.md").read_text(), re.DOTALL | re.MULTILINE)
    if FOR_SLURM in block
)


@pytest.fixture(scope="module")
def slurm():
    if not slurm_support.is_installed():
        pytest.skip(slurm_support.HOW_TO_INSTALL)
    with slurm_support.running_slurm() as running:
        running.environment["PATH"] = f"{Path(sys.executable).parent}:{running.environment['PATH']}"
        running.environment.pop("OMP_NUM_THREADS", None)
        yield running


@pytest.fixture(scope="module")
def project(tiny, sample, tmp_path_factory):
    """A folder with the models and a corpus of several partitions, and their store as one process makes it."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "corpus").mkdir()
    lines = [f"{number} {text}" for number in range(50) for text in sample.texts["text"]]
    (folder / "corpus/texts.txt").write_text("\n".join(lines))
    for name, family in MODELS.items():
        shutil.copytree(tiny(family), folder / name)
        extract_activations(folder / name, folder / "corpus", folder / "alone.zarr")
    return folder


@pytest.fixture
def scratch(slurm, tmp_path):
    slurm.environment["SCRATCH"] = str(tmp_path)
    return tmp_path


def log_of(job, folder):
    return "".join(path.read_text() for path in folder.glob(f"slurm-{job}*.out"))


def assert_as_made_alone(store, project, models):
    assert verify_store(store).ok
    assert set(open_store(store).info()["models"]) == set(models)
    for model in models:
        ours, alone = (open_store(path).select(model, unit="subword") for path in (store, project / "alone.zarr"))
        np.testing.assert_array_equal(ours["token_id"], alone["token_id"])
        np.testing.assert_array_equal(ours.values, alone.values)


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def test_a_job_that_is_requeued_in_mid_extraction_does_only_the_rest(slurm, project, scratch):
    job = slurm.submit(replaced(SCRIPT, {"--gpus all": "--gpus none"}), project, *SMALL_JOB)
    wait_until(lambda: any(scratch.glob("acts.zarr/models/*/records/*.json")) or "FAILED" in slurm.states(job))
    slurm.run("scontrol", "requeue", job)
    wait_until(lambda: slurm.states(job) == ["PENDING"])
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert slurm.final_states(job) == ["COMPLETED"], log_of(job, project)
    at_first, after = (int(n.replace(",", "")) for n in re.findall(r"([0-9,]+) tokens to run", log_of(job, project)))
    assert 0 < after < at_first
    assert_as_made_alone(scratch / "acts.zarr", project, ["llama-3.1-8b"])


def test_a_job_array_writes_two_models_into_one_new_store(slurm, project, scratch):
    job = slurm.submit(ARRAY_SCRIPT, project, *SMALL_JOB)
    wait_until(lambda: slurm.states(job) == ["RUNNING"] * 2, 60)
    assert slurm.final_states(job) == ["COMPLETED"] * 2, log_of(job, project)
    assert_as_made_alone(scratch / "acts.zarr", project, MODELS)


def test_dask_jobqueue_spreads_one_model_over_two_jobs(slurm, project, scratch, monkeypatch):
    smaller = {'"cores": 8': '"cores": 1', "96GB": "3GB", "jobs=16": "jobs=2", "/shared": str(scratch)}
    monkeypatch.setitem(slurm.environment, "DASK_JOBQUEUE__SLURM__INTERFACE", "lo")
    monkeypatch.setitem(slurm.environment, "DASK_JOBQUEUE__SLURM__WORKER_EXTRA_ARGS", "['--no-dashboard']")
    options = "{'dashboard_address': '127.0.0.1:0'}"
    monkeypatch.setitem(slurm.environment, "DASK_JOBQUEUE__SLURM__SCHEDULER_OPTIONS", options)
    # Added to the recipe, within its `with`: how many workers have computed something.
    count = "    print(len({task['worker'] for task in cluster.get_client().get_task_stream()}))\n"
    watched = {"    cluster.scale": "    cluster.get_client().get_task_stream()\n    cluster.scale"}
    assert slurm.run(sys.executable, "-c", replaced(JOBQUEUE_RECIPE, smaller | watched) + count, folder=project) == "2"
    assert_as_made_alone(scratch / "acts.zarr", project, ["llama-3.1-8b"])
    wait_until(lambda: not slurm.run("squeue", "--noheader"), 60)


def test_a_job_stays_within_its_memory_and_cores(slurm, scratch):
    """The weights take 1.1 GB as they are saved and 2.2 GB in float32, which Slurm would kill the job for."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 9, "vocab_size": 256}
    save_llama(scratch / "model", LLAMA_8B | shape)
    script = """#!/bin/bash
set -e
actstore doctor --json > doctor.json
TIMEFORMAT='busy %P%%'
time actstore extract --model model --limit 40 --store acts.zarr
time actstore probe acts.zarr --tasks upos --layers 4 --probe ridge,mlp --epochs 5
"""
    job = slurm.submit(script, scratch, "--cpus-per-task=1", "--mem=2200M")
    assert slurm.final_states(job) == ["COMPLETED"], log_of(job, scratch)
    seen = json.loads((scratch / "doctor.json").read_text())
    assert seen["cores"] == 1
    assert seen["memory"]["free"] < 2200 << 20
    assert "the checkpoint's own bfloat16" in log_of(job, scratch)
    busy = [float(percent) for percent in re.findall(r"busy ([0-9.]+)%", log_of(job, scratch))]
    assert len(busy) == 2
    assert max(busy) < 115

    greedy = f"#!/bin/bash\n{sys.executable} -c 'import time; held = b\"x\" * (1 << 29); time.sleep(30)'"
    assert slurm.final_states(slurm.submit(greedy, scratch, "--mem=200M")) != ["COMPLETED"]
