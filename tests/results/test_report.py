import re
from html import unescape
from urllib.parse import unquote

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from actstore import ActstoreError
from actstore.extract import add_activations
from actstore.figures import layout
from actstore.figures.comparisons import correlation_figures
from actstore.figures.drawing import STYLE
from actstore.figures.layout import fix_layout
from actstore.figures.scores import probe_figures
from actstore.probes import compare, fit_pca, fit_probes
from actstore.report import sections, write_report
from actstore.results.audit import audit_lines
from actstore.workflows import score
from tests.support.data import planted_classes, text_store

LONG = ["Meta-Llama-3.1-8B-Instruct-fine-tuned-on-everything", "DeepSeek-R1-Distill-Qwen-1.5B"]


@pytest.fixture
def planted(store):
    values, labels = planted_classes(300, 6, 2, layers=3, noise=2)
    return text_store(store, values, label=labels, size=values[0, :, 0] + 4.0571125306510565)


def text_of(page):
    return " ".join(unescape(re.sub(r"<svg.*?</svg>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


def test_the_report_answers_first_and_names_each_run(planted, tmp_path):
    out = tmp_path / "out"
    results = fit_probes(planted, "label", baselines="length", out=out)
    best = results.summary.iloc[0]
    fit_probes(planted, "label", "mlp", max_steps=100, out=out)
    first = text_of(write_report(out, full=True).read_text().partition("<section")[0])
    assert "chosen on validation" in first
    assert (
        f"label ridge {best['best_layer']} {best['tied_layers']} accuracy {best['accuracy']:.3f} "
        f"{best['accuracy_low']:.3f} to {best['accuracy_high']:.3f} {best['selectivity']:.3f} "
        f"majority {best['majority_accuracy']:.3f}, length"
    ) in first
    assert all(line in first for line, _ in audit_lines(results.audit))
    assert "Probes of corpus: mlp on planted resid (max-steps 100" in first
    assert list(out.glob("figures/accuracy-corpus-mlp-on-planted-resid-max-steps-100-*.pdf"))


def test_a_later_probe_keeps_the_earlier_figures_and_each_links_to_its_numbers(tiny_store, tmp_path):
    out, which = tmp_path / "out", {"model": "gpt2", "layers": "1-2"}
    scores = fit_probes(tiny_store, "Number", out=out, **which).scores
    write_report(out, full=True)
    fit_probes(tiny_store, "Number", component="attn", heads=1, out=out, **which)
    for head in (0, 1):
        compare(tiny_store, component="attn", heads=head, out=out, **which)
    page = write_report(out).read_text()
    assert all(f"Number with ridge on {site}: F1 by class" in page for site in ("resid", "attn head 1"))
    assert all(f"CKA: gpt2 attn, head {head} (rows)" in page for head in (0, 1))
    linked = {unquote(name) for name in re.findall(r'href="figures/([^"]+)"', page)}
    assert linked == {path.name for path in (out / "figures").iterdir()}
    assert len(linked) == 3 * page.count("<svg")
    numbers = pd.read_csv(next(out.glob("figures/accuracy-*.csv"))).query("component == 'resid'")
    np.testing.assert_allclose(numbers["accuracy"], scores["accuracy"])


@pytest.mark.slow
def test_the_error_figures_say_what_they_leave_out(tiny_store, tmp_path):
    results = fit_probes(tiny_store, "upos,Number", model="gpt2", layers="1-2", out=tmp_path)
    page = text_of(write_report(results, full=True).read_text())
    of_upos, of_number = (results.errors(task=task) for task in ("upos", "Number"))
    assert re.findall(r"Hard words are the (\d+)", page) == [str(len(of_upos.hard_examples()))]
    tags = of_number.accuracy_by("upos")["upos"].nunique()
    assert re.findall(r"6 most frequent of (\d+) parts of speech", page) == [str(tags)] * (tags > 6)
    assert page.count(f"{results.scores['accuracy_low'][0]:.3f} to {results.scores['accuracy_high'][0]:.3f}")


@pytest.mark.slow
def test_only_what_has_changed_is_drawn_again(planted, tmp_path, monkeypatch):
    out, drawn, rendered = tmp_path / "out", [], sections._rendered
    monkeypatch.setattr(sections, "_rendered", lambda plot, kind: (drawn.append(plot.name), rendered(plot, kind))[1])
    for alpha, layers, expected in ((1, "0-1", 3), (2, "0-1", 3), (2, "0-1", 0), (1, "0-2", 3)):
        drawn.clear()
        page = write_report(fit_probes(planted, "label", alpha=alpha, layers=layers, out=out)).read_text()
        assert len(drawn) == expected
    for kept in out.glob(".report/*"):
        kept.write_text("damaged")
    assert text_of(write_report(out).read_text()) == text_of(page)


def test_a_model_has_one_colour_and_legends_are_whole(planted, store, tmp_path):
    add_activations(np.random.default_rng(0).normal(size=(3, 300, 6)), store, name="another", unit="text")
    both = fit_probes(store, "label", out=tmp_path / "out").plot()[0]
    alone = fit_pca(store, model="planted", out=tmp_path / "out").plot()[0]
    colours = [{line.get_label(): line.get_color() for line in figure.axes[0].lines} for figure in (both, alone)]
    assert colours[0]["planted"] == colours[1]["planted"] != colours[0]["another"]
    entries = [text.get_text() for text in both.legends[0].get_texts()]
    assert entries == ["another", "planted", "95% interval", "control task", "majority class"]
    bare = fit_probes(store, "label", control="none").plot()[0]
    assert "control task" not in [text.get_text() for text in bare.legends[0].get_texts()]


def synthetic(like, models, layers, tasks, steps=False):
    rows = pd.MultiIndex.from_product([models, tasks, range(layers)], names=["model", "task", "layer"]).to_frame(False)
    accuracy = np.random.default_rng(0).uniform(0.6, 0.9, len(rows))
    scores = like.scores.iloc[[0] * len(rows)].reset_index(drop=True).assign(**rows, accuracy=accuracy)
    scores = scores.assign(depth=scores["layer"] / layers)
    if steps:
        scores["step"] = scores["model"].str.extract(r"(\d+)$")[0].astype("Int64")
    curves = scores.drop_duplicates(["model", "task"])[["model", "task", "step"]].reset_index(drop=True)
    return scores, like.summary.iloc[[0] * len(curves)].reset_index(drop=True).assign(**curves, expected_layer=3.0)


@pytest.mark.parametrize(
    ("models", "layers", "tasks"),
    [
        (LONG, 80, [f"card_payment_{name}" for name in ("fee_charged", "not_recognised", "wrong_exchange_rate")]),
        ([f"{LONG[1]}-{n}" for n in range(25)], 32, ["upos", "lemma"]),
        ([f"{LONG[0]}@step{1000 * n}" for n in range(150)], 7, ["upos"]),
    ],
)
def test_nothing_is_clipped_or_overprinted(planted, models, layers, tasks):
    scores, summary = synthetic(fit_probes(planted, "label", layers=0), models, layers, tasks, "@" in models[0])
    with matplotlib.rc_context(STYLE):
        for plot in (*probe_figures(scores, summary), *correlation_figures(scores)):
            figure = plot.figure
            fix_layout(figure)
            whole, drawn = figure.bbox_inches.padded(0.02), figure.get_tightbbox()
            assert all(whole.contains(*corner) for corner in drawn.get_points()), plot.name
            panels = [axes for axes in figure.axes if axes.get_subplotspec()]
            assert min(axes.bbox.width for axes in panels) > 1.5 * figure.dpi, plot.name
            boxes = [part.get_window_extent() for part in (*(axes.title for axes in panels), *figure.legends)]
            assert not any(one.overlaps(other) for n, one in enumerate(boxes) for other in boxes[:n]), plot.name
            assert not any("…" in text.get_text() for axes in panels for text in axes.title.findobj(Text))


def test_a_model_that_has_no_peer_gets_no_map_of_correlations(planted):
    scores, _ = synthetic(fit_probes(planted, "label", layers=0), ["one", "other"], 6, ["upos", "lemma"])
    alone = scores.query("model == 'one'").assign(component="mlp_out")
    (plot,) = correlation_figures(pd.concat([scores, alone], ignore_index=True))
    assert [axes.get_title() for axes in plot.figure.axes if axes.get_title()] == ["ridge, resid"]
    assert not list(correlation_figures(alone))
    assert not list(correlation_figures(scores.query("layer == 0")))


@pytest.mark.slow
def test_labels_stay_apart_and_a_missing_font_is_named(store, monkeypatch, notices):
    values, labels = planted_classes(300, 6, 3)
    names = {"c0000": "card_payment_fee_charged", "c0001": "card_payment_not_recognised", "c0002": "银行卡"}
    monkeypatch.setattr(layout, "_font_with", lambda character: "DejaVu Sans" if ord(character) < 0x3000 else None)
    results = fit_probes(text_store(store, values, label=[names[label] for label in labels]), "label")
    page = write_report(results, full=True).read_text()
    assert all(f">{name}</text>" in page for name in names.values())
    assert "fonts-noto-cjk" in notices.text
    assert layout.tick_labels(["a" * 30 + middle + "b" * 30 for middle in "xy"])[1].endswith("b (2)")


def test_the_transfer_figure_has_the_layer_and_auroc(planted, tmp_path):
    values, labels = planted_classes(200, 6, 2, layers=3, noise=2)
    results = fit_probes(planted, "label", test=text_store(tmp_path / "other.zarr", values, label=labels))
    figure = write_report(results).read_text().partition("Transfer between corpora</h2>")[2]
    row = results.summary.iloc[0]
    assert all(f">{text}</text>" in figure for text in ("AUROC", f"layer {row['best_layer']}", f"{row['auroc']:.2f}"))


def test_the_scored_page_prints_labels_in_colours_that_agree(planted, store, tmp_path):
    results = fit_probes(planted, "label,size:regression", fpr=0.05)
    table = score(results.path, store, tmp_path / "a.html", task="label")
    page = (tmp_path / "a.html").read_text()
    shown = re.findall(r'<strong>(.*?)</strong>.*?<mark class="(high|low)', page, re.DOTALL)
    assert [side == "high" for _, side in shown] == (table["predicted"] == "c0001").tolist()
    for (note, _), row in zip(shown, table.itertuples(), strict=True):
        truth = "✓" if row.label == row.predicted else f"✗ true {row.label}"
        assert note == f"{'⚑ ' * bool(row.flagged)}{row.predicted} ({row.score:.3g}) {truth}"
    assert all(f">{label}</mark>" in page for label in ("c0000", "c0001"))
    score(results.path, store, tmp_path / "a.html", task="size:regression")
    assert not re.search(r"\d\.\d{6}", (tmp_path / "a.html").read_text())
    for name in ("report.html", "scores.csv"):
        with pytest.raises(ActstoreError, match="belongs to a results folder"):
            score(results.path, store, results.path / name, task="label")


def test_the_advice_for_a_single_head_works(tiny_store):
    settings = {"model": "gpt2", "component": "attn", "heads": "each", "layers": 1}
    with pytest.raises(ActstoreError, match="--head-predictions"):
        score((results := fit_probes(tiny_store, "Number", **settings)).path, tiny_store, head=1)
    results = fit_probes(tiny_store, "Number", head_predictions=True, **settings)
    assert score(results.path, tiny_store, head=1)["score"].notna().all()
