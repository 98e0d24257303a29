import json
from pathlib import Path

import pandas as pd
import pytest

from actstore import ActstoreError, open_store, report
from actstore.cli import main
from actstore.corpus import SAMPLE
from actstore.probes import fit_probes, open_results
from actstore.probes.analyses.similarity import Similarity
from actstore.store import annotate
from actstore.workflows import run_study
from actstore.workflows.study_file import read_study
from tests.support.data import snapshot
from tests.support.models import save_tiny

STUDY = """
models = [{{ model = "./run", revisions = "checkpoint-*" }}, "{bert}", "./absent"]
drop_activations = {drop}
[extract]
layers = "0-1"
[corpora.sample]
data = "{sample}"
limit = 60
[[probe]]
tasks = ["upos", "Number"]
[[pca]]
models = ["{bert}"]
[[compare]]
[[steer]]
task = "Number"
models = ["{bert}"]
max_steps = 5
[analogies]
models = ["./run"]
"""


@pytest.mark.parametrize("drop", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_a_study_goes_on_past_a_missing_model_and_a_second_run_does_nothing(drop, tiny, write, tmp_path, capsys):
    file, out = write("study.toml", STUDY.format(bert=tiny("bert"), sample=SAMPLE, drop=drop)), tmp_path / "out"
    for step in (1, 2):
        save_tiny(file.parent / "run" / f"checkpoint-{step}", "gpt2", step)
    assert list(run_study(file, out, dry_run=True).costs) == [
        "sample, run@checkpoint-1",
        "sample, run@checkpoint-2",
        "sample, bert",
    ]
    assert not out.exists()
    with pytest.raises(SystemExit, match="1"):
        main(["study", str(file), "--out", str(out)])
    assert capsys.readouterr().out.count("FAILED sample, ./absent: There is no folder") == 1
    results = open_results(out / "results")
    assert results.scores.groupby("model").size().to_dict() == {"bert": 4, "run@checkpoint-1": 4, "run@checkpoint-2": 4}
    assert set(results.dimensionality["model"]) == set(results.steering["model"]) == {"bert"}
    assert len(results.similarity) == (12 if drop == "true" else 36)
    assert len(open_store(out / "stores/sample.zarr").models) == (0 if drop == "true" else 3)
    page = (out / "results/report.html").read_text()
    assert all(
        title in page
        for title in ("Over training", "Linear CKA", "Steering", "Analogies", "F1 by class", "Correlation between")
    )
    before = snapshot(out)
    assert run_study(file, out).steps_run == 0
    assert snapshot(out) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models = [", "not valid TOML"),
        ("modles = []", "Did you mean 'models'"),
        ("[corpora.a]\ndata = 'a.txt'", r"\[corpora.a\]: it needs `models`"),
        ("[corpora.a]\ndata = '$ACTSTORE_UNSET/a'\nmodels = 'gpt2'", "ACTSTORE_UNSET is not set"),
        ("[corpora.a]\ndata = 'a.txt'\nmodels = 'gpt2'\nmax_length = 'long'", "wrong type"),
        (
            "[corpora.a]\ndata = 'a.txt'\nmodels = 'gpt2'\n[[probe]]\ntasks = 'upos'",
            r"\[\[probe\]\] number 1: for the corpus a: Unknown task",
        ),
        ("[corpora.a]\ndata = 'a.txt'\nmodels = 'gpt2'\n[[pca]]\nmodels = 'bert'", "Unknown model 'bert'"),
    ],
    ids=range(7),
)
def test_a_study_is_checked_before_anything_runs(write, tmp_path, content, message):
    write("a.txt", "The cat sat.")
    with pytest.raises(ActstoreError, match=message):
        run_study(write("study.toml", content), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["echoes-small", "dutch-small", "echoes", "dutch"])
def test_the_bundled_studies_are_valid(name, corpora, monkeypatch):
    from actstore.corpus import ud

    def at_hand(treebank):  # in place of a download
        stand_ins = {"en": "en_gum-2.16", "nl": "nl_lassysmall-2.5", "tr": "tr_imst"}
        code = "en_ewt-1.2" if treebank.endswith("r1.2") else stand_ins.get(treebank[3:5], f"{treebank[3:5]}_gsd")
        return sorted((corpora / "ud" / code).glob("*.gz"))

    monkeypatch.setattr(ud, "treebank_files", at_hand)
    study = read_study(Path(__file__).parents[2] / f"studies/{name}.toml")
    assert all(part.steps for part in study.parts)
    assert name != "echoes" or len({entry.model for part in study.parts for entry in part.models}) == 25


@pytest.mark.parametrize("release", ["this", "second"])
def test_a_study_redoes_what_was_deleted_or_revised(release, tiny, write, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda folder, full: (folder / "report.html").touch(), raising=False)
    content = f"models = '{tiny('gpt2')}'\ndrop_activations = true\n[corpora.a]\ndata = '{SAMPLE}'\nlimit = 20\n"
    file, results = write("study.toml", f"{content}layers = '1'\n[[pca]]\n[[compare]]"), tmp_path / "results"
    assert run_study(file, tmp_path).steps_run == 2
    if release == "second":
        entries = json.loads((results / "study.json").read_text())
        (results / "study.json").write_text(json.dumps([f"{slot} {entry['key']}" for slot, entry in entries.items()]))
    assert run_study(file, tmp_path).steps_run == 0
    before = (results / "dimensionality.csv").read_text()
    (results / "dimensionality.csv").unlink()
    assert (run_study(file, tmp_path).steps_run, (results / "dimensionality.csv").read_text()) == (1, before)
    monkeypatch.setattr(Similarity, "revision", 2)
    assert [run_study(file, tmp_path).steps_run for _ in range(2)] == [1, 0]
    assert open_results(results).similarity["superseded"].tolist() == [True, False]


@pytest.mark.parametrize("release", ["this", "second"])
def test_a_study_notices_that_its_store_was_annotated(release, tiny, sample, write, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_, **__: None)
    table = pd.DataFrame({"text": sample.texts["text"][:60], "y": ["a", "b"] * 30})
    data = write("texts.csv", table.to_csv(index=False))
    study = (
        f'models = ["{tiny("gpt2")}"]\n[extract]\nlayers = 1\n[corpora.c]\ndata = "{data}"\n[[probe]]\ntasks = ["y"]\n'
    )
    file, out = write("relabelled.toml", study), tmp_path / "out"
    run_study(file, out)
    if release == "second":
        journal = out / "results/study.json"
        entries = json.loads(journal.read_text())
        journal.write_text(json.dumps([f"{slot} {entry['key']}" for slot, entry in entries.items()]))
    annotate(out / "stores/c.zarr", table.assign(y=["a", "b", "c"] * 20), replace=True)
    assert run_study(file, out).steps_run == 1
    current = open_results(out / "results").table("scores").query("not superseded")
    assert current["accuracy"].tolist() == fit_probes(out / "stores/c.zarr", "y").scores["accuracy"].tolist()
    assert run_study(file, out).steps_run == 0
