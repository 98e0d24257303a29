import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial

import distributed
import numpy as np
import pandas as pd
import pytest
import threadpoolctl

from actstore import ActstoreError, open_store
from actstore.compute import cluster as cluster_module
from actstore.compute import gpus
from actstore.compute.cluster import open_cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.placement import Placement
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.probes import fit_pca, fit_probes
from actstore.query import copy_store
from actstore.store import verify_store
from tests.support.data import given_splits, planted_classes, text_store


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """A scheduler and two workers, started as a user would start them. A worker that dies is replaced."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    quiet = {"stderr": subprocess.DEVNULL, "cwd": tmp_path_factory.mktemp("elsewhere"), "start_new_session": True}
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as running:
        for arguments in (
            ["scheduler", "--port", str(port)],
            ["worker", address, "--nworkers", "2", "--nthreads", "1"],
        ):
            process = running.enter_context(subprocess.Popen([*dask, *arguments, *loopback], **quiet))
            running.callback(os.killpg, process.pid, signal.SIGKILL)
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield client


def numbers(results):
    return results.scores.select_dtypes("number")


@pytest.mark.slow
def test_two_workers_give_the_store_and_scores_of_one_process_even_if_one_is_killed(scheduler, tiny, store, tmp_path):
    settings = {"components": "resid,attn", "partition_rows": 256, "batch_tokens": 128}
    alone = extract_activations(tiny("gpt2"), SAMPLE, tmp_path / "alone.zarr", **settings)
    victim, records_at_death = next(iter(scheduler.run(os.getpid).values())), []

    def kill_in_mid_run():
        deadline = time.monotonic() + 120
        while len(records := list(store.glob("models/gpt2/records/*.json"))) < 3 and time.monotonic() < deadline:
            time.sleep(0.005)
        os.kill(victim, signal.SIGKILL)
        records_at_death.append(len(records))

    killer = threading.Thread(target=kill_in_mid_run)
    killer.start()
    shared = extract_activations(tiny("gpt2"), SAMPLE, store, scheduler=scheduler.scheduler.address, **settings)
    killer.join()
    assert records_at_death[0] < shared.info()["models"]["gpt2"]["partitions"]
    assert verify_store(store).ok
    for component in ("resid", "attn"):
        np.testing.assert_allclose(shared.select(component=component), alone.select(component=component), atol=1e-4)
    scheduler.wait_for_workers(2, timeout=60)
    on_workers = fit_probes(alone, "upos,lemma", component="resid,attn", scheduler=scheduler)
    pd.testing.assert_frame_equal(numbers(on_workers), numbers(fit_probes(alone, "upos,lemma", component="resid,attn")))


def test_the_rows_of_a_single_layer_are_shared_out(scheduler, store):
    values, labels = planted_classes(9000, 8, 5, noise=3, offset=100)
    values[0, 17] *= 1000
    opened = text_store(store, values, label=labels, split=given_splits(9000))
    with distributed.get_task_stream(scheduler) as stream:
        shared = fit_probes(opened, "label", scheduler=scheduler)
    assert sum(task["key"][0].startswith("share") for task in stream.data) == 2
    pd.testing.assert_frame_equal(numbers(shared), numbers(fit_probes(opened, "label")))
    pd.testing.assert_frame_equal(fit_pca(opened, scheduler=scheduler).dimensionality, fit_pca(opened).dimensionality)


def test_the_client_that_is_open_is_used(scheduler):
    with distributed.Client(scheduler.scheduler.address) as client, open_cluster(Placement(), "cupy") as cluster:
        assert (cluster.client, cluster.n_workers) == (client, 2)


def test_a_store_that_workers_cannot_see_is_refused(scheduler, tiny):
    with pytest.raises(ActstoreError, match=r"2 of 2 workers.*cannot see"):
        extract_activations(tiny("gpt2"), SAMPLE, "memory://unseen.zarr", scheduler=scheduler)
    private = extract_activations(tiny("gpt2"), SAMPLE, "memory://unseen.zarr", layers=0)
    with pytest.raises(ActstoreError, match="cannot see"):
        fit_probes(private, "upos", scheduler=scheduler)


def test_local_workers_get_a_gpu_each_and_their_share_of_cores(monkeypatch):
    monkeypatch.setattr(gpus, "count_gpus", lambda library: 3)
    monkeypatch.setattr(gpus, "gpu_problem", lambda library, gpu=0: None)
    monkeypatch.setattr(gpus, "gpu_name", lambda library, gpu: "a stand-in")
    monkeypatch.setattr(cluster_module, "usable_cores", lambda: 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc,6")
    before = dict(os.environ)
    with open_cluster(Placement(gpus="1,2"), "cupy") as cluster:
        assert (cluster.gpu, cluster.n_workers) == (0, 2)
        assert sorted(cluster.client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["6", "GPU-abc"]
        pools = cluster.client.run(lambda: (np.ones(1), threadpoolctl.threadpool_info())[1]).values()
        assert {pool["num_threads"] for of_worker in pools for pool in of_worker} == {2}
    assert dict(os.environ) == before
    assert gpus.visible_devices([0, 2]) == "4,6"
    with open_cluster(Placement(gpus="2"), "cupy") as cluster:
        assert (cluster.client, cluster.gpu) == (None, 2)


@pytest.mark.slow
def test_local_workers_extract(tiny, tiny_store, store):
    opened = extract_activations(tiny("bert"), SAMPLE, store, workers=2, partition_rows=512, batch_tokens=128)
    np.testing.assert_allclose(opened.select(), open_store(tiny_store).select("bert"), atol=1e-4)


def test_jobs_get_their_parts_and_an_error_reaches_the_caller():
    results = {}
    with open_cluster(Placement(gpus="none"), "cupy") as cluster:
        run_jobs(cluster, [Job(max, [partial(int, n), partial(int, 2)]) for n in range(4)], results.__setitem__)
        assert results == {0: 2, 1: 2, 2: 2, 3: 3}
        with pytest.raises(ValueError, match="invalid literal"):
            run_jobs(cluster, [Job(partial(int, "x"))], results.__setitem__)


def test_a_worker_with_many_threads_runs_two_jobs_on_its_gpu():
    def job():
        start = time.monotonic()
        time.sleep(0.1)
        return start, time.monotonic()

    spans = []
    options = {
        "processes": False,
        "protocol": "tcp",
        "n_workers": 1,
        "threads_per_worker": 8,
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.Client(set_as_default=False, host="127.0.0.1", **options) as client:
        run_jobs(cluster_module.Cluster(client, 0), [Job(job)] * 8, lambda _, span: spans.append(span))
    assert max(sum(start <= moment < stop for start, stop in spans) for moment, _ in spans) == 2


@pytest.mark.slow
def test_workers_tokenise_extract_copy_and_decompose_a_corpus_of_many_segments(
    scheduler, tiny, tiny_store, sample, store, tmp_path, small_segments
):
    on_workers, texts = {"scheduler": scheduler}, sample.texts_between(0, 50)
    shared = extract_activations(tiny("gpt2"), texts, store, partition_rows=256, layers=2, **on_workers)
    copy = copy_store(shared, tmp_path / "copy", **on_workers)
    np.testing.assert_allclose(
        copy.select(), open_store(tiny_store).select("gpt2", layers=2, where="text < 50"), atol=1e-4
    )
    there, here = (fit_pca(copy, **placement).table("variance") for placement in (on_workers, {}))
    np.testing.assert_allclose(there["cumulative"], here["cumulative"])
    assert verify_store(store).ok
