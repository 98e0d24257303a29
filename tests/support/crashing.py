"""Runs `extract` in forked children that die, or find the disk full, at chosen moments.

`python -m tests.support.crashing MODEL FOLDER MOMENT...` prints, for each fault and moment, what a reader then saw.
"""

import builtins
import errno
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import transformers.models.gpt2.modeling_gpt2  # noqa: F401
import zarr  # noqa: F401

import actstore.extract.execution  # noqa: F401  (loaded once, before any fork)
from actstore import ActstoreError, open_store
from actstore.cli import main
from actstore.corpus import SAMPLE, load_corpus, segments
from actstore.store import verify_store
from actstore.store.activations import partitions
from actstore.store.io import durable


class Faulty:
    """Counts each file's writing, renaming and what follows as steps, and fails at one of them."""

    def __init__(self, fault, moment):
        self.fault, self.left, self.lock = fault, moment, threading.RLock()
        partitions.MOST_CACHED_BYTES = 0 if moment % 2 else 1 << 30  # both ways of writing
        replace = Path.replace
        durable.open = self.open
        Path.replace = lambda path, target: (self.step(), replace(path, target), self.step())[1]

    def open(self, path, mode):
        stream = builtins.open(path, mode)  # noqa: SIM115
        with self.lock:
            if self.left == 1 and self.fault != "ctrl-c":
                stream.write(b"half of a file")
                stream.flush()
            self.step()
        return stream

    def step(self):
        with self.lock:
            self.left -= 1
            if self.left <= 0 and self.fault == "full disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if self.left == 0:
                os.kill(os.getpid(), {"kill": signal.SIGKILL, "ctrl-c": signal.SIGINT}[self.fault])


def extract(model, store, fault=None, moment=10**9, flags=("--limit", "60")):
    """The child's exit status, and how many steps it took if it ended well."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        faulty = Faulty(fault, moment)
        try:
            main(["extract", "--model", model, "--store", str(store), "--partition-rows", "256", *flags])
        except SystemExit as stop:
            os.write(writing, str(moment - faulty.left).encode())
            os._exit(1 if stop.code else 0)
        os._exit(99)
    os.close(writing)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status, int(os.read(reading, 20) or 0)


def reads(store):
    try:
        return open_store(store).select().values.tobytes()
    except ActstoreError:
        return None


def aftermath(model, store, fault, step, clean):
    shutil.rmtree(store, ignore_errors=True)
    status, _ = extract(model, store, fault, step)
    between = reads(store)
    resumed, _ = extract(model, store)
    return {
        "failed": status != 0 and status != 99,
        "read as whole in between": between is not None and (fault != "ctrl-c" or between != clean),
        "resumed to the clean values": resumed == 0 and clean is not None and reads(store) == clean,
        "files written by a second rerun": extract(model, store)[1],
        "partial files left": len(list(store.rglob("*.partial"))),
    }


def aftermath_of_appends(model, folder, moments):
    """The store that is appended to is a copy of the clean one."""
    segments.SEGMENT_CHARACTERS = 1500
    texts, store = load_corpus(SAMPLE).texts["text"][100:150], Path(folder, "grown.zarr")
    Path(folder, "more.txt").write_text("\n".join(texts))
    flags = "--append", "--data", str(Path(folder, "more.txt"))

    def append(*fault, anew=False):
        if anew:
            shutil.rmtree(store, ignore_errors=True)
            shutil.copytree(Path(folder, "clean.zarr"), store)
        return extract(model, store, *fault, flags=flags)

    (_, n_steps), before = append(anew=True), reads(Path(folder, "clean.zarr"))
    after = reads(store)
    assert after not in (None, before)
    earlier_manifest = Path(folder, "clean.zarr", "corpus/manifest.json").read_bytes()
    for moment in moments:
        status, _ = append("kill", 1 + int(moment * (n_steps - 2)), anew=True)
        is_committed = (store / "corpus/manifest.json").read_bytes() != earlier_manifest
        # Zarr's own metadata is written after the manifest, so until the rerun it may lag.
        problems = [line for line in verify_store(store).problems if not (is_committed and "plain xarray" in line)]
        yield {
            "failed": status == -signal.SIGKILL,
            "read as its manifest says": reads(store) == (after if is_committed else before) and not problems,
            "resumed to the clean values": append()[0] == 0 and reads(store) == after and verify_store(store).ok,
            "files written by a second rerun": append()[1],
        }


if __name__ == "__main__":
    model, folder, *moments = sys.argv[1:]
    _, n_steps = extract(model, Path(folder, "clean.zarr"))
    clean, store = reads(Path(folder, "clean.zarr")), Path(folder, "store.zarr")
    steps = [1 + int(float(moment) * (n_steps - 2)) for moment in moments]  # all before the last record is in place
    faults = "kill", "full disk", "ctrl-c"
    seen = {fault: [aftermath(model, store, fault, step, clean) for step in steps] for fault in faults}
    print(json.dumps(seen | {"append": list(aftermath_of_appends(model, folder, map(float, moments)))}))
