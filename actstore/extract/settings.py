"""Declares and checks the settings of an extraction, and makes from them the recipe that the store records."""

import json
from dataclasses import dataclass
from typing import Any

from actstore.corpus.settings import CorpusSettings
from actstore.groups import POOLS
from actstore.messages import ActstoreError, require_choice
from actstore.models.edits import parts_of, require_edits
from actstore.models.settings import ModelSettings
from actstore.options import Names, Numbers, parse_names, parse_numbers
from actstore.query.selecting.units import UNITS
from actstore.query.selecting.where import parse_where
from actstore.settings import setting
from actstore.store.activations.plan import DTYPES, Recipe

_DEFAULT_COMPONENTS = ("resid",)


@dataclass(frozen=True, kw_only=True)
class ExtractSettings(CorpusSettings, ModelSettings):
    """Keyword arguments of `extract_activations`. All but `fingerprint` and `edits` are flags of `actstore extract`."""

    components: Names = setting(
        _DEFAULT_COMPONENTS,
        "What to store: `resid`, `attn`, `attn_out`, `resid_mid`, `mlp_hidden`, `mlp_out`, `router`, `logprob`, "
        "`entropy`, a module's path, or a hook name of TransformerLens.",
        "A,B",
        repeatable=True,
    )
    layers: Numbers | None = setting(
        None, "The layers to store, as numbers and inclusive ranges such as `0,4-8`. Default: all.", "0,4-8"
    )
    unit: str = setting(
        "subword", "`subword` stores every token. `word` and `text` pool before writing.", "subword|word|text"
    )
    pool: str | None = setting(
        None,
        "How words and texts are pooled. Default: `last`, or `sum` for `logprob` alone.",
        "last|first|mean|max|sum",
    )
    where: str | None = setting(None, "Store only the rows that pass this filter.", "EXPR")
    dtype: str = setting(
        "auto", "How values are stored. `int8` takes about half of float16's size.", "auto|float32|float16|int8"
    )
    append: bool = setting(
        False, "Add the data's texts to the store, and run only those. Appending the same data again adds nothing."
    )
    edits: Any = setting(
        (), "Edits from `actstore.causal` to apply as the model runs. The edited model needs a `name`.", flag=False
    )
    partition_rows: int | None = setting(
        None,
        "Rows per partition, a power of two. A model's first extraction fixes it. Default: chosen to fit memory.",
        "N",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "edits", tuple(parts_of(require_edits(self.edits))))
        if self.edits and not self.name:
            raise ActstoreError("An edited model needs a `name` of its own in the store.")
        require_choice("unit", self.unit, UNITS)
        require_choice("pool", self.pool or "last", POOLS)
        require_choice("dtype (Zarr has no bfloat16)", self.dtype, ("auto", *DTYPES))
        where = parse_where(self.where)
        if where:
            # The store keeps the filter as text, and that text must also parse within the parser's limits.
            as_stored = json.loads(json.dumps(str(where)))
            parse_where(as_stored)
        if self.layers is not None:
            parse_numbers("layers", self.layers)
        if not parse_names(self.components):
            raise ActstoreError("--components is empty. Name at least one, such as resid.")
        if self.pool and self.unit == "subword":
            raise ActstoreError("--pool needs --unit word or --unit text. Stored subwords are pooled when selected.")
        if self.partition_rows is not None and self.partition_rows not in [2**power for power in range(21)]:
            raise ActstoreError(f"--partition-rows must be a power of two up to 2^20, not {self.partition_rows}.")

    @property
    def names_components(self) -> bool:
        """Tell whether the caller gave `components`, even if only to repeat the default."""
        return self.components is not _DEFAULT_COMPONENTS

    def stored_dtype(self, compute_dtype: str) -> str:
        """Return the dtype to store. It stays `auto` for a 16-bit model, whose values decide once it has run."""
        if self.dtype == "auto" and compute_dtype == "float32":
            return "float32"
        return self.dtype

    def recipe(self, backend: str, compute_dtype: str) -> Recipe:
        """Return the settings that change the stored values, with their defaults filled in."""
        where = parse_where(self.where)
        return Recipe(
            unit=self.unit,
            pool=None if self.unit == "subword" else (self.pool or "last"),
            where=str(where) if where else None,
            spacing=self.spacing,
            bos=self.bos,
            final_norm=self.final_norm,
            max_length=self.max_length,
            dtype=self.stored_dtype(compute_dtype),
            compute_dtype=compute_dtype,
            backend=backend,
            template_options=str(self.template_options) if self.template_options else None,
        )
