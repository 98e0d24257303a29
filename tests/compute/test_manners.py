"""On a shared node, actstore stays within the user's limit of threads, and works in a forked process."""

import atexit
import gc
import os
import subprocess
import sys
from types import ModuleType

import pytest
import threadpoolctl
import torch

from actstore.cli import main
from actstore.compute import cores
from actstore.compute.cluster import Cluster, open_cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.placement import Placement
from actstore.extract import extract_activations
from tests.support.models import byte_level_tokenizer, tiny_model

FORKING = """
import multiprocessing, sys
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.probes import fit_probes

def work(name):
    store = extract_activations(sys.argv[1], SAMPLE, f"{name}.zarr", limit=60, layers="1,2")
    return fit_probes(store, "upos", "ridge,mlp", epochs=2, control="none").scores["accuracy"].round(2).tolist()

in_parent = work("parent")
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(work, ["child"]).get(90) == [in_parent]
"""


@pytest.fixture
def eight_cores(monkeypatch):
    """A machine of eight cores, on which BLAS and PyTorch have started with eight threads."""
    import scipy.linalg  # noqa: F401

    monkeypatch.setattr(cores, "allowed_cores", lambda: 8)
    for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "RAYON_NUM_THREADS"):
        monkeypatch.setenv(name, "")
    torch_threads = torch.get_num_threads()
    with threadpoolctl.threadpool_limits(8, "blas"):
        torch.set_num_threads(8)
        yield
    torch.set_num_threads(torch_threads)


def blas_threads():
    return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")


def threads_in_jobs(n_jobs):
    seen = []
    run_jobs(Cluster(None, None), [Job(blas_threads)] * n_jobs, lambda _, threads: seen.append(threads))
    return seen


@pytest.mark.usefixtures("eight_cores")
@pytest.mark.parametrize(
    ("variable", "value", "limit"),
    [
        ("OMP_NUM_THREADS", "", 8),
        ("OMP_NUM_THREADS", "1", 1),
        ("OMP_NUM_THREADS", "3,2", 3),
        ("OMP_NUM_THREADS", "64", 8),
        ("SLURM_CPUS_PER_TASK", "2", 2),
    ],
)
def test_jobs_stay_within_a_limit_in_the_environment(variable, value, limit, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert threads_in_jobs(1) == [limit]
    assert threads_in_jobs(12)[0] == 1
    assert max(threads_in_jobs(12)) <= limit
    assert blas_threads() == 8


@pytest.mark.usefixtures("eight_cores")
def test_a_limit_set_through_threadpoolctl_is_not_raised():
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert threads_in_jobs(1) == [2]


@pytest.mark.usefixtures("eight_cores")
def test_a_model_runs_within_the_limit(store, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    model, seen = tiny_model("gpt2"), set()
    model.transformer.h[0].register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    extract_activations(model, ["The cat sat."], store, tokenizer=byte_level_tokenizer())
    assert seen == {1}
    assert torch.get_num_threads() == 8


@pytest.mark.slow
@pytest.mark.usefixtures("eight_cores")
def test_local_workers_share_the_limit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with open_cluster(Placement(workers=1, gpus="none"), "cupy") as cluster:
        (environment,) = cluster.client.run(lambda: dict(os.environ)).values()
    assert (environment["OMP_NUM_THREADS"], environment["OPENBLAS_NUM_THREADS"]) == ("2", "1")


@pytest.mark.slow
def test_a_forked_process_extracts_and_probes_after_its_parent_has(tiny, tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}  # with one thread, OpenMP starts no team that could hang
    command = [sys.executable, "-c", FORKING, tiny("gpt2")]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("has_triton", [True, False])
def test_objects_are_left_uncollected_at_exit_only_without_triton(has_triton, monkeypatch):
    at_exit, frozen = [], []
    monkeypatch.setattr(atexit, "register", at_exit.append)
    monkeypatch.setattr(gc, "freeze", lambda: frozen.append(True))
    with pytest.raises(SystemExit):
        main(["--version"])
    monkeypatch.setitem(sys.modules, "triton", ModuleType("triton"))
    if not has_triton:
        monkeypatch.delitem(sys.modules, "triton")
    at_exit[0]()
    assert bool(frozen) != has_triton
