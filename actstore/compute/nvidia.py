"""What NVIDIA's driver says of this machine, whatever Python can use of it, and what to install to use it."""

import os
import shutil
import subprocess
from dataclasses import dataclass

_TIMEOUT_SECONDS = 20
_FIRST_DRIVER_FOR = {13: 580, 12: 525}  # by CUDA version


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    driver: str
    total_bytes: int | None  # None where the driver does not say, as for memory that is shared with the host
    free_bytes: int | None


def find_cards() -> list[Card]:
    """Every GPU of the machine. Asking the driver's own program takes no memory on any of them."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,uuid,driver_version,memory.total,memory.free"]
    try:
        lines = subprocess.run(
            [*query, "--format=csv,noheader,nounits"], capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        ).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = [row for line in lines if len(row := line.rsplit(", ", 4)) == 5]
    return [Card(name, uuid, driver, _bytes(total), _bytes(free)) for name, uuid, driver, total, free in rows]


def are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def remedy(library: str, cards: list[Card]) -> str:
    """What makes `torch` or `cupy` work on these cards."""
    if not cards:
        return "No NVIDIA driver answers on this machine"
    if are_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU: unset it, or ask the scheduler for one"
    driver = cards[0].driver
    cuda = next((cuda for cuda, first in _FIRST_DRIVER_FOR.items() if int(driver.split(".")[0]) >= first), None)
    if cuda is None:
        return f"The driver, {driver}, is too old for CUDA 12: update it to {_FIRST_DRIVER_FOR[12]} or later"
    if library == "cupy":
        other = 12 if cuda == 13 else 13
        return f"Run `pip uninstall -y cupy-cuda{other}x; pip install 'cupy-cuda{cuda}x[ctk]>=14'`"
    wanted = "'torch>=2.11'" if cuda == 13 else "'torch>=2.9,<2.11'"  # PyPI's builds moved to CUDA 13 with 2.11
    return f"Run `pip uninstall -y torch; pip install {wanted}`"


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes.isdecimal() else None
