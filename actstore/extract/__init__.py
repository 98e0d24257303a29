"""Runs a model over a corpus and writes its activations to a store."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actstore.extract.arrays import add_activations
    from actstore.extract.estimate import Estimate
    from actstore.extract.run import estimate_extraction, extract_activations
    from actstore.extract.settings import ExtractSettings

__all__ = ["Estimate", "ExtractSettings", "add_activations", "estimate_extraction", "extract_activations"]

_MODULES = {
    "Estimate": "estimate",
    "ExtractSettings": "settings",
    "add_activations": "arrays",
    "estimate_extraction": "run",
    "extract_activations": "run",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `actstore models` does not wait for torch.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
