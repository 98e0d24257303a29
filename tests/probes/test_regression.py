import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import r2_score

from actstore import ActstoreError, open_store
from actstore.cli import main
from actstore.compute.arrays import array_backend
from actstore.extract import add_activations
from actstore.probes import fit_probes, open_results, regress
from actstore.probes.fitting.variables import HeldVariable
from actstore.probes.methods import many_targets
from actstore.probes.methods.many_targets import RidgeProblem, fit_batch, fit_ridge_map
from actstore.probes.methods.target_scores import METRICS, Cells, score_targets
from actstore.results.saved import load_arrays, regression_path
from tests.support import strict_cupy
from tests.support.data import given_splits, text_store


def planted(n_rows, width, n_targets, seed=0):
    """Inputs far from zero, and targets that range from nearly exact to nearly all noise. All fit in float32."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(n_rows, width)) * np.geomspace(0.3, 3, width) + 20
    noise = random.normal(size=(n_rows, n_targets)) * np.geomspace(0.1, 100, n_targets)
    y = x @ random.normal(size=(width, n_targets)) + noise + 500
    return x.astype(np.float32).astype(np.float64), y.astype(np.float32).astype(np.float64)


def stored(path, x, y, **columns):
    text_store(path, x, **columns)
    return add_activations(y.astype(np.float32), path, name="fmri", unit="text")


def saved_weights(results):
    return load_arrays(results.path / regression_path(results.table("regression").iloc[0]))


def best_alphas(x, y, folds, alphas):
    errors = np.zeros((len(alphas), y.shape[1]))
    for fold in np.unique(folds):
        for index, alpha in enumerate(alphas):
            fitted = Ridge(alpha).fit(x[folds != fold], y[folds != fold])
            errors[index] += ((fitted.predict(x[folds == fold]) - y[folds == fold]) ** 2).sum(axis=0)
    return alphas[errors.argmin(axis=0)]


@pytest.mark.parametrize("width", [12, 150])
def test_nested_cross_validation_is_that_of_scikit_learn(width, store, monkeypatch):
    monkeypatch.setattr(many_targets, "BATCH_BYTES", 700 * min(width, 120))
    monkeypatch.setattr(many_targets, "_MOST_BLOCK_ROWS", 50)
    x, y = planted(120, width, 9)
    results = regress(stored(store, x, y, story=np.arange(120) // 6), "fmri", folds=4, group_by="story")
    folds = results.table("splits")["split"].to_numpy(str)
    assert pd.Series(folds).groupby(np.arange(120) // 6).nunique().max() == 1
    alphas = 100 * 10.0 ** np.array(many_targets.ALPHA_STEPS)
    predicted = np.zeros_like(y)
    correlations = []
    for fold in np.unique(folds):
        train = folds != fold
        chosen = best_alphas(x[train], y[train], folds[train], alphas)
        predicted[~train] = Ridge(chosen).fit(x[train], y[train]).predict(x[~train])
        correlations.append(pearsonr(y[~train], predicted[~train]).statistic)
    targets = results.table("regression_targets")
    np.testing.assert_allclose(targets["r2"], r2_score(y, predicted, multioutput="raw_values"), atol=1e-4)
    np.testing.assert_allclose(targets["correlation"], np.mean(correlations, axis=0), atol=1e-4)
    assert targets["alpha"].nunique() > 2
    (row,) = results.table("regression").to_dict("records")
    assert (row["model"], row["onto"], row["n_train"], row["n_test"]) == ("planted", "fmri/resid/0", 90, 120)
    assert row["r2"] == pytest.approx(targets["r2"].mean())
    assert row["r2_low"] < row["r2"] < row["r2_high"]

    arrays, _ = saved_weights(results)
    on_all = Ridge(best_alphas(x, y, folds, alphas)).fit(x, y)
    np.testing.assert_allclose(x @ arrays["weight"].T + arrays["bias"], on_all.predict(x), atol=0.01)
    np.testing.assert_array_equal(arrays["alpha"], targets["alpha"])


def test_covariates_are_fitted_without_a_penalty_and_the_gain_is_over_them(store, notices):
    x, y = planted(200, 6, 4)
    speaker = np.array(["a", "b", "c"])[np.arange(200) % 3]
    onset = 1e9 + 1e3 * x[:, 0] + np.arange(200)
    y = (y + 5 * (speaker == "b")[:, None]).astype(np.float32).astype(np.float64)
    y[:, 3] = 7
    split = given_splits(200)
    opened = stored(store, x, y, speaker=speaker, onset=np.where(np.arange(200) == 0, np.nan, onset), split=split)
    results = regress(opened, "fmri", covariates="Speaker,onset", alpha=50)
    assert "1 of 200 examples lack" in notices.text
    assert "1 targets do not vary" in notices.text

    covariates = np.column_stack([onset, *(speaker == name for name in "abc")])
    scaled = (covariates - covariates.mean(axis=0)) / covariates.std(axis=0)
    train = (split == "train") & (np.arange(200) > 0)
    test = split == "test"
    design = np.hstack([1e5 * scaled[:, :3], x])  # columns this large feel no penalty
    predicted = Ridge(50, solver="svd").fit(design[train], y[train]).predict(design[test])
    baseline = LinearRegression().fit(scaled[train], y[train]).predict(scaled[test])
    r2, baseline_r2 = (r2_score(y[test], guess, multioutput="raw_values")[:3] for guess in (predicted, baseline))
    targets = results.table("regression_targets")
    np.testing.assert_allclose(targets["r2"], [*r2, np.nan], atol=1e-6)
    np.testing.assert_allclose(targets["r2_gain"], [*(r2 - baseline_r2), np.nan], atol=1e-6)
    assert results.table("regression")["r2_gain"][0] == pytest.approx(np.mean(r2 - baseline_r2))
    arrays, description = saved_weights(results)
    assert description["covariates"] == ["onset", "speaker=a", "speaker=b", "speaker=c"]
    from_saved = x @ arrays["weight"].T + covariates @ arrays["covariate_weight"].T + arrays["bias"]
    np.testing.assert_allclose(from_saved[test], predicted, atol=1e-3)


def test_a_column_of_lists_keeps_its_order_in_every_format(store, write, tmp_path):
    x, y = planted(60, 4, 25)
    y[0] = 3  # whole numbers, repeated
    expected = regress(stored(store, x, y), "fmri", folds=3).table("regression_targets")["r2"]
    table = pd.DataFrame({"text": [f"store {n}" for n in range(60)], "voxels": y.tolist(), "rt": y[:, 5]})
    files = [
        write("a.jsonl", "\n".join(map(json.dumps, table.to_dict("records")))),
        write("a.csv", table.to_csv(index=False)),
        write("a.parquet", table.to_parquet()),
    ]
    for number, file in enumerate(files):
        opened = add_activations(x.astype(np.float32), tmp_path / f"{number}.zarr", name="m", data=file, unit="text")
        np.testing.assert_allclose(regress(opened, "voxels", folds=3).table("regression_targets")["r2"], expected)
    assert regress(opened, "rt", folds=3).table("regression")["r2"][0] == pytest.approx(expected[5])
    with pytest.raises(ActstoreError, match="actstore regress --onto voxels"):
        fit_probes(opened, "voxels")


def test_one_model_is_mapped_onto_another_word_by_word(tiny_store):
    results = regress(tiny_store, "bert/resid/2", layers=1, where="upos == 'NOUN'", pool="mean", alpha=0.01)
    x, y = (
        open_store(tiny_store).select(model, layers=layer, where="upos == 'NOUN'", pool="mean").values[0, 0]
        for model, layer in (("gpt2", 1), ("bert", 2))
    )
    split = results.examples["split"].to_numpy(str)
    fitted = Ridge(0.01).fit(x[split == "train"].astype(np.float64), y[split == "train"])
    (r2,) = results.table("regression")["r2"]
    assert r2 == pytest.approx(fitted.score(x[split == "test"], y[split == "test"]), abs=1e-6)


def test_a_map_on_all_rows_chooses_its_penalties_between_groups():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(20), 5)
    x = random.normal(size=(20, 30))[groups]
    y = np.column_stack([random.normal(size=20)[groups], x[:, 0]])
    problem = RidgeProblem(HeldVariable(x), HeldVariable(y))
    with array_backend(None) as backend:
        by_group = fit_ridge_map(backend, problem, groups)
        by_row = fit_ridge_map(backend, problem, np.arange(100))
    assert by_row.alpha[0] < 1 < by_group.alpha[0]  # the first target can only be memorised
    np.testing.assert_allclose(by_group.weight, Ridge(by_group.alpha).fit(x, y).coef_, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [1, 8])
def test_intervals_under_folds_seldom_exclude_zero_on_noise(group_size):
    random = np.random.default_rng(0)
    groups = np.arange(200) // group_size
    folds = groups % 5
    cells = Cells.of(folds, groups)
    training_sets = [tuple(part for part in range(5) if part != fold) for fold in range(5)]
    lows = []
    for _ in range(200):
        x, y, covariate = (random.normal(size=(200, n))[groups] + random.normal(size=(200, n)) for n in (8, 3, 1))
        problem = RidgeProblem(HeldVariable(x), HeldVariable(y), covariate)
        with array_backend(None) as backend:
            fits = fit_batch(backend, problem, slice(0, 3), folds, training_sets, problem.penalties(np.arange(200)))
            scores = score_targets(backend, problem, slice(0, 3), fits, cells)
        lows.append([scores.mean(metric, cells)[f"{metric}_low"] for metric in METRICS])
    assert np.isfinite(lows).all()
    assert (np.array(lows) > 0).mean(axis=0).max() <= 0.035


def test_the_command_resumes_and_notices_other_targets(store, tmp_path, capsys, notices):
    x, y = planted(50, 4, 3)
    stored(store, np.stack([x, x[::-1]]), y, length=np.arange(50.0))
    out = tmp_path / "results"
    with pytest.raises(SystemExit) as stop:
        main(["regress", str(store), "--onto", "fmri", "--folds", "2", "--covariates", "length", "--out", str(out)])
    assert not stop.value.code
    assert "r2_gain" in capsys.readouterr().out
    assert "Regression onto fmri/resid/0" in (out / "report.html").read_text()
    regress(store, "fmri/resid/0", folds=2, covariates=["length"], out=out)
    assert "2 of 2 results are already" in notices.text

    other = tmp_path / "other" / store.name
    stored(other, np.stack([x, x[::-1]]), y[::-1], length=np.arange(50.0))
    again = regress(other, "fmri", folds=2, covariates="length", out=out).table("regression")
    assert again["r2"].idxmax() == 1
    assert list(open_results(out).table("regression")["superseded"]) == [True, True, False, False]


def test_a_gpu_gives_what_the_cpu_gives(store, monkeypatch):
    x, y = planted(80, 5, 4)
    opened = stored(store, x, y, length=np.arange(80.0))
    expected = [regress(opened, "fmri", folds=3, covariates=names, gpus="none") for names in ("length", ())]
    gpu = strict_cupy.install(monkeypatch)
    for names, on_cpu in zip(("length", ()), expected, strict=True):
        on_gpu = regress(opened, "fmri", folds=3, covariates=names, gpus="0")
        pd.testing.assert_frame_equal(on_gpu.table("regression"), on_cpu.table("regression"))
    assert gpu.uploads


@pytest.mark.slow
def test_workers_share_the_targets(store):
    opened = stored(store, *planted(60, 5, 2100))
    alone, shared = (regress(opened, "fmri", folds=3, workers=count) for count in (1, 2))
    for name in ("regression", "regression_targets"):
        pd.testing.assert_frame_equal(shared.table(name), alone.table(name))


def test_mistakes_are_named(store):
    x, y = planted(300, 3, 2)
    ragged = [[0.5] * (1 + n % 2) for n in range(300)]
    columns = {"kind": ["a", "b"] * 150, "ids": [[3, 1]] * 300, "ragged": ragged, "who": [f"n{n}" for n in range(300)]}
    opened = stored(store, np.stack([x, x]), y, **columns)
    for settings, message in [
        ({"onto": "fmrj"}, "fmri"),
        ({"onto": "planted"}, "as in planted/resid/1"),
        ({"onto": "kind"}, "actstore probe"),
        ({"onto": "ids"}, "order is lost"),
        ({"onto": "ragged"}, "1 and 2 numbers"),
        ({"onto": y}, "add_activations"),
        ({"onto": "fmri", "covariates": "who"}, "limit is 256"),
        ({"onto": "fmri", "covariates": "fmri"}, "both the targets and a covariate"),
        ({"onto": "fmri", "folds": 2, "group_by": "kind"}, "fixed --alpha"),
        ({"onto": "fmri", "alpha": -1}, "above 0"),
    ]:
        with pytest.raises(ActstoreError, match=message):
            regress(opened, **settings)
