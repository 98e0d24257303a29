"""Declares the settings that every command with a model shares: which model, how it reads text, and how it is run."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from actstore.compute.placement import Placement
from actstore.messages import ActstoreError, require_choice
from actstore.options import Names, parse_size
from actstore.settings import setting

BACKENDS = ("hf", "transformer-lens", "nnsight")
# The settings that change what a model computes for a text. They are also fields of a store's `Recipe`.
HOW_TEXT_IS_READ = ("spacing", "bos", "final_norm", "max_length", "template_options")


def how_text_is_read(settings: Any) -> dict[str, Any]:
    """Return those fields of some settings or of a recipe, for a hash or a record.

    `template_options` is left out where there are none, so that results from before that setting keep their hashes.
    """
    values = {name: getattr(settings, name) for name in HOW_TEXT_IS_READ}
    if values["template_options"] is None:
        del values["template_options"]
    return values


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
    template_options: str | Mapping[str, Any] | None = setting(
        None, """Options for the model's chat template, such as `'{"enable_thinking": false}'`.""", "JSON"
    )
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
        object.__setattr__(self, "template_options", _canonical_options(self.template_options))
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
    def options_for_template(self) -> dict[str, Any]:
        """Return `template_options` as the keyword arguments that they stand for."""
        return dict(json.loads(str(self.template_options or "{}")))

    @property
    def max_memory_bytes(self) -> int | None:
        return None if self.max_memory is None else parse_size("--max-memory", self.max_memory)


def _canonical_options(options: str | Mapping[str, Any] | None) -> str | None:
    """Spell a template's options as one JSON object with sorted names, or return None if there are none."""
    if options is None:
        return None
    try:
        parsed = json.loads(options) if isinstance(options, str) else options
        spelt = json.dumps(dict(sorted(parsed.items())), ensure_ascii=False)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        example = """'{"enable_thinking": false}'"""
        raise ActstoreError(f"--template-options must be a JSON object, such as {example}, not {options!r}.") from error
    return spelt if parsed else None
