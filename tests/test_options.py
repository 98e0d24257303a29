"""An argument of the wrong shape is refused, and never read as something else."""

import numpy as np
import pandas as pd
import pytest

from actstore import ActstoreError
from actstore.causal import Ablate
from actstore.causal.settings import SavedEditSettings
from actstore.extract import ExtractSettings
from actstore.options import parse_names, parse_numbers
from actstore.probes import ProbeSettings, fit_probes

NOT_NUMBERS = [{1: [0], 2: [3]}, [[1, 0]], True, [False, True], np.array([True]), 1.5, b"1", pd.DataFrame({1: [2]})]


@pytest.mark.parametrize("given", NOT_NUMBERS, ids=range(len(NOT_NUMBERS)))
def test_only_whole_numbers_are_read_as_numbers(given):
    for read in (lambda: parse_numbers("heads", given), lambda: Ablate(1, heads=given), lambda: Ablate(given)):
        with pytest.raises(ActstoreError):
            read()


@pytest.mark.parametrize("given", [{"upos": "class"}, [["a"]], 3, b"a", pd.DataFrame({"a": [1]})], ids=range(5))
def test_only_text_is_read_as_names(given):
    with pytest.raises(ActstoreError):
        parse_names(given)


def test_every_flat_collection_is_still_read():
    for given in ("1-2", [1, 2], (1, 2), range(1, 3), np.arange(1, 3), pd.Series([1, 2]), {1: 0, 2: 0}.keys()):
        assert parse_numbers("layers", given) == [1, 2]
    assert parse_numbers("layers", np.array(3)) == parse_numbers("layers", np.int64(3)) == [3]
    assert parse_names(pd.Index(["a", "b,c"])) == parse_names(np.array(["a", "b", "c"])) == ["a", "b", "c"]
    assert SavedEditSettings(edit="add", strengths=np.array([1, 2])).strengths == [1.0, 2.0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ExtractSettings(layers={"resid": [1]}),
        lambda: ExtractSettings(components={"resid": [1]}),
        lambda: ExtractSettings(bos="false"),
        lambda: ProbeSettings(test={"dev": "other.zarr"}),
        lambda: ProbeSettings(folds=[5]),
        lambda: SavedEditSettings(edit="add", strengths={1: 2.0}),
        lambda: fit_probes("absent.zarr", "upos", {"ridge": 1}),
    ],
    ids=range(7),
)
def test_settings_refuse_another_shape(make):
    with pytest.raises(ActstoreError, match="wrong type"):
        make()
