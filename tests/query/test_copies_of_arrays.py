"""A copy knows the values and the corrections that it copied."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from actstore import ActstoreError, open_store
from actstore.corpus import segments
from actstore.extract import add_activations, extract_activations
from actstore.query import copy_store
from actstore.store import annotate, remove_model
from tests.support.data import snapshot
from tests.support.models import byte_level_tokenizer, tiny_model

TEXTS = pd.DataFrame({"text": [f"text {n}" for n in range(12)], "label": ["a", "b"] * 6})
VALUES = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)


def add(values, path, data=TEXTS):
    return add_activations(values, path, name="mine", unit="text", data=data)


@pytest.mark.parametrize("settings", [{}, {"dtype": "int8"}, {"dtype": "float16", "where": "text > 7"}])
def test_copying_again_is_refused_where_only_later_rows_differ(settings, store, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_CHARACTERS", 20)
    copy = tmp_path / "copy"
    copy_store(add(VALUES, store), copy, **settings)
    files = snapshot(copy)
    copy_store(store, copy, **settings)
    remove_model(store, "mine")
    add(np.concatenate([VALUES[:-1], VALUES[-1:] + 1]), store)
    with pytest.raises(ActstoreError, match="other values"):
        copy_store(store, copy, **settings)
    assert snapshot(copy) == files


@pytest.mark.parametrize("as_given", [np.asarray, sparse.csr_array])
def test_an_array_in_a_copy_grows_only_from_the_rows_that_the_copy_has(as_given, store, tmp_path):
    copy = tmp_path / "copy"
    extract = {"model": tiny_model("gpt2"), "tokenizer": byte_level_tokenizer(), "layers": [1]}
    extract_activations(data=TEXTS[:8], store=store, **extract)
    copy_store(add(as_given(VALUES[:8]), store, None), copy, where="text >= 2")
    extract_activations(data=TEXTS[8:], store=copy, append=True, **extract)
    with pytest.raises(ActstoreError, match="other values"):
        add(as_given(VALUES[:10]), copy, None)
    for _ in range(2):
        np.testing.assert_array_equal(add(as_given(VALUES[2:]), copy, None).select("mine")[0, 0], VALUES[2:])


def test_a_copy_keeps_its_source_s_corrections_and_follows_later_ones(store, tmp_path):
    def labels(path):
        return open_store(path).texts["label"].tolist()

    copy = tmp_path / "copy"
    add(VALUES, store)
    annotate(store, TEXTS.assign(label="corrected"), replace=True)
    copy_store(store, copy)
    add(VALUES, copy)
    assert labels(copy) == ["corrected"] * 12
    annotate(store, TEXTS, replace=True)
    copy_store(store, copy)
    assert labels(copy) == ["a", "b"] * 6
    annotate(copy, TEXTS.assign(label="own"), replace=True)
    copy_store(store, copy)
    assert labels(copy) == ["own"] * 12
    add(VALUES, copy, TEXTS.assign(label="new"))
    assert labels(copy) == ["new"] * 12
