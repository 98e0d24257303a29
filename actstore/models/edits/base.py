"""What all edits share, and `Together`, which makes one edit of several."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from actstore.compute.arrays import on_host
from actstore.messages import ActstoreError, require_choice
from actstore.models.edits.files import FIRST_CONTROL_LAYER, write_control_vector, write_safetensors
from actstore.models.identity import Identity
from actstore.options import Numbers, counted_from_start, format_numbers, parse_numbers
from actstore.points import Point, head_name, require_editable

MAX_FILTERS = 63  # each has a bit of the token column `edited`
EDITED = "edited"


@dataclass(frozen=True, kw_only=True)
class FittedOn:
    """The part of a saved probe's, eraser's or stored model's description that running a model needs."""

    run: str  # empty for an eraser that was never saved
    model: str
    step: int | None
    component: str
    head: str
    layer: int
    task: str  # empty for a stored model's mean
    probe: str  # empty for an eraser
    seed: int
    identity: Identity
    adapter: str | None
    extraction: Mapping[str, Any]  # the settings that its activations were extracted with

    @staticmethod
    def of(description: Mapping[str, Any]) -> FittedOn:
        """Read these fields from a saved description."""
        return FittedOn(
            run=description.get("run", ""),
            model=description["model"],
            step=description["step"],
            component=description["component"],
            head=description["head"],
            layer=description["layer"],
            task=description["task"],
            probe=description.get("probe", ""),
            seed=description["seed"],
            identity=Identity.from_record(description["origin"]),
            adapter=description["origin"].get("adapter"),
            extraction=description["recipe"],
        )

    def as_description(self) -> dict[str, Any]:
        """Return the JSON form, which `of` reads."""
        names = ("run", "model", "step", "component", "head", "layer", "task", "probe", "seed")
        origin = {**self.identity.to_record(), "adapter": self.adapter}
        return {**{name: getattr(self, name) for name in names}, "origin": origin, "recipe": dict(self.extraction)}

    @property
    def is_from_array(self) -> bool:
        """Tell whether its activations were given as an array, so that nothing is known of their model."""
        return bool(self.extraction["backend"] == "array")

    @property
    def in_words(self) -> str:
        """Describe the probe or eraser, such as `ridge probe of upos, seed 0`."""
        if not self.task:
            return f"mean of {self.model}"
        kind = f"{self.probe} probe" if self.probe else "eraser"
        heads = f", head {self.head}" if self.head else ""
        return f"{kind} of {self.task}{heads}, seed {self.seed}"

    def has_tokenizer(self, token_sketch: str) -> bool:
        """Tell whether it was fitted with this tokenizer, as far as it records that."""
        return self.identity.token_sketch in (None, token_sketch)

    def require_compute_dtype(self, compute_dtype: str | None) -> None:
        """Refuse a model of another type. Its fingerprint would differ too, but would not say why."""
        own = self.extraction["compute_dtype"]
        if not self.is_from_array and compute_dtype not in (None, own):
            raise ActstoreError(
                f"The {self.in_words} was fitted on {self.model} computing in {own}, and this model computes in "
                f"{compute_dtype}. Load it in {own}, or extract with --compute-dtype {compute_dtype} and fit again."
            )


class Alternatives:
    """The heads and neurons that a control may ablate: those that neither its edit nor the control itself has taken."""

    def __init__(self, edit: Edit, widths: Mapping[str, int], n_heads: int | None) -> None:
        self.widths = widths  # by component
        self._n_heads = n_heads or 0
        self._taken: dict[tuple[Point, str], set[int]] = {}
        for part in edit.parts:
            for point in part.points:
                self._taken.setdefault((point, "heads"), set()).update(part.heads or ())
                self._taken.setdefault((point, "neurons"), set()).update(part.neurons or ())

    def draw(self, random: np.random.Generator, point: Point, kind: str, count: int) -> list[int] | None:
        """Draw `count` of the free `heads` or `neurons` at a point, or return None if there are too few."""
        taken = self._taken[point, kind]
        total = self._n_heads if kind == "heads" else self.widths[point[0]]
        free = [number for number in range(total) if number not in taken]
        if len(free) < count:
            return None
        drawn = sorted(random.choice(free, count, replace=False).tolist())
        taken.update(drawn)
        return drawn


