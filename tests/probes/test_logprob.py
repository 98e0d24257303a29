"""The log-probability of a word or a text is the sum of its tokens', wherever no pooling is named."""

import numpy as np
import pytest

from actstore import ActstoreError
from actstore.extract import extract_activations
from actstore.probes import compare, fit_pca, fit_probes
from actstore.store import annotate

TEXTS = [f"the {'unheard' * (n % 3)}word {n * 7919}" for n in range(60)]


@pytest.fixture(scope="module")
def subwords(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("logprob") / "store.zarr"
    return extract_activations(tiny("gpt2"), TEXTS, path, components="resid,logprob"), path


def text_sums(store):
    tokens = store.select(component="logprob", unit="subword")
    return np.bincount(tokens["text"], tokens.values.ravel())


def test_selections_batches_and_searches_sum(subwords):
    store, _ = subwords
    words = store.select(component="logprob").values.ravel()
    tokens = store.select(component="logprob", unit="subword", where="text == 1")
    spans = store.select(component="logprob", where="text == 1")
    for word, start, end in zip(words[3:6], spans["start"].values, spans["end"].values, strict=True):
        overlaps = (tokens["start"].values < end) & (tokens["end"].values > start)
        assert word == pytest.approx(tokens.values.ravel()[overlaps].sum())
    assert store.select(component="logprob", pool="last").values.sum() > 0.7 * words.sum()
    np.testing.assert_allclose(store.select(component="logprob", unit="text").values.ravel(), text_sums(store), 1e-5)
    batches = np.concatenate(list(store.batches(component="logprob", unit="word")))
    np.testing.assert_allclose(np.sort(batches.ravel()), np.sort(words), 1e-5)
    with pytest.raises(ActstoreError, match="Name one pool"):
        store.batches(points=[("resid", 3), ("logprob", 3)], unit="word")
    assert store.top([-1.0], component="logprob", k=1)["score"].item() == pytest.approx(-words.min())


def test_analyses_sum_it_beside_a_component_that_they_do_not(subwords, tmp_path):
    store, path = subwords
    annotate(path, store.texts[["text"]].assign(time=-text_sums(store)))
    analyses = {
        "r2": lambda **more: fit_probes(store, "time:regression", alpha=1e-3, **more).scores,
        "id90": lambda **more: fit_pca(store, task="time", **more).dimensionality,
    }
    layer = store.select(component="logprob")["layer"].item()
    for column, analyse in analyses.items():
        both = analyse(component="resid,logprob", layers=layer, out=tmp_path).set_index("component")[column]
        assert both["resid"] == analyse(layers=layer, pool="last")[column].item()
        assert both["logprob"] == pytest.approx(1)
    similarity = compare(store, component="resid,logprob", layers=layer).similarity
    assert len(similarity) == 4


def test_an_extraction_of_words_sums_it_or_warns(tiny, subwords, tmp_path, notices):
    alone = extract_activations(tiny("gpt2"), TEXTS, tmp_path / "a.zarr", components="logprob", unit="word")
    np.testing.assert_allclose(alone.select(component="logprob"), subwords[0].select(component="logprob"), 1e-4)
    assert "share one pooling" not in notices.text
    extract_activations(tiny("gpt2"), TEXTS, tmp_path / "b.zarr", components="resid,logprob", unit="word")
    assert "logprob is only that of each word's last token" in notices.text
