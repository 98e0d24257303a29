"""Works out which GPUs `--gpus` means, whether they work, and which of them each worker sees.

Throughout, `library` is `torch` or `cupy`.
"""

import os
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from actstore.compute import nvidia
from actstore.messages import ActstoreError, first_line
from actstore.options import Numbers, parse_numbers

Gpus = Numbers | None
LIBRARY_NAMES = {"torch": "PyTorch", "cupy": "CuPy"}


def count_gpus(library: str) -> int:
    """Count the GPUs that a library sees in this process. Only `gpu_problem` shows whether one works."""
    if library == "torch":
        import torch

        with warnings.catch_warnings(action="ignore"):  # it warns of an old driver, which `gpu_problem` reports
            return torch.cuda.device_count()
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return 0


def gpu_problem(library: str, gpu: int = 0) -> str | None:
    """Try a small matrix product on a GPU. Return what went wrong, or None if it came out right."""
    name = LIBRARY_NAMES[library]
    if find_spec(library) is None:
        return f"{name} is not installed"
    try:
        with warnings.catch_warnings(action="ignore"):
            product = _multiply_with_torch(gpu) if library == "torch" else _multiply_with_cupy(gpu)
    except Exception as error:  # a missing library, an old driver and a full device each raise their own kind
        return f"{name} cannot multiply on GPU {gpu} ({first_line(error).rstrip('.')})"
    return None if product == 8 else f"{name} multiplies wrongly on GPU {gpu}"


def _multiply_with_torch(gpu: int) -> float:
    """Return the sum of a 2 by 2 matrix of ones times itself, which should be 8."""
    import torch

    ones = torch.ones((2, 2), device=f"cuda:{gpu}")
    return float((ones @ ones).sum())


def _multiply_with_cupy(gpu: int) -> float:
    """Return the sum of a 2 by 2 matrix of ones times itself and an identity, which should be 8."""
    import cupy

    # cuBLAS, cuSOLVER and the compiler of kernels are each loaded on first use, so this uses all three.
    with cupy.cuda.Device(gpu):
        ones = cupy.ones((2, 2))
        return float((ones @ ones @ cupy.linalg.cholesky(cupy.eye(2))).sum())


def gpu_name(library: str, gpu: int) -> str:
    if library == "torch":
        import torch

        return str(torch.cuda.get_device_name(gpu))
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(gpu)["name"].decode())


def free_gpu_memory(gpus: list[int]) -> dict[int, int]:
    """Return the free bytes of these GPUs, by PyTorch's numbers. Where the driver does not say, give the total.

    The driver is asked, since asking PyTorch would occupy a GPU that a worker may need for itself alone.
    """
    import torch

    torch.cuda.empty_cache()
    free = {card.uuid: card.free_bytes for card in nvidia.find_cards()}
    properties = {gpu: torch.cuda.get_device_properties(gpu) for gpu in gpus}
    return {gpu: free.get(f"GPU-{card.uuid}") or card.total_memory for gpu, card in properties.items()}


def oldest_capability(gpus: list[int]) -> nvidia.Capability:
    """Return the lowest compute capability among these of PyTorch's GPUs."""
    import torch

    cards = [torch.cuda.get_device_properties(gpu) for gpu in gpus]
    return min((card.major, card.minor) for card in cards)


def parse_gpus(gpus: Gpus, available: int) -> list[int]:
    """Turn the `gpus` setting into GPU numbers, without checking that they exist. None means all `available`."""
    if gpus == "none":
        return []
    if gpus in (None, "all"):
        return list(range(available))
    return parse_numbers("GPUs", gpus or 0)


def choose_gpus(gpus: Gpus, library: str) -> list[int]:
    """List the GPUs that may be used, by default all there are. Refuse any that the library does not see."""
    if gpus == "none":
        return []
    available = count_gpus(library)
    numbers = parse_gpus(gpus, available)
    if gpus is not None and not available:
        raise unusable_gpus(gpus, why_unusable(library))
    if not all(0 <= gpu < available for gpu in numbers):
        raise unusable_gpus(gpus, f"{LIBRARY_NAMES[library]} sees {available} GPUs, numbered from 0")
    return numbers


def why_unusable(library: str, gpu: int = 0) -> str:
    """Explain why a library cannot use a GPU, and what to do about it."""
    problem = gpu_problem(library, gpu) or f"{LIBRARY_NAMES[library]} sees no GPU"
    if "out of memory" in problem.lower() or "busy" in problem:
        return f"{problem}. Another process is using it"
    return f"{problem}. {nvidia.remedy(library, nvidia.find_cards())}"


def unusable_gpus(gpus: Gpus, cause: str) -> ActstoreError:
    """Build the error for GPUs that were asked for and cannot be used."""
    return ActstoreError(f"--gpus {gpus} was given, but {cause}. --gpus none computes on the CPU.")


def visible_devices(gpus: Sequence[int]) -> str:
    """Return CUDA_VISIBLE_DEVICES for a worker that gets these of the GPUs that this process was itself given."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in gpus)
