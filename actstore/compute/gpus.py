"""Which GPUs `--gpus` means, and which of them each worker sees."""

import os
from importlib.util import find_spec

from actstore.messages import ActstoreError
from actstore.options import Numbers, parse_numbers

Gpus = Numbers | None
_ADVICE = {"torch": "Install a CUDA build of PyTorch", "cupy": "Install actstore with the cuda12 or cuda13 extra"}


def count_gpus(library: str) -> int:
    """How many GPUs `torch` or `cupy` can use in this process."""
    if library == "torch":
        import torch

        return torch.cuda.device_count()
    if find_spec("cupy") is None:
        return 0
    import cupy

    return int(cupy.cuda.runtime.getDeviceCount()) if cupy.cuda.is_available() else 0


def choose_gpus(gpus: Gpus, library: str) -> list[int]:
    """The GPUs that may be used: by default all there are."""
    if gpus == "none":
        return []
    available = count_gpus(library)
    wanted = list(range(available)) if gpus in (None, "all") else parse_numbers("GPUs", gpus or 0)
    if gpus is not None and not (wanted and all(0 <= gpu < available for gpu in wanted)):
        raise no_such_gpu(gpus, f"{available} GPUs can be used", library)
    return wanted


def no_such_gpu(gpus: Gpus, cause: str, library: str) -> ActstoreError:
    return ActstoreError(f"--gpus {gpus} was given, but {cause}. {_ADVICE[library]}, or use --gpus none.")


def visible_devices(gpus: list[int], n_workers: int) -> list[str]:
    """Each worker's CUDA_VISIBLE_DEVICES: one GPU, in turn, out of those that this process was itself given."""
    if not gpus:
        return [""] * n_workers
    own = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [own.split(",")[gpu].strip() if own else str(gpu) for gpu in gpus]
    return [names[worker % len(names)] for worker in range(n_workers)]
