import numpy as np
import pandas as pd
import pytest

from actstore import ActstoreError, open_store
from actstore.cli import main
from actstore.extract import extract_activations
from actstore.probes import fit_probes
from actstore.query import copy_store
from actstore.query.copying import models
from actstore.store import verify_store
from actstore.workflows import score
from tests.support.data import assert_same_selection, snapshot, text_store


def test_some_layers_models_and_texts(tiny_store, store, capsys):
    flags = ["--model", "gpt2", "--component", "attn", "--layers", "2", "--where", "text in (3, 7, 200)"]
    with pytest.raises(SystemExit, match="0"):
        main(["copy", str(tiny_store), "--out", str(store), *flags])
    assert "holds gpt2" in capsys.readouterr().out
    small, whole = open_store(store), open_store(tiny_store)
    for unit in ("subword", "word"):
        expected = whole.select("gpt2", "attn", 2, unit=unit, where="text in (3, 7, 200)")
        assert_same_selection(small.select(component="attn", unit=unit), expected, 0, ["token", "text"])
    assert small.select(component="attn", unit="text")["text"].values.tolist() == [0, 1, 2]
    assert verify_store(store).ok
    words = pd.read_parquet(next(store.glob("corpus/words-*")))["form"]
    assert set(words.cat.categories) == set(words)


def test_a_copy_resumes_gains_layers_and_holds_one_set_of_texts(tiny_store, store, monkeypatch):
    settings, copied, copy = {"model": "gpt2", "component": "resid", "limit": 300}, [], models._copy_partition
    monkeypatch.setattr(models, "_copy_partition", lambda *given: (copied.append(given[3::2]), copy(*given)))
    copy_store(tiny_store, store, layers=1, **settings)
    files = snapshot(store)
    (store / "models/gpt2/records/1.json").unlink()
    copied.clear()
    for _ in range(2):
        copy_store(tiny_store, store, layers=1, **settings)
    assert (copied, snapshot(store)) == ([(1, [("resid", 1)])], files)
    grown = copy_store(tiny_store, store, layers=[1, 3], **settings).select()
    np.testing.assert_array_equal(grown, open_store(tiny_store).select("gpt2", layers=[1, 3])[:, :, : grown.shape[2]])
    with pytest.raises(ActstoreError, match="holds other texts"):
        copy_store(tiny_store, store, limit=5)
    with pytest.raises(ActstoreError, match="dtype is float32, not int8"):
        copy_store(tiny_store, store, dtype="int8", **settings)


def test_a_probe_of_joined_stores_scores_new_text_and_is_tested_on_a_copy(tiny, corpora, tmp_path):
    for name in ("cities", "neg_cities"):
        data = corpora / "geometry_of_truth" / f"{name}.csv.gz"
        extract_activations(tiny("gpt2"), data, tmp_path / f"{name}.zarr", unit="text", layers=2, limit=200, name=name)
    joined = copy_store([tmp_path / "cities.zarr", tmp_path / "neg_cities.zarr"], tmp_path / "both.zarr")
    assert joined.texts["source_store"].tolist() == ["cities"] * 200 + ["neg_cities"] * 200
    small = copy_store(tmp_path / "neg_cities.zarr", tmp_path / "small.zarr", limit=50, dtype="float16")
    results = fit_probes(joined, "label", out=tmp_path / "results", test=[small])
    assert results.scores["test"].nunique() == 2
    stored = results.table("predictions", test="test").merge(results.examples, on=["run", "task", "example"])
    scored = score(results.path, joined.texts["text"][stored["text"]].tolist())
    np.testing.assert_allclose(scored["score"], stored["score"], atol=1e-3)
    assert (
        len(
            extract_activations(
                tiny("gpt2"), ["A cat"], tmp_path / "both.zarr", unit="text", name="cities", append=True
            ).texts
        )
        == 401
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "no model with the weights"),
        ({"bos": True}, "another --bos"),
        ({"dtype": "float16"}, "another --dtype"),
        ({"layers": 0}, "has no resid layer 1"),
        ({"label": 1}, "label holds text in .*a.zarr, but numbers in .*b.zarr"),
    ],
)
def test_stores_that_differ_are_not_joined(change, message, tiny, tmp_path, store):
    def extract(name, seed=0, label="x", **settings):
        table = pd.DataFrame({"text": [name], "label": [label]})
        return extract_activations(tiny("gpt2", seed), table, tmp_path / name, **{"layers": 1, **settings})

    with pytest.raises(ActstoreError, match=message):
        copy_store([extract("a.zarr"), extract("b.zarr", **change)], store)
    assert not store.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": "upos == 'NOUN'"}, "whole texts"),
        ({"where": "text < 0"}, "No text passes"),
        ({"where": "txet < 3"}, "Did you mean 'text'"),
        ({"laiers": 1}, "Did you mean 'layers'"),
    ],
)
def test_mistakes(settings, message, tiny_store, store):
    with pytest.raises(ActstoreError, match=message):
        copy_store(tiny_store, store, **settings)
    with pytest.raises(ActstoreError, match="another place"):
        copy_store(tiny_store, tiny_store / ".." / tiny_store.name)


def test_fewer_bytes_never_overflow_silently_or_pass_for_more(tmp_path, store):
    large = text_store(tmp_path / "large", np.full((3, 4), 1e6))
    with pytest.raises(ActstoreError, match="overflows"):
        copy_store(large, store, dtype="float16")
    with pytest.raises(ActstoreError, match="cannot bring back"):
        copy_store(copy_store(large, tmp_path / "packed", dtype="int8"), tmp_path / "wide", dtype="float32")
