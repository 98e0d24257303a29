"""Makes an edit from a file that `Edit.save` wrote, or from anyone's control vector for llama.cpp."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from actstore.causal.clamps import Clamp
from actstore.messages import ActstoreError
from actstore.models.edits.ablation import Ablate
from actstore.models.edits.base import Edit, FittedOn, Together, as_matrix, require_edit_ending
from actstore.models.edits.directions import Add, Erase, Remove
from actstore.models.edits.files import read_control_vector, read_safetensors

_KINDS: dict[str, Any] = {kind.kind: kind for kind in (Ablate, Add, Clamp, Erase, Remove)}


def load_edit(path: str | os.PathLike[str]) -> Edit:
    """Read an edit from a `.safetensors` file that its `save` wrote, or from a `.gguf` control vector of llama.cpp."""
    path = Path(path).expanduser()
    ending = require_edit_ending(path)
    if not path.is_file():
        raise ActstoreError(f"No file {path}.")
    try:
        return _load_control_vector(path) if ending == ".gguf" else _load_safetensors(path)
    except ActstoreError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ActstoreError(f"The description of the edit in {path} is damaged: {error!r}.") from error


def _load_safetensors(path: Path) -> Edit:
    record, arrays = read_safetensors(path)
    parts = []
    for number, part in enumerate(record["parts"]):
        prefix = f"{number}."
        parts.append(_restored(part, {name: arrays[prefix + name] for name in part["array_names"]}))
    whole = parts[0] if len(parts) == 1 else Together(parts)
    whole.name = record["name"]
    whole.strength = record["strength"] if len(parts) > 1 else whole.strength
    return whole


def _restored(record: dict[str, Any], arrays: dict[str, np.ndarray]) -> Edit:
    """Rebuild one part of an edit. Its class's own constructor is not used, since that would work on the arrays."""
    part: Edit = object.__new__(_KINDS[record["kind"]])
    Edit.__init__(part, None, record["layers"], record["component"], record["where"], record["name"])
    for array in arrays.values():
        as_matrix(array)  # which refuses anything but finite numbers
    part.arrays = arrays
    part.heads = record["heads"]
    part.neurons = record.get("neurons")
    part.options = record.get("options", {})
    part.strength = float(record["strength"])
    part.source = FittedOn.of(record["source"]) if record["source"] else None
    part._finish_loading()
    return part


def _load_control_vector(path: Path) -> Edit:
    """Return an `Add` for each layer of a control vector, together if there are several."""
    record, vectors = read_control_vector(path)
    name = record.get("name", path.stem)
    parts: list[Edit] = [Add(vector, layer, name=name) for layer, vector in sorted(vectors.items())]
    sources = {part["layers"][0]: part["source"] for part in record.get("parts", ()) if part["source"]}
    for part in parts:
        source = sources.get(part.layers[0])
        part.source = FittedOn.of(source) if source else None
    return parts[0] if len(parts) == 1 else Together(parts, name=name)
