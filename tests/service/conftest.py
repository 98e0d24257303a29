import os
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from actstore.causal import Add, intervene, patch
from actstore.probes import compare, fit_pca, fit_probes
from actstore.store import annotate
from tests.support.editing import save_with_head
from tests.support.servers import actstore_serving

_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not program:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_NO_NETWORK)


@pytest.fixture(scope="session")
def served(tiny_store, sample, tmp_path_factory):
    """A copy of the tiny store, with markup among its labels, and results."""
    folder = tmp_path_factory.mktemp("served")
    store = shutil.copytree(tiny_store, folder / "s.zarr")
    moods = ["<img src=x onerror=document.title='run'>", "plain"] * len(sample.texts)
    annotate(store, pd.DataFrame({"text": sample.texts["text"], "mood": moods[: len(sample.texts)]}))
    fit_probes(store, "upos,inflection,mood", out=folder / "results", alpha=1)
    out, model = folder / "results", save_with_head(folder / "causal", "gpt2")
    fit_probes(store, "Number", model="gpt2", component="attn", heads="each", out=out, alpha=1)
    fit_pca(store, out=out)
    compare(store, layers="1-2", out=out)
    pairs = pd.DataFrame(
        {"text": ["a b c", "a d c"], "corrupted": ["a e c", "a f c"], "answer": " a", "distractor": " b"}
    )
    patch(model, pairs, out=out)
    intervene(model, pairs, [Add(np.ones(32), layer=layer, name="add") for layer in (1, 2)], controls=3, out=out)
    return folder


@pytest.fixture(scope="session")
def url(served):
    with actstore_serving(served / "s.zarr", "--results", served / "results") as address:
        yield address
