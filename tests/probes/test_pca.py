import numpy as np
import pytest
from sklearn.decomposition import PCA

from actstore.probes import fit_pca
from actstore.results.saved import components_path, load_arrays
from tests.support.data import text_store


def dimensionalities(values):
    cumulative = PCA().fit(values.astype(np.float64)).explained_variance_ratio_.cumsum()
    return [int(np.argmax(cumulative >= share)) + 1 for share in (0.5, 0.7, 0.9)]


def test_components_are_those_of_scikit_learn(store):
    values = (np.random.default_rng(0).normal(size=(5000, 80)) * np.geomspace(5, 0.5, 80) + 1e4).astype(np.float32)
    results = fit_pca(text_store(store, values))
    row, reference = results.dimensionality.iloc[0], PCA(50, svd_solver="full").fit(values.astype(np.float64))
    assert [row["id50"], row["id70"], row["id90"], row["outlier_rows"]] == [*dimensionalities(values), 0]
    arrays, _ = load_arrays(results.path / components_path(row))
    np.testing.assert_allclose(arrays["components"], reference.components_, atol=1e-5)
    np.testing.assert_allclose(arrays["explained_variance"][:50], reference.explained_variance_)
    np.testing.assert_allclose(arrays["mean"], reference.mean_)


@pytest.mark.parametrize("outlier", [0, 613])
def test_a_massive_row_is_reported_with_the_figures_without_it(outlier, store, notices):
    values = np.random.default_rng(0).normal(size=(1000, 40)).astype(np.float32)
    values[outlier] *= 1000
    results = fit_pca(text_store(store, values))
    row = results.dimensionality.iloc[0]
    assert (row["id90"], row["outlier_rows"]) == (1, 1)
    assert [row[f"id{share}_without_outliers"] for share in (50, 70, 90)] == dimensionalities(
        np.delete(values, outlier, 0)
    )
    assert load_arrays(results.path / components_path(row))[0]["outliers"].tolist() == [[outlier]]
    assert f"text {outlier}:" in notices.text


def test_a_task_chooses_the_rows(tiny_store, sample):
    assert (
        fit_pca(tiny_store, "Tense", model="gpt2", layers=1).dimensionality["n_rows"][0]
        == (sample.words["Tense"] != "").sum()
    )
