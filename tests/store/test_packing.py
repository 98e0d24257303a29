import re
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from actstore import ActstoreError, open_store
from actstore.extract import extract_activations
from actstore.probes import fit_probes
from actstore.query import copy_store
from actstore.store import verify_store
from actstore.store.activations.packing import Scaling, packed_width
from actstore.workflows import score
from tests.support.models import byte_level_tokenizer, relative_error, tiny_model

SPECIFICATION = (Path(__file__).parents[2] / "docs/format.md").read_text()


@given(st.integers(0, 1000), st.integers(8, 100), st.sampled_from([1e-6, 1, 1e9]))
def test_massive_rows_and_dimensions_cost_the_others_nothing(seed, width, scale):
    rows = np.random.default_rng(seed).normal(size=(200, width))
    rows[:, 1] *= 1e4
    rows[::50] *= 1e3
    rows[:, 2] += 1e4
    rows[25::50, 3] = 1e6
    rows = (rows * scale).astype(np.float32)
    scaling = Scaling.of(rows[:100])
    errors = (scaling.unpack(scaling.pack(rows)) - rows) / scale
    usual = np.delete(errors, slice(None, None, 25), axis=0)
    assert np.abs(np.delete(usual, 1, axis=1)).max() < 0.04
    assert relative_error(scaling.unpack(scaling.pack(rows))[:, 2:], rows[:, 2:]) < 0.02


def test_missing_and_constant_rows_and_packing_twice():
    rows = np.random.default_rng(0).normal(size=(9, 40)).astype(np.float32)
    rows[3] = np.nan
    packed = (scaling := Scaling.of(rows)).pack(rows)
    assert np.isnan(scaling.unpack(packed)).all(axis=1).tolist() == [n == 3 for n in range(9)]
    np.testing.assert_array_equal(scaling.pack(scaling.unpack(packed)), packed)
    for constant in (np.zeros((2, 5), np.float32), np.full((1, 5), 3, np.float32)):
        np.testing.assert_array_equal(Scaling.of(constant).unpack(Scaling.of(constant).pack(constant)), constant)


@pytest.fixture(scope="module", params=["extracted", "copied"])
def packed(request, tiny, tiny_store, sample, tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "s.zarr"
    if request.param == "copied":
        return path, copy_store(tiny_store, path, model="gpt2", dtype="int8")
    for piece, append in ((sample.texts_between(0, 200), False), (sample.texts_between(200, 371), True)):
        opened = extract_activations(tiny("gpt2"), piece, path, components="resid,attn", dtype="int8", append=append)
    return path, opened


def test_the_recorded_error_is_the_true_one(packed, tiny_store):
    (path, opened), exact = packed, open_store(tiny_store).select("gpt2", unit="subword").values[0]
    errors = np.linalg.norm(opened.select(unit="subword").values[0] - exact, axis=2) / np.linalg.norm(exact, axis=2)
    described = opened.info()["models"]["gpt2"]
    assert list(described["components"]["resid"]["error"].values()) == pytest.approx(errors.mean(axis=1), rel=0.01)
    assert errors.max() < 0.02
    assert described["bytes"] < 0.3 * open_store(tiny_store).info()["models"]["gpt2"]["bytes"]
    assert verify_store(path).ok


@pytest.mark.parametrize("component", ["resid", "attn"])
def test_plain_xarray_needs_the_documented_line(packed, component):
    path, opened = packed
    names = {"ds": xr.open_zarr(path, group=f"models/gpt2/{component}", consolidated=False)}
    assert "activations" not in names["ds"]
    exec(re.search(r"^activations = .*", SPECIFICATION, re.MULTILINE)[0], names)
    assert names["activations"].dims == ("layer", "token", "dim")
    np.testing.assert_allclose(names["activations"], opened.select(component=component, unit="subword")[0], atol=1e-4)


def test_its_probes_score_new_text_and_a_copy_keeps_its_values_and_error(packed, sample, tmp_path):
    _, opened = packed
    results = fit_probes(opened, "upos", out=tmp_path / "results", layers=1, alpha=1, control="none")
    stored = results.table("predictions").merge(results.examples, on=["run", "task", "example"])
    both = stored.merge(score(results.path, sample), on=["text", "start"])
    assert np.mean(both["predicted_x"] == both["predicted_y"]) > 0.98
    copy = copy_store(opened, tmp_path / "copy", layers=2)
    np.testing.assert_array_equal(copy.select(), opened.select(layers=2))
    ours, theirs = (store.info()["models"]["gpt2"]["components"]["resid"]["error"]["2"] for store in (copy, opened))
    assert ours == pytest.approx(theirs, rel=0.01)


def test_a_changed_model_is_noticed_through_the_rounding(store):
    settings = {"tokenizer": byte_level_tokenizer(), "dtype": "int8"}
    extract_activations(tiny_model("gpt2"), ["The cat sat on the mat."] * 2, store, layers=1, **settings)
    extract_activations(tiny_model("gpt2"), None, store, layers=2, **settings)
    with pytest.raises(ActstoreError, match="other values"):
        extract_activations(tiny_model("gpt2", layer_norm_epsilon=0.5), None, store, layers=3, **settings)


@given(st.integers(0, 1000), st.integers(1, 100))
def test_pytorch_packs_as_numpy_does(seed, width):
    rows = np.random.default_rng(seed).normal(size=(50, width)).astype(np.float32)
    rows[7] = np.nan
    scaling = Scaling.of(rows)
    expected = scaling.unpack(scaling.pack(rows))
    packed = torch.empty((50, packed_width(width)), dtype=torch.int8)
    error = Scaling(torch.tensor(scaling.centre), torch.tensor(scaling.spread)).pack_into(
        torch.tensor(rows), packed, torch
    )
    np.testing.assert_allclose(scaling.unpack(packed.numpy()), expected, atol=0.05)
    errors = np.linalg.norm(scaling.unpack(packed.numpy()) - rows, axis=1) / np.linalg.norm(rows, axis=1)
    assert float(error) == pytest.approx(np.nanmean(errors), rel=1e-3)


def test_extraction_warns_where_packing_moves_rows_far(sample, store, tmp_path, notices):
    model, settings = tiny_model("llama"), {"tokenizer": byte_level_tokenizer(), "dtype": "int8", "layers": 0}
    extract_activations(model, sample, tmp_path / "usual.zarr", limit=20, **settings)
    assert "int8 moves" not in notices.text
    embeddings = model.get_input_embeddings().weight.data
    embeddings[torch.arange(len(embeddings)) % 5 > 0, 0] = 1e4  # the centre is then far from the other rows
    extract_activations(model, sample, store, limit=20, **settings)
    assert "int8 moves the rows of resid layer 0" in notices.text
