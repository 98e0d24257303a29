"""The report of a folder that has every kind of analysis: what opens it, and what each figure's numbers are."""

import base64
import io
import re
from html import unescape

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from actstore.causal import Add, intervene, patch
from actstore.causal.figures import with_filters_in_names
from actstore.extract import add_activations, extract_activations
from actstore.figures.drawing import STYLE, Plot
from actstore.figures.layout import fix_layout
from actstore.figures.listing import number
from actstore.figures.scores import probe_figures
from actstore.probes import compare, fit_pca, fit_probes, load_probe, open_results, regress, steer
from actstore.registry import ANALYSES, analyse, analysis_named
from actstore.report import write_report
from actstore.results.view import results_of_run
from actstore.workflows import lens, rank_analogies, score
from tests.support.data import planted_classes, text_store
from tests.support.editing import save_with_head

PROMPTS = pd.DataFrame(
    {
        "text": [f"the {noun} is on the" for noun in "abcd"],
        "corrupted": "the f is on the",
        "answer": " a",
        "distractor": " b",
    }
)


@pytest.fixture(scope="module")
def every_kind(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("every_kind")
    model = save_with_head(folder / "tiny", "gpt2")
    store = folder / "s.zarr"
    out = folder / "results"
    extract_activations(model, sample, store, components="resid,attn")
    fit_probes(store, "upos,Number,Tense", "ridge,mean-diff", baselines="ngrams", alpha=1, out=out)
    fit_probes(store, "Number", component="attn", heads="each", alpha=1, out=out)
    fit_pca(store, out=out)
    fit_pca(store, component="attn", heads="each", out=out)
    compare(store, out=out)
    lens(store, out=out)
    steer(store, "Number", layers="1-2", max_steps=20, out=out)
    analyse("erase", store, out, task="Number", layers="1-2", max_steps=20)
    add_activations(np.random.default_rng(0).normal(size=(len(sample.words), 5)), store, name="brain")
    regress(store, "brain", alpha=10, out=out)
    (folder / "a.txt").write_text("the and of to\nof to in a\n")
    rank_analogies(model, folder / "a.txt", out=out)
    texts = sample.texts["text"][:12]
    extract_activations(
        model,
        pd.DataFrame({"good": texts, "bad": texts + " no"}),
        folder / "p.zarr",
        components="logprob",
        text_column="good,bad",
    )
    analyse("pairs", folder / "p.zarr", out)

    probe = load_probe(out, 2, task="Number", probe="ridge", component="resid")
    intervene(model, PROMPTS, [Add(probe, strength=strength) for strength in (1, 4)], controls=5, generate=4, out=out)
    filters = ["position == 0", "position > 0"]
    edits = [Add(np.linspace(-1, 1, 32), 1, where=where) for where in filters]
    edits += [Add(np.linspace(-1, 1, 32), 2, where=where) for where in reversed(filters)]
    intervene(model, PROMPTS, edits, controls=0, out=out)
    patch(model, PROMPTS, component="resid,mlp_out", out=out)
    patch(model, PROMPTS, component="attn", out=out)
    patch(model, PROMPTS, method="direct", out=out)
    return open_results(out)


def opening_of(results):
    page = write_report(results).read_text().partition("<body>")[2].partition("<section")[0]
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page)).split())


@pytest.mark.slow
def test_every_kind_of_analysis_opens_with_its_verdict(every_kind):
    assert {entry["analysis"] for entry in every_kind.runs.values()} == set(ANALYSES)
    opening = opening_of(every_kind)
    for run, entry in every_kind.runs.items():
        analysis = analysis_named(entry["analysis"])
        verdicts = list(analysis.verdicts(every_kind.table(analysis.table, run=run)))
        assert verdicts or entry["analysis"] == "probe"
        assert all(verdict in opening for verdict in verdicts)

    table = every_kind.table
    direct = table("patching").query("method == 'direct'")
    heads = table("patching", component="attn").query("method == 'exact'")
    head = heads.loc[heads["effect"].abs().idxmax()]
    filtered = table("interventions").query("where == 'position > 0'")
    plain = table("interventions").query("edit == 'none'")["logit_diff"].iloc[0]
    furthest = max(filtered["logit_diff"], key=lambda value: abs(value - plain))
    expected = [
        "answer ' a', distractor ' b'",
        "With 5 controls, p cannot fall below 0.05",
        "add where position > 0 at resid",
        f"from {plain:z.3f} to {furthest:z.3f}",
        f"is {direct['effect'].sum():z.3f}. The largest direct effects",
        f"head {head['head']} ({head['layer'] - 1}.{head['head']} in papers) with {head['effect']:z.3f}",
        f"mean R² {table('regression')['r2'].max():z.3f}",
        f"runs from {table('similarity')['cka'].min():.2f}",
        f"{table('dimensionality', component='resid')['id90'].max()} at layer",
        f"each form's most frequent label {table('scores', component='attn')['type_accuracy'].iloc[0]:.3f}",
        "does not run the model",
        "4 texts are too few for an interval",
    ]
    assert [words for words in expected if words not in opening] == []


