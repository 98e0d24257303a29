"""Holds what an extraction will cost, as `planning.py` estimates it without weights, and checks it against the disk."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from actstore.messages import ActstoreError, format_bytes
from actstore.store.io.files import Files


@dataclass(frozen=True)
class Estimate:
    """The cost of extracting what a store still lacks, summed over the model's revisions."""

    labels: list[str]
    """The labels that the models are stored under."""
    tokens: int
    """The number of tokens to run through the models."""
    disk_bytes: int
    """The bytes that will be written to the store."""
    download_bytes: int
    """The bytes of weights that must be downloaded, because they are not in the cache."""
    memory_bytes: int
    """The host memory of each process that runs a model, for its weights, a batch, and rows on their way to disk."""
    peak_download_bytes: int
    """The most disk space that downloads take at any one time."""
    gpu_bytes: int = 0
    """The GPU memory of each such process, in a run on GPUs. `memory_bytes` then covers only the rows."""
    preview: str = field(default="", compare=False)
    """The first text as the model reads it, with its template and special tokens."""

    def __str__(self) -> str:
        download = format_bytes(self.download_bytes) if self.download_bytes else "nothing"
        on_gpu = f" and {format_bytes(self.gpu_bytes)} of GPU memory" if self.gpu_bytes else ""
        return (
            f"{self.tokens:,} tokens to run, {format_bytes(self.disk_bytes)} of disk to write, "
            f"{download} to download, about {format_bytes(self.memory_bytes)} of memory{on_gpu}"
        )

    @classmethod
    def total(cls, parts: list["Estimate"], delete_downloads: bool) -> "Estimate":
        """Combine the estimates of models that run one after another. Sizes on disk add up, and memory does not."""
        downloads = [part.download_bytes for part in parts]
        return cls(
            labels=[label for part in parts for label in part.labels],
            tokens=sum(part.tokens for part in parts),
            disk_bytes=sum(part.disk_bytes for part in parts),
            download_bytes=sum(downloads),
            memory_bytes=max(part.memory_bytes for part in parts),
            peak_download_bytes=max(downloads) if delete_downloads else sum(downloads),
            gpu_bytes=max(part.gpu_bytes for part in parts),
        )


def check_disk(files: Files, estimate: Estimate) -> None:
    """Refuse an extraction whose store or downloads would not fit on their disks."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = _nearest_existing(Path(HF_HUB_CACHE))
    bytes_by_folder = {cache: estimate.peak_download_bytes}
    if files.local_path is not None:
        store = _nearest_existing(files.local_path)
        if store.stat().st_dev == cache.stat().st_dev:
            bytes_by_folder = {store: estimate.disk_bytes + estimate.peak_download_bytes}
        else:
            bytes_by_folder = {store: estimate.disk_bytes, cache: estimate.peak_download_bytes}
    for folder, needed in bytes_by_folder.items():
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise ActstoreError(
                f"This needs {format_bytes(needed)} of disk at {folder}, which has {format_bytes(free)} free. "
                "Store less with --layers, --unit word, --where, --dtype float16 or --limit, "
                "use --delete-downloads, or choose another --store."
            )


def _nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else the closest folder above it that does."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())
