import csv
import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

from actstore import open_store
from actstore.cli import extract_main, main
from actstore.corpus import SAMPLE
from actstore.probes import open_results

AWKWARD = ["null", "NA", "nan", "None", '"', "#", "_", "=1+1", "<b>", "$x^$"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, program=main):
        with pytest.raises(SystemExit) as stop:
            program([str(argument) for argument in arguments])
        return stop.value.code or 0, capsys.readouterr().out

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data + "\n"


def test_the_whole_path(run, tiny, tmp_path):
    assert "tokens to run" in run("--model", tiny("gpt2"), "--dry-run", program=extract_main)[1]
    assert not list(tmp_path.iterdir())
    assert run("--model", tiny("gpt2"), "--components", "resid,attn", program=extract_main) == (
        0,
        "activations.zarr holds gpt2.\n",
    )
    assert "blocks.{l-1}.hook_resid_post" in run("info", "activations.zarr")[1]
    info = json.loads(run("info", "activations.zarr", "--json")[1])
    assert info["tasks"]["upos"]["examples"] == info["corpus"]["words"]
    assert run("verify", "activations.zarr")[0] == 0
    status, printed = run(
        "probe", "activations.zarr", "--tasks", "upos,inflection,lemma", "--no-intercept", "--layers", "0,2-3"
    )
    scores = open_results("results").scores
    assert (status, len(scores)) == (0, 9)
    assert all(f"{accuracy:.3f}" in printed for accuracy in scores["accuracy"])
    assert open_results("results").runs[scores["run"][0]]["settings"]["intercept"] is False
    assert run("probe", "activations.zarr", "--tasks", "upos", "--component", "attn", "--heads", "each")[0] == 0
    assert "ID90" in run("pca", "activations.zarr")[1]
    page = Page(tmp_path / "results/report.html")
    for title in (
        "Accuracy by layer",
        "Selectivity by layer",
        "Intrinsic dimensionality by layer",
        "Attention heads",
        "Tasks by layer",
    ):
        assert title in page.text
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert run("report", "results")[0] == 0
    page = Page(tmp_path / "results/report.html")
    assert "F1 by class" in page.text
    assert (
        len(list(tmp_path.glob("results/figures/*.pdf")))
        == len(list(tmp_path.glob("results/figures/*.png")))
        == page.tags.count("svg")
    )
    assert run("query", "activations.zarr", "--out", "verbs.npy", "--layers", "1", "--where", "upos == 'VERB'")[0] == 0
    np.testing.assert_array_equal(
        np.load("verbs.npy"), open_store("activations.zarr").select(layers=1, where="upos == 'VERB'")
    )
    assert run("remove", "activations.zarr", "--model", "gpt2")[0] == 0
    assert open_store("activations.zarr").models == []


def test_awkward_words_stay_text_everywhere(run, tiny, write, tmp_path):
    table = pd.DataFrame(
        {"text": [f"{word} {n}" for n in range(10) for word in AWKWARD], "target index": 0, "label": AWKWARD * 10}
    )
    table["split"] = ["train"] * 60 + ["dev"] * 10 + ["test"] * 10 + ["<b>"] * 10 + ["=1+1"] * 10
    run("extract", "--model", tiny("gpt2"), "--data", write("a.csv", table.to_csv(index=False)))
    assert open_store("activations.zarr").select(where="label != ''")["form"].values.tolist() == table["label"].tolist()
    status, printed = run(
        "probe", "activations.zarr", "--tasks", "label", "--positive", "=1+1", "--test", "<b>", "--test", "=1+1"
    )
    results = open_results("results")
    assert (status, set(results.scores["positive"]), set(results.scores["test"])) == (
        0,
        {"=1+1"},
        {"test", "<b>", "=1+1"},
    )
    assert set(results.examples["label"]) == set(results.predictions["predicted"]) == set(AWKWARD)
    for path in tmp_path.glob("results/*.csv"):
        assert not any(cell.startswith("=") for row in csv.reader(path.read_text().splitlines()) for cell in row)
    page = Page(tmp_path / "results/report.html")
    assert "b" not in page.tags
    assert "<b>" in page.text
    assert "<b>" in printed


def test_a_shell_pattern_after_data_gives_every_file(run, tiny, write):
    files = [write(f"{name}.txt", name) for name in ("train", "test")]
    run("extract", "--model", tiny("gpt2"), "--data", *files, "--store", "a.zarr")
    assert open_store("a.zarr").texts["split"].tolist() == ["train", "test"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info nowhere.zarr", "no store at nowhere.zarr"),
        ("report nowhere", "no results in nowhere"),
        ("extract --model gpt2 --data absent.conllu", "No file absent.conllu"),
        ("extract --model ./absent", "no folder ./absent"),
        ("extract --model gpt2 --pool mean", "--unit word"),
        ("probe STORE --tasks upos --layers 9", "Valid choices: 0-3"),
        ("probe STORE --tasks upos --model t5", "Valid choices: bert, gpt2"),
        ("pca STORE --workers 0", "--workers must be"),
        ("pca STORE --scheduler nonsense://x", "Cannot reach a Dask scheduler"),
    ],
)
def test_a_mistake_is_a_short_message(run, tiny_store, arguments, message):
    status, printed = run(*arguments.replace("STORE", str(tiny_store)).split())
    assert re.fullmatch(r"Error: [^\n]{10,400}", status)
    assert message in status
    assert printed == ""


def test_models_lists_the_short_names(run):
    assert re.search(r"bertje +GroNLP/bert-base-dutch-cased", run("models")[1])


@pytest.mark.slow
def test_the_demo(run, tmp_path):
    status, printed, *_ = run("demo", "--out", "here")
    assert status == 0
    assert len(printed.splitlines()) <= 24
    results = open_results("here/results")
    assert results.summary.set_index("task")["accuracy"]["upos"] > 0.9
    findings = results.audit[~results.audit["passed"]]
    assert findings[["task", "check"]].values.tolist() == [["Number", "layer 0"]]
    plain, early, late = results.table("interventions").query("control == ''")["logit_diff"]
    assert early < 0 < late < plain
    assert len(open_store("here/activations.zarr").texts) == SAMPLE.read_text().count("# text =")