def values_drawn(figure):
    """The heights of lines, the lengths of bars and the cells of heatmaps."""
    for axes in (axes for axes in figure.axes if axes.get_subplotspec()):
        for line in axes.lines:
            if type(line).__name__ != "AxLine":
                yield from line.get_ydata()
        yield from (bar.get_width() for bar in axes.patches)
        for image in axes.images:
            yield from image.get_array().compressed()


@pytest.mark.slow
def test_every_figure_has_its_own_numbers_and_fits_a_page(every_kind):
    panels_by_name = {}
    with matplotlib.rc_context(STYLE):
        for run, entry in every_kind.runs.items():
            items = analysis_named(entry["analysis"]).figures(results_of_run(every_kind, run), run, True)
            for plot in (item for item in items if isinstance(item, Plot)):
                listed = plot.numbers.select_dtypes("number").to_numpy(float, na_value=np.nan).ravel()
                drawn = np.array(list(values_drawn(plot.figure)), float)
                assert len(drawn), plot.name
                assert all(np.isclose(listed, value).any() for value in drawn[np.isfinite(drawn)]), plot.name
                fix_layout(plot.figure)
                smallest = min(text.get_fontsize() for text in plot.figure.findobj(Text) if text.get_text())
                assert smallest * min(6.5 / plot.figure.get_figwidth(), 1) >= 6.9, plot.name
                panels_by_name.setdefault(plot.name, plot.figure.axes)

    probes, *effects = panels_by_name["effect-by-layer-tiny"]
    assert probes.get_title() == "probes of Number"
    assert effects[0].get_ylim() == effects[1].get_ylim()
    colours = {line.get_label(): line.get_color() for line in panels_by_name["accuracy"][0].lines}
    assert colours["tiny, ridge"] != colours["tiny, mean-diff"]
    assert "n-grams" in colours


def test_outliers_in_cka_are_told_in_the_terminal_and_the_report(store, notices):
    values = np.random.default_rng(0).normal(size=(2, 100, 6))
    values[1, 0] *= 1000
    results = compare(text_store(store, values))
    assert results.table("similarity").groupby("layer")["outlier_rows"].max().tolist() == [0, 1]
    for said in (notices.text, opening_of(results)):
        assert "planted has rows with over 10 times the median norm" in said
    (encoded,) = re.findall(r'base64,([^"]+)">Numbers', write_report(results).read_text())
    numbers = pd.read_csv(io.BytesIO(base64.b64decode(encoded)))
    np.testing.assert_allclose(numbers["cka"], results.table("similarity")["cka"])


def test_a_missing_depth_has_its_true_reason(store):
    values, labels = planted_classes(200, 6, 2, noise=0.1)
    noise = np.random.default_rng(7).choice(["a", "b"], 200)
    store = text_store(store, np.concatenate([values, values]), label=labels, same=labels, noise=noise)
    results = fit_probes(store, "label,same,noise", alpha=1, control="none")
    *_, listing = probe_figures(results.scores, results.summary)
    reasons = dict(zip(listing.table["task"], listing.table["reason"], strict=True))
    flat = "never rises above layer 0"
    assert reasons == {"label": flat, "same": flat, "noise": "no better than chance"}


def test_a_scored_page_says_where_its_probe_was_fitted(tiny_store, tmp_path):
    results = fit_probes(tiny_store, "Number", model="gpt2", layers=1, where="upos == 'NOUN'", alpha=1, control="none")
    score(results.path, tiny_store, tmp_path / "a.html", where="text < 2")
    assert "fitted only where upos == 'NOUN'" in unescape((tmp_path / "a.html").read_text())


def test_edits_are_named_by_their_filters_unless_that_would_join_two():
    columns = {"edit": ["add", "add 2", "add", "add 2"], "layer": [1, 1, 2, 2], "where": ["a", "b", "b", "a"]}
    names = with_filters_in_names(pd.DataFrame(columns))["edit"]
    assert names.tolist() == ["add where a", "add where b", "add where b", "add where a"]
    names = with_filters_in_names(pd.DataFrame(columns | {"where": ["a", "a", "b", "a"]}))["edit"]
    assert names.tolist()[:2] == ["add where a", "add 2 where a"]
    assert number(-0.0004) == "0.000"
