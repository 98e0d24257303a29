import numpy as np
import pandas as pd
import pytest

from actstore.cli import main
from actstore.extract import add_activations, extract_activations
from actstore.probes import fit_probes
from actstore.results import open_results
from actstore.results.audit import audit_lines
from tests.support.data import given_splits

ROWS = 600


def clean(seed=0):
    """Texts of random words, and vectors that hold their labels."""
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=ROWS)
    texts = [" ".join(f"w{n}" for n in random.integers(200, size=random.integers(5, 12))) for _ in labels]
    table = pd.DataFrame({"text": texts, "label": np.array(["no", "yes"])[labels], "split": given_splits(ROWS)})
    values = random.normal(size=(2, ROWS, 8)) + 1.2 * labels[:, None]
    return table.assign(city=[f"{seed}-{split}-{n % 70}" for n, split in enumerate(table["split"])]), values


def stored(path, table, values):
    return add_activations(values.astype(np.float32), path, name="m", unit="text", data=table)


def findings(results):
    failed = results.audit.query("not passed")
    assert failed["remedy"].str.len().gt(0).all()
    return dict(zip(failed["check"], failed["finding"], strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_clean_data_gets_one_line(store, seed, notices):
    results = fit_probes(stored(store, *clean(seed)), "label", "ridge,logistic", baselines="ngrams,length")
    assert [line for line, _ in audit_lines(results.audit)] == [notices.messages[-1]]
    assert notices.messages[-1] == (
        "label: the best layer beats the majority class, its control task, length and n-grams; "
        "no leak, small class, small validation set, massive row or unconverged fit was found."
    )


@pytest.mark.parametrize("baselines", ["", "ngrams,length"])
def test_one_word_that_gives_the_label_away_is_named(store, baselines):
    table, values = clean()
    table["text"] = table["text"].mask(table["label"] == "yes", table["text"].str.replace(r"^w\d+", "Not", regex=True))
    found = findings(fit_probes(stored(store, table, values), "label", baselines=baselines))
    assert set(found) == ({"word", "ngrams"} if baselines else {"word"})
    assert "such as 'not' (1.000)" in found["word"]


@pytest.mark.parametrize("task", ["label", "size:regression"])
def test_length_that_gives_the_label_away(store, task):
    table, values = clean()
    table["text"] += np.where(table["label"] == "yes", " w1" * 8, "")
    table["text"] = [
        " ".join(np.random.default_rng(n).permutation(200)[: len(t.split())].astype(str))
        for n, t in enumerate(table["text"])
    ]
    table["size"] = (table["label"] == "yes") + np.linspace(0, 0.1, ROWS)
    assert set(findings(fit_probes(stored(store, table, values), task))) == {"length"}


def test_copies_across_splits(store):
    table, values = clean()
    table.loc[[8, 9, 18], "text"] = table["text"][[0, 1, 6]].to_numpy()
    found = findings(fit_probes(stored(store, table, values), "label"))
    assert found == {"leak": "3 identical texts are both trained on and in test: a leak into 2.5% of its examples."}


def test_a_group_that_another_store_shares(store, tmp_path):
    (table, values), (other, other_values) = clean(), clean(1)
    probed = stored(store, table, values)
    for name, city in (("apart", "elsewhere"), ("shared", table["city"][0])):
        other.loc[[8, 9], "city"] = city
        further = stored(tmp_path / f"{name}.zarr", other, other_values)
        found = findings(fit_probes(probed, "label", group_by="city", test=further, out=tmp_path / "results"))
        assert list(found) == (["leak"] if name == "shared" else [])
    assert found["leak"].startswith("1 identical groups of city")


@pytest.mark.parametrize(("row", "said"), [(0, "1 training rows and 0"), (9, "0 training rows and 1")])
def test_one_massive_row(store, row, said):
    table, values = clean()
    values[1, row] *= 500
    found = findings(fit_probes(stored(store, table, values), "label"))
    assert list(found) == ["massive rows"]
    assert f"At layers 1, up to {said} held-out" in found["massive rows"]


def test_a_small_class_and_a_fit_that_was_cut_short(store):
    table, values = clean()
    table.loc[[0, 1, 8], "label"] = "odd"
    found = findings(fit_probes(stored(store, table, values), "label", "mlp", epochs=3))
    assert set(found) == {"small classes", "convergence"}
    assert "('odd')" in found["small classes"]


@pytest.mark.parametrize(("n_dev", "layers", "is_found"), [(19, "0,1", True), (20, "0,1", False), (19, "1", False)])
def test_a_layer_that_was_chosen_on_few_examples(store, n_dev, layers, is_found):
    table, values = clean()
    table["split"] = ["dev"] * n_dev + ["test"] * 120 + ["train"] * (ROWS - 120 - n_dev)
    found = findings(fit_probes(stored(store, table, values), "label", layers=layers))
    said = "The best layer was chosen on only 19 validation examples, which is close to chance."
    assert found == ({"small validation": said} if is_found else {})


def test_a_lead_that_is_not_significant_is_not_called_a_tie(store):
    table, values = clean()
    told = table["label"] == "yes"
    told.iloc[np.flatnonzero(told & (table["split"] == "test"))[0]] = False  # the word's one mistake
    table["text"] = table["text"].mask(told, table["text"].str.replace(r"^w\d+", "Not", regex=True))
    found = findings(
        fit_probes(stored(store, table, values + 9 * (table["label"] == "yes").to_numpy()[:, None]), "label")
    )
    assert "(accuracy 1.000) is not significantly better than one word such as 'not' (0.992)" in found["word"]


def test_a_probe_at_chance_has_no_depths(store):
    table, _ = clean()
    results = fit_probes(stored(store, table, np.random.default_rng(3).normal(size=(6, ROWS, 8))), "label")
    assert list(findings(results)) == ["the majority class"]
    assert results.summary[["expected_layer", "center_of_gravity"]].isna().all(axis=None)


def test_layer_0_and_the_untrained_model_are_baselines(tiny, store, tmp_path, capsys):
    for settings in ({}, {"random_init": True}):
        extract_activations(tiny("gpt2"), None, store, **settings)
    with pytest.raises(SystemExit):
        main(["probe", str(store), "--tasks", "upos", "--out", str(tmp_path / "results")])
    for shown in (capsys.readouterr().out, (tmp_path / "results/report.html").read_text()):
        assert "no better than layer 0" in shown
        assert "no better than the untrained model" in shown
        assert "upos (gpt2@random)" not in shown


def test_checks_without_the_size_of_validation_open_beside_new_ones(store, tmp_path):
    probed, out = stored(store, *clean()), tmp_path / "results"
    fit_probes(probed, "label", out=out)
    pd.read_parquet(out / "checks.parquet").drop(columns="n_validation").to_parquet(out / "checks.parquet")
    fit_probes(probed, "label", "logistic", out=out)
    audit = open_results(out).audit
    assert audit["passed"].all()
    assert audit.query("check == 'small validation'")["probe"].tolist() == ["logistic"]


def test_a_finding_is_said_once_for_all_tasks_and_the_worst_comes_first(store):
    table, values = clean()
    table.loc[8, "text"] = table["text"][0]
    table = table.assign(again=table["label"], coin=np.random.default_rng(1).integers(2, size=ROWS))
    values[1, 0] *= 30
    results = fit_probes(stored(store, table, values), "label,again,coin", "ridge,mean-diff")
    lines, are_findings = zip(*audit_lines(results.audit), strict=True)
    assert are_findings == (True, True, True, False, False)
    assert lines[0].startswith("again, coin and label: 1 identical texts")
    assert lines[1].startswith("coin (mean-diff): Layer")
    assert "The same check fails for coin (ridge). Claim nothing" in lines[1]
    assert lines[2].startswith("again, coin and label: At layers 1")
    assert lines[3].startswith("again and label: the best layer beats the majority class and its control task; no")
    assert lines[4].startswith("coin: no small class")


def test_folds_that_each_have_one_label_give_no_auroc_and_the_audit_says_why(store):
    table, values = clean()
    table["speaker"] = table["label"] + (table.index % 3).astype(str)
    settings = {"folds": 6, "group_by": "speaker", "choose_by": "auroc"}
    found = findings(fit_probes(stored(store, table, values), "label", "mean-diff", **settings))
    assert "a single label, which gives no AUROC" in found["chance"]
