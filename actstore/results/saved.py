"""Saves and loads the arrays of probes, components, erasers and regressions, and says where they are in the folder.

Each is a safetensors file, with a JSON file beside it that describes the arrays. Every path here is without its
suffix, and every `row` has the columns that identify the result.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from actstore.compute.checksums import checksum
from actstore.messages import ActstoreError
from actstore.store.io.durable import sync_folder, write_unsynced

ARRAYS_VERSION = 1
_LONGEST_HEAD_LIST = 64  # characters in a folder's name


def probe_path(row: Mapping[str, Any]) -> Path:
    """Return where a probe is saved, relative to the results folder."""
    return _site_folder(Path("probes"), row) / f"{row['probe']}-seed{row['seed']}-layer{row['layer']}"


def components_path(row: Mapping[str, Any]) -> Path:
    """Return where a layer's principal components are saved, relative to the results folder."""
    return _site_folder(Path("components"), row) / f"layer{row['layer']}"


def eraser_path(row: Mapping[str, Any]) -> Path:
    """Return where an eraser is saved, relative to the results folder."""
    return _site_folder(Path("erasers"), row) / f"seed{row['seed']}-layer{row['layer']}"


def regression_path(row: Mapping[str, Any]) -> Path:
    """Return where the weights of `regress` are saved, relative to the results folder."""
    return _site_folder(Path("regressions"), row) / f"seed{row['seed']}-layer{row['layer']}"


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], description: Mapping[str, Any]) -> None:
    """Write the arrays, and then their description with the format version and the arrays' checksum."""
    save_all([(path, arrays, description)])


def save_all(files: Sequence[tuple[Path, Mapping[str, np.ndarray], Mapping[str, Any]]]) -> None:
    """Do `save_arrays` for each path with its arrays and description, and sync each folder only once."""
    for path, arrays, description in files:
        data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        write_unsynced(path.with_suffix(".safetensors"), [data], bypass_cache=False)
        document = {"format_version": ARRAYS_VERSION, **description, "checksum": checksum(data)}
        text = json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False)
        write_unsynced(path.with_suffix(".json"), [text.encode()], bypass_cache=False)
    for folder in {path.parent for path, _, _ in files}:
        sync_folder(folder)


def load_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the saved arrays and their description, after checking the format version and the checksum."""
    description_file = path.with_suffix(".json")
    arrays_file = path.with_suffix(".safetensors")
    try:
        description = json.loads(description_file.read_bytes())
        data = arrays_file.read_bytes()
        version = description["format_version"]
        expected_checksum = description["checksum"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ActstoreError(f"Cannot read {description_file} and the .safetensors beside it: {error}.") from error
    if version > ARRAYS_VERSION:
        raise ActstoreError(f"{path} has format version {version}, which needs a newer actstore.")
    if checksum(data) != expected_checksum:
        raise ActstoreError(f"{arrays_file} is not the file that was saved: it fails its checksum.")
    return safetensors.numpy.load(data), description


def _site_folder(root: Path, row: Mapping[str, Any]) -> Path:
    """Return `root/RUN/MODEL/COMPONENT/TASK`, where COMPONENT also names any heads, and TASK is `all` if empty."""
    heads = str(row["head"]).replace(",", "_")
    if len(heads) > _LONGEST_HEAD_LIST:
        heads = f"{checksum(heads.encode()):08x}"
    component = f"{row['component']}-head{heads}" if heads else row["component"]
    task = row["task"].replace(":", "-") or "all"
    return root / row["run"] / row["model"] / component / task
