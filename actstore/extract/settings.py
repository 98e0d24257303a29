"""The settings of an extraction."""

from dataclasses import dataclass

from actstore.compute.cluster import Placement
from actstore.messages import ActstoreError, require_choice
from actstore.options import Names, Numbers, parse_names, parse_numbers, parse_size
from actstore.query.groups import POOLS
from actstore.query.units import UNITS
from actstore.query.where import parse_where
from actstore.store.plan import Recipe

BACKENDS = ("hf", "transformer-lens", "nnsight")


@dataclass(frozen=True, kw_only=True)
class ExtractSettings(Placement):
    """Keyword arguments of `extract_activations`. Each is also a flag of `actstore extract`."""

    components: Names = ("resid",)
    """`resid`, `attn`, `attn_out`, `mlp_out`, or a hook name or module path of the backend."""
    layers: Numbers | None = None
    """Such as `[0, 6]` or `"0,4-8"`. Default: all."""
    revisions: Names | None = None
    """Hub revisions or local checkpoint folders, by name or pattern. Each is stored as `label@revision`."""
    random_init: bool = False
    """Seeded, untrained weights in the model's shape, stored as `label@random`."""
    name: str | None = None
    """The model's label in the store. Default: the last part of its name, in lower case."""
    unit: str = "subword"
    """`subword` stores every token. `word` and `text` pool before writing."""
    pool: str | None = None
    """For `word` and `text`: `last` (the default), `first`, `mean` or `max`."""
    where: str | None = None
    """Store only the rows that pass this filter."""
    spacing: str = "natural"
    """`natural` reads the text as written. `words` puts a space before every word."""
    bos: bool = False
    """Start every text with a beginning-of-sequence token, where the tokenizer adds none."""
    final_norm: bool = False
    """Take the last `resid` layer after the model's final norm."""
    max_length: int | None = None
    """Read longer texts in overlapping windows of this many tokens. Default: the model's limit."""
    dtype: str = "auto"
    """How values are stored: `auto`, `float32` or `float16`."""
    compute_dtype: str = "auto"
    """`float32`, `bfloat16` or `float16`. `auto` is float32 on CPU and the checkpoint's own on GPU."""
    backend: str | None = None
    """`hf`, `transformer-lens` or `nnsight`. Default: that of a loaded model, otherwise `hf`."""
    batch_tokens: int | None = None
    """Tokens per forward pass. Default: 2,048 on CPU and 16,384 on GPU."""
    max_memory: str | int | None = None
    """Such as `"20GB"`: the device memory to stay within, by offloading weights."""
    partition_rows: int | None = None
    """Rows per partition, a power of two. Default: from a memory budget. Fixed at a model's first extraction."""
    trust_remote_code: bool = False
    """Allow a model's repository to run its own Python code."""
    delete_downloads: bool = False
    """Delete each revision that this extraction downloaded, once it is stored."""
    fingerprint: str | None = None
    """Refuse weights that have another fingerprint, as `info` gives it for the same compute dtype."""
    limit: int | None = None
    """Use only this many texts: the first of each split."""
    format: str | None = None
    """The format of the data files. Default: from their names and first lines."""
    encoding: str = "utf-8"
    """The text encoding of the data files."""
    text_column: str | None = None
    """The column of a table that holds the text. Default: `messages`, `text`, `sentence`, `statement` or `prompt`."""
    context: str = "text"
    """`document` makes each text a whole document."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("unit", self.unit, UNITS)
        require_choice("pool", self.pool or "last", POOLS)
        require_choice("spacing", self.spacing, ("natural", "words"))
        require_choice("dtype (Zarr has no bfloat16)", self.dtype, ("auto", "float32", "float16"))
        require_choice("compute dtype", self.compute_dtype, ("auto", "float32", "bfloat16", "float16"))
        require_choice("backend", self.backend or "hf", BACKENDS)
        parse_where(self.where)
        if self.layers is not None:
            parse_numbers("layers", self.layers)
        if not parse_names(self.components):
            raise ActstoreError("--components is empty. Name at least one, such as resid.")
        if self.pool and self.unit == "subword":
            raise ActstoreError("--pool needs --unit word or --unit text. Stored subwords are pooled when selected.")
        if self.random_init and (self.revisions or self.max_memory):
            raise ActstoreError("--random-init loads no weights, so it cannot go with --revisions or --max-memory.")
        for flag, value, least in (("--max-length", self.max_length, 8), ("--batch-tokens", self.batch_tokens, 1)):
            if value is not None and value < least:
                raise ActstoreError(f"{flag} must be at least {least}, not {value}.")
        if self.partition_rows is not None and self.partition_rows not in [2**power for power in range(21)]:
            raise ActstoreError(f"--partition-rows must be a power of two up to 2^20, not {self.partition_rows}.")
        if (memory := self.max_memory_bytes) is not None and memory < 10_000:
            raise ActstoreError(f"--max-memory {self.max_memory} is {memory} bytes. Give a unit, as in 20GB.")

    @property
    def max_memory_bytes(self) -> int | None:
        return None if self.max_memory is None else parse_size("--max-memory", self.max_memory)

    def recipe(self, backend: str, compute_dtype: str) -> Recipe:
        where = parse_where(self.where)
        return Recipe(
            unit=self.unit,
            pool=None if self.unit == "subword" else self.pool or "last",
            where=str(where) if where else None,
            spacing=self.spacing,
            bos=self.bos,
            final_norm=self.final_norm,
            max_length=self.max_length,
            dtype="float32" if (self.dtype, compute_dtype) == ("auto", "float32") else self.dtype,
            compute_dtype=compute_dtype,
            backend=backend,
        )
