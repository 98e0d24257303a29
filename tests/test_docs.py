import re

import pytest

from tests.support.reference import DOCS, PAGES


@pytest.mark.parametrize("page", PAGES)
def test_the_reference_is_that_of_the_code(page):
    assert (DOCS / page).read_text() == PAGES[page](), "run: python -m tests.support.reference"


def run_page(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(block, names)
    return names


def test_the_causal_how_to_finds_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    effects = run_page("causal.md")["effects"].query("control == ''")
    shown = re.findall(r"\| (?:No edit|Layer .) \|[ 0-9.]+\| (-?[0-9.]+)", (DOCS / "causal.md").read_text())
    assert effects["logit_diff"].tolist() == pytest.approx(list(map(float, shown)), abs=0.06)
    assert effects["beats_controls"].tolist() == [False, True, True]


def test_the_how_to_for_replies_ends_in_a_monitor_that_stops_at_a_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("replies.md")
    reply = names["written"][0, names["inputs"]["input_ids"].shape[1] :]
    assert names["results"].scores["auroc"].item() > 0.9
    assert (len(reply), names["tokenizer"].decode(reply[0]).strip().isdigit()) == (2, True)


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("tutorial.md")
    assert names["tagged"]["predicted"].tolist()[:3] == ["DET", "ADJ", "NOUN"]
    assert (tmp_path / "results/report.html").exists()


def test_links_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
            assert (page.parent / file).exists(), (page, file)
            assert not anchor or re.search(f"(?im)^#+ {anchor.replace('-', ' ')}$", (page.parent / file).read_text()), (
                page,
                anchor,
            )
