"""The client of `actstore serve`: a `StoreSource` that downloads the tables, and has the server pool the rows."""

import json
import os
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx
import numpy as np
import pandas as pd

from actstore.compute.buffers import BufferPool
from actstore.compute.checksums import checksum
from actstore.compute.widening import copy_rows
from actstore.groups import Groups, blocks
from actstore.messages import ActstoreError, DamagedStoreError, require_choice
from actstore.query.sources.base import Layer, StoreSource
from actstore.query.sources.connection import Connection, read_into
from actstore.query.sources.pooling import only_picks
from actstore.store.activations.plan import ModelPlan, plan_from
from actstore.store.activations.records import Progress, require_finished
from actstore.store.corpus.manifest import Manifest
from actstore.store.corpus.root import require_readable

TOKEN_VARIABLE = "ACTSTORE_TOKEN"
# The limits of one request, which the service enforces.
MAX_ROWS_PER_REQUEST = 1 << 20  # groups and their members together
MAX_QUERIES = 1024
MAX_HITS = 10_000
MAX_SEARCH_BYTES = 32 << 20

_REPLY_BYTES = 64 << 20  # about how much one request for rows asks for
_JSON_BYTES_PER_NUMBER = 32  # at most
_STATE_SECONDS = 1
_buffers = BufferPool()


