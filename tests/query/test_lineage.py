"""A text keeps its split in a copy that leaves others out."""

import numpy as np
import pandas as pd
import pytest

from actstore import ActstoreError, open_store
from actstore.extract import add_activations, extract_activations
from actstore.probes import ProbeSettings, fit_probes, open_results, regress
from actstore.probes.data.design import Design, TaskData
from actstore.probes.data.stores import Stores
from actstore.query import copy_store
from actstore.query.store import source_of
from actstore.store import annotate, verify_store
from tests.support.data import text_store
from tests.support.servers import actstore_serving

QUESTIONS = [
    ("label", {}),
    ("label", {"folds": 4}),
    ("label", {"group_by": "speaker"}),
    ("kind", {"group_by": "speaker", "folds": 3}),
    ("size:regression", {}),
    ("tags", {}),
]


def table(first, stop):
    """Some texts recur, some have no label, and some no speaker."""
    numbers = np.arange(first, stop)
    random = np.random.default_rng(first)
    same_as = np.where(numbers % 17 == 16, numbers - 9, numbers)
    columns = {
        "text": [f"secret {n}" for n in same_as],
        "n": numbers,
        "label": np.where(same_as % 13 == 5, "", np.array(["yes", "no", "maybe"])[same_as * same_as % 7 % 3]),
        "speaker": np.where(numbers % 11 == 0, "", [f"s{n * 7 % 40}" for n in numbers]),
        "kind": np.array(["a", "b"])[numbers * 7 % 40 % 2],
        "size": np.sin(same_as),
        "tags": random.choice(['["a"]', '["a", "b"]', '["c"]'], len(numbers)),
    }
    return pd.DataFrame(columns)


def stored(path, first, stop):
    values = np.random.default_rng(first).normal(size=(stop - first, 3)).astype(np.float32)
    return add_activations(values, path, name="m", data=table(first, stop), unit="text")


def splits(store, task="label", seed=0, by="n", **settings):
    """Map each example's text to its split."""
    source = source_of(store)
    options = ProbeSettings(**settings)
    stores = Stores.of(source, options)
    data = TaskData.of(stores, task, source.plan(source.labels()[0]), options)
    names = store.texts[by].to_numpy()[data.samples[0].texts]
    return dict(zip(names, Design.of(data, stores, options, seed).split, strict=True))


def assert_kept(copy, original, questions=QUESTIONS, **more):
    for seed, (task, settings) in enumerate(questions):
        kept = splits(copy, task, seed, **settings, **more)
        assert kept.items() <= splits(original, task, seed, **settings, **more).items(), (task, settings)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("whole") / "whole.zarr", 0, 200)


def test_a_store_that_was_made_at_once_draws_what_the_releases_drew(whole):
    tested = [n for n, split in splits(whole).items() if split == "test"]
    assert tested[:12] == [0, 8, 20, 23, 28, 29, 34, 37, 52, 54, 62, 64]  # from running the second release


def test_a_copy_and_its_copy_keep_every_draw_and_no_string(whole, tmp_path, notices):
    copy = copy_store(whole, tmp_path / "copy.zarr", where="n != 7 and n != 0 and speaker != 's21'")
    assert_kept(copy, whole)
    assert_kept(copy_store(copy, tmp_path / "smaller.zarr", where="n > 30 and label != 'maybe'"), whole)
    assert_kept(copy_store(copy, tmp_path / "same.zarr"), whole, QUESTIONS[:1])
    (path,) = (tmp_path / "copy.zarr/corpus").glob("lineage-*")
    assert set(pd.read_parquet(path).dtypes) == {np.dtype(np.int32)}
    assert "its own" not in notices.text

    path.write_bytes(b"damaged")
    assert not verify_store(tmp_path / "copy.zarr").ok
    with pytest.raises(ActstoreError, match="lineage"):
        splits(open_store(tmp_path / "copy.zarr"))


@pytest.mark.slow
def test_a_served_copy_and_a_copy_from_a_server(whole, tmp_path):
    copy_store(whole, tmp_path / "copy.zarr", where="n > 7")
    with actstore_serving(tmp_path / "copy.zarr") as url:
        assert_kept(open_store(url), whole)
        assert_kept(copy_store(url, tmp_path / "smaller.zarr", where="n > 20"), whole)


