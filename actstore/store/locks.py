"""One writer at a time for each model and for the corpus. A dead process's lock blocks nobody."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import filelock
import psutil

from actstore.messages import ActstoreError, DamagedStoreError
from actstore.store.files import LOCKS, Files

LEASE_SECONDS = 60
_CORPUS_WAIT_SECONDS, _APPEND_WAIT_SECONDS = 600, 24 * 3600


def model_lock(files: Files, label: str) -> AbstractContextManager[Files]:
    """Refuses at once if it is held. Write through the files that it gives: they refuse once the lock is lost."""
    return _lock(files, f"model-{label}", label, 0)


def corpus_lock(files: Files) -> AbstractContextManager[Files]:
    """Waits if it is held, which is never for long."""
    return _lock(files, "corpus", "the corpus", _CORPUS_WAIT_SECONDS)


def append_lock(files: Files) -> AbstractContextManager[Files]:
    """Appends take turns, since each numbers its texts after those of the last."""
    return _lock(files, "append", "an append", _APPEND_WAIT_SECONDS)


@contextmanager
def _lock(files: Files, name: str, what: str, wait: float) -> Iterator[Files]:
    with ExitStack() as held:
        try:
            if files.local_path:  # the system drops these when their process dies
                held.enter_context(filelock.FileLock(files.local_path / LOCKS / name, timeout=wait))
            else:
                lease = _Lease(files, f"{LOCKS}/{name}", what)
                held.enter_context(lease.held(wait))
                files = files.guarded_by(lease.require)
        except filelock.Timeout as error:
            lapses = "" if files.local_path else f" If it has died, its lock lapses within {LEASE_SECONDS} seconds."
            raise ActstoreError(
                f"Another process is writing {what} in {files.location}. Wait for it to end.{lapses}"
            ) from error
        yield files


class _Lease:
    """For object storage, which has no locks: a file that is created only if absent, and renewed while it is held."""

    def __init__(self, files: Files, path: str, what: str) -> None:
        self._files, self._path, self._what, self._token = files, path, what, uuid.uuid4().hex

    def require(self) -> None:
        """Asks the store and not a clock, so that it holds after a suspension, and on workers."""
        if self._holder().get("token") != self._token:
            raise ActstoreError(
                f"The lock on {self._what} in {self._files.location} lapsed, and another process may have taken it. "
                "What was finished is kept: run the command again."
            )

    @contextmanager
    def held(self, wait: float) -> Iterator[None]:
        deadline = time.monotonic() + wait
        while not self._take():
            if time.monotonic() >= deadline:
                raise filelock.Timeout(self._path)
            time.sleep(0.2)
        ended = threading.Event()
        renewing = threading.Thread(target=self._renew_until, args=(ended,), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            ended.set()
            renewing.join()
            if self._holder().get("token") == self._token:
                self._files.delete(self._path)

    def _take(self) -> bool:
        if self._files.create(self._path, self._claim()):
            return True
        holder = self._holder()
        is_dead_here = holder.get("host") == _host() and not psutil.pid_exists(holder["pid"])
        if not is_dead_here and time.time() - holder.get("time", 0) < LEASE_SECONDS:
            return False
        # Others may be taking it over too. The last to write has it.
        self._files.write(self._path, self._claim())
        time.sleep(1)
        return self._holder().get("token") == self._token

    def _renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(LEASE_SECONDS / 6):
            with suppress(ActstoreError):
                if self._holder().get("token") == self._token:
                    self._files.write(self._path, self._claim())

    def _claim(self) -> bytes:
        return json.dumps({"token": self._token, "host": _host(), "pid": os.getpid(), "time": time.time()}).encode()

    def _holder(self) -> dict:
        with suppress(DamagedStoreError, ValueError):
            return dict(json.loads(self._files.read(self._path)))
        return {}


def _host() -> str:
    return socket.gethostname()
