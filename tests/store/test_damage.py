import shutil

import numpy as np
import pytest

from actstore import ActstoreError, DamagedStoreError, UnfinishedStoreError, open_store
from actstore.corpus import load_corpus
from actstore.extract import extract_activations
from actstore.probes import fit_pca, fit_probes
from actstore.store import remove_model, verify_store
from tests.support.data import snapshot

SHARD = "models/gpt2/resid/activations/c/2/1/0"


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "a bit flipped": lambda path: flip(path, 500),
    "a bit of the index flipped": lambda path: flip(path, -9),
    "another shard in its place": lambda path: shutil.copy(path.parents[1] / "0/0", path),
}


@pytest.fixture(scope="module")
def corpus(sample):
    return load_corpus(sample, limit=40)


@pytest.fixture(scope="module")
def whole(tiny, corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "store.zarr"
    extract_activations(tiny("gpt2"), corpus, path, partition_rows=256)
    return path


@pytest.fixture
def copy(whole, store):
    return shutil.copytree(whole, store)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_and_only_it_is_redone(damage, tiny, whole, copy):
    DAMAGE[damage](copy / SHARD)
    for read in (lambda: open_store(copy).select().values, lambda: fit_probes(copy, "upos"), lambda: fit_pca(copy)):
        with pytest.raises(DamagedStoreError, match=SHARD):
            read()
    assert np.isfinite(open_store(copy).select(layers=[0, 1, 3])).all()
    assert [SHARD in problem for problem in verify_store(copy, repair=True).problems] == [True]
    with pytest.raises(UnfinishedStoreError):
        open_store(copy).select()
    times = {path: path.stat().st_mtime_ns for path in copy.glob("models/*/*/activations/c/*/*/0")}
    extract_activations(tiny("gpt2"), None, copy)
    assert {path for path, time in times.items() if path.stat().st_mtime_ns != time} <= {copy / SHARD}
    assert verify_store(copy).ok
    assert snapshot(copy) == snapshot(whole)


@pytest.mark.parametrize("damage", ["deleted", "a bit flipped"])
@pytest.mark.parametrize(
    "pattern",
    ["corpus/word_labels-*", "corpus/manifest.json", "models/gpt2/tokens.parquet", "models/gpt2/records/1.json"],
)
def test_damage_to_any_other_file_is_an_error_that_can_be_mended(pattern, damage, tiny, corpus, whole, copy):
    path = next(copy.glob(pattern))
    path.unlink() if damage == "deleted" else flip(path, 20)
    with pytest.raises((DamagedStoreError, UnfinishedStoreError)):
        open_store(copy).select()
    assert not verify_store(copy, repair=True).ok
    extract_activations(tiny("gpt2"), corpus, copy)
    assert snapshot(copy) == snapshot(whole)


def test_a_lost_plan_is_not_taken_for_no_model(copy):
    (copy / "models/gpt2/plan.json").unlink()
    with pytest.raises(DamagedStoreError, match="actstore remove"):
        open_store(copy).select()
    remove_model(copy, "gpt2")
    assert open_store(copy).models == []


def test_zarr_metadata_is_verified_and_rewritten(whole, copy):
    (copy / "models/gpt2/resid/text/c/0").unlink()
    assert "plain xarray would misread" in verify_store(copy, repair=True).problems[0]
    assert snapshot(copy) == snapshot(whole)


def test_a_newer_format_is_refused(copy):
    (copy / "zarr.json").write_text(
        (copy / "zarr.json").read_text().replace('"format_version": 1', '"format_version": 3')
    )
    with pytest.raises(ActstoreError, match=r"format version 3.*upgrade"):
        open_store(copy)


def test_a_folder_of_other_files_is_not_written_to(tiny, write):
    folder = write("thesis.tex", "mine").parent
    with pytest.raises(ActstoreError, match="is not a store"):
        extract_activations(tiny("gpt2"), ["The cat sat."], folder)
    assert [path.name for path in folder.iterdir()] == ["thesis.tex"]
