"""A store of format 2, as the product wrote it, must open in every later release. Never write it anew.

It has twelve sentences of the sample in two appends: a tiny GPT-2 in int8, and sparse features of its subwords.
"""

import shutil
from pathlib import Path

import numpy as np
import xarray as xr

from actstore import open_store
from actstore.store import verify_store
from tests.support.data import snapshot

FOLDER = Path(__file__).with_name("format_2")


def test_the_store_is_whole(store):
    opened, expected = open_store(shutil.copytree(FOLDER / "store.zarr", store)), np.load(FOLDER / "verbs.npz")
    assert verify_store(store).ok
    for model in ("gpt2", "sparse"):
        np.testing.assert_allclose(opened.select(model, where="upos == 'VERB'"), expected[model], atol=1e-6)
    assert (opened.info()["format_version"], opened.info()["corpus"]["additions"]) == (2, [7, 5])
    plain = xr.open_zarr(store, group="models/sparse/resid", consolidated=False)["activations"]
    np.testing.assert_array_equal(plain, opened.select("sparse", unit="subword")[0])
    assert snapshot(store) == snapshot(FOLDER / "store.zarr")
