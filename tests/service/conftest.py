import shutil

import pandas as pd
import pytest

from actstore.probes import fit_probes
from actstore.store import annotate
from tests.support.servers import actstore_serving


@pytest.fixture(scope="session")
def served(tiny_store, sample, tmp_path_factory):
    """A copy of the tiny store, with markup among its labels, and results."""
    folder = tmp_path_factory.mktemp("served")
    store = shutil.copytree(tiny_store, folder / "s.zarr")
    moods = ["<img src=x onerror=document.title='run'>", "plain"] * len(sample.texts)
    annotate(store, pd.DataFrame({"text": sample.texts["text"], "mood": moods[: len(sample.texts)]}))
    fit_probes(store, "upos,inflection,mood", out=folder / "results", alpha=1)
    return folder


@pytest.fixture(scope="session")
def url(served):
    with actstore_serving(served / "s.zarr", "--results", served / "results") as address:
        yield address
