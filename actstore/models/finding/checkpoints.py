"""Finds the checkpoints that `--model` and `--revisions` name, on disk or on the Hugging Face Hub."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors import safe_open

from actstore.messages import ActstoreError, unknown_choice
from actstore.models.finding import hub
from actstore.models.finding.names import hub_id, step_of
from actstore.options import Names, parse_names

_WEIGHT_PATTERNS = ("*.safetensors", "*.bin")
_TOKENIZER_PATTERNS = ("tokenizer*", "vocab.*", "*.model")
_NOT_BASE_WEIGHTS = ("adapter_", "training_args")
_FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}  # as safetensors spells them


@dataclass(frozen=True)
class Checkpoint:
    location: str  # a Hub id or a folder
    revision: str | None  # as the user knows it
    commit: str | None  # None for a folder
    folder: Path  # where its files are, or will be once downloaded
    offline: bool = False  # the Hub did not answer, so nothing more is asked of it
    adapter: "Checkpoint | None" = None  # to add to these weights

    @property
    def holds_adapter(self) -> bool:
        return (self.folder / hub.ADAPTER_CONFIG).is_file()

    @property
    def has_tokenizer(self) -> bool:
        is_checkpoint = not self.commit and step_of(self.folder.name) is not None
        return _holds(Path(self.tokenizer_location) if is_checkpoint else self.folder, _TOKENIZER_PATTERNS)

    @property
    def config_location(self) -> str:
        return str(self.folder) if self.offline else self.location

    @property
    def weights_location(self) -> str:
        return self.config_location if self.has_weights else self.location

    @property
    def tokenizer_location(self) -> str:
        """Trainers often save the tokenizer once, beside the checkpoint folders."""
        if self.offline:
            return str(self.folder)
        if self.commit or _holds(self.folder, _TOKENIZER_PATTERNS):
            return self.location
        return str(self.folder.parent) if _holds(self.folder.parent, ["tokenizer*"]) else self.location

    @property
    def has_weights(self) -> bool:
        return _holds(self.folder, _WEIGHT_PATTERNS)

    @property
    def stamp(self) -> str:
        """Changes whenever the weights, the config or the tokenizer may have, and costs no loading."""
        if self.adapter:
            return f"{replace(self, adapter=None).stamp}+{self.adapter.stamp}"
        if self.commit:
            return self.commit
        folders = dict.fromkeys([self.folder, Path(self.tokenizer_location)])
        paths = [path for folder in folders for path in folder.glob("*.*" if folder == self.folder else "tokenizer*")]
        files = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
        return hashlib.sha256(repr((str(self.folder), files)).encode()).hexdigest()[:40]

    def dtype_of_weights(self) -> str:
        """Return the floating-point type that most weights are saved in, from the safetensors headers alone."""
        counts = _count_weights_by_type(self.folder)
        if not counts and self.commit and not self.offline:
            counts = Counter(hub.count_weights_by_type(self.location, self.commit))
        return _FLOAT_TYPES[max(_FLOAT_TYPES, key=lambda name: counts[name])]

    def delete_download(self) -> None:
        if self.commit:
            hub.delete_download(self.commit)


def find_checkpoints(name: str, revisions: Names | None, adapter: str | None = None) -> list[Checkpoint]:
    """The checkpoints in order of step. An adapter's folder stands for its base model with that adapter."""
    patterns = parse_names(revisions or [])
    if adapter is None:
        return [_with_base(found) if found.holds_adapter else found for found in _find(name, patterns)]
    are_of_adapter = any(Path(adapter).expanduser().glob(f"*/{hub.ADAPTER_CONFIG}"))
    bases, adapters = (
        _find(name, [] if are_of_adapter else patterns),
        _find(adapter, patterns if are_of_adapter else []),
    )
    if not all(found.holds_adapter for found in adapters):
        raise ActstoreError(f"--adapter {adapter} has no {hub.ADAPTER_CONFIG}. Give a folder that peft has saved.")
    if any(base.holds_adapter and base.folder != adapters[0].folder for base in bases):
        raise ActstoreError(f"{name} has an adapter already. Give its base model, or leave out --adapter.")
    if len(bases) > 1 and len(adapters) > 1:
        raise ActstoreError("--model and --adapter both name several checkpoints. Give a single one for either.")
    return [
        replace(base, revision=added.revision or base.revision, adapter=added) for base in bases for added in adapters
    ]


