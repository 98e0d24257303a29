"""Reads from the Hugging Face Hub and from its local cache, which serves when the Hub cannot be reached.

Nothing is ever written to the Hub. `name` is a Hub id or one of the short names in `names.py`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors

from actstore.messages import ActstoreError, first_line, notify, unknown_choice
from actstore.models.finding.names import SHORT_NAMES, hub_id

PATIENCE_SECONDS = 3
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", ADAPTER_CONFIG)


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the cache's folder for a revision, or None if its config has not been downloaded."""
    with explaining_hub_errors(name, revision):
        configs = [hub.try_to_load_from_cache(hub_id(name), file, revision=revision) for file in CONFIGS]
    return next((Path(config).parent for config in configs if isinstance(config, str)), None)


def cached_revisions(name: str) -> list[str]:
    """Return the branches and tags of a repository whose configs are in the cache."""
    refs = Path(hub_constants.HF_HUB_CACHE, "models--" + hub_id(name).replace("/", "--"), "refs")
    revisions = [ref.relative_to(refs).as_posix() for ref in refs.rglob("*") if ref.is_file()]
    return [revision for revision in revisions if cached_snapshot(name, revision)]


def is_reachable(name: str, revision: str | None) -> bool:
    """Tell whether the Hub serves this revision now. If it does not, tell the user that the cache will be used.

    This makes one short request, since the Hub's own client would wait, and try again, for minutes.
    """
    failure: str | None = f"no answer in {PATIENCE_SECONDS} seconds"

    def ask() -> None:
        nonlocal failure
        try:
            url = hub.hf_hub_url(hub_id(name), "config.json", revision=revision)
            hub.get_hf_file_metadata(url, timeout=PATIENCE_SECONDS)
            failure = None
        except hub_errors.EntryNotFoundError:  # an adapter has no config.json, but the Hub did answer
            failure = None
        except Exception as error:  # each HTTP client has its own errors for an unreachable host
            failure = first_line(error).split(".")[0][:100]

    # A time-out holds for each of a host's addresses in turn, and not at all for looking them up.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    cause = failure  # read once, since the thread may still be running
    if cause:
        notify(f"The Hub is not serving {hub_id(name)} ({cause}), so the cached copy is used.")
    return not cause


def list_revisions(name: str) -> list[str]:
    """Ask the Hub for the names of a repository's branches and tags."""
    with explaining_hub_errors(name):
        refs = hub.list_repo_refs(hub_id(name))
    return [ref.name for ref in (*refs.branches, *refs.tags)]


def download_config(name: str, revision: str | None) -> Path:
    """Download the config of a revision's model or adapter, and return its snapshot folder in the cache."""
    with explaining_hub_errors(name, revision):
        adapter = _download_if_there(name, ADAPTER_CONFIG, revision)
        if adapter is None:
            return Path(hub.hf_hub_download(hub_id(name), "config.json", revision=revision)).parent
        _download_if_there(name, "tokenizer_config.json", adapter.parent.name)  # to tell if it has a tokenizer
        return adapter.parent


def _download_if_there(name: str, file: str, revision: str | None) -> Path | None:
    with suppress(hub_errors.EntryNotFoundError):
        return Path(hub.hf_hub_download(hub_id(name), file, revision=revision))
    return None


def count_weights_by_type(name: str, commit: str) -> dict[str, int]:
    """Read the headers of a repository's safetensors files, if it has any, without downloading the weights."""
    with explaining_hub_errors(name, commit), suppress(hub_errors.NotASafetensorsRepoError):
        return dict(hub.get_safetensors_metadata(hub_id(name), revision=commit).parameter_count.items())
    return {}


def delete_download(commit: str) -> None:
    """Delete a commit's files from the local cache."""
    hub.scan_cache_dir().delete_revisions(commit).execute()


@contextmanager
def explaining_hub_errors(name: str, revision: str | None = None) -> Iterator[None]:
    """Turn a failed download into an error that says what to do about it."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError | hub_errors.HFValidationError) or _is_failed_request(error)):
            raise
        raise _explain_error(error, name, revision) from error


def _is_failed_request(error: BaseException | None) -> bool:
    """Tell whether this is a network error. It goes by class name, since the Hub's HTTP library varies."""
    return any(kind.__name__ == "TransportError" for kind in type(error).__mro__)


def _explain_error(error: Exception, name: str, revision: str | None) -> ActstoreError:
    """Return the error to show the user for a failed request to the Hub."""
    repository = hub_id(name)
    causes = [error, error.__cause__, getattr(error.__cause__, "__cause__", None)]

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if caused_by(hub_errors.GatedRepoError):
        return ActstoreError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if caused_by(hub_errors.RevisionNotFoundError):
        return ActstoreError(
            f"{repository} has no revision {revision!r}. A pattern such as --revisions 'step*' with --dry-run "
            "lists those it has."
        )
    if caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        advice = "The Hub has no such model; for a private one, log in with `hf auth login`."
        may_be_misspelt = True
    elif caused_by(hub_errors.LocalEntryNotFoundError, ConnectionError) or any(map(_is_failed_request, causes)):
        advice = "It is not in the cache, and the Hub cannot be reached or refused it: check the connection."
        may_be_misspelt = "/" not in name
    else:
        return ActstoreError(f"Cannot load {repository}: {first_line(error)}")
    if repository == name and may_be_misspelt:
        return unknown_choice("model", name, SHORT_NAMES, f"Any Hub id or local folder works too. {advice}")
    return ActstoreError(f"Cannot get {repository}. {advice} A local folder works too.")
