import gc
import logging
import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from actstore.corpus import SAMPLE, load_corpus

gc.set_threshold(100_000)  # as the command line does
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpora():
    root = os.environ.get("ACTSTORE_CORPORA")
    if not root:
        pytest.skip("needs real corpora: set ACTSTORE_CORPORA (see docs/studies.md)")
    return Path(root)


@pytest.fixture(scope="session")
def sample():
    return load_corpus(SAMPLE)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model with random weights, by family."""
    from tests.support.models import save_tiny

    return cache(lambda family, seed=0: save_tiny(tmp_path_factory.mktemp("models") / family, family, seed))


@pytest.fixture(scope="session")
def tiny_store(tiny, tmp_path_factory):
    """The sample in a tiny GPT-2 with attention heads, and a tiny BERT. Not to be changed."""
    from actstore.extract import extract_activations

    path = tmp_path_factory.mktemp("stores") / "tiny.zarr"
    extract_activations(tiny("gpt2"), SAMPLE, path, components="resid,attn", partition_rows=2048)
    extract_activations(tiny("bert"), SAMPLE, path, partition_rows=2048)
    return path


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def small_segments(monkeypatch):
    """Some ten sentences each."""
    from actstore.corpus import datafile, segments

    monkeypatch.setattr(segments, "SEGMENT_CHARACTERS", 500)
    monkeypatch.setattr(datafile, "PORTION_CHARACTERS", 300)


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.WARNING, "actstore")
    return caplog


@pytest.fixture
def write(tmp_path_factory):
    """Writes a file in a folder whose name spells no split."""
    folder = tmp_path_factory.mktemp("data")

    def write(name, content):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def pytest_addoption(parser):
    parser.addoption(
        "--rehearse-gpu", action="store_true", help="Run the GPU tests on the CPU, with a stand-in for CuPy."
    )


def pytest_collection_modifyitems(items):
    """Start with the folders whose files take longest, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("workflows", "results", "store", "service"))


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all of PyTorch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--rehearse-gpu"):
        from actstore.compute.gpus import count_gpus

        if not (count_gpus("torch") and count_gpus("cupy")):
            pytest.skip("needs a CUDA device, a CUDA build of PyTorch, and CuPy")
