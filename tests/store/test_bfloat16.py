"""Values that are too large for float16 are stored exactly, in chunks that any Zarr reader takes for Blosc's own."""

import numpy as np
import pytest
import torch
import xarray as xr
from numcodecs import Blosc

from actstore import ActstoreError
from actstore.extract import extract_activations
from actstore.query import copy_store
from actstore.store import verify_store
from actstore.store.activations import bfloat16
from tests.support.models import byte_level_tokenizer, tiny_model, wordpiece_tokenizer


def massive_model(width, dtype=torch.bfloat16, scale=1e6):
    model = tiny_model("llama", hidden_size=width).to(dtype)
    model.get_input_embeddings().weight.data[:, ::7] *= scale
    return model


def embeddings_of(model, selection):
    return model.get_input_embeddings().weight.detach().float().numpy()[selection["token_id"].values]


def described(opened):
    return opened.info()["models"]["llama"]


@pytest.mark.parametrize("width", [128, 129, 577, 8192])
def test_blosc_decodes_every_bfloat16(width):
    bits = np.resize(np.arange(1 << 16, dtype="<u2"), (-(-(1 << 16) // width), width))
    blocks = np.tile(bfloat16.empty_block(width), (len(bits), 1))
    bfloat16.fill_blocks(bits.view(np.uint8).reshape(*bits.shape, 2), blocks)
    decoded = Blosc().decode(bfloat16.chunk_header(len(bits), width) + blocks.tobytes())
    np.testing.assert_array_equal(np.frombuffer(decoded, "<u4").reshape(bits.shape), bits.astype("<u4") << 16)
    assert bfloat16.values_in(blocks, width).tobytes() == decoded


@pytest.mark.parametrize("width", [32, 256])
def test_actstore_and_plain_xarray_read_exact_values_after_an_append_and_a_copy(width, sample, store, tmp_path):
    model, settings = massive_model(width), {"tokenizer": byte_level_tokenizer(), "layers": 0, "partition_rows": 1024}
    extract_activations(model, sample.texts_between(0, 77), store, **settings)
    opened = extract_activations(model, sample.texts_between(77, 160), store, append=True, **settings)
    selection = opened.select(unit="subword")
    expected = embeddings_of(model, selection)
    assert np.abs(expected).max() > 65504
    np.testing.assert_array_equal(selection[0, 0], expected)
    plain = xr.open_zarr(store, group="models/llama/resid", consolidated=False)["activations"]
    np.testing.assert_array_equal(plain.sel(layer=0), expected)
    np.testing.assert_array_equal(copy_store(opened, tmp_path / "copy").select(unit="subword")[0, 0], expected)
    assert verify_store(store).ok
    assert described(opened)["bytes"] < 2.3 * expected.size


@pytest.mark.parametrize("pool", ["last", "mean"])
def test_pooled_rows_and_words_without_a_token(pool, sample, store, tmp_path):
    model, texts = massive_model(128), ["The \u200b cat sat.", *sample.texts["text"][:80]]
    subwords = extract_activations(model, texts, tmp_path / "all.zarr", tokenizer=wordpiece_tokenizer(), layers=0)
    words = extract_activations(model, texts, store, tokenizer=wordpiece_tokenizer(), layers=0, unit="word", pool=pool)
    assert np.isnan(words.select().values).any()
    np.testing.assert_allclose(words.select(), subwords.select(pool=pool), rtol=1e-4, atol=0.05)


def test_an_infinity_after_the_trial_is_refused(sample, store):
    model, tokenizer = massive_model(128), byte_level_tokenizer()
    model.get_input_embeddings().weight.data[tokenizer("~")["input_ids"][0], 3] = torch.inf
    with pytest.raises(ActstoreError, match="layer 0 overflows"):
        extract_activations(model, [" the" * 30 + "~"], store, tokenizer=tokenizer, layers=0)


def test_values_that_were_computed_in_float16_are_stored_in_it_however_large(store):
    model = massive_model(32, torch.float16, 6e4)
    opened = extract_activations(model, ["The cat sat on the mat."], store, tokenizer=byte_level_tokenizer(), layers=0)
    selection = opened.select(unit="subword")
    assert described(opened)["components"]["resid"]["dtype"] == "float16"
    assert np.abs(selection.values).max() > 65504 / 4
    np.testing.assert_array_equal(selection[0, 0], embeddings_of(model, selection))
