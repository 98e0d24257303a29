"""What is skipped as done is what would have been computed. Each case changes one thing under the same names."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from actstore.extract import extract_activations
from actstore.probes import compare, fit_pca, fit_probes, load_probe, open_results
from actstore.report import write_report
from actstore.store import annotate, remove_model
from tests.support.data import given_splits, planted_classes, snapshot, text_store

VALUES, LABELS = planted_classes(300, 6, 2, layers=2, noise=0.2)
NOISE = np.random.default_rng(1).normal(size=VALUES.shape)


@pytest.fixture
def planted(store):
    return text_store(store, VALUES, label=LABELS, other=LABELS, split=given_splits(300))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results"


def relabel(planted, store):
    annotate(store, planted.texts.assign(label=np.random.default_rng(0).permutation(LABELS)), replace=True)


def test_rows_of_earlier_labels_are_kept_and_marked_and_the_report_leaves_them_out(planted, store, out):
    first = fit_probes(planted, "label,other", out=out).scores
    relabel(planted, store)
    second = fit_probes(planted, "label,other", out=out).scores
    assert (second["accuracy"] > 0.9).tolist() == [False, False, True, True]
    everything = pd.read_csv(out / "scores.csv")
    assert everything.groupby("superseded")["run"].unique().map(list).to_dict() == {
        True: [first["run"][0]],
        False: [second["run"][0]],
    }
    page = write_report(out).read_text()
    assert (first["run"][0] in page, second["run"][0] in page, "superseded" in page) == (False, True, True)
    assert load_probe(out, task="label").description["run"] == second["run"][0]
    assert load_probe(out, task="label", run=first["run"][0]).description["run"] == first["run"][0]


def test_going_back_to_earlier_labels_computes_nothing(planted, store, out, notices):
    texts, first = planted.texts, fit_probes(planted, "label", out=out).scores
    relabel(planted, store)
    fit_probes(planted, "label", out=out)
    annotate(store, texts, replace=True)
    pd.testing.assert_frame_equal(fit_probes(planted, "label", out=out).scores, first)
    assert "2 of 2 results are already" in notices.text


@pytest.mark.parametrize("role", ["test", "calibrate"])
def test_another_store_with_other_values_is_read_anew(role, planted, out, tmp_path):
    scores = []
    for values in (VALUES, VALUES + 5 * NOISE):
        other = text_store(tmp_path / "other.zarr", values, label=LABELS)
        scores.append(fit_probes(planted, "label", out=out, fpr=0.1, **{role: other}).scores.drop(columns="run"))
        expected = fit_probes(planted, "label", fpr=0.1, **{role: other}).scores.drop(columns="run")
        remove_model(tmp_path / "other.zarr", "planted")
    pd.testing.assert_frame_equal(scores[1], expected)
    assert not scores[1].equals(scores[0])


def test_cka_of_a_task_or_a_head_is_its_own(tiny_store, out):
    settings = {"model": "gpt2", "component": "attn", "layers": "1-2"}
    for more in ({}, {"task": "inflection"}, {"heads": 1}, {"heads": 2}):
        used, fresh = (compare(tiny_store, out=folder, **settings, **more).similarity for folder in (out, None))
        pd.testing.assert_frame_equal(used, fresh)
    assert open_results(out).similarity.query("layer < other_layer")["cka"].nunique() == 4


def test_a_column_that_only_a_filter_on_tokens_names_is_watched(tiny, sample, store, out):
    table = pd.DataFrame({"text": sample.texts["text"].drop_duplicates()[:50], "kept": ["yes", "no"] * 25})
    extract_activations(tiny("gpt2"), table.assign(label=["a", "a", "b", "b", "b"] * 10), store, layers=2)
    settings = {"task": "label", "pool": "mean", "where": "position < 2 or kept == 'yes'"}
    before = fit_pca(store, out=out, **settings).table("variance")["cumulative"]
    annotate(store, table.assign(kept=["no", "yes"] * 25), replace=True)
    after = fit_pca(store, out=out, **settings).table("variance")["cumulative"]
    assert after.equals(fit_pca(store, **settings).table("variance")["cumulative"])
    assert not after.equals(before)


def test_more_results_leave_earlier_predictions_as_they_are(planted, out):
    fit_probes(planted, "label", out=out)
    before = snapshot(out / "predictions.parquet")
    fit_probes(planted, "other", out=out, alpha=2)
    after = snapshot(out / "predictions.parquet")
    assert before.items() < after.items()
    assert len(pd.read_parquet(out / "predictions.parquet")) == 4 * 60


@pytest.mark.slow
def test_commands_share_a_new_folder(planted, store, out):
    commands = [["probe", "--tasks", "label"], ["probe", "--tasks", "other,label"], ["pca"]]
    running = [subprocess.Popen([sys.executable, "-m", "actstore", *words, store, "--out", out]) for words in commands]
    assert [command.wait() for command in running] == [0, 0, 0]
    results = open_results(out)
    assert (len(results.scores), len(results.predictions), len(results.dimensionality)) == (4, 4 * 60, 2)
    page = (out / "report.html").read_text()
    assert all(title in page for title in ("label: ridge", "other: ridge", "Intrinsic dimensionality"))
