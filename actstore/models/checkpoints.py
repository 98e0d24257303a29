"""Finds the checkpoints that `--model` and `--revisions` name, on disk or on the Hugging Face Hub."""

import hashlib
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from actstore.messages import ActstoreError, unknown_choice
from actstore.models import hub
from actstore.models.names import hub_id, step_of
from actstore.options import Names, parse_names

_WEIGHT_PATTERNS = ("*.safetensors", "*.bin")


@dataclass(frozen=True)
class Checkpoint:
    location: str  # a Hub id or a folder
    revision: str | None  # as the user knows it
    commit: str | None  # None for a folder
    folder: Path  # where its files are, or will be once downloaded
    offline: bool = False  # the Hub did not answer, so nothing more is asked of it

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
        if self.commit or any(self.folder.glob("tokenizer*")) or not any(self.folder.parent.glob("tokenizer*")):
            return self.location
        return str(self.folder.parent)

    @property
    def has_weights(self) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in _WEIGHT_PATTERNS)

    @property
    def stamp(self) -> str:
        """Changes whenever the weights, the config or the tokenizer may have, and costs no loading."""
        if self.commit:
            return self.commit
        folders = dict.fromkeys([self.folder, Path(self.tokenizer_location)])
        paths = [path for folder in folders for path in folder.glob("*.*" if folder == self.folder else "tokenizer*")]
        files = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
        return hashlib.sha256(repr((str(self.folder), files)).encode()).hexdigest()[:40]

    def delete_download(self) -> None:
        if self.commit:
            hub.delete_download(self.commit)


def find_checkpoints(name: str, revisions: Names | None) -> list[Checkpoint]:
    """The checkpoints in order of step."""
    patterns = parse_names(revisions or [])
    folder = Path(name).expanduser().absolute()
    is_path = os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1
    if (folder / "config.json").is_file() and not patterns:
        return [Checkpoint(str(folder), None, None, folder)]
    saved = [config.parent.name for config in folder.glob("*/config.json")]
    if saved and (patterns or any(fnmatchcase(child, "checkpoint-*") for child in saved)):
        chosen = _matching(patterns or ["checkpoint-*"], saved)
        return [Checkpoint(str(folder / child), child, None, folder / child) for child in chosen]
    if is_path or (folder / "config.json").is_file() or (folder.exists() and hub_id(name) == name):
        wanted = "checkpoint folders" if patterns else "config.json"
        cause = f"{name} has no {wanted}" if folder.exists() else f"There is no folder {name}"
        raise ActstoreError(f"{cause}. Give a folder written by save_pretrained, a Hub id or a short name.")
    return _hub_checkpoints(name, patterns)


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
