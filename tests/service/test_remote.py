import io
import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlsplit
from urllib.request import urlopen

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from actstore import ActstoreError, DamagedStoreError, open_store
from actstore.extract import add_activations, extract_activations
from actstore.probes import fit_pca, fit_probes
from actstore.query import copy_store, export
from actstore.query.sources import connection
from actstore.service import serve
from actstore.store import remove_model
from tests.support.data import text_store
from tests.support.servers import actstore_serving, fetch, serving

_SELECTIONS = st.fixed_dictionaries(
    {
        "layers": st.lists(st.integers(1, 3), min_size=1, max_size=3),
        "pool": st.sampled_from(["last", "first", "mean", "max"]),
        "where": st.sampled_from(
            [None, "upos == 'VERB'", "text > 300 and start < 20", "position in (1, 2)", "text < 0"]
        ),
    }
)
_SITES = st.sampled_from(
    [
        {"unit": "word"},
        {"unit": "text"},
        {"model": "bert", "unit": "subword"},
        {"model": "gpt2", "component": "attn", "heads": [2, 0]},
    ]
)


@pytest.fixture(scope="module")
def stores(url, served):
    return open_store(url), open_store(served / "s.zarr")


@given(_SELECTIONS, _SITES)
def test_remote_and_local_selections_are_identical(stores, selection, site):
    xr.testing.assert_identical(*(opened.select(**selection, **site) for opened in stores))


def test_everything_else_works_on_a_url_too(url, stores, tmp_path):
    there, here = stores
    assert {**there.info(), "store": ""} == {**here.info(), "store": ""}
    pd.testing.assert_frame_equal(there.texts, here.texts)
    np.testing.assert_array_equal(*(np.concatenate(list(opened.batches("bert", 1, 500))) for opened in stores))
    pd.testing.assert_frame_equal(*(fit_probes(location, "upos", layers=2).scores for location in (url, here)))
    pd.testing.assert_frame_equal(*(fit_pca(location, layers=2).dimensionality for location in (url, here)))
    np.testing.assert_array_equal(np.load(export(there.select(layers=1), tmp_path / "a.npy")[0]), here.select(layers=1))
    with pytest.raises(ActstoreError, match="read-only"):
        extract_activations("gpt2", store=url)


def test_slices_tokens_and_results_over_plain_http(url, stores):
    query = "model=gpt2&layers=1-2&where=" + quote("upos == 'NOUN'")
    expected = stores[1].select("gpt2", layers=[1, 2], where="upos == 'NOUN'")
    np.testing.assert_array_equal(np.load(io.BytesIO(fetch(f"{url}/v1/slice?{query}")[1])), expected)
    table = pa.ipc.open_stream(fetch(f"{url}/v1/slice?{query}&format=arrow&offset=5&limit=3")[1]).read_pandas()
    np.testing.assert_array_equal(np.stack(table["activations"]), expected[0, :, 5:8].values.reshape(6, -1))
    page = json.loads(fetch(f"{url}/v1/tokens?{query}&offset=5&limit=3")[1])
    assert page["total"] == expected.sizes["token"]
    assert [row["form"] for row in page["rows"]] == table["form"][:3].tolist() == expected["form"][5:8].values.tolist()
    assert json.loads(fetch(f"{url}/v1/results/scores?task=upos&model=bert")[1])["total"] == 4


@pytest.mark.parametrize("options", [{}, {"consolidated": True}])
def test_plain_xarray_reads_the_served_tree(url, stores, options):
    plain = xr.open_zarr(f"{url}/v1/zarr", group="models/gpt2/resid", **options)["activations"]
    expected = stores[1].select("gpt2", unit="subword")[0]
    np.testing.assert_array_equal(plain, expected)
    np.testing.assert_array_equal(plain[2, 2100:2105], expected[2, 2100:2105])


@pytest.mark.parametrize(
    ("route", "status", "message"),
    [
        ("slice?wher=x", 422, "wher"),
        ("slice?where=" + quote("__import__('os').getcwd()"), 400, "allows only"),
        ("slice?where=" + quote("not " * 40 + "special"), 400, "32 levels"),
        ("slice?where=" + "a" * 10_001, 422, "10000 characters"),
        ("slice?layers=9", 400, "Valid choices"),
        ("tokens?limit=10001", 422, "10000"),
        ("zarr/../results/scores.csv", 404, ""),
        ("zarr/models/%2e%2e/%2e%2e/results/scores.csv", 404, "no such file"),
        ("zarr/corpus/link/scores.csv", 404, "no such file"),
        ("zarr/.locks/corpus", 404, "no such file"),
        ("zarr/models", 404, "no such file"),
    ],
    ids=range(11),
)
def test_refusals(url, served, route, status, message):
    if not (link := served / "s.zarr/corpus/link").exists():
        link.symlink_to(served / "results")
    answer = fetch(f"{url}/v1/{route}")
    assert (answer[0], message in answer[1].decode()) == (status, True)


def test_only_loopback_names_are_answered_without_a_token(url, served, monkeypatch):
    assert [
        fetch(f"{url}/v1/catalogue", {"Host": host})[0]
        for host in ("localhost:1", "[::1]", "lab.example", "a@localhost")
    ] == [200, 200, 400, 400]
    monkeypatch.delenv("ACTSTORE_TOKEN", raising=False)
    with pytest.raises(ActstoreError, match="needs a token"):
        serve(served / "s.zarr", host="0.0.0.0")