class Edit:
    """A change to a running model, for the tokens that the filter `where` selects.

    Most edits act on one component, alike at each of their layers. Any other is made of `parts` that do.
    """

    kind: str
    strength = 1.0

    def __init__(
        self, source: Any, layer: Numbers | None, component: str | None, where: str | None, name: str | None
    ) -> None:
        """If `source` is a saved probe or an eraser, take the default layer, component and heads from it."""
        description = getattr(source, "description", None)
        if description and description["origin"].get("autoencoder"):
            raise ActstoreError("This was fitted on an autoencoder's features, so it has no direction in the model.")
        self.source = FittedOn.of(description) if description else None  # a saved probe or an eraser
        self.heads: list[int] | None = None
        self.neurons: list[int] | None = None
        if self.source:
            layer = self.source.layer if layer is None else layer
            component = component or self.source.component
            if self.source.head == "mean":
                raise ActstoreError("A probe of the mean of heads has no direction in the model.")
            if self.source.head:
                self.heads = parse_numbers("heads", self.source.head)
        if layer is None:
            raise ActstoreError(f"{type(self).__name__} needs a `layer`.")
        self.layers = sorted(parse_numbers("layers", layer))
        self.component = require_editable(component or "resid")
        self.where = where
        self.name = name or self.kind
        self.arrays: dict[str, np.ndarray] = {}  # each with the edited dimensions last
        self.options: Mapping[str, Any] = {}  # any further numbers that say what it does
        self._parts: tuple[Edit, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} at {self.component} layer {format_numbers(self.layers)}"

    def __repr__(self) -> str:
        return f"<actstore edit: {self}>"

    @property
    def parts(self) -> tuple[Edit, ...]:
        """Return the simple edits that this one is made of, in order. For a simple edit, that is itself."""
        return self._parts or (self,)

    @property
    def points(self) -> list[Point]:
        return list(dict.fromkeys((part.component, layer) for part in self.parts for layer in part.layers))

    @property
    def width(self) -> int | None:
        """Return the width of its vectors, or None if it has none and so fits any width."""
        return next((array.shape[-1] for array in self.arrays.values()), None)

    @property
    def adds_vectors(self) -> bool:
        """Tell whether it has a strength that can be varied."""
        return any(part.kind == "add" for part in self.parts)

    @property
    def head_names(self) -> str:
        """List the heads that it acts on as papers name them, such as `9.6, 9.9`."""
        names = [head_name(layer, head) for part in self.parts for layer in part.layers for head in part.heads or ()]
        return ", ".join(dict.fromkeys(names))

    def for_the_record(self) -> dict[str, Any]:
        """Return a JSON description that identifies the edit, with a digest in place of its arrays."""
        if len(self.parts) > 1:
            return {"kind": "together", "layers": self.layers, "parts": [part.for_the_record() for part in self.parts]}
        (part,) = self.parts
        digest = hashlib.sha256(b"".join(array.astype("<f4").tobytes() for array in part.arrays.values()))
        place = {"component": part.component, "layers": part.layers, "heads": part.heads, "where": part.where}
        record = {"kind": part.kind, **place, "strength": part.strength, "arrays": digest.hexdigest()[:20]}
        further = {"neurons": part.neurons, "options": dict(part.options)}
        return record | {name: value for name, value in further.items() if value}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the edit to a file, with the model and the probe that it came from. `load_edit` reads it.

        A `.safetensors` file holds any edit. A `.gguf` file is a control vector for llama.cpp, and holds only vectors
        that are added to `resid` at every token.
        """
        path = Path(path).expanduser()
        ending = require_edit_ending(path)
        parts = []
        arrays: dict[str, np.ndarray] = {}
        for number, part in enumerate(self.parts):
            part._require_savable()
            source = part.source.as_description() if part.source else None
            parts.append(
                part.for_the_record() | {"name": part.name, "array_names": list(part.arrays), "source": source}
            )
            arrays |= {f"{number}.{name}": array for name, array in part.arrays.items()}
        record = {"name": self.name, "strength": self.strength, "parts": parts}
        try:
            if ending == ".gguf":
                write_control_vector(path, record, _added_vectors(self))
            else:
                write_safetensors(path, record, arrays)
        except OSError as error:
            raise ActstoreError(f"Cannot write {path}: {error.strerror}.") from error

    def scaled(self, factor: float) -> Edit:
        """Return the edit with the strength of every added vector multiplied by `factor`."""
        if not self._parts:
            return self
        stronger = self.with_parts([part.scaled(factor) for part in self.parts])
        stronger.strength = self.strength * factor
        return stronger

    def in_model_of(self, n_layers: int) -> Edit:
        """Return the edit with each negative layer replaced by the one that it stands for in a model of this depth."""
        if self.layers[0] >= 0:
            return self
        other = self.with_parts([part.in_model_of(n_layers) for part in self._parts])
        other.layers = sorted(counted_from_start(self.layers, n_layers))
        return other

    def with_filter(self, where: str) -> Edit:
        """Return a copy that edits the tokens that pass this filter, in place of its own."""
        filtered = self.with_parts([part.with_filter(where) for part in self._parts])
        filtered.where = where
        return filtered

    def with_parts(self, parts: Sequence[Edit]) -> Self:
        """Return a copy that is made of these simple edits."""
        other = copy.copy(self)
        other._parts = tuple(parts)
        return other

    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        """Return the edited form of `(..., dim)` float32 values. `arrays` are its own, as tensors on their device."""
        raise TypeError("Only the parts of this edit act on values.")

    def control(self, random: np.random.Generator, width: int) -> Edit | None:
        """Return the same simple edit along random directions of this width, or None if it has no direction."""
        return None

    def _control_among(self, random: np.random.Generator, others: Alternatives) -> Edit | None:
        """Return a simple edit's random control, which may take any of these other heads and neurons."""
        return self.control(random, self.width or 0)

    def _require_savable(self) -> None:
        """Refuse to save a simple edit that could not be loaded again."""

    def _finish_loading(self) -> None:
        """Load whatever a simple edit needs beyond the arrays and options in its file."""

    def _with_arrays(self, **arrays: np.ndarray) -> Self:
        """Return a copy of the edit in which these arrays replace those of the same names."""
        other = copy.copy(self)
        other.arrays = self.arrays | {name: array.astype(np.float32) for name, array in arrays.items()}
        return other


