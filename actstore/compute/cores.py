"""Decides how many threads may compute at once. A library's thread count is lowered if needed, and never raised."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dask.system import CPU_COUNT

# The first is the limit that users set by hand. The second holds where Slurm does not bind a job to its cores.
_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")
_forked_after_importing_torch = False


def usable_cores() -> int:
    """Return the lowest of the limits set by the machine, the cgroup, Slurm and `OMP_NUM_THREADS`."""
    limits = [limit_in(name) for name in _LIMIT_VARIABLES]
    return min([allowed_cores(), *filter(None, limits)])


def allowed_cores() -> int:
    """Return the number of cores that the system lets this process run on."""
    if not hasattr(os, "sched_getaffinity"):
        return CPU_COUNT
    return min(CPU_COUNT, len(os.sched_getaffinity(0)))


def limit_in(variable: str) -> int | None:
    """Return the thread count that an environment variable sets, if any."""
    outermost_level = os.environ.get(variable, "").partition(",")[0].strip()  # OpenMP takes a list, such as "4,2"
    if outermost_level.isdecimal() and int(outermost_level) > 0:
        return int(outermost_level)
    return None


@contextmanager
def limited_torch_threads() -> Iterator[None]:
    """Keep PyTorch, if it is in use, within the usable cores. It sees neither a cgroup's quota nor Slurm's limit."""
    torch = sys.modules.get("torch")
    # A forked process has OpenMP's record of its threads but not the threads, so PyTorch would wait for ever.
    limit = 1 if _forked_after_importing_torch else usable_cores()
    if torch is None or torch.get_num_threads() <= limit:
        yield
        return
    threads_before = torch.get_num_threads()
    torch.set_num_threads(limit)
    try:
        yield
    finally:
        torch.set_num_threads(threads_before)


def limit_tokenizer_threads() -> None:
    """Pass a lower limit on to the tokenizers library, which reads only its own variable, on first use."""
    if usable_cores() < allowed_cores():
        os.environ.setdefault("RAYON_NUM_THREADS", str(usable_cores()))


def _note_fork() -> None:
    """Record, in a child that has just been forked, whether its parent had imported PyTorch."""
    global _forked_after_importing_torch
    _forked_after_importing_torch = "torch" in sys.modules


os.register_at_fork(after_in_child=_note_fork)
