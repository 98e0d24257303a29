"""Finds how much memory this process may still take, and explains the failure when it has run out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

from actstore.messages import ActstoreError

_MEMBERSHIP = Path("/proc/self/cgroup")  # lists the cgroups that this process is in
_CGROUPS = Path("/sys/fs/cgroup")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed", "bad_alloc")


class OutOfMemoryError(ActstoreError, MemoryError):
    """Memory ran out, on the host or on a GPU. The message says what to do about it."""


def free_memory() -> int:
    """Return the bytes that this process may still take, within the limits of the machine, its cgroups and Slurm.

    Memory that only caches files counts as free.
    """
    return max(0, min([psutil.virtual_memory().available, *_left_in_cgroups(), *_left_in_slurm_job()]))


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that memory ran out.

    PyTorch has a class for that only on a GPU. On a CPU, and in CUDA's libraries, only the message tells.
    """
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError | OSError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)


@contextmanager
def explaining_lack_of_memory(doing: str, advice: str) -> Iterator[None]:
    """Turn any library's out-of-memory error in the block into "Out of memory while `doing`", followed by `advice`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ActstoreError) or not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"Out of memory while {doing}. {advice}") from error


def _left_in_cgroups() -> Iterator[int]:
    """Yield the unused bytes of each cgroup that limits this process's memory.

    A limit on any group above the process holds too: Slurm sets it on the job, and runs steps below that.
    """
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroups version 2
            root = _CGROUPS
            limit_file = "memory.max"
            used_key = "anon"
        elif "memory" in controllers.split(","):  # version 1
            root = _CGROUPS / "memory"
            limit_file = "memory.limit_in_bytes"
            used_key = "total_rss"
        else:
            continue
        own_group = PurePosixPath(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            folder = root / group
            with suppress(OSError, ValueError):  # the group is hidden from a container, or its limit is "max"
                limit = int((folder / limit_file).read_text())
                statistics = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield limit - int(statistics.get(used_key, 0))


def _left_in_slurm_job() -> Iterator[int]:
    """Yield the bytes that this process has not used of its Slurm job's memory, or nothing if there is no such limit.

    Some clusters enforce `--mem` by watching the job, with no cgroup to show for it.
    """

    def number(name: str) -> int:
        value = os.environ.get(name, "")
        return int(value) if value.isdecimal() else 0

    limits_in_mebibytes = (
        number("SLURM_MEM_PER_NODE"),
        number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE"),
        number("SLURM_MEM_PER_GPU") * number("SLURM_GPUS_ON_NODE"),
    )
    for mebibytes in limits_in_mebibytes:
        if mebibytes:  # the first that is set counts
            yield (mebibytes << 20) - psutil.Process().memory_info().rss
            return
