"""Changes a running model, and measures what that does to its output.

`intervening.py`, `patching.py`, `live_edits.py` and `patterns.py` have the public functions. `interventions.py` and
`steered_replies.py` are the two analyses of `intervene`, and `edit_sweeps.py` has what those share.
`clamps.py` has the one edit that is not in `models/edits`, and `edit_files.py` loads saved edits.

`prompts.py` reads the data. `answers.py`, `inputs.py` and `requests.py` turn it into token ids, and `session.py` runs
those through a loaded model. `measures.py`, `direct.py` and `passes.py` do the work on each batch.
"""

from typing import TYPE_CHECKING

from actstore.causal.clamps import Clamp
from actstore.causal.edit_files import load_edit
from actstore.exports import on_first_use
from actstore.models.edits import Ablate, Add, Erase, Remove, Together

if TYPE_CHECKING:
    from actstore.causal.intervening import intervene
    from actstore.causal.live_edits import editing
    from actstore.causal.patching import patch
    from actstore.causal.patterns import attention
    from actstore.causal.session import preview_prompts

__all__ = [
    "Ablate",
    "Add",
    "Clamp",
    "Erase",
    "Remove",
    "Together",
    "attention",
    "editing",
    "intervene",
    "load_edit",
    "patch",
    "preview_prompts",
]
__getattr__ = on_first_use(
    __name__,
    {
        "attention": ".patterns",
        "editing": ".live_edits",
        "intervene": ".intervening",
        "patch": ".patching",
        "preview_prompts": ".session",
    },
)
