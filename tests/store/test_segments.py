"""What reading a store of several segments loads, keeps and says."""

import gc
import hashlib
import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from actstore import ActstoreError, UnfinishedStoreError, open_store
from actstore.corpus import segments
from actstore.extract import add_activations, extract_activations
from actstore.probes import fit_probes, open_results
from actstore.probes.data import design
from actstore.query import copy_store
from actstore.query.store import source_of
from actstore.store import annotate, remove_model, verify_store
from actstore.store.corpus.root import read_manifest
from actstore.store.io.files import Files
from actstore.workflows import score
from tests.support.data import assert_same_selection, snapshot, text_store
from tests.support.models import byte_level_tokenizer, tiny_model
from tests.support.releases import as_the_second_release_wrote_it


def table(first, stop, **columns):
    numbers = np.arange(first, stop)
    return pd.DataFrame({"text": [f"text {n}" for n in numbers], "label": np.array(["a", "b"])[numbers % 2], **columns})


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.fixture(scope="module")
def append():
    model = tiny_model("gpt2")
    tokenizer = byte_level_tokenizer()
    return lambda data, path: extract_activations(model, data, path, tokenizer=tokenizer, layers=[1], append=True)


@pytest.fixture(scope="module")
def thrice_appended(append, tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "grown.zarr"
    for first in (0, 20, 40):
        append(table(first, first + 20), path)
    return path


@pytest.fixture
def grown(thrice_appended, store):
    return shutil.copytree(thrice_appended, store)


@pytest.fixture
def tables_read(monkeypatch):
    """The paths of the segments' own tables that are read."""
    paths = []
    read_checked = Files.read_checked
    monkeypatch.setattr(Files, "read_checked", lambda *given: (paths.append(given[1]), read_checked(*given))[1])
    return paths


def test_small_segments_are_read_from_merged_files(grown, tables_read):
    open_store(grown).select(where="label == 'a'").load()
    open_store(grown).top(np.ones(32))
    fit_probes(grown, "label")
    assert tables_read == []
    assert len(list(grown.glob("corpus/merged/*"))) == 6  # those from before the last append are gone
    remove_model(grown, "gpt2")
    assert len(list(grown.glob("corpus/merged/*"))) == 3


def test_a_damaged_or_misplaced_merged_file_is_not_believed(grown):
    expected = open_store(grown).select().load()
    first, second, *others = sorted(grown.glob("corpus/merged/*"))
    shutil.copyfile(second, first)
    for path in others:
        path.write_bytes(path.read_bytes()[:-20])
    assert_same_selection(open_store(grown).select(), expected)
    assert len(verify_store(grown, repair=True).problems) == 5
    assert verify_store(grown).ok


def test_a_store_of_the_last_release_is_merged_by_repeating_a_command_which_changes_nothing_else(grown, append):
    annotate(grown, table(0, 3, mood="x"))
    as_the_second_release_wrote_it(grown)
    before = snapshot(grown)
    append(table(0, 20), grown)
    after = snapshot(grown)
    assert {path: after[path] for path in before} == before
    assert {path.rpartition("/")[0] for path in after.keys() - before.keys()} == {"corpus/merged"}


def test_a_lost_table_of_the_last_release_is_written_again_without_losing_annotations(grown, append):
    annotate(grown, table(0, 3, mood="x"))
    as_the_second_release_wrote_it(grown)
    (grown / read_manifest(Files(grown)).segments[0].tables["texts"]["path"]).unlink()
    assert append(table(0, 20), grown).texts["mood"][:4].tolist() == ["x", "x", "x", ""]
    assert verify_store(grown).ok


def test_tables_are_named_by_a_hash_of_their_bytes(grown):
    for path in grown.glob("corpus/*.parquet"):
        assert hashlib.sha256(path.read_bytes()).hexdigest()[:24] in path.name


def test_a_held_store_keeps_no_table_from_before_an_append(grown, append):
    opened = open_store(grown)
    fit_probes(opened, "label")
    source = source_of(opened)
    tokens = weakref.ref(source.read_segments(source.plan("gpt2").table(source.manifest(), "tokens"), range(3), None))
    gc.collect()
    assert tokens() is not None
    append(table(60, 62), grown)
    fit_probes(opened, "label")
    gc.collect()
    assert tokens() is None


def test_a_column_of_text_is_text_in_a_segment_where_it_looks_like_numbers(store, small_segments):
    codes = [*(f"A{n}" for n in range(60)), *map(str, range(60))]
    opened = text_store(store, noise(120, 2), code=codes)
    assert opened.select(where="code >= 'A'")["code"].values.tolist() == codes[:60]
    with pytest.raises(ActstoreError, match="holds text"):
        opened.select(where="text > 100 and code < 50")


def test_a_probe_reads_only_the_segments_that_its_filter_keeps(store, small_segments, tables_read, monkeypatch):
    monkeypatch.setattr(design, "_WORDS_FOR_RULES", 50)
    text_store(store, noise(200, 2), label=["a", "b"] * 100)
    first, *later = read_manifest(Files(store)).segments
    tables_read.clear()
    assert len(fit_probes(store, "label", where="text < 30").examples) == 30
    assert later
    assert set(tables_read) <= {
        *(entry["path"] for entry in first.tables.values()),
        *(f"models/planted/{name}.parquet" for name in ("tokens", "words", "rows")),
    }


@pytest.mark.parametrize("settings", [{}, {"group_by": "pair"}])
def test_a_filter_draws_the_same_splits_and_controls_in_one_segment_as_in_many(settings, sample, tmp_path, monkeypatch):
    corpus = sample.texts_between(0, 60)
    corpus.texts["pair"] = pd.Categorical([f"p{n % 17}" for n in range(60)])
    corpus.texts.loc[[50, 55], "text"] = corpus.texts["text"][[3, 1]].tolist()  # their first copies are not kept
    corpus.texts["split"] = pd.Categorical([""] * 60)
    results = []
    for characters in (10**6, 500):
        monkeypatch.setattr(segments, "SEGMENT_CHARACTERS", characters)
        opened = add_activations(noise(len(corpus.words), 4), tmp_path / str(characters), name="m", data=corpus)
        results.append(fit_probes(opened, "upos", where="text > 24", alpha=1, **settings))
    one, many = results
    assert one.examples["text"].min() == 25
    for name in ("examples", "scores"):
        left_out = ["run", "corpus_identity", "seconds"]
        pd.testing.assert_frame_equal(*(r.table(name).drop(columns=left_out, errors="ignore") for r in (many, one)))


def test_a_run_keeps_the_texts_of_each_of_its_tasks(store, tmp_path):
    early = ["a", "b"] * 20 + [""] * 40
    text_store(store, noise(80, 2), early=early, late=early[::-1])
    for task in ("early", "late"):
        fit_probes(store, task, out=tmp_path / "results")
    assert open_results(tmp_path / "results").table("texts")["string"].tolist() == [f"store {n}" for n in range(80)]


def test_results_from_before_and_after_an_append_are_compared_on_the_texts_of_both(grown, append, tmp_path, notices):
    before = fit_probes(grown, "label", out=tmp_path / "results").scores.iloc[0]
    after = fit_probes(append(table(60, 80), grown), "label", out=tmp_path / "results").scores.iloc[0]
    results = open_results(tmp_path / "results")
    shared = results.table("predictions", run=after["run"]).merge(results.table("examples")).query("text < 60")
    difference = results.difference({"run": after["run"]}, {"run": before["run"]})["difference"]
    assert difference == pytest.approx((shared["predicted"] == shared["label"]).mean() - before["accuracy"])
    assert "on the 12 test examples that they share, of 16" in notices.text


def test_a_model_that_lacks_appended_texts_is_probed_and_scored_on_those_it_has(append, store, tmp_path):
    append(table(0, 40), store)
    add_activations(noise(40, 4), store, name="lagging", unit="text")
    before = fit_probes(store, "label", model="lagging", out=tmp_path / "results")
    scored = score(tmp_path / "results", store)
    append(table(40, 44), store)
    after = fit_probes(store, "label", model="lagging", where="text < 40")
    np.testing.assert_allclose(after.predictions["score"], before.predictions["score"], atol=1e-6)
    pd.testing.assert_frame_equal(score(tmp_path / "results", store, where="text < 40"), scored)
    with pytest.raises(UnfinishedStoreError, match="text < 40"):
        fit_probes(store, "label", model="lagging", where="text < 41")


@pytest.mark.parametrize("order", [1, -1])
def test_a_store_and_its_grown_self_are_two_test_sets(order, thrice_appended, append, tmp_path):
    append(table(100, 110), tmp_path / "before")
    append(table(110, 116), shutil.copytree(tmp_path / "before", tmp_path / "after"))
    tests = [tmp_path / "before", tmp_path / "after"][::order]
    assert sorted(fit_probes(thrice_appended, "label", test=tests).scores["n_test"]) == [10, 12, 16]
    with pytest.raises(ActstoreError, match="given twice"):
        fit_probes(thrice_appended, "label", test=[tests[0], tests[0]])


def test_annotate_reads_and_writes_labels_only_where_its_texts_are(store, small_segments, tables_read):
    text_store(store, noise(200, 2), label=np.arange(200))
    before = read_manifest(Files(store)).segments
    tables_read.clear()
    annotate(store, pd.DataFrame({"text": ["store 1"], "mood": ["x"]}))
    assert {path for path in tables_read if "labels" in path} <= {
        segment.tables["text_labels"]["path"] for segment in (before[0], read_manifest(Files(store)).segments[0])
    }
    assert read_manifest(Files(store)).segments[1:] == before[1:]
    assert open_store(store).texts["mood"].tolist() == ["", "x", *[""] * 198]


def test_a_number_keeps_one_spelling_when_a_repeated_append_brings_a_stray_word(append, store, notices):
    append(table(0, 2, size=["1.50", "2.50"]), store)
    for sizes in (["2.50", "3.50"], ["2.50", "absent"], ["2.50", "absent"]):
        opened = append(table(2, 4, size=sizes), store)
    assert opened.texts["size"].tolist() == ["1.5", "2.5", "2.5", "absent"]
    assert "were changed after" not in notices.text


def test_an_append_tells_of_repeats_and_its_texts_say_where_they_came_from(grown, append, notices):
    opened = append(table(30, 65), grown)
    assert "30 of the 35 new texts are already in" in notices.text
    assert opened.texts["source_addition"].tolist() == [0] * 20 + [1] * 20 + [2] * 20 + [3] * 35
    assert opened.select(unit="text", where="source_addition == 3")["text"].values.tolist() == list(range(60, 95))
    examples = fit_probes(opened, "label", group_by="source_addition", folds=4, alpha=1).examples
    assert examples.groupby("split")["text"].min().sort_values().tolist() == [0, 20, 40, 60]
    assert len(copy_store(opened, grown.with_name("copy"), where="source_addition < 3").texts) == 60


@pytest.mark.filterwarnings("ignore:Object at")
def test_plain_xarray_sees_only_committed_rows_at_every_moment_of_an_append(append, store, monkeypatch):
    def plain():
        return xr.open_zarr(store, group="models/gpt2/resid", consolidated=False, chunks=None)["activations"].load()

    def looking_after(change):
        def changed(files, path, *pieces):
            change(files, path, *pieces)
            if path.endswith(("zarr.json", "manifest.json", "/c/0")):
                seen.append((plain(), source_of(store).plan("gpt2").n_rows))

        return changed

    append(table(0, 4), store)
    before = plain()
    seen = []
    for name in ("write", "delete"):
        monkeypatch.setattr(Files, name, looking_after(getattr(Files, name)))
    append(table(4, 6), store)
    after = plain()
    assert {array.sizes["token"] for array, _ in seen} == {before.sizes["token"], after.sizes["token"]}
    for array, committed in seen:
        assert array.sizes["token"] <= committed
        assert_same_selection(array, after[:, : array.sizes["token"]], leave_out=set(after.coords) - set(array.coords))
