import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel

from actstore import ActstoreError
from actstore.extract import add_activations
from actstore.probes import fit_probes, open_results
from tests.support.data import given_splits, text_store


@pytest.fixture
def layered(store):
    """Layers 1 and 2 share their noise, and 1 is a little better. 3 is as good as 1, and 0 knows nothing."""
    random = np.random.default_rng(0)
    labels, noise = random.integers(2, size=4000), random.normal(size=(4000, 4))
    values = np.stack([noise, noise, noise, noise + 0.05 * random.normal(size=noise.shape)])
    values[..., 0] += np.outer([0, 1.6, 1.42, 1.6], labels)
    columns = {"label": np.array(["no", "yes"])[labels], "size": labels + noise[:, 1], "split": given_splits(4000)}
    sets = np.where(labels, '["a", "b"]', '["b"]')
    return text_store(store, values, **columns, half=np.arange(4000) // 10 % 2, tags=sets)


def test_a_difference_is_the_paired_t_test_of_what_each_layer_gets_right(layered):
    results = fit_probes(layered, "label", alpha=1.0)
    right = results.predictions.merge(results.examples[["example", "label"]]).eval("right = predicted == label")
    expected = ttest_rel(*(right[right["layer"] == layer]["right"].astype(float) for layer in (1, 2)))
    found, scores = results.difference({"layer": 1}, {"layer": 2}, task="label"), results.scores.set_index("layer")
    assert list(found.index) == ["difference", "low", "high", "p"]
    assert found["difference"] == pytest.approx(scores["accuracy"][1] - scores["accuracy"][2])
    np.testing.assert_allclose(found[["low", "high"]], expected.confidence_interval(), atol=5e-4)
    assert found["p"] == pytest.approx(expected.pvalue, abs=0.003)
    assert scores["accuracy"][2] > scores["accuracy_low"][1]  # so their own intervals would call them equal
    assert results.summary["tied_layers"].item() == "1,3"


@pytest.mark.parametrize(
    ("task", "settings", "metric"),
    [("size:regression", {}, "r2"), ("tags", {}, "macro_f1"), ("label", {"folds": 3}, "auroc")],
)
def test_saved_predictions_give_the_difference_of_the_scores(layered, task, settings, metric):
    results = fit_probes(layered, task, **settings)
    found = results.difference({"layer": 1}, {"layer": 0}, metric=metric)
    assert found["difference"] == pytest.approx(results.scores[metric][1] - results.scores[metric][0])


def test_runs_are_compared_on_the_examples_that_they_share(layered, tmp_path, notices):
    out = tmp_path / "results"
    whole, even, odd = (
        fit_probes(layered, "label", layers=1, where=where, out=out) for where in (None, "half == 0", "half == 1")
    )
    runs = [{"run": results.scores["run"].item()} for results in (whole, even, odd)]
    tested = whole.predictions.merge(whole.examples[["example", "label", "text"]]).query("text // 10 % 2 == 0")
    expected = (tested["predicted"] == tested["label"]).mean() - even.scores["accuracy"].item()
    assert open_results(out).difference(runs[0], runs[1])["difference"] == pytest.approx(expected)
    assert "400 test examples that they share, of 800" in notices.text
    with pytest.raises(ActstoreError, match="share no test example"):
        open_results(out).difference(runs[1], runs[2])
    with pytest.raises(ActstoreError, match="Choose one run"):
        open_results(out).difference({"layer": 1}, {"layer": 1})


def test_ties_are_those_of_the_layers_that_a_call_asked_for(layered, tmp_path):
    out = tmp_path / "results"
    ties = [
        fit_probes(layered, "label", layers=some, out=out).summary["tied_layers"].item()
        for some in ("0,2", "0-3", "0,2")
    ]
    assert ties == ["2", "1,3", "2"]
    assert pd.read_csv(out / "summary.csv")["tied_layers"].item() == "1,3"


def test_copies_of_a_text_are_no_further_evidence(tmp_path):
    random, found = np.random.default_rng(0), []
    labels = random.integers(2, size=400)
    values = random.normal(size=(2, 400, 4)) + labels[:, None]
    table = pd.DataFrame(
        {"text": np.arange(400).astype(str), "label": labels, "split": ["train"] * 300 + ["test"] * 100}
    )
    for copies in (1, 10):
        rows = np.append(np.arange(300), np.arange(300, 400).repeat(copies))
        store = add_activations(
            values[:, rows], tmp_path / f"{copies}.zarr", name="m", unit="text", data=table.iloc[rows]
        )
        results = fit_probes(store, "label", alpha=1.0)
        bounds = results.scores[["accuracy_low", "accuracy_high", "auroc_low", "auroc_high"]].iloc[0]
        found.append([*bounds, *results.difference({"layer": 0}, {"layer": 1})])
    np.testing.assert_allclose(*found)


def test_heads_are_compared_where_their_predictions_were_kept(tiny_store):
    settings = {"model": "gpt2", "component": "attn", "heads": "each", "layers": 1, "alpha": 1.0}
    kept = fit_probes(tiny_store, "Number", head_predictions=True, **settings)
    accuracy = kept.scores["accuracy"]
    assert kept.difference({"head": 0}, {"head": 1})["difference"] == pytest.approx(accuracy[0] - accuracy[1])
    with pytest.raises(ActstoreError, match="--head-predictions"):
        fit_probes(tiny_store, "Number", **settings).difference({"head": 0}, {"head": 1})
