"""Erasers, and edits along what a results folder holds."""

import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier

from actstore import ActstoreError
from actstore.causal import Add, Erase, Remove, intervene
from actstore.causal.saved import intervene_with_saved
from actstore.cli import main
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.models.weights import loading
from actstore.probes import fit_eraser, fit_probes, load_probe, open_results
from actstore.registry import analyse
from actstore.workflows import run_study
from tests.support.data import given_splits, planted_classes, text_store
from tests.support.models import save_tiny


def dense_leace(rows, labels):
    """The paper's formula: x - W+ P W (x - mean), where P projects on the columns of W times the cross-covariance."""
    centred, one_hot = rows - rows.mean(0), pd.get_dummies(labels).to_numpy(float)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    roots = np.where(variances > 1e-10 * variances.max(), np.abs(variances) ** 0.5, np.inf)
    whitening = axes / roots @ axes.T
    whitened = whitening @ centred.T @ (one_hot - one_hot.mean(0))
    return np.linalg.pinv(whitening) @ whitened @ np.linalg.pinv(whitened, 1e-8) @ whitening


@pytest.mark.parametrize(("count", "width", "classes"), [(5000, 24, 2), (3000, 24, 5), (30, 40, 3)])
def test_an_eraser_is_the_dense_solution_and_leaves_the_classes_one_mean(count, width, classes, store):
    values, labels = planted_classes(count, width, classes, offset=20)
    values *= np.geomspace(0.1, 30, width, dtype=np.float32)
    opened, train = text_store(store, values, label=labels, split=given_splits(count)), given_splits(count) == "train"
    eraser, rows = fit_eraser(opened, "label", layer=0), values[0].astype(np.float64)
    expected = rows - (rows - rows[train].mean(0)) @ dense_leace(rows[train], labels[train]).T
    np.testing.assert_allclose(eraser(rows), expected, atol=1e-4)
    before, after = (pd.DataFrame(x[train]).groupby(labels[train]).mean() for x in (rows, eraser(values[0])))
    assert np.linalg.norm(after - after.mean()) < 1e-4 * np.linalg.norm(before - before.mean())


