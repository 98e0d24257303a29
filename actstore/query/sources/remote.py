"""The client of `actstore serve`. It fetches the tables once, and then only the pooled rows that are wanted."""

import json
import os
import time
import urllib.parse
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx
import numpy as np
import pandas as pd

from actstore.compute.checksums import checksum
from actstore.groups import Groups, blocks
from actstore.messages import ActstoreError, DamagedStoreError, require_choice
from actstore.query.sources.base import Layer, StoreSource
from actstore.query.sources.connection import Connection, read_into
from actstore.store.activations.plan import ModelPlan, plan_from
from actstore.store.activations.records import Progress, require_finished
from actstore.store.corpus.manifest import Manifest
from actstore.store.corpus.root import require_readable

TOKEN_VARIABLE = "ACTSTORE_TOKEN"
MAX_ROWS_PER_REQUEST = 1 << 20  # groups and their members together
MAX_QUERIES, MAX_HITS, MAX_SEARCH_BYTES = 1024, 10_000, 32 << 20  # of one request
_STATE_SECONDS = 1


class RemoteSource(StoreSource):
    def __init__(self, url: str) -> None:
        self._connection = Connection(url.rstrip("/"), os.environ.get(TOKEN_VARIABLE, "").strip())
        self._fetched: tuple[float, dict[str, Any]] | None = None
        super().__init__(self._connection.url)

    def format_version(self) -> int:
        return int(self._state()["format_version"])

    def labels(self) -> list[str]:
        return list(self._state()["models"])

    def progress(self, plan: ModelPlan) -> Progress:
        return Progress(**self._model(plan.label)["progress"])

    def value_digests(self, plan: ModelPlan) -> dict[str, dict[str, str]]:
        # A server of the first release tells none. What cannot be known to be the same is taken for new.
        unknown = {
            name: dict.fromkeys(map(str, known.layers), uuid.uuid4().hex) for name, known in plan.components.items()
        }
        return dict(self._model(plan.label).get("value_digests", unknown))

    def readers(self, plan: ModelPlan, component: str, layers: Sequence[int]) -> dict[int, Layer]:
        done = self.progress(plan).partitions_by_layer[component]
        for layer in layers:
            require_finished(plan, component, layer, done[str(layer)])
        place = {"model": plan.label, "version": plan.versions[-1], "component": component}
        return {
            layer: _RemoteLayer(self._connection, {**place, "layer": layer}, plan.components[component].width)
            for layer in layers
        }

    def presence_check(self) -> Callable[[], bool]:
        return partial(_serves_corpus, self._connection, self.manifest().identity)

    def searched_elsewhere(self, question: dict[str, Any], queries: np.ndarray) -> pd.DataFrame | None:
        if "search" not in self._state().get("can", ()):  # a server of the first release
            return None
        at_once = min(MAX_QUERIES, MAX_HITS // question["k"], MAX_SEARCH_BYTES // (32 * queries.shape[1]))
        tables = []
        for some in blocks(len(queries), at_once):
            body = json.dumps({**question, "directions": queries[some].tolist()}).encode()
            found = self._connection.ask("search", lambda reply: json.loads(reply.read()), partial(bytes, body))
            tables.append(pd.DataFrame(found).assign(query=np.add(found["query"], some.start)))
        return pd.concat(tables, ignore_index=True).astype({"score": np.float32})

    def read_file(self, path: str) -> bytes:
        return self._connection.ask(f"zarr/{urllib.parse.quote(path)}", lambda reply: reply.read())

    def _read_manifest(self) -> Manifest:
        return Manifest.of(self._state()["manifest"])

    def _read_plan(self, label: str) -> ModelPlan:
        return plan_from(label, self._model(label)["plan"])

    def _read_checked(self, path: str, expected: int) -> bytes:
        data = self.read_file(path)
        if checksum(data) != expected:
            raise DamagedStoreError(
                f"{path} from {self.location} fails its checksum. Run `actstore verify` on the server."
            )
        return data

    def _model(self, label: str) -> dict[str, Any]:
        models = self._state()["models"]
        if "damage" in (model := models[require_choice("model", label, models)]):
            raise DamagedStoreError(f"{self.location} says: {model['damage']}")
        return dict(model)

    def _state(self) -> dict[str, Any]:
        if self._fetched is None or time.monotonic() - self._fetched[0] > _STATE_SECONDS:
            state = _fetch_state(self._connection)
            self._fetched = time.monotonic(), state
        return self._fetched[1]


@dataclass(frozen=True)
class _RemoteLayer:
    connection: Connection
    place: dict[str, Any]
    width: int
    dtype = np.dtype(np.float32)

    def read(self, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
        groups = groups.needed_for(pool)
        values = out if out is not None and out.flags.c_contiguous else np.empty((len(groups), self.width), np.float32)
        cost, done = groups.offsets + np.arange(len(groups) + 1), 0

        def request() -> bytes:
            stop = max(done + 1, int(np.searchsorted(cost, cost[done] + MAX_ROWS_PER_REQUEST - 1, side="right")) - 1)
            asked = groups.take(np.arange(done, min(stop, done + (64 << 20) // (4 * self.width) + 1)))
            return np.concatenate([[len(asked)], asked.sizes, asked.members]).astype("<i8").tobytes()

        def receive(reply: httpx.Response) -> None:
            # What arrived before a cut is kept, so that the next request starts at the row where the trouble is.
            nonlocal done
            place, arrived = values[done:].reshape(-1).view(np.uint8).data, 0
            try:
                for size in read_into(reply, place):
                    arrived += size
            finally:
                done += arrived // (4 * self.width)
            if not arrived or arrived % (4 * self.width):
                raise httpx.RemoteProtocolError("The reply does not hold whole rows.")

        while done < len(groups):
            self.connection.ask(f"rows?{urllib.parse.urlencode({**self.place, 'pool': pool})}", receive, request)
        if out is not None and values is not out:
            out[:] = values
        return values


def _fetch_state(connection: Connection) -> dict[str, Any]:
    data = connection.ask("state", lambda reply: reply.read())
    try:
        state: dict[str, Any] = json.loads(data)
        version = state["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ActstoreError(f"{connection.url} is not an actstore service.") from error
    require_readable(connection.url, version)
    return state


def _serves_corpus(connection: Connection, identity: str) -> bool:
    return bool(_fetch_state(connection)["manifest"]["identity"] == identity)
