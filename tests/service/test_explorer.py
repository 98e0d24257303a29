import os
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from actstore.extract import extract_activations
from actstore.probes import fit_probes, open_results
from actstore.workflows import score
from tests.support.servers import actstore_serving, fetch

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


@pytest.fixture
def page(browser):
    """Fails a test whose page throws, or asks another host for anything."""
    page, troubles = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", troubles.append)
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or troubles.append(request.url))
    expect.set_options(timeout=30_000)
    yield page
    assert (troubles, page.title(), page.locator("img").count()) == ([], "actstore", 0)
    page.close()


def settled(page):
    page.wait_for_timeout(50)
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    return page


def run_shown_python(page):
    names = {}
    exec(settled(page).locator(".code pre").inner_text(), names)
    return names


def assert_survives_a_reload(page):
    before = settled(page).locator("main").inner_text()
    page.reload()
    assert settled(page).locator("main").inner_text() == before


def first_cells(page):
    return [float(cell) for cell in settled(page).locator("tbody td:first-child").all_inner_texts()]


def test_the_store_view(page, url):
    page.goto(url)
    expect(page.get_by_role("row", name="gpt2")).to_contain_text("attn: layers 1–3 × 32")
    expect(page.get_by_role("row", name="mood text")).to_contain_text("<img src=x")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".pager")).to_contain_text("11 to 20 of")
    assert run_shown_python(page)["store"].models == ["bert", "gpt2"]


def test_a_cell_of_the_heatmap_opens_its_mistakes(page, url, served):
    page.goto(f"{url}/#results")
    expect(page.locator("select[name=run] option").first).to_have_text(
        "Probes of sample: ridge on bert, gpt2 resid (alpha 1.0)"
    )
    page.locator("select[name=model]").focus()
    page.keyboard.press("ArrowDown")
    results = open_results(served / "results")
    row = results.table("scores", model="gpt2", task="upos", layer=2, component="resid").iloc[0]
    expect(settled(page).get_by_title("upos, layer 2")).to_have_text(f"{row['accuracy']:.2f}")
    expect(page.locator("select[name=model]")).to_be_focused()
    best = results.table("summary", model="gpt2", task="upos", component="resid")["best_layer"].item()
    expect(page.get_by_title(f"upos, layer {best}")).to_have_class("best")
    page.get_by_title("upos, layer 2").click()
    mistakes = round((1 - row["accuracy"]) * row["n_test"])
    expect(page.get_by_role("heading", name=f"{mistakes} mistakes")).to_be_in_viewport()
    wrong = run_shown_python(page)["wrong"]
    page.locator("[name='offset Next']").click()
    expect(page.get_by_text(f"51 to 100 of {mistakes} examples")).to_be_visible()
    assert page.locator("td mark").all_inner_texts() == wrong["context"].str.extract("⟦(.*)⟧")[0][50:100].tolist()
    assert_survives_a_reload(page)
    label, predicted = wrong.value_counts(["label", "predicted"]).index[0]
    page.get_by_role("link", name=f"{label} as {predicted}").click()
    expect(page.get_by_text(f"of {wrong.value_counts(['label', 'predicted']).iloc[0]} examples")).to_be_visible()
    page.go_back()
    expect(page.get_by_text(f"51 to 100 of {mistakes} examples")).to_be_visible()
    page.get_by_title("mood, layer 0").click()
    expect(page.get_by_role("link", name="plain as <img")).to_be_visible()


@pytest.mark.parametrize("task", ["upos", "mood"])
def test_a_probe_leads_to_its_contexts_and_to_a_scored_text(page, url, task):
    page.goto(f"{url}/#results?model=gpt2&task={task}&layer=2")
    page.get_by_role("link", name="Top contexts").click()
    expect(page.get_by_role("heading", name="The bottom 20 of")).to_be_visible()
    np.testing.assert_allclose(first_cells(page), run_shown_python(page)["found"]["score"], atol=6e-4)
    page.get_by_role("link", name="Text ").nth(1).click()
    expect(page.get_by_role("heading", name=f"{task} in text")).to_be_visible()
    scores = run_shown_python(page)["scores"]
    shown = [float(said.split()[-1]) for said in page.locator("rt").all_inner_texts()]
    np.testing.assert_allclose(shown, scores.reshape(len(scores), -1).max(axis=1), rtol=6e-3)
    assert_survives_a_reload(page)


