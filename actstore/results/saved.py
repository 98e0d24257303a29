"""Saved arrays: a safetensors file, and beside it a JSON file that says what they are."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from actstore.compute.checksums import checksum
from actstore.messages import ActstoreError
from actstore.store.io.durable import write_durably

ARRAYS_VERSION = 1


def probe_path(row: Mapping[str, Any]) -> Path:
    """Within a results folder, without its suffix. `row` is the probe's row of scores."""
    return _site_folder(Path("probes"), row) / f"{row['probe']}-seed{row['seed']}-layer{row['layer']}"


def components_path(row: Mapping[str, Any]) -> Path:
    return _site_folder(Path("components"), row) / f"layer{row['layer']}"


def eraser_path(row: Mapping[str, Any]) -> Path:
    return _site_folder(Path("erasers"), row) / f"seed{row['seed']}-layer{row['layer']}"


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], description: Mapping[str, Any]) -> None:
    data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    write_durably(path.with_suffix(".safetensors"), [data])
    document = {"format_version": ARRAYS_VERSION, **description, "checksum": checksum(data)}
    write_durably(
        path.with_suffix(".json"), [json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False).encode()]
    )


def load_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    try:
        description, data = (
            json.loads(path.with_suffix(".json").read_bytes()),
            path.with_suffix(".safetensors").read_bytes(),
        )
        version, expected = description["format_version"], description["checksum"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ActstoreError(
            f"Cannot read {path.with_suffix('.json')} and the .safetensors beside it: {error}."
        ) from error
    if version > ARRAYS_VERSION:
        raise ActstoreError(f"{path} has format version {version}, which needs a newer actstore.")
    if checksum(data) != expected:
        raise ActstoreError(
            f"{path.with_suffix('.safetensors')} is not the file that was saved: it fails its checksum."
        )
    return safetensors.numpy.load(data), description


def _site_folder(root: Path, row: Mapping[str, Any]) -> Path:
    head = str(row["head"]).replace(",", "_")
    head = head if len(head) <= 64 else f"{checksum(head.encode()):08x}"
    component = f"{row['component']}-head{head}" if head else row["component"]
    return root / row["run"] / row["model"] / component / (row["task"].replace(":", "-") or "all")
