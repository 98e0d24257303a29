import json
import time

import fsspec
import numpy as np
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from actstore import ActstoreError, DamagedStoreError, open_store
from actstore.corpus import SAMPLE
from actstore.extract import execution, extract_activations
from actstore.probes import fit_probes
from actstore.query import copy_store
from actstore.store import remove_model, verify_store
from actstore.store.io.files import Files
from actstore.store.io.locks import LEASE_SECONDS, model_lock


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        fsspec.filesystem("s3").mkdir("lab")
        yield "s3://lab"
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.stop()


def test_a_store_in_s3_is_written_read_probed_and_mended(bucket, tiny, tiny_store):
    url = f"{bucket}/acts.zarr"
    remote = extract_activations(tiny("gpt2"), SAMPLE, url, partition_rows=2048)
    local = open_store(tiny_store).select("gpt2", pool="mean")
    np.testing.assert_allclose(remote.select(pool="mean"), local, atol=1e-4)
    scores = [
        fit_probes(location, "upos", model="gpt2", layers=2).scores["accuracy"].tolist()
        for location in (url, tiny_store)
    ]
    assert scores[0] == scores[1]
    fsspec.filesystem("s3").rm(f"{url}/models/gpt2/resid/activations/c/1/0/0")
    with pytest.raises(DamagedStoreError, match="c/1/0/0"):
        remote.select().load()
    assert not verify_store(url, repair=True).ok
    np.testing.assert_allclose(extract_activations(tiny("gpt2"), None, url).select(pool="mean"), local, atol=1e-4)
    assert verify_store(url).ok
    remove_model(url, "gpt2")
    assert remote.models == []


def test_a_lease_blocks_until_it_lapses(bucket):
    files = Files(f"{bucket}/locked.zarr")
    with model_lock(files, "m"), pytest.raises(ActstoreError, match="Another process"), model_lock(files, "m"):
        pass
    files.write(
        ".locks/model-m", json.dumps({"host": "elsewhere", "pid": 1, "time": time.time() - LEASE_SECONDS - 1}).encode()
    )
    with model_lock(files, "m"):
        assert b"elsewhere" not in files.read(".locks/model-m")
    assert not files.exists(".locks/model-m")


def test_a_missing_bucket_is_named(bucket, tiny):
    with pytest.raises(ActstoreError, match="s3://absent/a"):
        extract_activations(tiny("gpt2"), ["The cat sat."], "s3://absent/a.zarr")


def test_a_lease_lapses_where_the_server_names_no_condition(bucket, monkeypatch):
    def translate_as_for_minio(error, *arguments, **options):
        getattr(error, "response", {}).get("Error", {}).pop("Condition", None)
        return translate(error, *arguments, **options)

    translate, files = s3fs.core.translate_boto_error, Files(f"{bucket}/minio.zarr")
    monkeypatch.setattr(s3fs.core, "translate_boto_error", translate_as_for_minio)
    files.write(".locks/model-m", json.dumps({"host": "elsewhere", "pid": 1, "time": 0}).encode())
    with pytest.raises(OSError, match="Errno 22"):
        fsspec.filesystem("s3").pipe_file(f"{bucket}/minio.zarr/.locks/model-m", b"", mode="create")
    with model_lock(files, "m"), pytest.raises(ActstoreError, match="Another process"), model_lock(files, "m"):
        pass


def test_a_writer_that_has_lost_its_lease_writes_nothing_more(bucket, tiny, monkeypatch):
    files, write, taken = Files(f"{bucket}/lost.zarr"), execution.write_partition_groups, b'{"token": "another"}'
    monkeypatch.setattr(
        execution, "write_partition_groups", lambda *a: (files.write(".locks/model-gpt2", taken), write(*a))
    )
    with pytest.raises(ActstoreError, match="lapsed"):
        extract_activations(tiny("gpt2"), ["The cat sat."], files.location)
    assert not [path for path in files.sizes_under("models") if "activations/c/" in path or "records" in path]
    assert files.read(".locks/model-gpt2") == taken


@pytest.mark.slow
def test_a_copy_into_s3_can_be_appended_to_and_copied_back(bucket, tiny, tiny_store, tmp_path):
    url, settings = f"{bucket}/small.zarr", {"model": "gpt2", "component": "resid", "layers": 2}
    copy_store(tiny_store, url, where="text < 20", **settings)
    extract_activations(tiny("gpt2"), open_store(tiny_store).texts["text"][20:25].tolist(), url, append=True)
    expected = open_store(tiny_store).select(**settings, unit="subword", where="text < 25")
    np.testing.assert_allclose(copy_store(url, tmp_path / "back").select(unit="subword"), expected, atol=1e-4)
    assert verify_store(url).ok
