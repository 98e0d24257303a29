"""The edits that a user can make to a running model's activations.

They are plain data, so that they can be sent to workers and made without PyTorch. `base.py` has what they share,
`directions.py` and `ablation.py` have the kinds, and `files.py` their files. `models/editing.py` binds them to a model.
`Clamp` and `load_edit` are in `causal`, since they can need an autoencoder.
"""

from actstore.models.edits.ablation import Ablate
from actstore.models.edits.base import EDITED, Edit, FittedOn, Together, filters_of, parts_of, require_edits
from actstore.models.edits.directions import Add, Erase, Remove

__all__ = [
    "EDITED",
    "Ablate",
    "Add",
    "Edit",
    "Erase",
    "FittedOn",
    "Remove",
    "Together",
    "filters_of",
    "parts_of",
    "require_edits",
]
