"""Only the same question, asked of a store that has since changed, supersedes a result."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier

from actstore import ActstoreError
from actstore.probes import fit_pca, fit_probes, load_probe, open_results
from actstore.probes.analyses import baselines
from actstore.query import copy_store
from actstore.store import annotate
from tests.support.data import planted_classes, text_store

VALUES, LABELS = planted_classes(60, 4, 2)


def joined(path, parts):
    """Stores that begin with the same part have the same name. A store of further parts is that store grown."""
    for part in parts:
        text_store(path.parent / part, VALUES + ord(part), "m", label=LABELS)
    return copy_store([path.parent / part for part in parts], path)


def marks(out, table="scores"):
    rows = pd.read_csv(out / f"{table}.csv")
    return rows["superseded"].tolist()


def as_the_second_release_wrote_it(out):
    for path in (out / "ledgers").iterdir():
        ledger = {name: json.loads(path.read_text())[name] for name in ("each_head", "inputs", "latest", "current")}
        ledger["slots"] = {
            run: {slot: names for slot, names in slots.items() if "length" not in slot}
            for run, slots in json.loads(path.read_text())["slots"].items()
        }
        path.write_text(json.dumps(ledger))
    runs = json.loads((out / "runs.json").read_text())
    for entry in runs.values():
        del entry["created"], entry["description"]
    (out / "runs.json").write_text(json.dumps(runs))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_store_supersedes_only_its_earlier_self(is_old, tmp_path, notices):
    out = tmp_path / "results"
    fit_pca(joined(tmp_path / "one", "ab"), out=out)
    if is_old:
        as_the_second_release_wrote_it(out)
    fit_pca(joined(tmp_path / "other", "ac"), out=out)
    assert marks(out, "dimensionality") == [False, False]
    fit_pca(tmp_path / "one", out=out)
    assert "1 of 1 results are already" in notices.text
    fit_pca(joined(tmp_path / "grown", "acd"), out=out)
    assert marks(out, "dimensionality") == [False, True, False]


def test_two_test_stores_that_begin_alike_are_two_questions(store, tmp_path):
    probed = text_store(store, VALUES, "m", label=LABELS)
    for last in "bc":
        fit_probes(probed, "label", test=joined(tmp_path / f"with_{last}", f"a{last}"), out=tmp_path / "results")
    assert marks(tmp_path / "results") == [False] * 4


def test_two_estimators_that_are_spelt_alike_are_two_questions(store, tmp_path):
    class Unspelt(RidgeClassifier):
        def __repr__(self):
            return "Unspelt"

    for alpha in (1, 1e4):
        fit_probes(text_store(store, VALUES, label=LABELS), "label", Unspelt(alpha), out=tmp_path / "results")
    assert marks(tmp_path / "results") == [False, False]


def test_baselines_are_superseded_with_their_labels_and_never_computed_twice(store, tmp_path, monkeypatch):
    planted, out = text_store(store, VALUES, label=LABELS), tmp_path / "results"
    texts, first = planted.texts, fit_probes(planted, "label", baselines="length", out=out).table("baselines")
    as_the_second_release_wrote_it(out)
    monkeypatch.setitem(baselines._BASELINES, "length", lambda *_: pytest.fail("it was computed again"))
    annotate(store, texts.assign(label=np.roll(LABELS, 1)), replace=True)
    fit_probes(planted, "label", out=out)
    assert (marks(out), marks(out, "baselines")) == ([True, False], [True])
    annotate(store, texts, replace=True)
    pd.testing.assert_frame_equal(fit_probes(planted, "label", baselines="length", out=out).table("baselines"), first)


@pytest.mark.parametrize("name", ["predictions", "examples"])
def test_a_deleted_table_is_made_again_for_every_result(name, store, tmp_path):
    planted, out = text_store(store, VALUES, label=LABELS, other=LABELS), tmp_path / "results"
    before = fit_probes(planted, "label,other", out=out).table(name)
    shutil.move(out / f"{name}.parquet", tmp_path / "moved")
    for task in ("label", "other"):
        fit_probes(planted, task, out=out)
    pd.testing.assert_frame_equal(open_results(out).table(name), before)
    assert marks(out) == [False, False]


def test_runs_are_offered_with_a_date_and_a_few_words(store, tmp_path):
    planted, out = text_store(store, VALUES, label=LABELS), tmp_path / "results"
    fit_probes(planted, "label", alpha=1, out=out)
    as_the_second_release_wrote_it(out)
    (run,) = fit_probes(planted, "label", alpha=7, out=out).runs
    results = open_results(out)
    for choose in (lambda: load_probe(out), results.errors, lambda: results.difference({"layer": 0}, {"layer": 0})):
        with pytest.raises(ActstoreError) as refusal:
            choose()
        _, old, new = str(refusal.value).splitlines()
        assert re.fullmatch(r"  r\w+ \(undated\): probe on .* \(60 texts\); alpha 1.0.*", old)
        assert re.fullmatch(rf"  {run} \(20[-0-9]{{8}} [0-9:]{{8}}\): probe on .* \(60 texts\); alpha 7.0.*", new)
