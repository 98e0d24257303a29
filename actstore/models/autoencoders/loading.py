"""Turns what a user gives as `sae` into an `Autoencoder`. Its files are read by the library that wrote them."""

import io
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub

from actstore.messages import ActstoreError, first_line
from actstore.models.autoencoders.libraries import Autoencoder, SaeLensAutoencoder, SparsifyAutoencoder, Training
from actstore.models.finding.hub import explaining_hub_errors

_SAE_LENS_WEIGHTS = "sae_weights.safetensors"
_SPARSIFY_WEIGHTS = "sae.safetensors"
_SPARSIFY_RUN = "config.json"  # beside the folders of one training run's autoencoders


def load_autoencoder(sae: Any) -> Autoencoder:
    """Load an autoencoder on the CPU from a folder, `RELEASE/ID` or `OWNER/REPOSITORY/FOLDER`, or wrap a loaded one."""
    if not isinstance(sae, str | os.PathLike):
        return _wrap(sae)
    name = os.fspath(sae)
    folder = Path(name).expanduser().absolute()
    if folder.is_dir():
        return _from_folder(folder, str(folder))
    if os.path.isabs(name) or name.startswith((".", "~")) or "/" not in name.strip("/"):
        raise ActstoreError(
            f"There is no folder {name}. Give an autoencoder's folder, a release of SAELens as RELEASE/ID, "
            "or a folder on the Hub as OWNER/REPOSITORY/FOLDER."
        )
    return _from_release(name) or _from_hub(name)


def _wrap(module: Any) -> Autoencoder:
    """Wrap an autoencoder that the caller has loaded."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    if "sae_lens" in libraries and hasattr(module, "encode"):
        return SaeLensAutoencoder.of(module, None)
    if "sparsify" in libraries and hasattr(module, "encode"):
        return SparsifyAutoencoder(module, None, Training())
    raise ActstoreError(
        f"Cannot encode with a {type(module).__name__}. Give an autoencoder of SAELens or sparsify, or its folder. "
        "add_activations stores the features of any other."
    )


def _from_folder(folder: Path, location: str) -> Autoencoder:
    """Load the autoencoder in a folder, with the library that its weights' file is named for."""
    if (folder / _SAE_LENS_WEIGHTS).is_file():
        with _loading(location, "sae_lens", "sae-lens"):
            from sae_lens import SAE

            return SaeLensAutoencoder.of(SAE.load_from_disk(folder), location)
    if (folder / _SPARSIFY_WEIGHTS).is_file():
        with _loading(location, "sparsify", "sparsify"):
            from sparsify import SparseCoder

            return SparsifyAutoencoder(SparseCoder.load_from_disk(folder), location, _sparsify_training(folder))
    within = [path.parent.name for name in (_SAE_LENS_WEIGHTS, _SPARSIFY_WEIGHTS) for path in folder.glob(f"*/{name}")]
    advice = f"Name one of its folders, such as {location}/{min(within)}." if within else "Name one's own folder."
    raise ActstoreError(f"{location} holds no autoencoder that SAELens or sparsify saved. {advice}")


def _sparsify_training(folder: Path) -> Training:
    """Tell what a sparsify autoencoder was trained on. Its folder is named after the module that it reads."""
    if re.fullmatch(r"seed[0-9]+", folder.name):
        folder = folder.parent
    model_name = None
    with suppress(OSError, ValueError, AttributeError):
        model_name = json.loads((folder.parent / _SPARSIFY_RUN).read_bytes()).get("model")
    is_module_name = re.fullmatch(r"([A-Za-z_]+\.)+[0-9]+(\.\w+)*|embed_tokens", folder.name)
    hook_name = folder.name if is_module_name else None
    model_names = (model_name,) if isinstance(model_name, str) else ()
    return Training(hook_name=hook_name, target_hook_name=hook_name, model_names=model_names)


def _from_release(name: str) -> Autoencoder | None:
    """Load an autoencoder that SAELens lists, by its release and id or by its place on the Hub. Else return None."""
    if find_spec("sae_lens") is None:
        return None
    from sae_lens import SAE
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    for release, entry in get_pretrained_saes_directory().items():
        ids = [sae_id for sae_id, folder in entry.saes_map.items() if name == f"{entry.repo_id}/{folder}"]
        if name.startswith(f"{release}/"):
            ids = [name.removeprefix(f"{release}/")]
        if ids:
            with _loading(name, "sae_lens", "sae-lens"), explaining_hub_errors(entry.repo_id):
                return SaeLensAutoencoder.of(SAE.from_pretrained(release, ids[0]), name)
    return None


def _from_hub(name: str) -> Autoencoder:
    """Download one folder of a Hub repository, and load the autoencoder in it."""
    owner, repository, *inner = name.strip("/").split("/")
    files = ["/".join([*inner, file]) for file in ("cfg.json", _SAE_LENS_WEIGHTS, _SPARSIFY_WEIGHTS)]
    with explaining_hub_errors(f"{owner}/{repository}"):
        snapshot = huggingface_hub.snapshot_download(f"{owner}/{repository}", allow_patterns=[*files, _SPARSIFY_RUN])
    return _from_folder(Path(snapshot, *inner), name)


@contextmanager
def _loading(location: str, package: str, extra: str) -> Iterator[None]:
    """Refuse if a library is not installed. Otherwise silence it, and turn its failures into errors for the user."""
    if find_spec(package) is None:
        raise ActstoreError(f"{location} needs the package {package}: install actstore's {extra} extra.")
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    except (ActstoreError, MemoryError):
        raise
    except Exception as error:  # each loader refuses in its own way
        raise ActstoreError(f"Cannot load the autoencoder {location}: {first_line(error)}") from error
