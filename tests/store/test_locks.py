"""Locks on file systems whose `flock` is missing, or holds only within a node."""

import errno
import fcntl
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from actstore import ActstoreError
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.probes import fit_probes
from actstore.store import verify_store
from actstore.store.io import locks
from actstore.store.io.files import Files
from actstore.store.io.locks import FolderLock, model_lock

LEASE = ".locks/model-gpt2.lease"


@pytest.fixture(params=["no flock", "localflock"])
def lustre(request, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "no flock":
        monkeypatch.setattr(fcntl, "flock", unsupported)
    else:
        mounts = [
            SimpleNamespace(mountpoint="/", opts="rw"),
            SimpleNamespace(mountpoint=str(tmp_path), opts="rw,localflock"),
        ]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)


def claim_of_another_node():
    return json.dumps({"token": "theirs", "host": "another node", "pid": 1, "time": time.time()}).encode()


@pytest.mark.usefixtures("lustre")
def test_a_job_requeued_on_another_node_outwaits_its_own_lease(tiny, store, tmp_path):
    extract_activations(tiny("gpt2"), SAMPLE, store, limit=40, layers=1)
    Files(store).write(LEASE, claim_of_another_node())
    opened = extract_activations(tiny("gpt2"), None, store, layers=2)
    assert verify_store(store).ok
    assert not (store / LEASE).exists()
    assert fit_probes(opened, "upos", out=tmp_path / "results").scores["layer"].tolist() == [1, 2]


@pytest.mark.usefixtures("lustre")
def test_a_live_writer_on_another_node_is_respected(store):
    files = Files(store)
    files.write(LEASE, claim_of_another_node())
    renewal = threading.Timer(0.3, lambda: files.write(LEASE, claim_of_another_node()))
    renewal.start()
    with pytest.raises(ActstoreError, match="Another process"), model_lock(files, "gpt2"):
        pass
    renewal.join()


@pytest.mark.usefixtures("lustre")
def test_a_writer_whose_lease_was_taken_writes_nothing_more(store):
    with model_lock(Files(store), "gpt2") as locked:
        Files(store).write(LEASE, claim_of_another_node())
        with pytest.raises(ActstoreError, match="lapsed"):
            locked.write("late", b"")
        with pytest.raises(ActstoreError, match="lapsed"):
            locked.write_unsynced("late", [], bypass_cache=False)
    assert not (store / "late").exists()


@pytest.mark.usefixtures("lustre")
def test_writers_of_a_results_folder_take_turns(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add_one(_):
        lock = FolderLock(tmp_path, ".lock")
        with lock, lock:
            assert (tmp_path / ".lock.lease").exists()
            count = int(counter.read_text())
            time.sleep(0.01)
            counter.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(8)))
    assert counter.read_text() == "8"