def test_every_kind_of_result_is_drawn_with_its_numbers(page, url, served):
    results = open_results(served / "results")
    page.set_viewport_size({"width": 380, "height": 700})
    for run, entry in results.runs.items():
        page.goto(f"{url}/#results?run={run}")
        shown = run_shown_python(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        rows, cells = shown.get("rows", shown.get("scores")), page.locator(".heatmap td > *").all_inner_texts()
        if column := {"compare": "cka", "patch": "effect", "probe": "accuracy"}.get(entry["analysis"]):
            assert sorted(map(float, cells)) == pytest.approx(sorted(rows[column]), abs=0.0051)
            expect(page.locator(".key")).to_be_visible()
        else:
            assert page.locator("polyline").count() >= 3
            expect(page.locator(".pager")).to_contain_text(f"of {len(rows)} rows")
    assert {entry["analysis"] for entry in results.runs.values()} == {"probe", "pca", "compare", "patch", "intervene"}


def test_the_projection(page, url):
    def colour_of_numbers():
        return settled(page).locator(".legend li", has_text="NUM").locator("i").get_attribute("style")

    page.goto(f"{url}/#projection")
    expect(page.locator("circle")).to_have_count(2000)
    colour = colour_of_numbers()
    page.locator("input[name=layer]").fill("3")
    settled(page).locator("input[name=where]").fill("upos == 'NUM'")
    page.keyboard.press("Enter")
    expect(page.locator(".legend li")).to_have_text(["NUM"])
    expect(page.locator(".note").last).to_contain_text("at layer 3")
    expect(page.locator("input[name=where]")).to_be_focused()
    assert colour_of_numbers() == colour
    shown = run_shown_python(page)
    across = [float(circle.get_attribute("cx")) for circle in page.locator("circle").all()]
    assert np.corrcoef(across, shown["points"][:, 0])[0, 1] > 0.9999
    page.locator("svg").focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".pointed mark")).to_have_text(shown["x"]["form"].values[np.argmin(across)])
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="The 20 nearest neighbours")).to_be_visible()
    np.testing.assert_allclose(first_cells(page), run_shown_python(page)["found"]["score"], atol=6e-4)
    page.go_back()
    settled(page).locator("select[name=colour]").select_option("mood")
    expect(page.locator(".legend")).to_contain_text("<img src=x")
    page.locator("input[name=where]").fill("pos == 1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Unknown column 'pos'")
    page.goto(f"{url}/#projection?model=gpt2&component=attn&heads=1&pool=mean")
    assert run_shown_python(page)["x"].shape[1] < 32
    page.goto(f"{url}/#search?dim=3")
    np.testing.assert_allclose(first_cells(page), run_shown_python(page)["found"]["score"], atol=6e-4)


def test_the_api_view(page, url):
    page.goto(f"{url}/docs")
    expect(page.get_by_role("heading", name="GET /v1/slice")).to_be_visible()
    assert run_shown_python(page)["x"].shape == (1, 4, 100, 32)


def test_it_works_under_a_proxys_prefix(page, url):
    def forward(route):
        assert "/lab/acts/" in route.request.url
        route.fulfill(response=route.fetch(url=route.request.url.replace("/lab/acts/", "/")))

    page.route("**/*", forward)
    page.goto(f"{url}/lab/acts/#results?task=upos&layer=1")
    expect(page.get_by_role("heading", name="Wrong examples")).to_be_visible()
    page.get_by_role("link", name="Store").click()
    expect(page.locator(".code pre")).to_contain_text(f'open_store("{url}/lab/acts")')


def test_a_token_is_asked_for_until_it_is_right(page, served, monkeypatch):
    with actstore_serving(served / "s.zarr", token="secret") as url:
        assert {
            fetch(f"{url}/v1/{route}")[0] for route in ("contexts?dim=0", "reading?text=0", "results/overview")
        } == {401}
        page.goto(f"{url}/#results")
        for token, said in (("пароль", "Wrong token"), ("secret", "--results")):
            settled(page).get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text(said)
        monkeypatch.setenv("ACTSTORE_TOKEN", "secret")
        page.get_by_role("link", name="API").click()
        assert run_shown_python(page)["x"].shape[2] == 100


def test_a_phrase_keeps_its_own_direction_in_a_scored_text(page, tiny, store, tmp_path):
    texts = [f"שלום עולם New York {n}" for n in range(20)] + [f"Hello there שלום עולם {n}" for n in range(20)]
    extract_activations(tiny("gpt2"), pd.DataFrame({"text": texts, "label": ["a", "b"] * 20}), store, layers=0)
    out = fit_probes(store, "label", unit="word", out=tmp_path / "results").path
    score(out, store, tmp_path / "scored.html", unit="word")

    def from_left_to_right(marks):
        placed = sorted((mark.bounding_box()["x"], mark.text_content()) for mark in marks.all())
        return [word for _, word in placed if not word.isdecimal()]

    expected = {0: ["New", "York", "עולם", "שלום"], 20: ["Hello", "there", "עולם", "שלום"]}
    page.set_content((tmp_path / "scored.html").read_text())
    assert {text: from_left_to_right(page.locator(f"#text-{text} mark")) for text in expected} == expected
    with actstore_serving(store, "--results", out) as url:
        for text, words in expected.items():
            page.goto(f"{url}/#text?text={text}")
            assert from_left_to_right(settled(page).locator(".reading mark")) == words


def test_paired_right_to_left_examples_and_damaged_tables(page, tiny, store, tmp_path):
    texts = [f"שלום ⟦{n}⟧ עולם גדול {'מאוד ' * 30}".strip() for n in range(10, 70)]
    spans = {"start": 0, "end": 14, "start2": 10, "end2": 19, "label": ["a", "b"] * 30}
    extract_activations(tiny("gpt2"), pd.DataFrame({"text": texts, **spans}), store, layers=0)
    out = fit_probes(store, "label", out=tmp_path / "results").path
    with actstore_serving(store, "--results", out) as url:
        page.goto(f"{url}/#results?task=label&layer=0")
        context = settled(page).locator("td > span[dir]").first
        marks = context.locator("mark").all()
        assert [mark.get_attribute("class") for mark in marks] == ["range1", "range3", "range2"]
        assert [mark.text_content() for mark in marks[1:]] == ["עולם", " גדול"]
        assert context.evaluate("node => getComputedStyle(node).direction") == "rtl"
        assert context.text_content().endswith("…")
        for name, content in (("examples.parquet", "x"), ("scores.csv", "run,model\nr,m\n")):
            (out / name).write_text(content)
            page.reload()
            expect(page.get_by_role("alert")).to_contain_text(name)