class RemoteSource(StoreSource):
    """A store that is read over HTTP. The base class describes the methods."""

    def __init__(self, url: str) -> None:
        self._connection = Connection(url.rstrip("/"), os.environ.get(TOKEN_VARIABLE, "").strip())
        self._last_fetch: tuple[float, dict[str, Any]] | None = None  # when the state was fetched, and the state
        super().__init__(self._connection.url)

    def format_version(self) -> int:
        return int(self._state()["format_version"])

    def labels(self) -> list[str]:
        return list(self._state()["models"])

    def progress(self, plan: ModelPlan) -> Progress:
        return Progress(**self._model_state(plan.label)["progress"])

    def value_digests(self, plan: ModelPlan) -> dict[str, dict[str, str]]:
        """Return the server's digest of each finished layer, by component and layer.

        A server of the first release sends none. Random ones stand in, so that its values never count as unchanged.
        """
        random_digests = {
            name: dict.fromkeys(map(str, component.layers), uuid.uuid4().hex)
            for name, component in plan.components.items()
        }
        return dict(self._model_state(plan.label).get("value_digests", random_digests))

    def readers(self, plan: ModelPlan, component: str, layers: Sequence[int]) -> dict[int, Layer]:
        """Return a reader for each of the layers, by layer number. Raise an error if one is unfinished."""
        partitions_done = self.progress(plan).partitions_by_layer[component]
        for layer in layers:
            require_finished(plan, component, layer, partitions_done[str(layer)])
        parameters = {"model": plan.label, "version": plan.versions[-1], "component": component}
        stored = plan.components[component]
        # A server of an earlier release sends only float32.
        dtype = np.dtype(stored.value_dtype if "dtype" in self._state().get("can", ()) else np.float32)
        return {
            layer: _RemoteLayer(self._connection, {**parameters, "layer": layer}, stored.width, dtype)
            for layer in layers
        }

    def presence_check(self) -> Callable[[], bool]:
        """Return a function that tells whether the process that calls it finds this store at this address."""
        return partial(_serves_corpus, self._connection, self.manifest().identity)

    def search_on_server(self, options: dict[str, Any], directions: np.ndarray) -> pd.DataFrame | None:
        """Have the server search along `(queries, dim)` directions, in as many requests as its limits call for.

        Return None if the server cannot search, as one of the first release cannot.
        """
        if "search" not in self._state().get("can", ()):
            return None
        direction_bytes = _JSON_BYTES_PER_NUMBER * directions.shape[1]
        per_request = min(MAX_QUERIES, MAX_HITS // options["k"], MAX_SEARCH_BYTES // direction_bytes)
        tables = []
        for block in blocks(len(directions), per_request):
            body = json.dumps({**options, "directions": directions[block].tolist()}).encode()
            hits = self._connection.request("search", lambda reply: json.loads(reply.read()), partial(bytes, body))
            tables.append(pd.DataFrame(hits).assign(query=np.add(hits["query"], block.start)))
        return pd.concat(tables, ignore_index=True).astype({"score": np.float32})

    def read_file(self, path: str) -> bytes:
        return self._connection.request(f"zarr/{urllib.parse.quote(path)}", lambda reply: reply.read())

    def _read_manifest(self) -> Manifest:
        return Manifest.of(self._state()["manifest"])

    def _read_plan(self, label: str) -> ModelPlan:
        return plan_from(label, self._model_state(label)["plan"])

    def _read_checked(self, path: str, expected: int) -> bytes:
        data = self.read_file(path)
        if checksum(data) != expected:
            raise DamagedStoreError(
                f"{path} from {self.location} fails its checksum. Run `actstore verify` on the server."
            )
        return data

    def _model_state(self, label: str) -> dict[str, Any]:
        """Return a model's plan, progress and digests. Raise an error if the server found the model damaged."""
        models = self._state()["models"]
        model = models[require_choice("model", label, models)]
        if "damage" in model:
            raise DamagedStoreError(f"{self.location} says: {model['damage']}")
        return dict(model)

    def _state(self) -> dict[str, Any]:
        """Return the server's state. Fetch it again if it is older than `_STATE_SECONDS`."""
        if self._last_fetch is not None:
            fetched_at, state = self._last_fetch
            if time.monotonic() - fetched_at <= _STATE_SECONDS:
                return state
        state = _fetch_state(self._connection)
        self._last_fetch = (time.monotonic(), state)
        return state


@dataclass(frozen=True)
class _RemoteLayer:
    """A `Layer` whose rows the server reads and pools."""

    connection: Connection
    parameters: dict[str, Any]  # those of the route `rows` that name this layer
    width: int
    dtype: np.dtype  # in which the server can send rows that need no pooling

    def read(self, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
        """Fetch one pooled vector for each group of stored rows, in as many requests as it takes."""
        groups = groups.needed_for(pool)
        sent_dtype = self.dtype if only_picks(groups, pool) else np.dtype(np.float32)
        values = out
        if values is None or not values.flags.c_contiguous:  # replies are received straight into this array
            values = np.empty((len(groups), self.width), np.float32)
        row_bytes = sent_dtype.itemsize * self.width
        # A request has one number for each group's size and one for each member. This is their running total.
        numbers_before = groups.offsets + np.arange(len(groups) + 1)
        n_done = 0

        def make_body() -> bytes:
            """Encode as many of the remaining groups as fit in one request, and at least one."""
            limit = numbers_before[n_done] + MAX_ROWS_PER_REQUEST - 1
            stop = int(np.searchsorted(numbers_before, limit, side="right")) - 1
            stop = max(stop, n_done + 1)
            stop = min(stop, n_done + _REPLY_BYTES // row_bytes + 1)
            requested = groups.take(np.arange(n_done, stop))
            return np.concatenate([[len(requested)], requested.sizes, requested.members]).astype("<i8").tobytes()

        def receive(reply: httpx.Response) -> None:
            """Read a reply into `values`. If it is cut off, keep its whole rows, so that a retry starts after them."""
            nonlocal n_done
            for n_rows in _receive_rows(reply, sent_dtype, values[n_done:]):
                n_done += n_rows

        route = "rows?" + urllib.parse.urlencode({**self.parameters, "pool": pool, "dtype": sent_dtype.name})
        while n_done < len(groups):
            self.connection.request(route, receive, make_body)
        if out is not None and values is not out:
            out[:] = values
        return values


def _receive_rows(reply: httpx.Response, sent_dtype: np.dtype, out: np.ndarray) -> Iterator[int]:
    """Read a reply's rows into the start of `out`, and yield how many more are there as they arrive."""
    row_bytes = sent_dtype.itemsize * out.shape[1]
    received = out
    if out.dtype != sent_dtype:
        received = _buffers.empty((min(len(out), _REPLY_BYTES // row_bytes + 1), out.shape[1]), sent_dtype)
    n_bytes = 0
    n_rows = 0
    for size in read_into(reply, received.reshape(-1).view(np.uint8).data):
        n_bytes += size
        new_rows = slice(n_rows, n_bytes // row_bytes)
        if received is not out:  # now, while they are in the processor's cache
            copy_rows(received[new_rows], out[new_rows])
        yield new_rows.stop - n_rows
        n_rows = new_rows.stop
    if n_bytes == 0 or n_bytes % row_bytes != 0:
        raise httpx.RemoteProtocolError("The reply does not hold whole rows.")


def _fetch_state(connection: Connection) -> dict[str, Any]:
    """Fetch the served store's manifest, plans and progress, and check that this release can read its format."""
    data = connection.request("state", lambda reply: reply.read())
    try:
        state: dict[str, Any] = json.loads(data)
        version = state["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ActstoreError(f"{connection.url} is not an actstore service.") from error
    require_readable(connection.url, version)
    return state


def _serves_corpus(connection: Connection, identity: str) -> bool:
    """Tell whether the served store's corpus has this identity."""
    return bool(_fetch_state(connection)["manifest"]["identity"] == identity)
