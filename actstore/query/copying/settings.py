"""What to copy."""

from dataclasses import dataclass

from actstore.compute.placement import Placement
from actstore.messages import require_choice
from actstore.options import Names, Numbers
from actstore.settings import setting
from actstore.store.activations.plan import DTYPES


@dataclass(frozen=True, kw_only=True)
class CopySettings(Placement):
    model: Names | None = setting(None, "Labels. Default: every model of the first store.", "LABEL", repeatable=True)
    component: Names | None = setting(None, "Default: every stored one.", "A,B", repeatable=True)
    layers: Numbers | None = setting(None, "Numbers and inclusive ranges. Default: every stored one.", "0,4-8")
    where: str | None = setting(None, "Copy only the texts that pass this filter on their own columns.", "EXPR")
    limit: int | None = setting(None, "Copy only this many texts: the first of each split.", "TEXTS")
    dtype: str | None = setting(None, "Store the values in fewer bytes. Default: as they are.", "float16|int8")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("dtype", self.dtype or "float32", DTYPES)
