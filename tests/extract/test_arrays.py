"""Arrays that were computed elsewhere, such as an autoencoder's features."""

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import sparse

from actstore import ActstoreError
from actstore.extract import add_activations, extract_activations
from actstore.probes import fit_probes
from actstore.query import copy_store
from actstore.store import verify_store
from tests.support.data import assert_same_selection, snapshot


@pytest.fixture
def opened(tiny, sample, store, small_segments):
    return extract_activations(tiny("gpt2"), sample, store, layers=[1, 2], limit=60, bos=True)


def test_lazy_subword_rows_are_pooled_and_filtered_like_the_model(opened, store):
    add_activations(2 * opened.select(unit="subword"), store, name="twice", unit="subword", like="gpt2", layers=[1, 2])
    for selection in (
        {"pool": "mean", "where": "upos == 'NOUN'"},
        {"unit": "text"},
        {"unit": "subword", "where": "special"},
    ):
        ours, theirs = (opened.select(name, **selection)[0] for name in ("twice", "gpt2"))
        assert_same_selection(ours, 2 * theirs, leave_out=["model"])


def test_sparse_features_stay_sparse_and_are_probed_like_dense_ones(opened, store, tmp_path):
    encoder = np.random.default_rng(0).normal(size=(32, 600)).astype(np.float32)
    dense = opened.select(unit="subword").values[0] @ encoder
    dense[dense < np.quantile(dense, 0.98)] = 0
    like = {"unit": "subword", "like": "gpt2", "layers": [1, 2]}
    add_activations(dense, store, name="dense", **like)
    add_activations([sparse.coo_matrix(layer) for layer in dense], store, name="sae", **like)
    np.testing.assert_array_equal(opened.select("sae", unit="subword")[0], dense)
    np.testing.assert_array_equal(opened.select("sae", pool="max"), opened.select("dense", pool="max"))
    plain = xr.open_zarr(store, group="models/sae/resid", consolidated=False)["activations"]
    np.testing.assert_array_equal(plain.sel(layer=[1, 2]), dense)
    copy = copy_store(store, tmp_path / "copy", model="sae", where="text > 0")
    np.testing.assert_array_equal(copy.select(), opened.select("sae", where="text > 0"))
    for described in (opened.info(), copy.info()):
        assert described["models"]["sae"]["bytes"] < 0.1 * dense.nbytes
    scores = fit_probes(opened, "upos", model="sae,dense", layers=2, alpha=1).scores
    assert scores["accuracy"].nunique() == 1
    assert verify_store(store).ok


def test_an_array_is_known_by_its_values(opened, store):
    rows = opened.select(unit="subword").sizes["token"]
    matrix, like = (
        sparse.random_array((rows, 50), density=0.1, rng=0),
        {"name": "sae", "unit": "subword", "like": "gpt2"},
    )
    add_activations(matrix, store, **like)
    files = snapshot(store)
    add_activations(matrix.tocsc(), store, **like)
    assert snapshot(store) == files
    changed = matrix.tolil()
    changed[rows - 1, 0] = 7
    with pytest.raises(ActstoreError, match="other values"):
        add_activations(changed, store, **like)
    changed[0, 0] = np.nan
    for values, options, message in (
        (changed, {"name": "other"}, "NaN"),
        (matrix.tocsr()[1:], {}, f"{rows:,} subwords"),
        (matrix, {"like": None}, "go together"),
        (matrix, {"like": "gtp2"}, "Did you mean"),
    ):
        with pytest.raises(ActstoreError, match=message):
            add_activations(values, store, **like | options)


@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_are_stored_sparse(layout, tmp_path):
    features = torch.stack([torch.eye(2, 8), 2 * torch.eye(2, 8).flip(1)])
    forms = {"one": getattr(features[0], layout)(), "stacked": getattr(features, layout)()}
    forms["listed"] = [getattr(layer, layout)() for layer in features]
    for name, values in forms.items():
        opened = add_activations(values, tmp_path / name, name="sae", data=["a", "b"], unit="text")
        np.testing.assert_array_equal(opened.select()[0], features[: 1 if name == "one" else 2])
        assert opened.info()["models"]["sae"]["components"]["resid"]["sparse"]