def test_a_token_guards_every_route_that_gives_data(served, monkeypatch):
    with actstore_serving(served / "s.zarr", "--results", served / "results", token="secret") as url:
        paths = set(json.loads(fetch(f"{url}/openapi.json")[1])["paths"]) - {"/v1/health"}
        assert {
            fetch(url + path.replace("{", "").replace("}", ""), {"Authorization": "Bearer wrong"})[0] for path in paths
        } == {401}
        with pytest.raises(ActstoreError, match="ACTSTORE_TOKEN"):
            open_store(url)
        monkeypatch.setenv("ACTSTORE_TOKEN", "secret")
        assert np.isfinite(open_store(url).select(layers=0)).all()


def under_way(url):
    return json.loads(fetch(f"{url}/v1/health")[1])["requests"]


def test_limits_disconnects_damage_and_a_changed_model(store):
    values = np.random.default_rng(0).normal(size=(2, 8000, 1024)).astype(np.float32)
    text_store(store, values)
    with actstore_serving(store, "--max-requests", 1, "--max-reply", "40MB") as url:
        status, body = fetch(f"{url}/v1/slice")
        assert (status, b"40.0 MB (--max-reply)" in body) == (413, True)
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as slow:
            slow.sendall(b"GET /v1/slice?layers=0 HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert slow.recv(12) == b"HTTP/1.1 200"
            status, body = fetch(f"{url}/v1/catalogue")
            assert (status, b"--max-requests" in body) == (503, True)
        deadline = time.monotonic() + 30
        while under_way(url) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert under_way(url) == 0
        selection = open_store(url).select()
        shard = store / "models/planted/resid/activations/c/1/0/0"
        with open(shard, "r+b") as stream:
            stream.seek(20_000_000)
            stream.write(b"wrong")
        with pytest.raises(DamagedStoreError, match="c/1/0/0"):
            selection[0, 1].to_numpy()
        shard.unlink()
        assert fetch(f"{url}/v1/zarr/{shard.relative_to(store)}")[0] == 409
        remove_model(store, "planted")
        add_activations(values + 1, store, name="planted", unit="text")
        with pytest.raises(ActstoreError, match="extracted anew"):
            selection[0, 0, :5].to_numpy()


def test_the_client_retries_passing_failures_and_detects_a_cut_off_reply(url, stores, monkeypatch):
    monkeypatch.setattr(connection, "RETRY_PAUSES", (0, 0, 0))
    expected = stores[1].select("gpt2", layers=0, unit="subword", where="text == 0").values[0, 0]
    whole = 200, {"Content-Length": expected.nbytes}, expected.tobytes()
    replies = [(503, {}, b""), (*whole[:2], whole[2][:100]), whole, *[(*whole[:2], whole[2][:100])] * 4]
    with serving(lambda _, path: replies.pop(0) if "/rows" in path else (200, {}, fetch(url + path)[1])) as flaky:
        selection = open_store(flaky).select("gpt2", layers=0, unit="subword", where="text == 0")
        np.testing.assert_array_equal(selection[0, 0], expected)
        with pytest.raises(ActstoreError, match="cut off"):
            selection.to_numpy()


@pytest.mark.slow
def test_32_clients_for_a_minute(url, stores):
    expected, deadline = stores[1].select("gpt2", pool="mean").values[0], time.monotonic() + 60

    def client(seed):
        random, selection, answers = np.random.default_rng(seed), open_store(url).select("gpt2", pool="mean"), 0
        while time.monotonic() < deadline:
            layer, tokens = random.integers(4), random.integers(expected.shape[1], size=random.integers(1, 2000))
            np.testing.assert_array_equal(selection[0, layer, tokens], expected[layer, tokens])
            status, body = fetch(f"{url}/v1/slice?model=gpt2&pool=mean&layers={layer}")
            assert status == 200
            np.testing.assert_array_equal(np.load(io.BytesIO(body))[0, 0], expected[layer])
            answers += 2
        return answers

    with ThreadPoolExecutor(32) as clients:
        answers = list(clients.map(client, range(32)))
    print(sum(answers), "answers")
    assert min(answers) > 0


@pytest.mark.slow
def test_requests_made_from_the_specification_find_no_server_error(url, tmp_path):
    program = shutil.which("schemathesis", path=str(sys.executable).rpartition("/")[0])
    command = [
        program,
        "run",
        f"{url}/openapi.json",
        "--checks",
        "not_a_server_error",
        "--max-examples",
        "60",
        "--seed",
        "0",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout[-600:])
    assert done.returncode == 0, done.stdout


def test_a_running_service_follows_an_append_and_earlier_selections_go_on(tiny, sample, store, tmp_path):
    extract_activations(tiny("gpt2"), sample.texts_between(0, 20), store, layers=1, dtype="int8")
    with actstore_serving(store) as url:
        before, expected = open_store(url).select(), open_store(store).select().values
        extract_activations(tiny("gpt2"), sample.texts_between(20, 30), store, append=True, dtype="int8")
        np.testing.assert_array_equal(before, expected)
        xr.testing.assert_identical(open_store(url).select(pool="mean"), open_store(store).select(pool="mean"))
        np.testing.assert_array_equal(copy_store(url, tmp_path / "copy").select(), open_store(store).select())


@pytest.mark.slow
def test_clients_that_come_and_go_leave_no_memory_behind(store):
    planted = text_store(store, np.ones((3, 5000, 512)))

    def drop(url):
        with urlopen(f"{url}/v1/slice", timeout=60) as reply:
            return len(reply.read(100_000))

    before = set(psutil.Process().children())
    with actstore_serving(store) as url, ThreadPoolExecutor(32) as clients:
        (server,), sizes = set(psutil.Process().children()) - before, []
        for _ in range(6):
            assert list(clients.map(drop, [url] * 48)) == [100_000] * 48
            sizes.append(server.memory_info().rss >> 20)
        np.testing.assert_array_equal(open_store(url).select(), planted.select())
    assert max(sizes[3:]) - max(sizes[:3]) < 100, sizes