def _with_base(adapter: Checkpoint) -> Checkpoint:
    """The weights beside it, or else the model that it names."""
    beside = (path for pattern in _WEIGHT_PATTERNS for path in adapter.folder.glob(pattern))
    if not adapter.commit and any(not path.name.startswith(_NOT_BASE_WEIGHTS) for path in beside):
        return replace(adapter, adapter=adapter)
    advice = f"Name it yourself: --model BASE --adapter {adapter.location}."
    try:
        config = json.loads((adapter.folder / hub.ADAPTER_CONFIG).read_bytes())
        revisions = [config["revision"]] if config.get("revision") else []
        (base,) = _find(config["base_model_name_or_path"] or "", revisions)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ActstoreError(
            f"Cannot find the base model of the adapter {adapter.location}: {error} {advice}"
        ) from error
    if base.holds_adapter:
        raise ActstoreError(f"The base model of the adapter {adapter.location} has an adapter itself. {advice}")
    return replace(base, revision=adapter.revision, adapter=adapter)


def _find(name: str, patterns: list[str]) -> list[Checkpoint]:
    folder = Path(name).expanduser().absolute()
    is_path = not name or os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1
    is_model = bool(name) and _holds(folder, hub.CONFIGS)
    if is_model and not patterns:
        return [Checkpoint(str(folder), None, None, folder)]
    if (folder / "modules.json").is_file() and len(inner := list(folder.glob("0_*/config.json"))) == 1:
        return _find(str(inner[0].parent), patterns)  # as sentence-transformers used to save
    saved = [config.parent.name for kind in hub.CONFIGS for config in folder.glob(f"*/{kind}")]
    if saved and (patterns or any(fnmatchcase(child, "checkpoint-*") for child in saved)):
        chosen = _matching(patterns or ["checkpoint-*"], saved)
        return [Checkpoint(str(folder / child), child, None, folder / child) for child in chosen]
    if is_path or is_model or (folder.exists() and hub_id(name) == name):
        wanted = "checkpoint folders" if patterns else "config.json"
        cause = f"{name} has no {wanted}" if name and folder.exists() else f"There is no folder {name}"
        raise ActstoreError(f"{cause}. Give a folder written by save_pretrained, a Hub id or a short name.")
    return _hub_checkpoints(name, patterns)


def _count_weights_by_type(folder: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for path in folder.glob("*.safetensors"):
        if path.name.startswith(_NOT_BASE_WEIGHTS):
            continue
        with safe_open(path, "numpy") as file:
            for weight in map(file.get_slice, file.keys()):
                counts[weight.get_dtype()] += math.prod(weight.get_shape())
    return counts


def _holds(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _hub_checkpoints(name: str, patterns: list[str]) -> list[Checkpoint]:
    cached = hub.cached_revisions(name)
    exact = sorted(patterns, key=_by_step)
    known = next((revision for revision in (*exact, *cached) if hub.cached_snapshot(name, revision)), None)
    offline = known is not None and not hub.answers(name, known)
    revisions: list[str | None] = [*exact] or [None]
    if any(set(pattern) & set("*?[") for pattern in patterns):
        revisions = [*_matching(patterns, cached if offline else hub.list_revisions(name))]
    checkpoints = []
    for revision in revisions:
        snapshot = hub.cached_snapshot(name, revision) if offline else None
        folder = snapshot or hub.download_config(name, revision)
        # Pinned from here on, so that config, tokenizer and weights belong together even if the branch moves.
        checkpoints.append(Checkpoint(hub_id(name), revision, folder.name, folder, offline=snapshot is not None))
    return checkpoints


def _matching(patterns: list[str], available: list[str]) -> list[str]:
    ordered = sorted(set(available), key=_by_step)
    for pattern in patterns:
        if not any(fnmatchcase(revision, pattern) for revision in ordered):
            raise unknown_choice("revision", pattern, ordered)
    return [revision for revision in ordered if any(fnmatchcase(revision, pattern) for pattern in patterns)]


def _by_step(revision: str) -> tuple[bool, int, str]:
    step = step_of(revision)
    return step is None, step or 0, revision
