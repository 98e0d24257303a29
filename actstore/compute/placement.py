"""Declares the settings that say where work runs. `cluster.py` acts on them."""

from dataclasses import dataclass
from typing import Any

from actstore.compute.gpus import Gpus
from actstore.messages import ActstoreError
from actstore.settings import Settings, setting

MAX_WORKERS = 256


@dataclass(frozen=True, kw_only=True)
class Placement(Settings):
    """The settings that say where work runs. No result depends on them, beyond rounding."""

    workers: int | None = setting(None, "Start this many worker processes. Default: work in this process.", "N")
    gpus: Gpus = setting(
        None,
        "The GPUs to use, with a worker for each: `all`, their numbers, or `none`. Default: one GPU, if one works.",
        "all|0,1|none",
    )
    scheduler: Any = setting(
        None, "A Dask scheduler's address or, in Python, a `Client`. Default: the client that is open.", "ADDRESS"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise ActstoreError(f"--workers must be from 1 to {MAX_WORKERS}, not {self.workers}.")
        if self.scheduler is not None and (self.workers or self.gpus not in (None, "all", "none")):
            raise ActstoreError("A --scheduler has its own workers: leave out --workers and GPU numbers.")
