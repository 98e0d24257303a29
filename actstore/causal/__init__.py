"""Edits in a running model, and what they do to its output."""

from typing import TYPE_CHECKING

from actstore.exports import on_first_use
from actstore.models.edits import Ablate, Add, Erase, Remove

if TYPE_CHECKING:
    from actstore.causal.interventions import intervene
    from actstore.causal.patching import patch

__all__ = ["Ablate", "Add", "Erase", "Remove", "intervene", "patch"]
__getattr__ = on_first_use(__name__, {"intervene": ".interventions", "patch": ".patching"})
