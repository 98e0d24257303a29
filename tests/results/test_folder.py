import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actstore import ActstoreError
from actstore.probes import fit_pca, fit_probes, open_results
from actstore.probes.methods import ridge
from actstore.results.folder import ResultsFolder
from actstore.spreadsheet import as_text, from_text
from actstore.store import annotate
from tests.support.data import given_splits, planted_classes, snapshot, text_store

KEY = ["run", "corpus", "model", "step", "component", "head", "task", "probe", "seed", "test"]


@pytest.fixture
def planted(store):
    values, labels = planted_classes(300, 6, 3, layers=4)
    values[[0, 3]] = np.random.default_rng(1).normal(size=(2, 300, 6))
    return text_store(store, values, label=labels, split=given_splits(300))


@pytest.fixture
def fitted(monkeypatch):
    layers, fit = [], ridge._fit
    monkeypatch.setattr(ridge, "_fit", lambda work, *rest: (layers.append(work.layers[0].layer), fit(work, *rest))[1])
    return layers


def test_the_files_join_up_in_plain_pandas(planted, tmp_path):
    out = tmp_path / "results"
    fit_probes(planted, "label", out=out)
    fit_pca(planted, out=out)
    scores, summary = pd.read_csv(out / "scores.csv"), pd.read_csv(out / "summary.csv")
    assert list(scores)[:11] == [*KEY, "layer"]
    assert (summary["best_layer"][0] in (1, 2), summary["tied_layers"][0]) == (True, "1-2")
    joined = pd.read_parquet(out / "predictions.parquet").merge(
        pd.read_parquet(out / "examples.parquet"), on=["run", "task", "example"]
    )
    assert set(joined["split"]) == {"test"}
    assert (joined["predicted"] == joined["label"]).groupby(joined["layer"]).mean().tolist() == pytest.approx(
        scores["accuracy"]
    )
    runs = json.loads((out / "runs.json").read_text())
    assert runs[scores["run"][0]]["settings"]["alpha"] == "auto"
    assert runs[pd.read_csv(out / "dimensionality.csv")["run"][0]]["analysis"] == "pca"


def test_identical_settings_are_skipped_and_new_ones_append(planted, tmp_path, fitted):
    out = tmp_path / "results"
    fit_probes(planted, "label", out=out, layers="0-1")
    assert len(fit_probes(planted, "label", out=out).scores) == 4
    before = snapshot(out)
    assert fit_probes(planted, "label", out=out, layers=2, gpus="none").scores["layer"].tolist() == [2]
    assert (sorted(fitted), snapshot(out)) == ([0, 1, 2, 3], before)
    fit_probes(planted, "label", out=out, alpha=3)
    assert open_results(out).scores.groupby("run").size().tolist() == [4, 4]
    assert len(open_results(out).predictions) == 8 * 60


def test_other_values_or_labels_under_the_same_names_are_a_new_run(planted, store, tmp_path):
    out, (values, labels) = tmp_path / "results", planted_classes(300, 6, 3, layers=4, seed=5)
    runs = [fit_probes(planted, "label", out=out).scores["run"][0]]
    twin = text_store(tmp_path / "twin" / store.name, values, label=planted.texts["label"], split=given_splits(300))
    runs.append(fit_probes(twin, "label", out=out).scores["run"][0])
    annotate(store, planted.texts.assign(label=labels), replace=True)
    runs.append(fit_probes(planted, "label", out=out).scores["run"][0])
    assert len(set(runs)) == 3


def test_results_that_finished_before_a_crash_are_kept(planted, tmp_path, fitted, monkeypatch):
    out, add = tmp_path / "results", ResultsFolder.add

    def add_then_die(self, **tables):
        add(self, **tables)
        if "scores" in tables:
            raise KeyboardInterrupt

    with monkeypatch.context() as dying, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        dying.setattr(ResultsFolder, "add", add_then_die)
        dying.setattr(ResultsFolder, "merge", lambda self: None)
        fit_probes(planted, "label", out=out)
    (kept,) = open_results(out).scores["layer"]
    resumed = fit_probes(planted, "label", out=out)
    assert fitted.count(kept) == 1
    clean = fit_probes(planted, "label")
    pd.testing.assert_frame_equal(resumed.scores, clean.scores)
    pd.testing.assert_frame_equal(
        *(results.predictions.sort_values(["layer", "example"], ignore_index=True) for results in (resumed, clean))
    )


def test_a_folder_with_someone_elses_scores_is_refused(planted, write):
    scores = write("scores.csv", "mine")
    with pytest.raises(ActstoreError, match="not actstore's results"):
        fit_probes(planted, "label", out=scores.parent)
    assert scores.read_text() == "mine"


@given(st.lists(st.text("'=+-@\t1.a\n", max_size=5), min_size=1))
def test_cells_are_never_formulas_and_read_back_as_they_were(cells):
    saved = as_text(pd.Series(cells, dtype="str"))
    assert from_text(saved).tolist() == cells
    assert not any(cell.startswith(("=", "@")) and len(cell) > 1 for cell in saved)
