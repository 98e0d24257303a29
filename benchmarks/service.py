"""A real server process on loopback, beside reading the same store directly."""

import re
import socket
import statistics
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from actstore import open_store
from benchmarks.harness import Bench, cpu_timed, print_comparison, timed
from benchmarks.synthetic import planted_store

LAYERS, SCATTERED_WORDS, REPEATS = "4-6", 100, 7


def run(bench: Bench) -> None:
    float16_rows(bench)
    with serving(bench.gum_store()) as (url, server):
        _measure(bench, server, url)


def float16_rows(bench: Bench) -> None:
    """A remote `select` of a float16 store, beside a bare socket that carries its float32 result."""
    rows, width = bench.size((32_000, 4096), (400, 8))
    store = planted_store(bench.work / "served.zarr", 1, rows, width)
    with serving(store) as (url, server):
        selection = open_store(url).select()
        on_wire = []

        def select() -> None:
            before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            selection.to_numpy()
            on_wire.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before)

        def with_server(action: Callable[[], None]) -> float:
            before = sum(server.cpu_times()[:2])
            return cpu_timed(action) + sum(server.cpu_times()[:2]) - before

        actions = {"remote select": select, "a bare socket": partial(_over_bare_socket, selection.nbytes)}
        for title, clock in (("seconds", timed), ("CPU seconds of both ends", with_server)):
            seconds = bench.medians({name: partial(clock, action) for name, action in actions.items()}, REPEATS)
            print_comparison(f"Service: {selection.nbytes / 1e9:.2f} GB from float16, in {title}", seconds)
    print(f"  bytes sent over bytes stored: {min(on_wire) / (2 * rows * width):.3f}")


@contextmanager
def serving(store: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "actstore", "serve", str(store), "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.findall(r"http://\S+", server.stderr.readline())[0], server
        finally:
            server.kill()


def _measure(bench: Bench, server: psutil.Process, url: str) -> None:
    model, there, here = bench.label, open_store(url), open_store(bench.gum_store())
    idle = peak = server.memory_info().rss
    size = here.select(model, layers=LAYERS, unit="subword").nbytes

    def over_plain_http() -> None:
        with urllib.request.urlopen(f"{url}/v1/slice?model={model}&layers={LAYERS}&unit=subword") as reply:
            reply.readinto(np.empty(reply.length, np.uint8).data)

    def watch() -> None:
        nonlocal peak
        while not ended.wait(0.05):
            peak = max(peak, server.memory_info().rss)

    ended = threading.Event()
    threading.Thread(target=watch).start()
    contenders = {
        "local select": lambda: timed(lambda: here.select(model, layers=LAYERS, unit="subword").values),
        "remote select": lambda: timed(lambda: there.select(model, layers=LAYERS, unit="subword").values),
        "GET /v1/slice": lambda: timed(over_plain_http),
        "as many bytes over a bare socket": lambda: timed(partial(_over_bare_socket, size)),
    }
    seconds = bench.medians(contenders, REPEATS)
    ended.set()
    local = seconds["local select"]
    print_comparison(
        f"Service: a slice of {size / 1e9:.2f} GB",
        seconds,
        lambda time: f"{bench.share_of_copying(size)(time)}, {local / time:.2f} of local",
    )
    print(f"  the server grew by {(peak - idle) / 1e6:.0f} MB")
    random, n_words = np.random.default_rng(0), here.select(model).sizes["token"]

    def scattered() -> None:
        there.select(model, layers=6).isel(token=random.choice(n_words, SCATTERED_WORDS, replace=False)).to_numpy()

    print(f"  {SCATTERED_WORDS} scattered words: {statistics.median(timed(scattered) for _ in range(31)) * 1e3:.0f} ms")


def _over_bare_socket(size: int) -> None:
    """What loopback itself costs: nothing is read, checked or framed."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
    ):
        sender = threading.Thread(target=_send, args=(listener.accept()[0], size))
        sender.start()
        near.recv_into(np.empty(size, np.uint8).data, size, socket.MSG_WAITALL)
        sender.join()


def _send(connection: socket.socket, size: int) -> None:
    piece = memoryview(bytes(2 << 20))
    with connection:
        for sent in range(0, size, len(piece)):
            connection.sendall(piece[: size - sent])
