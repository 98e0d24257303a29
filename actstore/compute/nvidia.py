"""Asks NVIDIA's driver about this machine's GPUs, whether or not Python can use them, and advises what to install."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

_TIMEOUT_SECONDS = 20
_FIRST_DRIVER_FOR = {13: 580, 12: 525}  # by CUDA version
APPLE_GPU = "actstore computes on NVIDIA GPUs and on CPUs, and does not use an Apple GPU"
Capability = tuple[int, int]  # a GPU's compute capability, such as (7, 0) for a V100
_FIRST_GPU_FOR_CUDA_13 = (7, 5)
_FIRST_GPU_FOR_PYPI_TORCH = (7, 0)  # in its builds for CUDA 12


@dataclass(frozen=True)
class Card:
    """One GPU, as `nvidia-smi` reports it. `driver` is the driver's version."""

    name: str
    uuid: str
    driver: str
    total_bytes: int | None  # None where the driver does not say, as for memory that is shared with the host
    free_bytes: int | None
    capability: Capability | None = None  # None where the driver is too old to say


def find_cards() -> list[Card]:
    """List every GPU of the machine. Asking the driver's own program takes no memory on any of them."""
    # This is a separate query, since an old driver refuses the whole query over a field that it does not know.
    capabilities = {uuid: _parse_capability(text) for uuid, text in _query("uuid", "compute_cap")}
    return [
        Card(name, uuid, driver, _parse_mebibytes(total), _parse_mebibytes(free), capabilities.get(uuid))
        for name, uuid, driver, total, free in _query("name", "uuid", "driver_version", "memory.total", "memory.free")
    ]


def has_apple_gpu() -> bool:
    return platform.system() == "Darwin" and platform.machine() == "arm64"


def are_hidden() -> bool:
    """Tell whether CUDA_VISIBLE_DEVICES hides every GPU from this process."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def remedy(library: str, cards: list[Card]) -> str:
    """Return a sentence of advice, without its full stop, on making `torch` or `cupy` work on these cards."""
    if has_apple_gpu():
        return APPLE_GPU
    if not cards:
        return "No NVIDIA driver answers on this machine"
    if are_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU: unset it, or ask the scheduler for one"
    driver = cards[0].driver
    driver_major = int(driver.split(".")[0])
    supported = [cuda for cuda, first_driver in _FIRST_DRIVER_FOR.items() if driver_major >= first_driver]
    if not supported:
        return f"The driver, {driver}, is too old for CUDA 12: update it to {_FIRST_DRIVER_FOR[12]} or later"
    cuda = max(supported)
    oldest_gpu = min((card.capability for card in cards if card.capability), default=_FIRST_GPU_FOR_CUDA_13)
    if oldest_gpu < _FIRST_GPU_FOR_CUDA_13:
        cuda = 12
    if library == "cupy":
        other = 12 if cuda == 13 else 13
        return f"Run `pip uninstall -y cupy-cuda{other}x; pip install 'cupy-cuda{cuda}x[ctk]>=14'`"
    if oldest_gpu >= _FIRST_GPU_FOR_CUDA_13 and _cuda_of_torch() == cuda:
        return (
            f"PyTorch is already built for CUDA {cuda}, which suits this GPU and driver. "
            "Unload any CUDA module and unset LD_LIBRARY_PATH, so that it finds its own libraries"
        )
    # PyPI's builds moved to CUDA 13 with 2.11.
    requirement = "'torch>=2.11'" if cuda == 13 else "'torch>=2.9,<2.11'"
    if oldest_gpu < _FIRST_GPU_FOR_PYPI_TORCH:
        requirement += " --index-url https://download.pytorch.org/whl/cu126"
    return f"Run `pip uninstall -y torch; pip install {requirement}`"


def _cuda_of_torch() -> int | None:
    """Return the major version of CUDA that PyTorch was built for, or None if none is imported or it has no CUDA."""
    torch = sys.modules.get("torch")
    built_for = torch.version.cuda if torch else None
    return int(built_for.split(".")[0]) if built_for else None


def _query(*fields: str) -> list[list[str]]:
    """Return these fields for each GPU. Only the first of them may contain a comma."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        printed = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = [line.rsplit(", ", len(fields) - 1) for line in printed.splitlines()]
    return [row for row in rows if len(row) == len(fields)]


def _parse_capability(text: str) -> Capability | None:
    match = re.fullmatch(r"([0-9]+)\.([0-9]+)", text)
    return (int(match[1]), int(match[2])) if match else None


def _parse_mebibytes(mebibytes: str) -> int | None:
    """Convert a size that `nvidia-smi` printed to bytes. Return None if it is not a number."""
    return int(mebibytes) << 20 if mebibytes.isdecimal() else None
