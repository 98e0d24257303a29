"""The manual. Every block of the tutorial and the how-tos is run, unless its first line says why it cannot be."""

import re
import shlex
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import typer

from actstore import open_store
from actstore.cli import main
from actstore.cli.app import build_app
from actstore.probes import open_results
from tests.support.reference import DOCS, PAGES
from tests.support.slurm import FOR_SLURM

README = DOCS.parent / "README.md"
MANUAL = [README, *sorted(DOCS.glob("*.md"))]
NOT_RUN = re.compile(r"# Not run by the tests: it (needs a (GPU|download)|starts a server)")


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def lines_of(block):
    """Each command of a shell block, and its words."""
    lines = block.replace("\\\n", " ").splitlines()
    return [(line, words) for line in lines if (words := shlex.split(line, comments=True))]


def run_page(page):
    """In the current folder. Returns the names that its Python blocks define."""
    names = {}
    for language, block in blocks_of(DOCS / page):
        assert language in ("python", "sh"), f"{page} has a block that would not be run:\n{block}"
        if NOT_RUN.match(block) or FOR_SLURM in block:
            continue
        if language == "python":
            exec(block, names)
            continue
        for line, words in lines_of(block):
            if words[0] == "actstore":
                with pytest.raises(SystemExit) as stop:
                    main(words[1:])
                assert not stop.value.code, line
            else:
                subprocess.run(line, shell=True, check=True)
    return names


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("tutorial")):
        return folder, run_page("tutorial.md")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def after_tutorial(tutorial, in_empty_folder):
    shutil.copytree(tutorial[0] / "acts.zarr", "acts.zarr")


@pytest.mark.parametrize("page", PAGES)
def test_the_reference_is_that_of_the_code(page):
    assert (DOCS / page).read_text() == PAGES[page](), "run: python -m tests.support.reference"


def test_the_tutorial_ends_in_a_tagger_and_a_report(tutorial):
    folder, names = tutorial
    assert names["verbs"].dims == ("model", "layer", "token", "dim")
    findings = open_results(folder / "results").audit.query("not passed")
    assert {"small classes", "massive rows"} <= set(findings["check"])
    assert pd.read_csv(folder / "tagged.csv")["predicted"].tolist()[:3] == ["DET", "ADJ", "NOUN"]
    assert (folder / "results/report.html").exists()
    assert list(folder.glob("results/figures/*.pdf"))


@pytest.mark.slow
@pytest.mark.usefixtures("after_tutorial")
def test_the_linguistic_study_finds_that_training_matters_and_that_a_word_gives_questions_away():
    gain = run_page("linguistics.md")["gain"]
    assert gain["low"] > 0
    assert not open_results("questions").audit.query("check == 'word'")["passed"].item()
    assert open_results("preferences").table("pairs")["accuracy"].item() > 0.8


@pytest.mark.slow
@pytest.mark.usefixtures("after_tutorial")
def test_the_causal_how_to_finds_what_it_says():
    names = run_page("causal.md")
    truth = names["truth"]
    assert truth.scores["accuracy"].min() > 0.9
    assert truth.table("interventions")["logit_diff"].min() > 3
    assert not truth.table("interventions")["beats_controls"].any()
    effects = names["effects"].query("control == ''")
    shown = re.findall(r"\| (?:No edit|Layer .) \|[ 0-9.]+\| (-?[0-9.]+)", (DOCS / "causal.md").read_text())
    assert effects["logit_diff"].tolist() == pytest.approx(list(map(float, shown)), abs=0.06)
    assert effects["beats_controls"].tolist() == [False, True, True]
    erasure = open_results("erased").table("erasure").iloc[0]
    assert erasure["accuracy_after"] == pytest.approx(0.66, abs=0.01)
    assert erasure["mlp_accuracy_after"] > 0.8
    assert open_results("patched").table("patching")["effect"].max() > 0.9
    assert (names["movers"], names["inhibitors"]) == (["9.9", "9.6", "10.0"], ["8.10", "8.6", "7.9"])
    assert names["ablated"]["logit_diff"].tolist() == pytest.approx([4.7, 2.7, 4.6, 5.5, 4.7], abs=0.06)


