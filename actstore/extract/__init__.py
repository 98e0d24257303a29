"""Runs a model over a corpus and writes its activations to a store."""

from typing import TYPE_CHECKING

from actstore.exports import on_first_use

if TYPE_CHECKING:
    from actstore.extract.arrays import add_activations
    from actstore.extract.estimate import Estimate
    from actstore.extract.run import estimate_extraction, extract_activations
    from actstore.extract.settings import ExtractSettings

__all__ = ["Estimate", "ExtractSettings", "add_activations", "estimate_extraction", "extract_activations"]
__getattr__ = on_first_use(
    __name__,
    {
        "Estimate": ".estimate",
        "ExtractSettings": ".settings",
        "add_activations": ".arrays",
        "estimate_extraction": ".run",
        "extract_activations": ".run",
    },
)
