import re

import pytest

from tests.support.reference import DOCS, PAGES


@pytest.mark.parametrize("page", PAGES)
def test_the_reference_is_that_of_the_code(page):
    assert (DOCS / page).read_text() == PAGES[page](), "run: python -m tests.support.reference"


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL):
        exec(block, names)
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
