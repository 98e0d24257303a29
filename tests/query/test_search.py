import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from actstore import ActstoreError, open_store
from actstore.cli import main
from actstore.extract import extract_activations
from actstore.probes import fit_pca, fit_probes, load_probe
from actstore.query.reading import features
from actstore.query.sources.remote import MAX_HITS
from actstore.workflows import score
from tests.support import strict_cupy
from tests.support.data import text_store
from tests.support.servers import actstore_serving, fetch

SELECTIONS = [
    {},
    {"unit": "subword", "where": "position > 0"},
    {"unit": "text", "pool": "mean"},
    {"component": "attn", "heads": [1], "where": "upos == 'VERB'"},
]


def assert_as_brute_force(store, selection, by, **options):
    rows = store.select("gpt2", layers=1, **selection)[0, 0]
    values, queries = rows.values.astype(np.float64), np.random.default_rng(0).normal(size=(3, rows.shape[1]))
    scores = values @ queries.T
    if by == "cosine":
        scores /= np.outer(np.linalg.norm(values, axis=1), np.linalg.norm(queries, axis=1))
    found = store.top(queries, 1, 7, by, side="both", model="gpt2", **selection, **options)
    assert len(found) == 42
    for (query, side), hits in found.groupby(["query", "side"]):
        expected = np.sort(scores[:, query])[:: -1 if side == "top" else 1][:7]
        np.testing.assert_allclose(hits["score"], expected, rtol=1e-4, atol=1e-6)
        places = np.searchsorted(rows["token"], hits["token"])
        np.testing.assert_allclose(scores[places, query], expected, rtol=1e-4, atol=1e-6)
        assert hits["token"].is_unique
        assert hits["text"].tolist() == rows["text"].values[places].tolist()
        if name := {"word": "form", "subword": "string"}.get(rows.attrs["unit"]):
            assert hits["form"].tolist() == rows[name].values[places].tolist()
            assert all(f"⟦{row.form}⟧" in row.context for row in hits.itertuples())


