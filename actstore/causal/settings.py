"""The settings of interventions and patching."""

import math
from dataclasses import MISSING, dataclass
from typing import Any, NamedTuple

from actstore.corpus.settings import FileSettings
from actstore.messages import ActstoreError, require_choice
from actstore.models.settings import ModelSettings
from actstore.options import Names, Numbers, listed, parse_names
from actstore.points import require_editable
from actstore.query.selecting.where import parse_where
from actstore.settings import Settings, setting

MAX_CONTROLS = 1000
MAX_SAMPLES = 1000
# What direct effects are found for. The last two are no components, but complete the sum.
DIRECT_COMPONENTS = ("attn", "attn_out", "mlp_out")
EMBEDDING = "embedding"
BIAS = "bias"
NOT_FLAGS = ("backend", "final_norm", "max_length", "delete_downloads")  # settings that `actstore patch` leaves out


class Decoding(NamedTuple):
    """How long replies may be, and how they are drawn."""

    max_new_tokens: int
    temperature: float
    top_p: float
    samples: int = 1
    seed: int = 0

    def check(self) -> None:
        """Refuse values that are out of range or that contradict each other."""
        if not self.max_new_tokens >= 1:
            raise ActstoreError("--max-new-tokens must be at least 1.")
        if not (self.temperature == 0 or 1e-6 <= self.temperature <= 100):
            raise ActstoreError("--temperature must be from 0 to 100.")
        if not 0 < self.top_p <= 1:
            raise ActstoreError("--top-p must be above 0, and at most 1.")
        if not 1 <= self.samples <= MAX_SAMPLES:
            raise ActstoreError(f"--samples must be from 1 to {MAX_SAMPLES:,}.")
        if self.temperature == 0 and (self.samples != 1 or self.top_p != 1):
            raise ActstoreError("--samples and --top-p need a --temperature.")


@dataclass(frozen=True, kw_only=True)
class CausalSettings(FileSettings, ModelSettings):
    """What both analyses take: how to read the data, and how to load and run the model."""

    reads_completions = False

    limit: int | None = setting(None, "Use only this many texts, from the start of the data.", "TEXTS")
    exact_answers: bool = setting(False, "Read each answer just as it is written, and never put a space before it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit is not None and self.limit < 1:
            raise ActstoreError(f"--limit must be at least 1, not {self.limit}.")


@dataclass(frozen=True, kw_only=True)
class InterventionSettings(CausalSettings):
    """The settings of `intervene`."""

    controls: int = setting(
        20, "How many random controls each edit is compared with. Replies get one, or none for 0.", "N"
    )
    generate: int | None = setting(None, "Write a reply of up to this many tokens under each edit.", "TOKENS")
    temperature: float = setting(0.0, "The replies' sampling temperature. 0 always takes the likeliest token.", "T")
    top_p: float = setting(1.0, "Sample only from the likeliest tokens whose probabilities add up to this.", "SHARE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.controls <= MAX_CONTROLS:
            raise ActstoreError(f"--controls must be from 0 to {MAX_CONTROLS:,}, not {self.controls}.")
        if self.generate is None and (self.temperature or self.top_p != 1):
            raise ActstoreError("--temperature and --top-p are for replies, so they need --generate.")
        if self.generate is not None and (isinstance(self.generate, bool) or self.generate < 1):
            raise ActstoreError(f"--generate takes the most tokens in a reply, such as 32, not {self.generate}.")
        if self.generate and self.spacing != "natural":
            raise ActstoreError("Prompts for replies take no --spacing.")
        self.decoding.check()

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.generate or 1, self.temperature, self.top_p)


@dataclass(frozen=True, kw_only=True)
class PatchSettings(CausalSettings):
    """The settings of `patch`."""

    component: Names | None = setting(
        None,
        "What to patch: `attn` a head at a time, and any other a position at a time. Default: `resid`, or for "
        "`direct` every head and MLP.",
        "NAME",
    )
    layers: Numbers | None = setting(
        None, "The layers to patch, as numbers and inclusive ranges. Default: all.", "0,4-8"
    )
    method: str = setting(
        "exact",
        "`exact` runs the model once for each patch. `attribution` estimates them all from one backward pass. "
        "`direct` gives what each head and MLP adds to `logit_diff`, and needs no corrupted text.",
        "exact|attribution|direct",
    )
    align: str = setting("start", "Whether positions count from each text's start, or from -1 at its end.", "start|end")
    where: str | None = setting(
        None, "Patch all the tokens of the clean text that pass this filter at once, such as `last`.", "EXPR"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("method", self.method, ("exact", "attribution", "direct"))
        require_choice("align", self.align, ("start", "end"))
        where = parse_where(self.where)
        object.__setattr__(self, "where", str(where) if where else None)
        if self.where and self.align != "start":
            raise ActstoreError("--where chooses the tokens itself, so leave out --align.")
        if self.method == "direct" and (self.where or self.align != "start"):
            raise ActstoreError("Direct effects are read where the answer is, so leave out --where and --align.")
        for name in self.components or [""]:  # so that naming none is refused too
            if self.method == "direct":
                require_choice("component for direct effects", name, DIRECT_COMPONENTS)
            else:
                require_editable(name)

    @property
    def components(self) -> list[str]:
        if self.component is not None:
            return parse_names(self.component)
        return ["attn", "mlp_out"] if self.method == "direct" else ["resid"]

    @property
    def required_columns(self) -> list[str]:
        """List the columns that the data needs beside its texts."""
        return ["answer", "distractor"] if self.method == "direct" else ["corrupted", "answer"]


@dataclass(frozen=True, kw_only=True)
class SavedEditSettings(Settings):
    """Which of a results folder's probes or erasers to turn into edits, and what kind of edits to make."""

    edit: str = setting(MISSING, "Add or remove a probe's direction, or apply an eraser.", "add|remove|erase")
    task: str | None = setting(
        None, "The task that was probed. Give this, or any of the next five, if the folder has several.", "NAME"
    )
    probe: str | None = setting(None, "A linear probe of two classes.", "NAME")
    component: str | None = setting(None, "The component that was probed.", "NAME")
    head: str | None = setting(None, "The heads that were probed.", "NAME")
    run: str | None = setting(None, "A value of the results' `run` column.", "NAME")
    seed: int | None = setting(None, "The seed of the fit.", "N")
    layers: Numbers | None = setting(
        None, "The layers to edit, as numbers and inclusive ranges. Default: all that were fitted.", "0,4-8"
    )
    strengths: Any = setting(
        "-4,4",
        "How far `add` moves the activations, in multiples of the distance between the class means. "
        "With --vector, they multiply its own strength, and the default is 1. "
        "Write --strengths=-2,2.",
        "A,B",
    )
    where: str | None = setting(
        None, "Edit only the tokens that pass this filter, such as `last`. Default: all.", "EXPR"
    )

    def __post_init__(self) -> None:
        """Check the kind of edit, and turn `strengths` into a list of distinct numbers."""
        require_choice("edit", self.edit, ("add", "remove", "erase"))
        object.__setattr__(self, "strengths", parse_strengths(self.strengths))


def parse_strengths(given: Any) -> list[float]:
    """Turn `"-4,4"` or a list of numbers into a list of distinct strengths."""
    strengths = parse_names(given) if isinstance(given, str) else listed("strengths", given)
    try:
        numbers = list(dict.fromkeys(map(float, strengths)))
    except (ValueError, TypeError):
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ActstoreError(f"Cannot read --strengths {given}. Write numbers, as in --strengths=-4,0.5,4.")
    return numbers
