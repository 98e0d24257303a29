import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from actstore import open_store
from actstore.extract import extract_activations
from actstore.store.io.files import Files

SPECIFICATION = (Path(__file__).parents[2] / "docs/format.md").read_text()


def first_cells(heading):
    """The names in the first column of the table under a heading."""
    section = SPECIFICATION.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return [
        name
        for line in section.splitlines()
        if line.startswith("| `")
        for name in re.findall("`(.*?)`", line.split("|")[1])
    ]


def test_every_file_is_specified_and_every_specified_file_is_there(tiny_store):
    patterns = [re.sub("[A-Z]{3,}", "[^/]+", re.escape(path)) for path in first_cells("Files")]
    files = [
        str(path.relative_to(tiny_store))
        for path in tiny_store.rglob("*")
        if path.is_file() and ".locks" not in path.parts
    ]
    assert [file for file in files if not any(re.fullmatch(pattern, file) for pattern in patterns)] == []
    unused = [pattern for pattern in patterns if not any(re.fullmatch(pattern, file) for file in files)]
    assert all(re.search("spans_|locks|replies", pattern) for pattern in unused)


def test_the_plan_has_the_specified_fields(tiny_store):
    plan = json.loads((tiny_store / "models/gpt2/plan.json").read_text())["content"]
    assert set(first_cells("The plan")) == set(plan)
    for name in (*plan["recipe"], *plan["provenance"], *plan["components"]["attn"]):
        assert f"`{name}`" in SPECIFICATION
    for table in plan["tables"]:
        assert all(
            f"`{name}`" in SPECIFICATION for name in pd.read_parquet(tiny_store / f"models/gpt2/{table}.parquet")
        )


@pytest.mark.filterwarnings("ignore:Failed to open Zarr store with consolidated")
@pytest.mark.parametrize("component", ["resid", "attn"])
def test_plain_xarray_reads_the_same_values(tiny_store, component):
    plain = xr.open_zarr(tiny_store, group=f"models/gpt2/{component}")["activations"]
    selected = open_store(tiny_store).select("gpt2", component, unit="subword")[0]
    assert plain.dims == ("layer", "token", "dim")
    np.testing.assert_array_equal(plain, selected)
    for name in ("layer", "text", "token_id", "position"):
        np.testing.assert_array_equal(plain[name], selected[name])


@pytest.mark.slow
def test_many_short_texts_make_few_files_and_a_layer_reads_only_its_own(tiny, store, monkeypatch):
    opened = extract_activations(tiny("gpt2"), ["a", "the"] * 50_000, store)
    assert sum(path.is_file() for path in store.rglob("*")) < 60
    touched, open_file = set(), Files.open
    monkeypatch.setattr(Files, "open", lambda self, path: (touched.add(path), open_file(self, path))[1])
    assert opened.select(layers=2).values.shape == (1, 1, 100_000, 32)
    assert {path.split("/")[-3] for path in touched} == {"2"}