@pytest.mark.slow
@pytest.mark.usefixtures("in_empty_folder")
def test_the_chat_monitor_stops_as_a_number_begins():
    names = run_page("replies.md")
    is_digit = [names["tokenizer"].decode(token).isdigit() for token in names["reply"]]
    assert open_results("results").scores["auroc"].item() > 0.9
    assert is_digit.index(True) >= len(is_digit) - 2  # the lone space before a number can already set it off
    assert open_results("results").audit["remedy"].str.startswith("Claim nothing").any()


@pytest.mark.slow
@pytest.mark.usefixtures("after_tutorial")
def test_the_autoencoder_learns_and_its_features_are_stored_probed_and_scored():
    names = run_page("autoencoders.md")
    assert names["unexplained"][-1] < 0.5
    neurons = names["store"].select("pythia-70m", "mlp_hidden", unit="subword").values[0, 0]
    strengths = names["sae"].encode(names["torch"].tensor(neurons)).top_acts
    stored = names["store"].select("sae", unit="subword").values[0, 0]
    assert stored.sum(1) == pytest.approx(strengths.sum(1).detach().numpy(), rel=1e-3)
    assert names["scored"].set_index("form")["predicted"][["dogs", "cat"]].tolist() == ["Plur", "Sing"]
    best = names["sparsity"].query("model == 'sae'").nlargest(1, "accuracy").iloc[0]
    assert best["accuracy"] > best["majority_accuracy"] + 0.1
    assert names["found"]["score"].iloc[0] > 0


@pytest.mark.slow
@pytest.mark.usefixtures("in_empty_folder")
def test_the_rehearsal_for_a_cluster_probes_in_workers(capsys, notices):
    run_page("scaling.md")
    assert "in 2 workers" in notices.text
    assert "trial.zarr is whole" in capsys.readouterr().out
    assert len(open_store("trial.zarr").texts) == 100
    assert open_results("trial").scores["accuracy"].min() > 0.7


@pytest.mark.usefixtures("after_tutorial")
def test_the_checks_of_a_claim_are_all_made():
    names = run_page("claims.md")
    assert {"control", "ngrams", "length", "layer 0", "leak"} <= set(names["results"].audit["check"])
    assert names["results"].scores["compression"].min() > 1
    assert names["over_wording"]["low"] < names["over_wording"]["difference"] < names["over_wording"]["high"]
    assert len(names["found"]) == 5
    assert Path("number.pdf").exists()


def test_every_how_to_in_the_index_is_run_here():
    index = README.read_text().partition("### How-tos")[2].partition("### Reference")[0]
    run = re.findall(r'run_page\("(\w+\.md)"\)', Path(__file__).read_text())
    assert {"tutorial.md", *re.findall(r"docs/(\w+\.md)", index)} == set(run)


def test_commands_that_are_not_run_have_flags_that_exist():
    shell = [block for page in MANUAL for language, block in blocks_of(page) if language == "sh"]
    commands = [words[1:] for block in shell for _, words in lines_of(block) if words[0] == "actstore"]
    program = typer.main.get_command(build_app({name for name, *_ in commands}))
    for name, *arguments in commands:
        program.commands[name].make_context(name, arguments)


def test_links_lead_somewhere():
    for page in MANUAL:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page, anchor)


@pytest.mark.slow
@pytest.mark.usefixtures("in_empty_folder")
def test_the_steering_how_to_changes_the_replies_in_under_twenty_lines():
    steered = run_page("steering.md")["steered"].query("control == ''")
    assert steered.groupby("text")["reply"].nunique().tolist() == [3, 3]
    assert len(open_results("results").table("replies")) == 5
    assert len(blocks_of(DOCS / "steering.md")[0][1].splitlines()) < 20
