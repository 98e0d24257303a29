"""How much memory this process may still take, and what to say when it has run out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

from actstore.messages import ActstoreError

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed", "bad_alloc")


class OutOfMemoryError(ActstoreError, MemoryError):
    pass


def free_memory() -> int:
    """The least that the machine, the cgroups around this process and its Slurm job leave. File cache is free."""
    return max(0, min([psutil.virtual_memory().available, *_left_in_cgroups(), *_left_in_slurm_job()]))


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a class for it only on a GPU, and CUDA's libraries have only words."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError | OSError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)


@contextmanager
def explaining_lack_of_memory(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ActstoreError) or not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"Out of memory while {doing}. {advice}") from error


def _left_in_cgroups() -> Iterator[int]:
    """A limit on any group above this process holds too: Slurm sets it on the job, and runs steps below that."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, limit_file, used_key = _CGROUPS, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit_file, used_key = _CGROUPS / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (root / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # hidden from a container, or "max"
                limit = int((folder / limit_file).read_text())
                statistics = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield limit - int(statistics.get(used_key, 0))


def _left_in_slurm_job() -> Iterator[int]:
    """Some clusters enforce `--mem` by watching the job, with no cgroup to show for it."""

    def number(name: str) -> int:
        value = os.environ.get(name, "")
        return int(value) if value.isdecimal() else 0

    mebibytes = (
        number("SLURM_MEM_PER_NODE")
        or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
        or number("SLURM_MEM_PER_GPU") * number("SLURM_GPUS_ON_NODE")
    )
    if mebibytes:
        yield (mebibytes << 20) - psutil.Process().memory_info().rss
