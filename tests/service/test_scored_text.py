"""The drawing of scored text, as browsers lay it out."""

import json
import queue
import re
import shutil
import subprocess
from itertools import pairwise
from urllib.parse import unquote

import pytest

from actstore.figures.scored_text import Mark, lay_out
from actstore.report.html import template
from tests.support.servers import serving

ARABIC = "ذهب الولد إلى <b> New York 2024 صباحا."
LONG = "The unbelievably longwinded committee reconsidered the internationalisation of the thing, and then left. " * 4
# For each text: the box of every word, with those of its letters, marks and notes, and the width of its plain self.
MEASURE = """() => {
  const box = (node) => node.getBoundingClientRect().toJSON();
  const inner = (node) => { const range = new Range(); range.selectNodeContents(node); return box(range); };
  const plainWidth = (text) => {
    const node = document.body.appendChild(document.createElement("span"));
    node.textContent = text;
    const { width } = box(node);
    node.remove();
    return width;
  };
  return [...document.querySelectorAll(".scored")].map((line) => [...line.querySelectorAll(".word")].map((word) => {
    const letters = [...word.querySelectorAll(".letters")];
    const text = letters.map((node) => node.textContent).join("");
    const all = (selector) => [...word.querySelectorAll(selector)].map(box);
    const boxes = { letters: letters.map(inner), marks: all("mark"), notes: all(".said") };
    return { text, plain: plainWidth(text), ...box(word), ...boxes };
  }));
}"""


def marks_on(text, pattern):
    return [Mark(*found.span(), "marked", "NOUN (0.123)") for found in re.finditer(pattern, text)]


def page_of_texts():
    # Each Arabic letter is two tokens, as it is for a tokenizer of bytes.
    twice = [mark for mark in marks_on(ARABIC, r"\S") for _ in range(1 + (ARABIC[mark.start] > "z"))]
    lines = [lay_out(ARABIC, twice), lay_out(LONG, marks_on(LONG, r" ?\w{1,5}|[,.]"))]
    style = template("scored_text.css").render()
    style += "body { width: 700px } .scored[dir=rtl] { width: 8000px }"
    drawn = template("reading.html").render(legend={}, lines=lines)
    return f'<!doctype html><meta charset="utf-8"><style>{style}</style><body>{drawn}'


def assert_well_drawn(arabic, english):
    assert [word["text"] for word in arabic] == ARABIC.split()
    for word in arabic:
        if word["text"][0] > "z":  # loose letters would be much wider than joined ones
            assert word["letters"][0]["width"] == pytest.approx(word["plain"], abs=1.5)
            assert len(word["notes"]) == 2 * len(word["text"]) - word["text"].count(".")
            assert word["notes"][0]["x"] > word["notes"][1]["x"]
        else:
            lefts = [mark["x"] for mark in word["marks"]]
            assert lefts == sorted(lefts)
    assert max(word["top"] for word in arabic) < min(word["bottom"] for word in arabic)
    for one, other in pairwise(arabic):
        is_english = one["text"].isascii() and other["text"].isascii()
        assert (one["x"] < other["x"]) == is_english

    assert [word["text"] for word in english] == LONG.split()
    assert len({word["y"] for word in english}) > 5
    for word in english:
        assert len({round(mark["y"]) for mark in word["marks"]}) == 1
        assert word["right"] <= 709
        for mark, note in zip(word["marks"], word["notes"], strict=True):
            assert note["left"] < mark["left"] + mark["width"] / 2 < note["right"]
            assert -1 <= note["top"] - mark["bottom"] < 8


def test_chromium_keeps_words_whole_and_letters_joined(browser):
    page = browser.new_page()
    page.set_content(page_of_texts())
    assert page.locator(".unscored").all_inner_texts() == [ARABIC]
    assert page.locator(".unscored [dir=ltr]").all_inner_texts() == ["<b>", "New", "York", "2024"]
    assert_well_drawn(*page.evaluate(MEASURE))
    page.close()


@pytest.mark.slow
def test_firefox_keeps_words_whole_and_letters_joined(tmp_path):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if not program:
        pytest.skip("needs Firefox on PATH")
    # Each word is sent on its own, since a request's line has a limit.
    script = f"""for (const message of ({MEASURE})().flatMap((words) => [...words, "end"])) {{
      await fetch("/measured?" + encodeURIComponent(JSON.stringify(message)));
    }}"""
    page = f'{page_of_texts()}<script type="module">{script}</script>'
    measured = queue.Queue()

    def answer(_, path):
        if path.startswith("/measured?"):
            measured.put(json.loads(unquote(path.partition("?")[2])))
        return 200, {"Content-Type": "text/html"}, page.encode() if path == "/" else b""

    with serving(answer) as url:
        # With this server as its proxy, Firefox's own background requests go nowhere else.
        port = int(url.rpartition(":")[2])
        preferences = {"network.proxy.type": 1, "network.trr.mode": 5, "network.proxy.failover_direct": False}
        preferences |= {"network.proxy.allow_bypass": False, "network.connectivity-service.enabled": False}
        for scheme in ("http", "ssl"):
            preferences |= {f"network.proxy.{scheme}": "127.0.0.1", f"network.proxy.{scheme}_port": port}
        lines = [f'user_pref("{name}", {json.dumps(value)});' for name, value in preferences.items()]
        (tmp_path / "user.js").write_text("\n".join(lines))
        firefox = subprocess.Popen([program, "--headless", "--no-remote", "--profile", tmp_path, f"{url}/"])
        try:
            assert_well_drawn(*[list(iter(lambda: measured.get(timeout=180), "end")) for _ in range(2)])
        finally:
            firefox.terminate()
            firefox.wait()


def cells_of(text, pattern):
    words = lay_out(text, marks_on(text, pattern)).words
    return [["".join(piece for piece, _ in cell.pieces) for cell in word.cells] for word in words if word.cells]


def test_a_text_is_cut_only_where_its_script_allows():
    assert cells_of("cats, sat", r" ?\w\w|,") == [["ca", "ts", ","], ["sa", "t"]]
    assert cells_of("नमस्ते", ".") == [["न", "म", "स्ते"]]
    assert cells_of("你好，世界", ".") == [["你"], ["好", "，"], ["世"], ["界"]]
    assert cells_of("👩‍💻🇫🇷", ".") == [["👩‍💻"], ["🇫🇷"]]
    assert cells_of("in New York now", "New York") == [["New York"]]
    assert cells_of("a\n\nb", "(?s).") == [["a"], ["↵"], ["↵"], ["b"]]


@pytest.mark.parametrize("text", ["", " ", "a  b\t", " عالم. ok "])
def test_no_character_and_no_score_is_lost(text):
    marks = [Mark(0, 0, "marked", "first"), *marks_on(text, "(?s)."), Mark(len(text), len(text), "marked", "last")]
    words = lay_out(text, marks).words
    assert sum(len(cell.marks) for word in words for cell in word.cells) == len(marks)
    assert re.sub("[␣⇥∅]", "", "".join(word.text for word in words)) == text
