"""The settings of interventions and patching."""

from dataclasses import MISSING, dataclass
from typing import Any

from actstore.corpus.settings import FileSettings
from actstore.messages import ActstoreError, require_choice
from actstore.models.settings import ModelSettings
from actstore.options import Names, Numbers, listed, parse_names
from actstore.points import require_editable
from actstore.settings import Settings, setting

MAX_CONTROLS = 1000
NOT_FLAGS = ("backend", "final_norm", "max_length", "delete_downloads")  # settings that `actstore patch` leaves out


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

    controls: int = setting(20, "How many random directions each edit is compared with.", "N")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.controls <= MAX_CONTROLS:
            raise ActstoreError(f"--controls must be from 0 to {MAX_CONTROLS:,}, not {self.controls}.")


@dataclass(frozen=True, kw_only=True)
class PatchSettings(CausalSettings):
    """The settings of `patch`."""

    component: Names = setting(
        "resid", "What to patch. `attn` is patched a head at a time, and any other a position at a time.", "NAME"
    )
    layers: Numbers | None = setting(
        None, "The layers to patch, as numbers and inclusive ranges. Default: all.", "0,4-8"
    )
    method: str = setting(
        "exact",
        "`exact` runs the model once for each patch. `attribution` estimates them all from one backward pass.",
        "exact|attribution",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("method", self.method, ("exact", "attribution"))
        components = parse_names(self.component) or [""]  # so that naming none is refused too
        for name in components:
            require_editable(name)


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
        "Write --strengths=-2,2.",
        "A,B",
    )
    where: str | None = setting(
        None, "Edit only the tokens that pass this filter, such as `last`. Default: all.", "EXPR"
    )

    def __post_init__(self) -> None:
        """Check the kind of edit, and turn `strengths` into a list of distinct numbers."""
        require_choice("edit", self.edit, ("add", "remove", "erase"))
        given = parse_names(self.strengths) if isinstance(self.strengths, str) else listed("strengths", self.strengths)
        try:
            strengths = list(dict.fromkeys(map(float, given)))
        except (ValueError, TypeError):
            strengths = []
        if not strengths:
            raise ActstoreError(f"Cannot read --strengths {self.strengths}. Write numbers, as in --strengths=-4,0.5,4.")
        object.__setattr__(self, "strengths", strengths)
