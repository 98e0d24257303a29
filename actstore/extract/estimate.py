"""What an extraction will cost, from configs and tokenizers alone."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from actstore.messages import ActstoreError, format_bytes
from actstore.store.io.files import Files


@dataclass(frozen=True)
class Estimate:
    """The cost of what is still missing, summed over revisions."""

    labels: list[str]
    """Of the models."""
    tokens: int
    """To run through them."""
    disk_bytes: int
    """To write."""
    download_bytes: int
    """Of weights that are not in the cache."""
    memory_bytes: int
    """Of the host, for each process that runs a model: weights, rows on their way to disk, and a batch."""
    peak_download_bytes: int
    """The most that downloads take on disk at once."""
    gpu_bytes: int = 0
    """The same as `memory_bytes`, for a run on GPUs. The host then holds only the rows."""

    def __str__(self) -> str:
        download = format_bytes(self.download_bytes) if self.download_bytes else "nothing"
        on_gpu = f" and {format_bytes(self.gpu_bytes)} of GPU memory" if self.gpu_bytes else ""
        return (
            f"{self.tokens:,} tokens to run, {format_bytes(self.disk_bytes)} of disk to write, "
            f"{download} to download, about {format_bytes(self.memory_bytes)} of memory{on_gpu}"
        )

    @classmethod
    def total(cls, parts: list["Estimate"], delete_downloads: bool) -> "Estimate":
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
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = _nearest_existing(Path(HF_HUB_CACHE))
    needs = {cache: estimate.peak_download_bytes}
    if files.local_path is not None:
        store = _nearest_existing(files.local_path)
        shares_disk = store.stat().st_dev == cache.stat().st_dev
        needs = (
            {store: estimate.disk_bytes + needs.pop(cache)} if shares_disk else {store: estimate.disk_bytes, **needs}
        )
    for folder, needed in needs.items():
        if needed > (free := shutil.disk_usage(folder).free):
            raise ActstoreError(
                f"This needs {format_bytes(needed)} of disk at {folder}, which has {format_bytes(free)} free. "
                "Store less with --layers, --unit word, --where, --dtype float16 or --limit, "
                "use --delete-downloads, or choose another --store."
            )


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())
