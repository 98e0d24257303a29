import json
import re
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from actstore.extract import extract_activations
from actstore.probes import fit_probes, open_results
from actstore.workflows import score
from tests.support.servers import actstore_serving, fetch

TEXT_LINK = re.compile(r"Text \d")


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


def scores_shown(page, among=".said"):
    notes = settled(page).locator(f"{among} bdi[dir]").all_inner_texts()
    return [float(note.split()[-1].strip("()")) for note in notes]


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
    page.get_by_role("link", name=TEXT_LINK).nth(1).click()
    expect(page.get_by_role("heading", name=f"{task} in text")).to_be_visible()
    scores = run_shown_python(page)["scores"]
    np.testing.assert_allclose(scores_shown(page), scores, rtol=6e-3)
    page.locator("select[name=label]").select_option("")
    scores = run_shown_python(page)["scores"]
    np.testing.assert_allclose(scores_shown(page), scores.reshape(len(scores), -1).max(axis=1), rtol=6e-3)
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
    page.locator("input[name=where]").fill("upos == 'XX'")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("upos is never 'XX'")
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
    expect(page.get_by_role("cell", name="directions *")).to_be_visible()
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
    assert {text: from_left_to_right(page.locator(f"#text-{text} .scored mark")) for text in expected} == expected
    with actstore_serving(store, "--results", out) as url:
        for text, words in expected.items():
            page.goto(f"{url}/#text?text={text}")
            assert from_left_to_right(settled(page).locator(".scored mark")) == words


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


def test_typing_goes_on_through_a_redraw_and_survives_a_reload(page, url):
    page.goto(f"{url}/#search?model=gpt2")
    where = settled(page).locator("input[name=where]")
    entries = page.evaluate("history.length")
    held = []
    page.route("**/v1/contexts*", lambda route: held.append(route))
    page.locator("input[name=like]").fill("the")
    where.click()
    page.keyboard.type("upos = 'NO")
    for _ in " 'NO":
        page.keyboard.press("ArrowLeft")
    while not held:
        page.wait_for_timeout(20)
    held[0].continue_()
    expect(page.get_by_role("heading", name="nearest neighbours")).to_be_visible()
    page.unroute("**/v1/contexts*")
    page.keyboard.type("=")
    expect(where).to_have_value("upos == 'NO")
    assert page.evaluate("history.length") == entries + 1

    page.keyboard.press("End")
    page.reload()
    expect(settled(page).locator("input[name=where]")).to_be_focused()
    page.keyboard.type("UN'\n")
    expect(page.get_by_text("by cosine, where upos == 'NOUN'")).to_be_visible()
    page.get_by_role("link", name="Store").click()
    settled(page).get_by_role("link", name="Search").click()
    expect(where).to_have_value("upos == 'NOUN'")
    page.go_back()
    page.go_back()
    where.focus()
    page.go_back()
    expect(where).to_have_value("")


def test_a_hit_opens_with_its_own_label_and_model_and_back_returns_to_it(page, url):
    page.goto(f"{url}/#search?task=mood&model=gpt2&label=plain&k=50")
    row = settled(page).locator("tbody tr").nth(70)
    expected = float(row.locator("td").first.inner_text())
    link = row.get_by_role("link", name=TEXT_LINK)
    link.scroll_into_view_if_needed()
    scroll = page.evaluate("scrollY")
    link.click()
    assert "for the label “plain”" in settled(page).locator("main").inner_text()
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == scroll > 900
    assert float(row.locator("td").first.inner_text()) == expected

    page.goto(f"{url}/#search?task=upos&model=gpt2&label=VERB")
    expected = first_cells(page)[3]
    page.get_by_role("link", name=TEXT_LINK).nth(3).click()
    assert scores_shown(page, ".hit") == pytest.approx([expected], rel=0.006, abs=0.001)
    page.goto(f"{url}/#search?like=the&model=gpt2")
    word = settled(page).locator("td mark").first.inner_text()
    page.get_by_role("link", name=TEXT_LINK).first.click()
    expect(page.locator(".cell:has(.hit) mark")).to_have_text(word)
    expect(page.locator("select[name=model]")).to_have_value("gpt2")


