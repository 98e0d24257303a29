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
    """Where one set of saved weights is: a local folder, or one commit of a Hub repository."""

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
        """Tell whether it has tokenizer files. A trainer's checkpoint folder may use those of the folder above."""
        is_trainer_checkpoint = not self.commit and step_of(self.folder.name) is not None
        folder = Path(self.tokenizer_location) if is_trainer_checkpoint else self.folder
        return _has_file(folder, _TOKENIZER_PATTERNS)

    @property
    def config_location(self) -> str:
        """Return what to give `from_pretrained` for the config: the cache's folder when offline."""
        return str(self.folder) if self.offline else self.location

    @property
    def weights_location(self) -> str:
        """Return what to give `from_pretrained` for the weights, which may need downloading."""
        return self.config_location if self.has_weights else self.location

    @property
    def tokenizer_location(self) -> str:
        """Return what to give `from_pretrained` for the tokenizer.

        This may be the folder above, since trainers often save the tokenizer once, beside the checkpoint folders.
        """
        if self.offline:
            return str(self.folder)
        if self.commit or _has_file(self.folder, _TOKENIZER_PATTERNS):
            return self.location
        return str(self.folder.parent) if _has_file(self.folder.parent, ["tokenizer*"]) else self.location

    @property
    def has_weights(self) -> bool:
        return _has_file(self.folder, _WEIGHT_PATTERNS)

    @property
    def stamp(self) -> str:
        """Return a string that changes whenever the weights, the config or the tokenizer may have, without loading.

        It is the commit, or for a local folder a hash of its files' names, sizes and times of change.
        """
        if self.adapter:
            return f"{replace(self, adapter=None).stamp}+{self.adapter.stamp}"
        if self.commit:
            return self.commit
        paths = list(self.folder.glob("*.*"))
        tokenizer_folder = Path(self.tokenizer_location)
        if tokenizer_folder != self.folder:
            paths += tokenizer_folder.glob("tokenizer*")
            paths += tokenizer_folder.glob("chat_template*")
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
    """Return the checkpoints that `--model`, `--revisions` and `--adapter` name, in order of training step.

    If `name` is itself an adapter, it stands for its base model with that adapter. `revisions` choose among the
    checkpoint folders of `adapter` if it has any, and otherwise among those of the model.
    """
    patterns = parse_names(revisions or [])
    if adapter is None:
        return [_with_base_model(found) if found.holds_adapter else found for found in _find(name, patterns)]
    adapter_has_checkpoints = any(Path(adapter).expanduser().glob(f"*/{hub.ADAPTER_CONFIG}"))
    bases = _find(name, [] if adapter_has_checkpoints else patterns)
    adapters = _find(adapter, patterns if adapter_has_checkpoints else [])
    if not all(found.holds_adapter for found in adapters):
        raise ActstoreError(f"--adapter {adapter} has no {hub.ADAPTER_CONFIG}. Give a folder that peft has saved.")
    if any(base.holds_adapter and base.folder != adapters[0].folder for base in bases):
        raise ActstoreError(f"{name} has an adapter already. Give its base model, or leave out --adapter.")
    if len(bases) > 1 and len(adapters) > 1:
        raise ActstoreError("--model and --adapter both name several checkpoints. Give a single one for either.")
    return [
        replace(base, revision=added.revision or base.revision, adapter=added) for base in bases for added in adapters
    ]


def _with_base_model(adapter: Checkpoint) -> Checkpoint:
    """Return an adapter's base model, with the adapter attached.

    The base is the weights that are saved in the adapter's folder, or else the model that its config names.
    """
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
    """Return the checkpoints of a model's folder, of a folder of checkpoint folders, or else of a Hub repository.

    `patterns` are shell patterns for the names of the checkpoint folders or revisions.
    """
    folder = Path(name).expanduser().absolute()
    is_model_folder = bool(name) and _has_file(folder, hub.CONFIGS)
    if is_model_folder and not patterns:
        return [Checkpoint(str(folder), None, None, folder)]

    if (folder / "modules.json").is_file():  # sentence-transformers used to save the model in a subfolder
        inner_configs = list(folder.glob("0_*/config.json"))
        if len(inner_configs) == 1:
            return _find(str(inner_configs[0].parent), patterns)

    subfolders = [config.parent.name for file in hub.CONFIGS for config in folder.glob(f"*/{file}")]
    if subfolders and (patterns or any(fnmatchcase(child, "checkpoint-*") for child in subfolders)):
        chosen = _matching_revisions(patterns or ["checkpoint-*"], subfolders)
        return [Checkpoint(str(folder / child), child, None, folder / child) for child in chosen]

    looks_like_path = not name or os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1
    is_short_name = hub_id(name) != name
    if looks_like_path or is_model_folder or (folder.exists() and not is_short_name):
        missing = "checkpoint folders" if patterns else "config.json"
        cause = f"{name} has no {missing}" if name and folder.exists() else f"There is no folder {name}"
        raise ActstoreError(f"{cause}. Give a folder written by save_pretrained, a Hub id or a short name.")
    return _hub_checkpoints(name, patterns)


def _count_weights_by_type(folder: Path) -> Counter[str]:
    """Count a folder's base weights by safetensors type, such as `BF16`, from the files' headers."""
    counts: Counter[str] = Counter()
    for path in folder.glob("*.safetensors"):
        if path.name.startswith(_NOT_BASE_WEIGHTS):
            continue
        with safe_open(path, "numpy") as file:
            for weight in map(file.get_slice, file.keys()):
                counts[weight.get_dtype()] += math.prod(weight.get_shape())
    return counts


def _has_file(folder: Path, patterns: Iterable[str]) -> bool:
    """Tell whether any file in the folder matches one of these glob patterns."""
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _hub_checkpoints(name: str, patterns: list[str]) -> list[Checkpoint]:
    """Return a checkpoint for each matching revision of a Hub repository, or for its default one, with its config.

    If the Hub cannot be reached and the cache has the repository, the cached revisions are used.
    """
    cached = hub.cached_revisions(name)
    named = sorted(patterns, key=_training_order)
    one_cached = next((revision for revision in (*named, *cached) if hub.cached_snapshot(name, revision)), None)
    offline = one_cached is not None and not hub.is_reachable(name, one_cached)
    revisions: list[str | None] = [*named] or [None]
    has_wildcards = any(set(pattern) & set("*?[") for pattern in patterns)
    if has_wildcards:
        available = cached if offline else hub.list_revisions(name)
        revisions = [*_matching_revisions(patterns, available)]
    checkpoints = []
    for revision in revisions:
        snapshot = hub.cached_snapshot(name, revision) if offline else None
        folder = snapshot or hub.download_config(name, revision)
        # Pinned from here on, so that config, tokenizer and weights belong together even if the branch moves.
        commit = folder.name
        checkpoints.append(Checkpoint(hub_id(name), revision, commit, folder, offline=snapshot is not None))
    return checkpoints


def _matching_revisions(patterns: list[str], available: list[str]) -> list[str]:
    """Return the revisions that match a pattern, in order of step. Refuse a pattern that matches none."""
    ordered = sorted(set(available), key=_training_order)
    for pattern in patterns:
        if not any(fnmatchcase(revision, pattern) for revision in ordered):
            raise unknown_choice("revision", pattern, ordered)
    return [revision for revision in ordered if any(fnmatchcase(revision, pattern) for pattern in patterns)]


def _training_order(revision: str) -> tuple[bool, int, str]:
    """Return a key that sorts revisions by training step, with those that name no step last."""
    step = step_of(revision)
    return step is None, step or 0, revision
