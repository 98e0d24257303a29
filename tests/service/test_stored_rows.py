import httpx
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

from actstore import open_store
from actstore.extract import add_activations
from actstore.query.sources import connection, remote
from actstore.service import create_app

URL = "http://localhost"


@pytest.fixture
def halves(store):
    values = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float16)
    values[4] = np.nan
    table = pd.DataFrame({"text": [f"w {n}" for n in range(150)]})
    add_activations(values, store, name="m", data=table)
    return values


@pytest.fixture
def replies(store, halves, monkeypatch):
    """Serves the store within this process, and lists the sizes of the replies of `rows`. Each arrives in pieces."""
    client = TestClient(create_app(store), URL)
    sizes = []

    def answer(request):
        reply = client.request(request.method, str(request.url), content=request.content)
        if request.url.path.endswith("/rows"):
            sizes.append(len(reply.content))
        pieces = [reply.content[start : start + 1001] for start in range(0, len(reply.content), 1001)]
        stream = type("Stream", (), {"get_extra_info": lambda *_: None})()
        return httpx.Response(reply.status_code, content=iter(pieces), extensions={"network_stream": stream})

    monkeypatch.setattr(connection, "_client", lambda _: httpx.Client(transport=httpx.MockTransport(answer)))
    return sizes


def test_float16_rows_travel_as_float16(halves, replies):
    selected = open_store(URL).select().values[0, 0]
    assert selected.dtype == np.float32
    np.testing.assert_array_equal(selected, halves)
    assert sum(replies) == halves.nbytes


def test_a_server_that_does_not_offer_that_is_asked_for_float32(halves, replies, monkeypatch):
    fetch_state = remote._fetch_state
    monkeypatch.setattr(remote, "_fetch_state", lambda server: fetch_state(server) | {"can": ["search"]})
    np.testing.assert_array_equal(open_store(URL).select().values[0, 0], halves)
    assert sum(replies) == 2 * halves.nbytes


def test_an_earlier_client_gets_float32_and_a_mean_is_never_rounded(store, halves):
    client = TestClient(create_app(store), URL)
    version = open_store(store)._source.plan("m").versions[-1]
    route = f"/v1/rows?model=m&version={version}&component=resid&layer=0&pool=mean"
    body = np.array([1, 2, 0, 1], "<i8").tobytes()
    mean = np.frombuffer(client.post(route, content=body).content, np.float32)
    np.testing.assert_array_equal(mean, halves[:2].astype(np.float32).mean(axis=0))
    assert "would be rounded" in client.post(f"{route}&dtype=float16", content=body).json()["detail"]
