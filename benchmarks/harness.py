"""Interleaved timing, the corpus, and what the machine itself can do."""

import mmap
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
import torch
import xarray as xr

from actstore import open_store
from actstore.cli import main
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.models.finding.names import default_label, hub_id
from actstore.models.kernels import use_fast_kernels
from actstore.store.io.durable import sync_folder
from benchmarks.synthetic import save_tiny_gpt2

T = TypeVar("T")
_SIDE, _COPIED_BYTES = 3000, 1 << 29
_FILE_BYTES, _WRITERS = 32 << 20, 16
GUM_FILES = [f"ud/en_gum-2.5/en_gum-ud-{split}.conllu.gz" for split in ("train", "dev", "test")]


@dataclass(frozen=True)
class Bench:
    work: Path
    repeats: int
    models: list[str]
    peers: bool
    batches: int = 20
    disk_test_bytes: int = 1 << 30
    against: Path | None = None  # a checkout of another commit
    layers: int | None = None
    slow_peers: bool = False
    rehearsing: bool = False  # at a tiny size and without downloads, to show that a benchmark still runs

    def size(self, full: T, rehearsal: T) -> T:
        return rehearsal if self.rehearsing else full

    def model(self, name: str) -> str:
        """Return a model's Hub id or, in a rehearsal, the folder of a tiny GPT-2 that stands in for it."""
        if not self.rehearsing:
            return hub_id(name)
        folder = self.work / "models" / default_label(name)
        if not folder.exists():
            save_tiny_gpt2(folder)
        return str(folder)

    @property
    def gum(self) -> list[str]:
        """UD English-GUM 2.5: from ACTSTORE_CORPORA, or else downloaded."""
        return self.treebank(GUM_FILES, "ud:en_gum@r2.5")

    def treebank(self, files: list[str], download: str) -> list[str]:
        """Return the files under ACTSTORE_CORPORA if it is set. A rehearsal uses the bundled sample."""
        root = os.environ.get("ACTSTORE_CORPORA")
        return self.size([f"{root}/{name}" for name in files] if root else [download], [str(SAMPLE)])

    def gum_store(self) -> Path:
        settings = {"name": self.label, "spacing": "words", "final_norm": True}
        extract_activations(self.model(self.models[0]), self.gum, self.work / "gum.zarr", **settings)
        return self.work / "gum.zarr"

    def gum_words(self) -> xr.DataArray:
        return open_store(self.gum_store()).select(self.label)

    @property
    def label(self) -> str:
        """The first model's, in the store of GUM."""
        return default_label(self.models[0])

    def run_command(self, *arguments: object, watch_memory: bool = False, checkout: Path | None = None) -> "Usage":
        """Run `actstore` as a whole process. A rehearsal runs it in this one, which spares the imports."""
        if not self.rehearsing:
            return run_command(*arguments, watch_memory=watch_memory, checkout=checkout)
        start = time.perf_counter()
        try:
            main(list(map(str, arguments)))
        except SystemExit as stop:
            if stop.code:
                raise
        memory = psutil.Process().memory_info().rss
        return Usage(time.perf_counter() - start, memory, memory)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self.work))
        try:
            yield folder
        finally:
            shutil.rmtree(folder)
            sync_folder(self.work)  # or the next contender would wait for the deletions

    def medians(self, contenders: Mapping[str, Callable[[], float]], repeats: int | None = None) -> dict[str, float]:
        """Each contender returns its seconds. They take turns, so that a change in the machine's load hits all."""
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.size(repeats or self.repeats, 1)):
            for name, contender in contenders.items():
                seconds[name].append(contender())
        return {name: statistics.median(times) for name, times in seconds.items()}

    def compare_commits(self, title: str, operations: float, *command: object, repeats: int | None = None) -> None:
        """A whole command into an empty results folder, here and in any other checkout."""
        peaks: dict[Path | None, int] = {}

        def run(checkout: Path | None) -> float:
            with self.scratch() as out:
                usage = self.run_command(*command, "--out", out, watch_memory=True, checkout=checkout)
            peaks[checkout] = max(peaks.get(checkout, 0), usage.resident)
            return usage.seconds

        checkouts = {"actstore": None} | ({str(self.against): self.against} if self.against else {})
        seconds = self.medians({name: partial(run, checkout) for name, checkout in checkouts.items()}, repeats)
        print_comparison(title, seconds, self.share_of_matmul(operations))
        print(f"  peak memory: {' and '.join(f'{peak / 1e9:.2f} GB' for peak in peaks.values())}")

    def share_of_matmul(self, operations: float) -> Callable[[float], str]:
        return lambda seconds: f"{operations / seconds / self.matmul_rate:.0%} of matrix multiply"

    def share_of_copying(self, size: int) -> Callable[[float], str]:
        return lambda seconds: f"{size / seconds / 1e9:.2f} GB/s, {size / seconds / self.copy_rate:.0%} of copying"

    @cached_property
    def copy_rate(self) -> float:
        """Bytes a second from one array into another that exists already, on every core."""
        size = self.size(_COPIED_BYTES, 1 << 20)
        source, copy = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)
        return size / min(timed(partial(copy.copy_, source)) for _ in range(5))

    @cached_property
    def matmul_rate(self) -> float:
        """Floating-point operations a second through NumPy, in float32."""
        square = np.ones((self._side, self._side), np.float32)
        return self._product_rate(partial(np.matmul, square, square.copy()))

    @cached_property
    def torch_matmul_rate(self) -> float:
        """The same through PyTorch, with the faster of its two libraries."""
        layer = torch.nn.Linear(self._side, self._side).requires_grad_(False)
        square = torch.ones(self._side, self._side)
        usual = self._product_rate(partial(layer, square))
        use_fast_kernels(layer)
        return max(usual, self._product_rate(partial(layer, square)))

    @cached_property
    def disk_rate(self) -> float:
        """Bytes a second, written durably by several threads: the better of through and past the system's cache."""
        return max(self.write_rate(self.disk_test_bytes, direct=direct) for direct in (False, True))

    def write_rate(self, size: int, *, direct: bool) -> float:
        """With plain system calls, into files of a shard's size. 0 where the file system cannot write that way."""
        piece = mmap.mmap(-1, _FILE_BYTES)
        piece.write(os.urandom(_FILE_BYTES))

        def write(path: Path) -> None:
            file = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if direct else 0))
            try:
                os.write(file, piece)
                os.fsync(file)
            finally:
                os.close(file)

        with self.scratch() as folder, ThreadPoolExecutor(_WRITERS) as threads, suppress(OSError, AttributeError):
            paths = [folder / str(number) for number in range(max(1, size // _FILE_BYTES))]
            return len(paths) * _FILE_BYTES / timed(lambda: list(threads.map(write, paths)))
        return 0

    @property
    def _side(self) -> int:
        return self.size(_SIDE, 100)

    def _product_rate(self, product: Callable[[], object]) -> float:
        return 2 * self._side**3 / min(timed(product) for _ in range(5))


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def cpu_timed(action: Callable[[], object]) -> float:
    """Return the processor time of all this process's threads, which other work on the machine hardly changes."""
    start = time.process_time()
    action()
    return time.process_time() - start


@dataclass(frozen=True)
class Usage:
    seconds: float
    resident: int  # peak bytes, summed over the process and its children
    anonymous: int  # the same without file mappings, which the system can drop at any time


def run_command(*arguments: object, watch_memory: bool = False, checkout: Path | None = None) -> Usage:
    """Run `actstore` as a user would, as a whole process. Watching its memory takes a little of its time."""
    start, resident, anonymous = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            [sys.executable, "-m", "actstore", *map(str, arguments)], stdout=log, stderr=log, cwd=checkout
        )
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                uses = [member.memory_info() for member in (process, *process.children(recursive=True))]
                resident = max(resident, sum(use.rss for use in uses))
                anonymous = max(anonymous, sum(use.rss - getattr(use, "shared", 0) for use in uses))
            time.sleep(0.05)
        if process.wait():
            log.seek(0)
            raise subprocess.SubprocessError(log.read())
    return Usage(time.perf_counter() - start, resident, anonymous)


def print_comparison(title: str, seconds: Mapping[str, float], note: Callable[[float], str] = lambda _: "") -> None:
    """The first entry is actstore's."""
    ours = next(iter(seconds.values()))
    print(f"\n{title}")
    for index, (name, taken) in enumerate(seconds.items()):
        ratio = f"actstore at {taken / ours:.2f}x" if index else ""
        print(f"  {name:<46}{taken:9.3f} s  {ratio:<20}{note(taken)}", flush=True)


def describe_machine(bench: Bench) -> str:
    return (
        f"{platform.machine()}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB; "
        f"matrix multiply {bench.matmul_rate / 1e9:.0f} GFLOP/s in NumPy, "
        f"{bench.torch_matmul_rate / 1e9:.0f} in PyTorch; copying {bench.copy_rate / 1e9:.1f} GB/s; "
        f"durable writes {bench.disk_rate / 1e6:.0f} MB/s; medians of {bench.repeats}"
    )


def print_usage(title: str, usage: Usage, note: str) -> None:
    print(f"  {title:<40}{usage.seconds:7.1f} s {usage.resident / 1e9:6.2f} GB  {note}", flush=True)
