"""Float32 products and the rows' space give what float64 gives, and float32 gives way where it would not."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from actstore.compute.arrays import array_backend
from actstore.probes import fit_pca, fit_probes
from actstore.probes.fitting.statistics import passes, spectra
from actstore.probes.methods import ridge_systems
from actstore.query.reading.features import block_rows
from tests.support import strict_cupy
from tests.support.data import given_splits, planted_classes, text_store


@pytest.fixture
def rounded_passes(monkeypatch):
    """For each pass from now on, whether it used float32, which it may at any size."""
    monkeypatch.setattr(passes, "MIN_FLOAT32_MULTIPLICATIONS", 0)
    sum_rows = passes.MomentPass.sum_rows
    made = []

    def recorded(*arguments):
        sums = sum_rows(*arguments)
        made.append(bool(sums.accumulator.rounding.any()))
        return sums

    monkeypatch.setattr(passes.MomentPass, "sum_rows", recorded)
    return made


def ridge_error(probed, values, wanted, alpha, intercept=True):
    splits, rows = given_splits(len(wanted)), values.astype(np.float32).astype(np.float64)
    model = Ridge(alpha, fit_intercept=intercept, solver="svd").fit(rows[splits == "train"], wanted[splits == "train"])
    results = fit_probes(probed, "y:regression", alpha=alpha, control="none", intercept=intercept)
    return np.abs(results.predictions["score"] - model.predict(rows[splits == "test"])).max() / wanted.std()


def components_of(results):
    return load_file(next(results.path.rglob("layer0.safetensors")))


def test_float32_serves_usual_rows_with_a_far_mean_and_massive_ones(store, rounded_passes):
    values = planted_classes(6000, 48, 5, offset=50)[0][0]
    values[::500, :3] *= 300
    wanted = values[:, 5] - values[:, 9] + np.random.default_rng(0).normal(size=6000)
    probed = text_store(store, values, y=wanted, split=given_splits(6000))
    assert ridge_error(probed, values, wanted, 0.01) < 1e-4
    found, expected = components_of(fit_pca(probed)), PCA(svd_solver="full").fit(values.astype(np.float64))
    np.testing.assert_allclose(found["explained_variance"], expected.explained_variance_, rtol=1e-4)
    np.testing.assert_allclose(found["components"][:5], expected.components_[:5], atol=1e-4)
    assert rounded_passes == [True, True, False]  # the last is of the massive rows alone


@pytest.mark.parametrize("faintness", [1e-3, 1e-4, 1e-5])
def test_float64_takes_over_where_the_label_is_in_a_faint_direction(store, rounded_passes, monkeypatch, faintness):
    random = np.random.default_rng(0)
    sources, turn = random.normal(size=(6000, 32)), np.linalg.qr(random.normal(size=(32, 32)))[0]
    values = ((sources * np.repeat([1, faintness], [24, 8])) @ turn).astype(np.float32)
    probed = text_store(store, values, y=sources[:, -1], split=given_splits(6000))
    expected = PCA(svd_solver="full").fit(values.astype(np.float64)).explained_variance_
    assert ridge_error(probed, values, sources[:, -1], 1e-8) < 1e-4
    np.testing.assert_allclose(components_of(fit_pca(probed))["explained_variance"], expected, rtol=1e-4)
    assert rounded_passes == [True, False, True, False]
    monkeypatch.setattr(spectra, "_is_too_inexact", lambda *_: False)
    assert not np.allclose(components_of(fit_pca(probed))["explained_variance"], expected, rtol=1e-2, atol=0)
    if faintness == 1e-3:  # with fainter ones, float32 alone finds no solution at all
        monkeypatch.setattr(ridge_systems, "MAX_RELATIVE_ERROR", 1e9)
        assert ridge_error(probed, values, sources[:, -1], 1e-3) > 1e-2


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("alpha", [1e-6, 10])
def test_ridge_on_fewer_rows_than_dimensions(store, rounded_passes, alpha, intercept):
    values = planted_classes(100, 300, 3, offset=5)[0][0]
    probed = text_store(store, values, y=values[:, 0].astype(float), split=given_splits(100))
    assert ridge_error(probed, values, values[:, 0].astype(float), alpha, intercept) < 1e-7
    assert not rounded_passes


@pytest.mark.parametrize("count", [20, 90])
def test_pca_of_fewer_rows_than_dimensions(store, count):
    values = planted_classes(count, 200, 4)[0][0]
    values[3] *= 100
    results = fit_pca(text_store(store, values))
    found, expected = components_of(results), PCA(svd_solver="full").fit(values.astype(np.float64))
    np.testing.assert_allclose(
        found["explained_variance"], np.pad(expected.explained_variance_, (0, 200 - count)), atol=1e-8
    )
    np.testing.assert_allclose(found["components"][:19], expected.components_[:19], atol=1e-5)
    np.testing.assert_allclose(found["components"] @ found["components"].T, np.eye(50), atol=1e-5)
    rest = np.cumsum(PCA().fit(np.delete(values, 3, axis=0)).explained_variance_ratio_)
    assert results.dimensionality["id90_without_outliers"].item() == np.searchsorted(rest, 0.9) + 1


@pytest.mark.parametrize(
    ("float64_slowdown", "tf32", "uses_float32"), [(2, "0", False), (64, "0", True), (64, "1", False)]
)
def test_a_gpu_with_slow_float64_multiplies_in_float32(
    float64_slowdown, tf32, uses_float32, store, rounded_passes, monkeypatch
):
    monkeypatch.setenv("CUPY_TF32", tf32)
    values = planted_classes(6000, 48, 5, offset=50)[0][0]
    values[::500, :3] *= 300
    wanted = values[:, 5] - values[:, 9] + np.random.default_rng(0).normal(size=6000)
    probed = text_store(store, values, y=wanted, split=given_splits(6000))
    gpu = strict_cupy.install(monkeypatch, float64_slowdown=float64_slowdown)
    assert ridge_error(probed, values, wanted, 0.01) < 1e-4
    expected = PCA(svd_solver="full").fit(values.astype(np.float64)).explained_variance_
    np.testing.assert_allclose(components_of(fit_pca(probed))["explained_variance"], expected, rtol=1e-4)
    assert gpu.uploads
    assert rounded_passes[:2] == [uses_float32] * 2


def test_float64_takes_over_on_such_a_gpu_too(store, rounded_passes, monkeypatch):
    random = np.random.default_rng(0)
    sources, turn = random.normal(size=(6000, 32)), np.linalg.qr(random.normal(size=(32, 32)))[0]
    values = ((sources * np.repeat([1, 1e-3], [24, 8])) @ turn).astype(np.float32)
    probed = text_store(store, values, y=sources[:, -1], split=given_splits(6000))
    strict_cupy.install(monkeypatch, float64_slowdown=64)
    assert ridge_error(probed, values, sources[:, -1], 1e-8) < 1e-4
    assert rounded_passes == [True, False]


def test_the_rounding_allowed_for_on_a_gpu_covers_a_block_summed_term_by_term(monkeypatch):
    strict_cupy.install(monkeypatch)
    with array_backend(0) as backend:
        squares = np.random.default_rng(0).normal(size=(block_rows(backend), 500)).astype(np.float32) ** 2
        errors = np.cumsum(squares, axis=0)[-1] / squares.sum(axis=0, dtype=np.float64) - 1
        assert 0.3 < errors.std() / backend.float32_rounding < 1
