import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from actstore.probes import open_results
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


def run_shown_python(page):
    names = {}
    exec(page.locator(".code pre").inner_text(), names)
    return names


def test_the_store_view(page, url):
    page.goto(url)
    expect(page.get_by_role("row", name="gpt2")).to_contain_text("attn: layers 1–3 × 32")
    expect(page.get_by_role("row", name="mood text")).to_contain_text("<img src=x")
    assert run_shown_python(page)["store"].models == ["bert", "gpt2"]


def test_a_cell_of_the_heatmap_opens_its_mistakes(page, url, served, monkeypatch):
    page.goto(f"{url}/#results")
    page.locator("select[name=model]").select_option("gpt2")
    row = open_results(served / "results").table("scores", model="gpt2", task="upos", layer=2).iloc[0]
    expect(page.get_by_title("upos, layer 2")).to_have_text(f"{row['accuracy']:.2f}")
    page.get_by_title("upos, layer 2").click()
    mistakes = round((1 - row["accuracy"]) * row["n_test"])
    expect(page.get_by_role("heading", name=f"{mistakes} mistakes")).to_be_visible()
    monkeypatch.chdir(served)
    wrong = run_shown_python(page)["wrong"]
    label, predicted = wrong.value_counts(["label", "predicted"]).index[0]
    page.get_by_role("button", name=f"{label} as {predicted}").click()
    expect(page.locator("td mark")).to_have_count(int(wrong.value_counts(["label", "predicted"]).iloc[0]))
    page.get_by_title("mood, layer 0").click()
    expect(page.get_by_role("button", name="plain as <img")).to_be_visible()


def test_the_projection(page, url):
    page.goto(f"{url}/#projection")
    expect(page.locator("circle")).to_have_count(2000)
    page.locator("input[name=layer]").fill("3")
    page.locator("input[name=where]").fill("upos == 'NUM'")
    page.keyboard.press("Enter")
    expect(page.locator(".legend li")).to_have_text(["NUM"])
    expect(page.locator(".note").last).to_contain_text("at layer 3")
    shown = run_shown_python(page)
    across = [float(circle.get_attribute("cx")) for circle in page.locator("circle").all()]
    assert np.corrcoef(across, shown["points"][:, 0])[0, 1] > 0.9999
    page.locator("circle").last.hover(force=True)
    expect(page.locator(".tooltip mark")).to_have_text(shown["x"]["form"].values[-1])
    page.locator("select[name=colour]").select_option("mood")
    expect(page.locator(".legend")).to_contain_text("<img src=x")
    page.locator("input[name=where]").fill("pos == 1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Unknown column 'pos'")


def test_the_api_view(page, url):
    page.goto(f"{url}/docs")
    expect(page.get_by_role("heading", name="GET /v1/slice")).to_be_visible()
    assert run_shown_python(page)["x"].shape == (1, 4, 100, 32)


def test_a_token_is_asked_for(page, served):
    with actstore_serving(served / "s.zarr", token="secret") as url:
        page.goto(f"{url}/#results")
        page.get_by_label("Token").fill("secret")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("--results")
