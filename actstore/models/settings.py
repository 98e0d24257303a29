"""Declares the settings that every command with a model shares: which model, how it reads text, and how it is run."""

import os
from dataclasses import dataclass

from actstore.compute.placement import Placement
from actstore.messages import ActstoreError, require_choice
from actstore.options import Names, parse_size
from actstore.settings import setting

BACKENDS = ("hf", "transformer-lens", "nnsight")
# The settings that change what a model computes for a text. They are also fields of a store's `Recipe`.
HOW_TEXT_IS_READ = ("spacing", "bos", "final_norm", "max_length")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Placement):
    """Which model to load, how it reads text, and how it is run."""

    revisions: Names | None = setting(
        None,
        "Hub revisions or local checkpoint folders, by name or pattern. Each is stored as `label@revision`.",
        "A,B",
        repeatable=True,
    )
    adapter: str | None = setting(
        None, "A peft adapter's folder or Hub id, to add to the model. It is stored as `model+adapter`.", "NAME"
    )
    random_init: bool = setting(False, "Use seeded, untrained weights in the model's shape, stored as `label@random`.")
    name: str | None = setting(None, "The model's label. Default: the last part of its name, in lower case.", "LABEL")
    spacing: str = setting(
        "natural", "`natural` reads the text as written. `words` puts a space before every word.", "natural|words"
    )
    bos: bool = setting(False, "Start every text with a beginning-of-sequence token, where the tokenizer adds none.")
    final_norm: bool = setting(False, "Take the last `resid` layer after the model's final norm.")
    max_length: int | None = setting(
        None, "Read longer texts in overlapping windows of this many tokens. Default: the model's limit.", "N"
    )
    compute_dtype: str = setting(
        "auto",
        "`float32`, `bfloat16` or `float16`. `auto` is float32 on a CPU where that fits, or else the checkpoint's own.",
        "DTYPE",
    )
    backend: str | None = setting(
        None, "`hf`, `transformer-lens` or `nnsight`. Default: that of a loaded model, otherwise `hf`.", "NAME"
    )
    batch_tokens: int | None = setting(
        None, "Tokens per forward pass. Default: 2,048 on a CPU and 16,384 on a GPU, or fewer to fit.", "N"
    )
    max_memory: str | int | None = setting(
        None, "Stay within this much of the device's memory, such as `20GB`, by offloading weights.", "SIZE"
    )
    trust_remote_code: bool = setting(False, "Allow a model's repository to run its own Python code.")
    delete_downloads: bool = setting(False, "Delete each revision that this command downloaded, once it is stored.")
    fingerprint: str | None = setting(
        None, "Refuse weights that have another fingerprint, as `info` gives it for the same compute dtype.", flag=False
    )

    def __post_init__(self) -> None:
        """Refuse settings that are invalid or that contradict each other."""
        super().__post_init__()
        require_choice("spacing", self.spacing, ("natural", "words"))
        require_choice("compute dtype", self.compute_dtype, ("auto", "float32", "bfloat16", "float16"))
        require_choice("backend", self.backend or "hf", BACKENDS)
        if self.adapter:
            object.__setattr__(self, "adapter", os.fspath(self.adapter))
        if self.random_init and (self.revisions or self.max_memory or self.adapter):
            raise ActstoreError("--random-init loads no weights: leave out --revisions, --max-memory and --adapter.")
        for flag, value, least in (("--max-length", self.max_length, 8), ("--batch-tokens", self.batch_tokens, 1)):
            if value is not None and value < least:
                raise ActstoreError(f"{flag} must be at least {least}, not {value}.")
        memory = self.max_memory_bytes
        if memory is not None and memory < 10_000:
            raise ActstoreError(f"--max-memory {self.max_memory} is {memory} bytes. Give a unit, as in 20GB.")

    @property
    def max_memory_bytes(self) -> int | None:
        return None if self.max_memory is None else parse_size("--max-memory", self.max_memory)