class Together(Edit):
    """Makes one edit of several, which all act in the same pass. Those at the same place act in the order given."""

    kind = "together"

    def __init__(self, edits: Sequence[Edit], name: str | None = None) -> None:
        given = require_edits(edits)
        parts = parts_of(given)
        if not parts:
            raise ActstoreError("Together needs at least one edit.")
        layers = [layer for part in parts for layer in part.layers]
        super().__init__(None, layers, None, None, name or " + ".join(dict.fromkeys(edit.name for edit in given)))
        self._parts = tuple(parts)
        # These only describe it in tables. It is the parts that act.
        self.component = "+".join(dict.fromkeys(part.component for part in parts))
        self.where = "; ".join(dict.fromkeys(part.where for part in parts if part.where)) or None
        self.source = next((part.source for part in parts if part.source), None)


def control_of(edit: Edit, random: np.random.Generator, widths: Mapping[str, int], n_heads: int | None) -> Edit | None:
    """Return an edit with each part replaced by its random control, or None if no part has one.

    A part that has none, such as the ablation of a whole layer, stays as it is.
    """
    others = Alternatives(edit, widths, n_heads)
    controls = [part._control_among(random, others) for part in edit.parts]
    if not any(controls):
        return None
    return edit.with_parts(parts_of([control or part for control, part in zip(controls, edit.parts, strict=True)]))


def parts_of(edits: Iterable[Edit]) -> list[Edit]:
    """List the simple edits that these are made of, in order."""
    return [part for edit in edits for part in edit.parts]


def filters_of(edits: Sequence[Edit]) -> list[str]:
    """Return the edits' different `where` filters. Each one's index is its bit in the token column `edited`."""
    filters = sorted({part.where for part in parts_of(edits) if part.where})
    if len(filters) > MAX_FILTERS:
        raise ActstoreError(f"The edits are over the limit of {MAX_FILTERS} different filters.")
    return filters


def require_edits(edits: Any) -> list[Edit]:
    """Return one edit or several as a list, and refuse anything else."""
    listed = list(edits) if isinstance(edits, Iterable) and not isinstance(edits, Mapping) else [edits]
    if not all(isinstance(edit, Edit) for edit in listed):
        raise ActstoreError("`edits` must be a list of edits from actstore.causal, such as Add and Ablate.")
    return listed


def require_edit_ending(path: Path) -> str:
    """Return the ending of an edit's file in lower case, and refuse any but the two that there are."""
    return require_choice("file ending", path.suffix.lower(), (".safetensors", ".gguf"))


def _added_vectors(edit: Edit) -> dict[int, np.ndarray]:
    """Return all that an edit adds at each layer. Refuse an edit that llama.cpp would not apply just as we do."""
    vectors: dict[int, np.ndarray] = {}
    for part in edit.parts:
        if part.kind != "add" or part.component != "resid" or part.layers[0] < FIRST_CONTROL_LAYER:
            raise ActstoreError(
                f"Cannot save {part} as a control vector, which only adds to resid from layer {FIRST_CONTROL_LAYER} "
                "on. Save it as .safetensors."
            )
        if part.where:
            raise ActstoreError(
                f"llama.cpp steers every token, so a control vector cannot have the filter {part.where}. "
                "Save it as .safetensors, or make the edit without `where`."
            )
        for layer in part.layers:
            vectors[layer] = vectors.get(layer, 0) + part.strength * part.arrays["vector"]
    return vectors


def as_matrix(values: Any) -> np.ndarray:
    """Return an array or tensor of finite numbers as a `(count, dim)` float32 array, or refuse it."""
    array = on_host(values)
    if array.dtype.kind not in "fiu" or not array.ndim or not array.size or not np.isfinite(array).all():
        raise ActstoreError("An edit's vectors must be arrays of finite numbers.")
    return array.reshape(-1, array.shape[-1]).astype(np.float32)


def as_vector(values: Any) -> np.ndarray:
    rows = as_matrix(values)
    if len(rows) > 1:
        raise ActstoreError(f"This edit takes one vector, not {len(rows)}.")
    return rows[0]