def test_through_joins_and_new_labels(whole, tmp_path):
    later = stored(tmp_path / "later.zarr", 200, 300)
    joined = copy_store([whole, later], tmp_path / "joined.zarr")
    assert_kept(copy_store(joined, tmp_path / "part.zarr", where="n > 100 and n != 250"), joined)
    assert_kept(copy_store(joined, tmp_path / "last.zarr", where="n >= 200"), joined, QUESTIONS[:2])

    copy = copy_store(whole, tmp_path / "copy.zarr", where="n > 20")
    assert splits(copy).items() <= splits(copy_store([copy, later], tmp_path / "grown.zarr")).items()
    distinct = copy.texts[["text"]].drop_duplicates()
    annotate(tmp_path / "copy.zarr", distinct.assign(mood=np.resize(["x", "y"], len(distinct))))
    assert_kept(copy, whole, QUESTIONS[:1])
    assert_kept(copy_store(copy, tmp_path / "smaller.zarr", where="n > 40"), copy, [("mood", {})])


def test_through_an_append_to_the_copy(tiny, tmp_path):
    original = extract_activations(tiny("gpt2"), table(0, 60), tmp_path / "original.zarr", layers=0)
    copy = copy_store(original, tmp_path / "copy.zarr", where="n != 3")
    for store in ("original.zarr", "copy.zarr"):
        extract_activations(tiny("gpt2"), table(60, 90), tmp_path / store, append=True)
    assert_kept(copy, original, QUESTIONS[:3])
    assert_kept(copy_store(copy, tmp_path / "smaller.zarr", where="n != 70"), original, QUESTIONS[:3])


def test_tasks_about_words(tiny_store, tmp_path):
    original = open_store(tiny_store)
    copy = copy_store(original, tmp_path / "copy.zarr", model="gpt2", layers=1, where="text > 2")
    assert_kept(copy, original, [("upos", {}), ("Number", {"folds": 3})], by="text")


def test_a_copy_too_small_for_the_folds_of_its_original_draws_its_own(whole, tmp_path, notices):
    copy = copy_store(whole, tmp_path / "copy.zarr", limit=12)
    assert len(set(splits(copy, "kind", folds=12).values())) == 12
    assert "would leave one empty" in notices.text


def test_results_of_a_copy_are_compared_with_the_originals(whole, tmp_path, notices):
    copy = copy_store(whole, tmp_path / "copy.zarr", where="n >= 40")
    out = tmp_path / "results"
    before, after = (fit_probes(store, "kind", "mean-diff", out=out) for store in (whole, copy))
    tested = before.predictions.merge(before.examples).query("text >= 40")
    found = open_results(out).difference(*({"run": results.scores["run"].item()} for results in (after, before)))
    expected = after.scores["accuracy"].item() - (tested["predicted"] == tested["label"]).mean()
    assert found["difference"] == pytest.approx(expected)
    assert f"on the {len(tested)} test examples that they share" in notices.text


def test_a_regression_keeps_its_splits_too(whole, tmp_path):
    copy = copy_store(whole, tmp_path / "copy.zarr", where="n >= 40")
    before, after = (regress(store, onto="size").examples["split"].tolist() for store in (whole, copy))
    assert after == before[40:]


@pytest.mark.parametrize("column", ["speaker:class", "time", "vector"])
def test_many_numbered_classes_and_targets_with_gaps_keep_their_splits(column, store, tmp_path):
    random = np.random.default_rng(0)
    number = np.arange(200)
    has_target = random.random(200) < 0.8
    times = np.where(has_target, random.random(200), np.nan)
    vectors = [str(random.random(2).tolist()) if has else "" for has in has_target]
    values = random.normal(size=(1, 200, 4))
    original = text_store(store, values, number=number, speaker=number % 25, time=times, vector=vectors)
    copy = copy_store(original, tmp_path / "copy", where="number >= 5")

    def splits_in(opened):
        results = fit_probes(opened, column) if ":" in column else regress(opened, column)
        table = results.table("splits").merge(results.examples[["example", "text"]])
        return dict(zip(opened.texts["number"][table["text"]], table["split"], strict=True))

    assert splits_in(copy).items() < splits_in(original).items()
