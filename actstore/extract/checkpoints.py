"""Finds the checkpoints that `--model` and `--revisions` name, on disk or on the Hugging Face Hub."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from actstore.extract.names import SHORT_NAMES, hub_id, step_of
from actstore.messages import ActstoreError, unknown_choice
from actstore.options import Names, parse_names

_WEIGHT_PATTERNS = ("*.safetensors", "*.bin")


@dataclass(frozen=True)
class Checkpoint:
    location: str  # a Hub id or a folder
    revision: str | None  # as the user knows it
    commit: str | None  # None for a folder
    folder: Path  # where its files are, or will be once downloaded

    @property
    def tokenizer_location(self) -> str:
        """Trainers often save the tokenizer once, beside the checkpoint folders."""
        if self.commit or any(self.folder.glob("tokenizer*")) or not any(self.folder.parent.glob("tokenizer*")):
            return self.location
        return str(self.folder.parent)

    @property
    def has_weights(self) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in _WEIGHT_PATTERNS)

    @property
    def stamp(self) -> str:
        """Changes whenever the weights may have, and costs no loading."""
        if self.commit:
            return self.commit
        files = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self.folder.glob("*.*"))
        return hashlib.sha256(repr((str(self.folder), files)).encode()).hexdigest()[:40]

    def delete_download(self) -> None:
        if self.commit:
            hub.scan_cache_dir().delete_revisions(self.commit).execute()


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
    return [_hub_checkpoint(name, revision) for revision in _hub_revisions(name, patterns)]


@contextmanager
def explaining_hub_errors(name: str, revision: str | None = None) -> Iterator[None]:
    """Turn a failed download into what to do about it."""
    repository = hub_id(name)
    try:
        yield
    except (OSError, hub_errors.HFValidationError) as error:
        causes = [error, error.__cause__, getattr(error.__cause__, "__cause__", None)]
        if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
            raise ActstoreError(
                f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
                "then log in with `hf auth login` or set HF_TOKEN."
            ) from error
        if any(isinstance(cause, hub_errors.RevisionNotFoundError) for cause in causes):
            raise ActstoreError(
                f"{repository} has no revision {revision!r}. A pattern such as --revisions 'step*' with --dry-run "
                "lists those it has."
            ) from error
        missing = (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError)
        if any(isinstance(cause, missing) for cause in causes):
            advice = "The Hub has no such model; for a private one, log in with `hf auth login`."
        elif any(isinstance(cause, hub_errors.LocalEntryNotFoundError | ConnectionError) for cause in causes):
            advice = "It is not in the cache, and the Hub cannot be reached or refused it: check the connection."
        else:
            raise ActstoreError(f"Cannot load {repository}: {str(error).splitlines()[0]}") from error
        if repository != name or ("/" in name and "reached" in advice):
            raise ActstoreError(f"Cannot get {repository}. {advice} A local folder works too.") from error
        raise unknown_choice("model", name, SHORT_NAMES, f"Any Hub id or local folder works too. {advice}") from error


def _hub_revisions(name: str, patterns: list[str]) -> list[str | None]:
    if not any(set(pattern) & set("*?[") for pattern in patterns):
        ordered = sorted(patterns, key=_by_step)
        return [*ordered] or [None]
    with explaining_hub_errors(name):
        try:
            refs = hub.list_repo_refs(hub_id(name))
        except hub_errors.HfHubHTTPError:
            raise
        except Exception as error:  # each HTTP client has its own errors for an unreachable host
            raise ConnectionError(str(error)) from error
    return list(_matching(patterns, [ref.name for ref in (*refs.branches, *refs.tags)]))


def _hub_checkpoint(name: str, revision: str | None) -> Checkpoint:
    with explaining_hub_errors(name, revision):
        snapshot = Path(hub.hf_hub_download(hub_id(name), "config.json", revision=revision)).parent
    # Pinned from here on, so that config, tokenizer and weights belong together even if the branch moves.
    return Checkpoint(hub_id(name), revision, snapshot.name, snapshot)


def _matching(patterns: list[str], available: list[str]) -> list[str]:
    ordered = sorted(set(available), key=_by_step)
    for pattern in patterns:
        if not any(fnmatchcase(revision, pattern) for revision in ordered):
            raise unknown_choice("revision", pattern, ordered)
    return [revision for revision in ordered if any(fnmatchcase(revision, pattern) for pattern in patterns)]


def _by_step(revision: str) -> tuple[bool, int, str]:
    step = step_of(revision)
    return step is None, step or 0, revision
