import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actstore import DamagedStoreError
from actstore.compute.checksums import checksum, joined_checksum
from actstore.extract import add_activations
from actstore.groups import Groups
from actstore.query.store import source_of

ROWS, WIDTH = 700, 2048


def stored(values, path):
    texts = pd.DataFrame({"text": [f"text {number}" for number in range(ROWS)]})
    return add_activations(values[None], path, name="given", unit="text", data=texts)


def layer_of(store):
    source = source_of(store)
    plan = source.plan("given")
    return source.readers(plan, "resid", [0])[0], plan


@pytest.fixture(scope="module")
def values():
    return np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float16).astype(np.float32)


@pytest.fixture(scope="module")
def layers(values, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")
    return [layer_of(stored(values.astype(dtype), folder / dtype))[0] for dtype in ("float32", "float16")]


runs = st.builds(range, st.integers(-1, ROWS), st.integers(0, ROWS), st.sampled_from([1, 1, 2, 50]))


@given(st.lists(runs, max_size=3), st.booleans())
def test_any_rows_in_any_order_are_those_that_were_written(layers, values, some, backwards):
    rows = np.array([row for run in some for row in run], np.int64)[:: -1 if backwards else 1]
    expected = np.where(rows[:, None] < 0, np.nan, values[rows])
    for layer in layers:
        as_stored = np.empty((len(rows), WIDTH), layer.dtype)
        np.testing.assert_array_equal(layer.read(Groups.of_singles(rows), "last"), expected)
        np.testing.assert_array_equal(layer.read(Groups.of_singles(rows), "last", as_stored), expected)


@given(st.integers(1, 300), st.integers(1, 9), st.randoms())
def test_the_checksums_of_pieces_give_that_of_the_whole(size, count, random):
    pieces = [random.randbytes(size) for _ in range(count)]
    assert joined_checksum([checksum(piece) for piece in pieces], size) == checksum(b"".join(pieces))


@pytest.mark.parametrize("step", [1, 3])
def test_chunks_that_changed_places_are_found_among_their_neighbours(values, store, step):
    layer, plan = layer_of(stored(values, store))
    component = plan.components["resid"]
    size = component.chunk_rows * component.row_bytes + 4  # each keeps the checksum that follows it
    with (store / plan.shard_path("resid", 0, 0)).open("r+b") as file:
        both = os.pread(file.fileno(), 2 * size, 2 * size)
        os.pwrite(file.fileno(), both[size:] + both[:size], 2 * size)
    with pytest.raises(DamagedStoreError, match="checksum of chunk 2"):
        layer.read(Groups.of_singles(np.arange(0, ROWS, step)), "last")
    np.testing.assert_array_equal(layer.read(Groups.of_singles(np.arange(3)), "last"), values[:3])
