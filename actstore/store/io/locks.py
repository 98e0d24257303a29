"""Locks that allow one writer at a time: for each model, for the corpus, and for a results folder.

A lock is an `flock` where the file system has one that works across nodes, and otherwise a lease that its holder keeps
renewing. Either way, the lock of a dead process blocks nobody for long.
"""

import errno
import fcntl
import json
import math
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import psutil

from actstore.messages import ActstoreError, DamagedStoreError
from actstore.store.io.durable import PARTIAL_SUFFIX
from actstore.store.io.files import LOCKS, Files

LEASE_SECONDS = 60
_CORPUS_WAIT_SECONDS = 600
_APPEND_WAIT_SECONDS = 24 * 3600
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# With these options of Lustre and NFS, `flock` succeeds but excludes nobody on another node.
_NODE_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}


def model_lock(files: Files, label: str) -> AbstractContextManager[Files]:
    """Lock one model of a store, or raise at once if a live process holds its lock.

    Write through the `Files` that the block is given, because they refuse to write once the lock is lost.
    """
    return named_lock(files, f"model-{label}", label, 0)


def corpus_lock(files: Files) -> AbstractContextManager[Files]:
    """Lock a store's corpus, waiting if another process holds the lock, which is never for long."""
    return named_lock(files, "corpus", "the corpus", _CORPUS_WAIT_SECONDS)


def append_lock(files: Files) -> AbstractContextManager[Files]:
    """Wait for other appends to end and lock them out, since each numbers its texts after those of the last."""
    return named_lock(files, "append", "an append", _APPEND_WAIT_SECONDS)


def replies_lock(files: Files) -> AbstractContextManager[Files]:
    """Wait for the lock on storing replies. Commands generate them side by side, but store them one at a time."""
    return named_lock(files, "replies", "replies", math.inf)


class FolderLock:
    """A lock on a local folder, which waits for as long as it takes. A thread that holds it may take it again."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name  # of the lock file
        self._this_thread = threading.local()

    def __enter__(self) -> None:
        """Take the lock, unless this thread is already inside a block that holds it."""
        if not hasattr(self._this_thread, "open_blocks"):
            self._this_thread.open_blocks = []
        block = ExitStack()
        if not self._this_thread.open_blocks:
            block.enter_context(_lock_at(Files(self._folder), self._name, "results", math.inf))
        self._this_thread.open_blocks.append(block)

    def __exit__(self, *_: object) -> None:
        """Leave the innermost block. Only the outermost one releases the lock."""
        self._this_thread.open_blocks.pop().close()


def named_lock(files: Files, name: str, what: str, wait: float) -> AbstractContextManager[Files]:
    """Take the store's lock of this name, waiting up to `wait` seconds. `what` says in errors what it protects."""
    return _lock_at(files, f"{LOCKS}/{name}", what, wait)


@contextmanager
def _lock_at(files: Files, path: str, what: str, wait: float) -> Iterator[Files]:
    """Hold the lock whose file is at `path`, waiting up to `wait` seconds, and yield the `Files` to write through."""
    with ExitStack() as held:
        lease = None
        try:
            if files.local_path and _has_flock((files.local_path / path).parent):
                # The system drops this lock when its process dies.
                held.enter_context(filelock.FileLock(files.local_path / path, timeout=wait))
            else:
                lease = _Lease(files, f"{path}.lease" if files.local_path else path, what)
                held.enter_context(lease.held(wait))
                files = files.guarded_by(lease.require)
        except filelock.Timeout as error:
            advice = f" If it has died, its lock lapses within {LEASE_SECONDS} seconds." if lease else ""
            raise ActstoreError(
                f"Another process is writing {what} in {files.location}. Wait for it to end.{advice}"
            ) from error
        yield files


def _has_flock(folder: Path) -> bool:
    """Tell whether `flock` on a file in this folder excludes every other process, on any node."""
    folder.mkdir(parents=True, exist_ok=True)
    if _NODE_LOCAL_LOCKS & _mount_options(folder.resolve()):
        return False
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".lock-", suffix=PARTIAL_SUFFIX) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _FLOCK_UNSUPPORTED
    return True


def _mount_options(folder: Path) -> set[str]:
    """Return the options of the innermost mount that holds a folder."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if not mounts:
        return set()
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return set(innermost.opts.split(","))


class _Lease:
    """A lock for storage without `flock`: a file that is created only if absent, and renewed while it is held."""

    def __init__(self, files: Files, path: str, what: str) -> None:
        self._files = files
        self._path = path
        self._what = what  # what the lock protects, for error messages
        self._token = uuid.uuid4().hex  # the lease is ours while its file holds this

    def require(self) -> None:
        """Raise unless the lease is still ours.

        This reads the lease's file and not a clock, so that it is right after a suspension, and on workers.
        """
        if self._read_holder().get("token") != self._token:
            raise ActstoreError(
                f"The lock on {self._what} in {self._files.location} lapsed, and another process may have taken it. "
                "What was finished is kept: run the command again."
            )

    @contextmanager
    def held(self, wait: float) -> Iterator[None]:
        """Acquire the lease, renew it from a thread during the block, and then release it.

        Raise `filelock.Timeout` if, after `wait` seconds, a holder that is known to be alive still has it.
        """
        deadline = time.monotonic() + wait
        first_seen = self._read_holder()
        while not self._try_to_acquire():
            # A requeued job meets the lease of its own dead predecessor, and should outwait it.
            if time.monotonic() >= deadline and self._is_holder_alive(first_seen):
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
            if self._read_holder().get("token") == self._token:
                self._files.delete(self._path)

    def _try_to_acquire(self) -> bool:
        """Create the lease, or take over one that has expired or whose holder is dead. Tell whether it is now ours."""
        if self._files.create(self._path, self._lease_content()):
            return True
        holder = self._read_holder()
        if not holder:  # it has just been released, or its holder has yet to write into it
            time.sleep(1)
            if self._read_holder() or not self._files.exists(self._path):
                return False
        is_dead_here = holder.get("host") == _host() and not psutil.pid_exists(holder["pid"])
        if not is_dead_here and time.time() - holder.get("time", 0) < LEASE_SECONDS:
            return False
        # Others may be taking it over too. The last to write has it.
        with suppress(FileNotFoundError):  # on a disk, one of the others has just renamed the file being written
            self._files.write(self._path, self._lease_content())
        time.sleep(1)
        return self._read_holder().get("token") == self._token

    def _is_holder_alive(self, first_seen: dict) -> bool:
        """Tell whether the holder runs on this machine, or has renewed the lease since it was first seen."""
        holder = self._read_holder()
        return bool(holder) and (holder.get("host") == _host() or holder != first_seen)

    def _renew_until(self, ended: threading.Event) -> None:
        """Write the current time into the lease at intervals, while it is ours and until `ended` is set."""
        while not ended.wait(LEASE_SECONDS / 6):
            with suppress(ActstoreError, OSError):
                if self._read_holder().get("token") == self._token:
                    self._files.write(self._path, self._lease_content())

    def _lease_content(self) -> bytes:
        """Return the JSON that names this process as the holder, as of now."""
        return json.dumps({"token": self._token, "host": _host(), "pid": os.getpid(), "time": time.time()}).encode()

    def _read_holder(self) -> dict:
        """Read the holder's token, host, process id and time. A missing or unreadable file gives an empty result."""
        with suppress(DamagedStoreError, ValueError):
            return dict(json.loads(self._files.read(self._path)))
        return {}


def _host() -> str:
    """Name the machine, and the container on it: only within one does a process id tell whether a holder lives."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink()}" if namespace.is_symlink() else socket.gethostname()
