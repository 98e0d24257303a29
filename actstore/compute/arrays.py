"""NumPy or CuPy behind one interface, so that numerical code is written once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from actstore.messages import ActstoreError, notify
from actstore.options import Numbers, parse_numbers

Array = Any  # lives where its backend computes
Gpus = Numbers | None


@dataclass(frozen=True)
class ArrayBackend:
    """An array namespace, and the few operations that NumPy and CuPy spell differently."""

    xp: Any
    sparse: Any
    to_host: Callable[[Array], np.ndarray]
    solve_triangular: Callable[..., Array]
    raising_linalg_errors: Callable[[], AbstractContextManager[Any]]

    def to_float64(self, values: np.ndarray) -> Array:
        """A device copy of host values, widened after the transfer."""
        return self.xp.asarray(values).astype(self.xp.float64)


@contextmanager
def array_backend(gpu: int | None) -> Iterator[ArrayBackend]:
    """CuPy on a GPU, or NumPy for None."""
    if gpu is None:
        import scipy.sparse

        yield ArrayBackend(np, scipy.sparse, np.asarray, _solve_triangular, nullcontext)
        return
    import cupy
    import cupyx
    import cupyx.scipy.linalg
    import cupyx.scipy.sparse

    with cupy.cuda.Device(gpu):
        # CuPy ignores a failed factorisation unless asked.
        raising = lambda: cupyx.errstate(linalg="raise")  # noqa: E731
        yield ArrayBackend(cupy, cupyx.scipy.sparse, cupy.asnumpy, cupyx.scipy.linalg.solve_triangular, raising)


def choose_gpu(gpus: Gpus, count_gpus: Callable[[], int], advice: str) -> int | None:
    """The GPU that `--gpus` asks for: by default the first where there is one. None is the CPU."""
    if gpus == "none":
        return None
    available = count_gpus()
    if gpus is None:
        return 0 if available else None
    wanted = list(range(available)) if gpus == "all" else parse_numbers("GPUs", gpus)
    if not wanted or not all(0 <= gpu < available for gpu in wanted):
        raise ActstoreError(f"--gpus {gpus} was given, but {available} GPUs can be used. {advice}, or use --gpus none.")
    if len(wanted) > 1:
        notify(f"A command runs on one GPU: using GPU {wanted[0]}.")
    return wanted[0]


def choose_cupy_gpu(gpus: Gpus) -> int | None:
    return choose_gpu(gpus, _count_cupy_gpus, "Install actstore with the cuda12 or cuda13 extra")


def _count_cupy_gpus() -> int:
    if find_spec("cupy") is None:
        return 0
    import cupy

    return int(cupy.cuda.runtime.getDeviceCount()) if cupy.cuda.is_available() else 0


def _solve_triangular(matrix: np.ndarray, right: np.ndarray, **options: Any) -> np.ndarray:
    import scipy.linalg

    return scipy.linalg.solve_triangular(matrix, right, check_finite=False, **options)
