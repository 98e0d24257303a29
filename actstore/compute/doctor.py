"""Finds out, by trying, what will run where on this machine. This is the work of `actstore doctor`."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil

from actstore.compute import gpus, nvidia
from actstore.compute.cores import usable_cores
from actstore.compute.memory import free_memory
from actstore.messages import format_bytes
from actstore.version import VERSION

_PACKAGES = ("torch", "transformers", "numpy", "zarr", "dask")
_WORK = {"torch": "extraction and trained probes", "cupy": "linear probes, PCA and CKA"}


def examine(wanted: gpus.Gpus = None) -> dict[str, Any]:
    """Report this machine's versions, cores, memory and GPUs as plain data. `wanted` is the `--gpus` setting.

    `ok` is false if a GPU is there, or was asked for, and PyTorch or CuPy cannot use it.
    """
    from actstore.compute import onednn

    cards = nvidia.find_cards()
    libraries = {library: _examine_library(library, wanted, cards) for library in _WORK}
    expects_gpus = wanted != "none" and (wanted is not None or bool(cards))
    return {
        "versions": _versions(),
        "cores": usable_cores(),
        "memory": {"total": psutil.virtual_memory().total, "free": free_memory()},
        "onednn": onednn.is_used(),
        "gpus": [vars(card) for card in cards],
        "libraries": libraries,
        "ok": not expects_gpus or not any(found["problem"] for found in libraries.values()),
    }


def describe(findings: dict[str, Any]) -> str:
    """Lay out the result of `examine` as text for the terminal."""
    memory = findings["memory"]
    lines = [
        ("Versions", ", ".join(f"{name} {number}" for name, number in findings["versions"].items())),
        ("CPU", f"{findings['cores']} cores, {'with' if findings['onednn'] else 'without'} oneDNN"),
        ("Memory", f"{format_bytes(memory['free'])} free for this process, of {format_bytes(memory['total'])}"),
    ]
    for card in findings["gpus"]:
        sizes = [format_bytes(card[name]) if card[name] is not None else "?" for name in ("free_bytes", "total_bytes")]
        description = f"{card['name']}, {' free of '.join(sizes)}, driver {card['driver']}"
        if card["capability"]:
            description += f", compute capability {card['capability'][0]}.{card['capability'][1]}"
        lines.append(("GPU", description))
    if nvidia.has_apple_gpu():
        lines.append(("GPU", nvidia.APPLE_GPU))
    elif not findings["gpus"]:
        lines.append(("GPU", "none that an NVIDIA driver reports"))
    for library, found in findings["libraries"].items():
        devices = f"GPU {', '.join(map(str, found['gpus']))}" if found["gpus"] else "the CPU"
        lines.append((gpus.LIBRARY_NAMES[library], f"{_WORK[library]} will run on {devices}"))
        if found["problem"]:
            lines.append(("", f"{found['problem']}."))
    return "\n".join(f"{name:<10}{text}" for name, text in lines)


def _examine_library(library: str, wanted: gpus.Gpus, cards: list[nvidia.Card]) -> dict[str, Any]:
    """Return the GPUs that a library can multiply on, and what is wrong with the first that it cannot."""
    if wanted == "none":
        return {"gpus": [], "problem": None}
    count = gpus.count_gpus(library)
    if wanted is None and not count and not cards:
        return {"gpus": [], "problem": None}
    tried = gpus.parse_gpus(wanted, count) or [0]
    failing = [gpu for gpu in tried if gpus.gpu_problem(library, gpu)]
    return {
        "gpus": [gpu for gpu in tried if gpu not in failing],
        "problem": gpus.why_unusable(library, failing[0]) if failing else None,
    }


def _versions() -> dict[str, str]:
    """Return the versions of actstore, Python, and those of the main dependencies that are installed."""
    versions = {"actstore": VERSION, "Python": platform.python_version()}
    for name in (*_PACKAGES, "cupy-cuda13x", "cupy-cuda12x", "cupy"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
