"""The settings of `copy_store`, which are also the flags of `actstore copy`."""

from dataclasses import dataclass

from actstore.compute.placement import Placement
from actstore.messages import require_choice
from actstore.options import Names, Numbers
from actstore.settings import setting
from actstore.store.activations.plan import DTYPES


@dataclass(frozen=True, kw_only=True)
class CopySettings(Placement):
    """What to copy, and in which dtype to store it."""

    model: Names | None = setting(
        None, "The labels of the models to copy. Default: every model of the first store.", "LABEL", repeatable=True
    )
    component: Names | None = setting(
        None, "The components to copy. Default: every stored one.", "A,B", repeatable=True
    )
    layers: Numbers | None = setting(
        None, "The layers to copy, as numbers and inclusive ranges. Default: every stored one.", "0,4-8"
    )
    where: str | None = setting(None, "Copy only the texts that pass this filter on their own columns.", "EXPR")
    limit: int | None = setting(None, "Copy only this many texts, taken from the start of each split.", "TEXTS")
    dtype: str | None = setting(
        None, "Store the values in this smaller type. Default: the type that they have.", "float16|int8"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("dtype", self.dtype or "float32", DTYPES)
