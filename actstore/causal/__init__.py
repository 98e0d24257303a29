"""Interventions and activation patching, which change a running model and measure what that does to its output.

`interventions.py` and `patching.py` are the two analyses. `prompts.py` reads their data, `answers.py` and
`inputs.py` turn it into model inputs, and `session.py` runs those through a loaded model. `measures.py`
and `passes.py` do the work on each batch.
"""

from typing import TYPE_CHECKING

from actstore.exports import on_first_use
from actstore.models.edits import Ablate, Add, Erase, Remove

if TYPE_CHECKING:
    from actstore.causal.interventions import intervene
    from actstore.causal.patching import patch
    from actstore.causal.session import preview_prompts

__all__ = ["Ablate", "Add", "Erase", "Remove", "intervene", "patch", "preview_prompts"]
__getattr__ = on_first_use(
    __name__, {"intervene": ".interventions", "patch": ".patching", "preview_prompts": ".session"}
)