@pytest.mark.slow
def test_an_erasers_memory_does_not_grow_with_rows(tmp_path):
    peaks = []
    for count in (12_000, 48_000):
        values, labels = planted_classes(count, 512, 2)
        opened = text_store(tmp_path / f"{count}.zarr", values, label=labels)
        tracemalloc.start()
        fit_eraser(opened, "label", layer=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.2 * values.nbytes


def test_erasure_defeats_ridge_but_not_a_perceptron_that_can_use_the_spread(store, notices):
    random = np.random.default_rng(0)
    labels = (random.random(3000) < 0.4).astype(int)
    values = random.normal(size=(1, 3000, 8)) * (1 + 3 * labels[:, None]) + 6 * labels[:, None]
    (row,) = analyse("erase", text_store(store, values, label=labels), None, task="label").table("erasure").itertuples()
    assert min(row.accuracy_before, row.mlp_accuracy_after) > 0.9
    assert (row.rank, row.accuracy_after) == (1, pytest.approx(row.majority_accuracy, abs=0.01))
    assert "An MLP still recovers" in notices.text


@pytest.fixture(scope="module")
def probed(headed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    store = extract_activations(
        headed("gpt2"), SAMPLE, folder / "s.zarr", components="resid,attn", layers="1-2", bos=True, dtype="float32"
    )
    fit_probes(store, "Number", "ridge,logistic,mean-diff", out=folder / "results", alpha=1, control="none")
    analyse("erase", store, folder / "results", task="Number", max_steps=5)
    return store, folder / "results"


@pytest.mark.parametrize("name", ["ridge", "logistic", "mean-diff"])
def test_a_probe_is_added_as_far_as_its_class_means_are_apart(name, probed):
    store, results = probed
    probe, words = load_probe(results, 2, probe=name), store.select(layers=2, where="Number != ''").squeeze()
    examples = open_results(results).examples.query("split == 'train'").drop_duplicates("example")
    rows = pd.DataFrame(words.values, [words["text"].values, words["start"].values]).loc[
        zip(examples["text"], examples["start"], strict=True)
    ]
    means = rows.groupby(examples["label"].to_numpy()).mean()
    distance = (means.loc["Sing"] - means.loc["Plur"]) @ probe.direction
    assert (np.linalg.norm(probe.direction), distance > 0) == (pytest.approx(1), True)
    np.testing.assert_allclose(Add(probe).arrays["vector"], distance * probe.direction, atol=1e-4)


@pytest.mark.parametrize("kind", ["add", "remove", "erase"])
def test_the_command_gives_each_layer_its_own_edit(kind, probed, headed, prompts, tmp_path, capsys):
    store, results = probed[0], shutil.copytree(probed[1], tmp_path / "results")
    prompts.to_csv(tmp_path / "p.csv", index=False)
    flags = ["--edit", kind, "--strengths=2", "--controls", "2", *(["--probe", "ridge"] if kind != "erase" else [])]
    with pytest.raises(SystemExit, match="0"):
        main(["intervene", str(results), "--data", str(tmp_path / "p.csv"), *flags])
    assert "beats them" in capsys.readouterr().out
    assert "Effect by layer" in (results / "report.html").read_text()
    make = {
        "add": lambda layer: Add(load_probe(results, layer, probe="ridge").class_step, layer, 2),
        "remove": lambda layer: Remove(load_probe(results, layer, probe="ridge").direction, layer),
        "erase": lambda layer: Erase(fit_eraser(store, "Number", layer)),
    }[kind]
    expected = intervene(headed("gpt2"), prompts, [make(1), make(2)], controls=2, bos=True).table("interventions")
    found = open_results(results).table("interventions").sort_values(["layer", "control"])
    np.testing.assert_allclose(
        found[["logit_diff", "kl"]], expected.sort_values(["layer", "control"])[["logit_diff", "kl"]], atol=1e-4
    )


def test_a_probe_of_some_heads_edits_those_heads(probed, headed, prompts, tmp_path):
    fit_probes(probed[0], "Number", component="attn", heads="3,1", layers=2, out=tmp_path, control="none")
    probe, whole = load_probe(tmp_path), np.zeros((4, 8))
    whole[[int(head) for head in probe.description["head"].split(",")]] = probe.class_step.reshape(2, 8)
    edits = [Add(probe, strength=9), Add(whole.ravel(), 2, 9, component="attn", name="whole")]
    _, one, other = intervene(headed("gpt2"), prompts, edits, controls=0).table("interventions")["kl"]
    assert 0 < one == pytest.approx(other)


def test_a_probe_of_other_weights_is_refused(probed, headed, prompts, tmp_path, monkeypatch):
    edit = Add(load_probe(probed[1], 1, probe="ridge"))
    with pytest.raises(ActstoreError, match="is a different model"):
        intervene(save_tiny(tmp_path / "other", "gpt2", 1), prompts, [edit])
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(ActstoreError, match="another tokenizer"):
        intervene(headed("bert"), prompts, [edit])


STUDY = """
models = ["{model}"]
[extract]
layers = "1"
bos = true
[corpora.sample]
data = "{sample}"
limit = 80
[[probe]]
tasks = "Number"
[[erase]]
task = "Number"
max_steps = 5
[[intervene]]
edit = "add"
data = "pairs.csv"
controls = 2
[[intervene]]
edit = "erase"
data = "pairs.csv"
controls = 0
[[patch]]
data = "pairs.csv"
layers = "1-2"
"""


@pytest.mark.slow
def test_a_study_asks_for_all_of_it(headed, write, tmp_path):
    file, header = (
        write("study.toml", STUDY.format(model=headed("gpt2"), sample=SAMPLE)),
        "text,corrupted,answer,distractor\n",
    )
    write("pairs.csv", header + 'the and of,the a of," the"," a"\n')
    outcome = run_study(file, tmp_path)
    assert (outcome.failures, outcome.steps_run) == ([], 5)
    page = outcome.report.read_text()
    assert all(
        title in page
        for title in ("after erasure", "Effect by layer", "Effect by strength", "Patching resid", "and / a")
    )
    assert run_study(file, tmp_path).steps_run == 0


def test_each_probe_has_its_own_run_and_its_rows_name_it(probed, headed, prompts, tmp_path):
    def along(name, layer):
        probe = load_probe(probed[1], layer, probe=name)
        (run,) = intervene(headed("gpt2"), prompts[:2], [Add(probe)], controls=0, bos=True, out=tmp_path).runs
        return run

    fit_probes(probed[0], "Number", layers="1-2", alpha=1e4, control="none", out=tmp_path / "other")
    first, further = along("ridge", 1), along("ridge", 2)
    for layer in (2, 1):
        edit = Add(load_probe(tmp_path / "other", layer))
        intervene(headed("gpt2"), prompts[:2], [edit], controls=0, bos=True, out=tmp_path)
    rows = open_results(tmp_path).table("interventions").query("edit != 'none'")
    assert (first, rows["superseded"].any(), rows["edit_id"].nunique()) == (further, False, 4)
    assert rows["source"].tolist() == ["ridge probe of Number, seed 0"] * 4
    sources = [load_probe(folder, probe="ridge").description["run"] for folder in (probed[1], tmp_path / "other")]
    assert rows.groupby("run", sort=False)["source_run"].agg(list).tolist() == [[run, run] for run in sources]


def test_probes_without_a_direction_are_passed_over_or_refused(probed, prompts, tmp_path):
    def add(**chosen):
        return intervene_with_saved(tmp_path, prompts[:2], edit="add", strengths=1, controls=0, **chosen)

    settings = {"layers": 1, "control": "none", "where": "text < 40", "out": tmp_path}
    fit_probes(probed[0], "Number", ["forest", RidgeClassifier()], **settings)
    with pytest.raises(ActstoreError, match="Only a linear probe"):
        add()
    fit_probes(probed[0], "Number", "mean-diff", **settings)
    assert add().table("interventions")["source"].tolist() == ["", "mean-diff probe of Number, seed 0"]
    for name in ("forest", "RidgeClassifier"):
        with pytest.raises(ActstoreError, match=f"{name} has none"):
            add(probe=name)
