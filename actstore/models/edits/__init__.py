"""The edits that a user can make to a running model's activations.

They are plain data, so that they can be sent to workers and made without PyTorch. `base.py` has what they share,
`directions.py` and `ablation.py` have the kinds, and `files.py` and `loading.py` save and load them. The module
`models/editing.py` binds them to a model.
"""

from actstore.models.edits.ablation import Ablate
from actstore.models.edits.base import EDITED, Edit, FittedOn, Together, filters_of, parts_of, require_edits
from actstore.models.edits.directions import Add, Clamp, Erase, Remove
from actstore.models.edits.loading import load_edit

__all__ = [
    "EDITED",
    "Ablate",
    "Add",
    "Clamp",
    "Edit",
    "Erase",
    "FittedOn",
    "Remove",
    "Together",
    "filters_of",
    "load_edit",
    "parts_of",
    "require_edits",
]