def test_a_reading_opens_at_the_page_of_its_hit_and_either_label_has_its_sign(url):
    def reading(parameters):
        return json.loads(fetch(f"{url}/v1/reading?model=gpt2&task=mood&text=1&{parameters}")[1])

    whole = reading("label=plain")
    other = reading(f"label={quote(whole['labels'][0])}")
    assert [row["score"] for row in whole["rows"]] == pytest.approx([-row["score"] for row in other["rows"]])
    later = reading(f"label=plain&limit=2&start={whole['rows'][5]['end'] - 1}")
    assert (later["offset"], later["html"].count(" hit")) == (4, 1)
    assert later["rows"][1]["score"] == pytest.approx(whole["rows"][5]["score"], abs=1e-5)


@pytest.mark.slow
def test_a_low_confusion_is_marked_and_its_examples_come_into_sight(page, url):
    page.goto(f"{url}/#results?model=gpt2&task=upos&layer=2")
    confusion = settled(page).locator(".sides a[name*=' as ']").last
    confusion.click()
    expect(page.get_by_role("heading", name="taken for")).to_be_in_viewport()
    expect(confusion).to_have_attribute("aria-current", "true")


@pytest.mark.slow
def test_single_heads_have_one_star_a_baseline_and_no_dead_links(page, url, served):
    summary = open_results(served / "results").table("summary", component="attn")
    best = summary.loc[summary["validation_score"].idxmax()]
    page.goto(f"{url}/#results?run={best['run']}")
    settled(page).locator(".best").click()
    name = f"head {best['head']} ({best['best_layer'] - 1}.{best['head']} in papers)"
    expect(page.get_by_role("heading", name=f"Number at layer {best['best_layer']}, {name}")).to_be_visible()
    expect(page.get_by_text("best head for Number")).to_contain_text(f"gives {best['majority_accuracy']:.3f}")
    expect(page.get_by_text("--head-predictions")).to_be_visible()
    assert page.get_by_role("alert").count() == page.get_by_role("link", name="Top contexts").count() == 0


@pytest.mark.slow
def test_a_chosen_point_keeps_its_links_and_two_values_have_two_hues(page, url):
    page.goto(f"{url}/#projection?where=upos in ('NOUN', 'PROPN')")
    swatches = settled(page).locator(".legend i").evaluate_all("all => all.map(one => one.style.background)")
    first, second = (np.array(re.findall(r"\d+", swatch), int) for swatch in swatches)
    assert np.abs(first - second).max() > 100
    page.locator("circle").last.dispatch_event("click")
    chosen = page.locator(".pointed").inner_html()
    page.locator("circle").first.dispatch_event("mouseenter")
    assert page.locator(".pointed").inner_html() == chosen
    word = page.locator(".pointed mark").inner_text()
    page.get_by_role("link", name=TEXT_LINK).click()
    expect(page.locator(".cell:has(.hit) mark")).to_have_text(word)
    page.go_back()
    expect(page.locator(".pointed mark")).to_have_text(word)
    assert page.evaluate("import('./static/parts.js').then(({ brief }) => brief(2019))") == "2019"


@pytest.mark.slow
def test_what_cannot_be_shown_is_said_in_a_sentence(page, url):
    for address, role, sentence in (
        ("results?run=r0", "note", "There is no run “r0” here"),
        ("results?task=upos&layer=9", "note", "no result for upos at layer 9"),
        ("search?model=llama", "note", "There is no model “llama” here, so this shows “bert”"),
        ("text?text=one", "alert", "The text must be a whole number"),
        ("search?dim=1.5", "alert", "The dimension must be a whole number"),
        ("search?unit=subword&like=zebrafish", "alert", "The tokenizer may cut it into several"),
    ):
        page.goto(f"{url}/#{address}")
        expect(page.get_by_role(role)).to_contain_text(sentence)
    page.goto(f"{url}/#search?unit=subword&like=the&model=gpt2")
    expect(page.locator(".card > p mark")).to_have_text(re.compile("^ ?the$"))
    page.get_by_role("link", name="Neighbours").first.click()
    settled(page).locator("select[name=model]").select_option("bert")
    expect(page.get_by_role("alert")).to_contain_text("is one of gpt2, and bert cuts")

    page.route("**/v1/texts*", lambda route: route.abort(), times=1)
    page.get_by_role("link", name="Store").click()
    expect(page.get_by_role("alert")).to_contain_text("The service did not answer")
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("heading", name="Texts")).to_be_visible()