@pytest.mark.parametrize("by", ["dot", "cosine"])
@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_search_is_brute_force(tiny_store, selection, by, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_ROWS", 100)
    assert_as_brute_force(open_store(tiny_store), selection, by)


def test_so_it_is_over_segments_on_workers_and_on_a_gpu(tiny, store, small_segments, monkeypatch):
    from distributed import Client

    segmented = extract_activations(tiny("gpt2"), None, store, limit=60)
    for selection in SELECTIONS[:3]:
        assert_as_brute_force(segmented, selection, "cosine")
    with Client(n_workers=2, processes=False, dashboard_address=None) as client:
        assert_as_brute_force(segmented, {}, "dot", scheduler=client)
    strict_cupy.install(monkeypatch)
    assert_as_brute_force(segmented, {}, "cosine", gpus="0")


def test_equal_rows_come_in_order_and_k_may_exceed_them(store, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_ROWS", 8)
    planted = text_store(store, np.tile([[1, 0], [2, 0], [0, 0]], (10, 1)))
    found = planted.top([1, 0], k=12)
    assert list(found) == ["token", "text", "start", "end", "form", "context", "score"]
    assert found["token"].tolist() == [*range(1, 30, 3), 0, 3]
    assert planted.top([1, 0], k=99, by="cosine")["score"].tolist() == [1] * 20 + [0] * 10


@pytest.mark.parametrize(
    ("direction", "options", "said"),
    [
        (np.ones(5), {}, r"width of \d+, and the direction has the shape \(5,\)"),
        ("cat", {}, "an array of"),
        (None, {"layer": None}, "one layer of one model"),
        (None, {"k": 0}, "from 1 to"),
        (None, {"by": "cos"}, "Did you mean 'cosine'"),
    ],
)
def test_a_bad_question_gets_a_short_error(tiny_store, direction, options, said):
    store = open_store(tiny_store)
    direction = np.ones(store.select("gpt2").shape[-1]) if direction is None else direction
    with pytest.raises(ActstoreError, match=said):
        store.top(direction, **{"model": "gpt2", "layer": 1, **options})


def test_the_service_searches_on_its_side_within_its_limits(tiny_store, monkeypatch):
    with actstore_serving(tiny_store) as url:
        remote = open_store(url)
        for selection in SELECTIONS:
            assert_as_brute_force(remote, selection, "cosine")
        monkeypatch.setattr("actstore.query.sources.remote._RemoteLayer.read", None)
        monkeypatch.setattr("actstore.query.sources.remote.MAX_QUERIES", 2)
        queries = np.eye(5, remote.select("gpt2").shape[-1])
        pd.testing.assert_frame_equal(
            *(store.top(queries, 1, model="gpt2") for store in (remote, open_store(tiny_store)))
        )
        with pytest.raises(ActstoreError, match="over the limit"):
            remote.top(queries, 1, MAX_HITS + 1, model="gpt2")
        assert fetch(f"{url}/v1/search", body=b"[[[")[0] == 422
    with actstore_serving(tiny_store, "--max-search", "1kB") as url, pytest.raises(ActstoreError, match="--max-search"):
        open_store(url).top(queries, 1, model="gpt2")


def searched(store, tmp_path, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["search", str(store), "--top", "5", "--out", str(tmp_path / "found.parquet"), *map(str, flags)])
    assert not stop.value.code
    return pd.read_parquet(tmp_path / "found.parquet")


def test_the_command_searches_for_a_probe_a_dimension_and_a_token(tiny_store, tmp_path, capsys):
    results = fit_probes(tiny_store, "Number,upos", model="gpt2", layers=1, out=tmp_path / "results")
    values, site = open_store(tiny_store).select("gpt2", layers=1)[0, 0], ("--model", "gpt2", "--layers", 1)
    scores = np.sort(load_probe(results.path, task="Number").apply(values.values))
    found = searched(tiny_store, tmp_path, "--results", results.path, "--task", "Number")
    np.testing.assert_allclose(found["score"], [*scores[:-6:-1], *scores[:5]], atol=1e-4)
    assert "Top of Number = Sing in gpt2 resid layer 1" in capsys.readouterr().out
    found = searched(tiny_store, tmp_path, "--results", results.path, "--task", "upos", "--label", "VERB")
    best = score(results.path, tiny_store, task="upos").query("predicted == 'VERB'")["score"].max()
    assert found["score"][0] == pytest.approx(best, abs=1e-4)
    assert searched(tiny_store, tmp_path, "--dim", 3, *site)["score"][0] == values[:, 3].max()
    first = int(np.flatnonzero(values["form"] == "of")[0])
    unit = values.values / np.linalg.norm(values.values, axis=1, keepdims=True)
    for token in (first, "of"):
        found = searched(tiny_store, tmp_path, "--like", token, *site)
        np.testing.assert_allclose(found["score"], np.sort(unit @ unit[first])[-2:-7:-1], atol=1e-5)
        assert first not in found["token"].tolist()


def test_a_notebook_gets_short_tables_and_the_figures(store):
    values = np.random.default_rng(0).normal(size=(2, 200, 4))
    planted = text_store(store, values, label=np.where(values[1, :, 0] > 0, "<script>", "no"))
    results = fit_probes(planted, "label")
    shown = [
        thing._repr_html_()
        for thing in (planted, results, results.errors(), load_probe(results.path), fit_pca(planted))
    ]
    assert all("<table" in html and "<script>" not in html and len(html) < 6000 for html in shown)
    assert "&lt;script&gt;" in shown[2]
    figures = results.plot()
    assert all(isinstance(figure, Figure) for figure in figures)
    np.testing.assert_array_equal(figures[0].axes[0].lines[0].get_ydata(), results.scores["accuracy"])
    figures[0].savefig(io.BytesIO(), format="pdf")
    assert figures._repr_html_().count("<img") == len(figures)
