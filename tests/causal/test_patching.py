import html

import numpy as np
import pandas as pd
import pytest
import torch

from actstore import ActstoreError
from actstore.causal import patch
from actstore.extract import extract_activations
from actstore.registry import analyse
from actstore.report import write_report
from tests.support.editing import Hooked
from tests.support.models import HEADS

ROWS = [
    ("the and of to a", "the a of to a", " the", " a"),
    ("the to the of and", "the of the of and", " zebras", " quux"),
    ("the of a a to", "the of the and to", " of", " to"),
]
PAIRS = pd.DataFrame(ROWS, columns=["text", "corrupted", "answer", "distractor"])


def effect_by_hooks(plain, site, method):
    def chosen(values):
        if site.component == "attn":
            return torch.arange(values.shape[2]) // (values.shape[2] // HEADS) == int(site.head)
        return (torch.arange(values.shape[1]) == site.position)[:, None]

    change = gap = 0
    for text, corrupted, *answers in ROWS:
        for answer, sign in zip(answers, (1, -1), strict=True):
            clean, share = [], torch.tensor(float(method == "exact"), requires_grad=True)
            with plain.changing(site.component, [site.layer], lambda x, clean=clean: clean.append(x.detach()) or x):
                before = plain.answer_logprob(corrupted, answer).item()
                gap += sign * (plain.answer_logprob(text, answer).item() - before)

            def patched(values, clean=clean[1], share=share):
                return values + share * chosen(values) * (clean - values.detach())

            with plain.changing(site.component, [site.layer], patched):
                after = plain.answer_logprob(corrupted, answer)
            change += sign * (
                after.item() - before if method == "exact" else torch.autograd.grad(after, share)[0].item()
            )
    return change / gap


@pytest.mark.parametrize(("family", "method"), [("gpt2", "exact"), ("gpt2", "attribution"), ("mixtral", "attribution")])
def test_patching_equals_plain_hooks_and_attribution_plain_autograd(family, method, headed):
    plain = Hooked(headed(family))
    table = patch(headed(family), PAIRS, component="resid,attn,mlp_out", layers="0,2", method=method).table("patching")
    assert table.groupby("component").size().to_dict() == {"resid": 12, "attn": HEADS, "mlp_out": 6}
    expected = [effect_by_hooks(plain, site, method) for site in table.itertuples()]
    np.testing.assert_allclose(table["effect"], expected, atol=2e-4, rtol=1e-3)
    assert table["clean"][0] == pytest.approx(np.mean([plain.logit_diff(t, *a).item() for t, _, *a in ROWS]), abs=1e-4)


def test_pairs_that_do_not_line_up_are_named(headed):
    with pytest.raises(ActstoreError, match="text 1 has 6 and 2"):
        patch(headed("gpt2"), PAIRS.replace(ROWS[1][1], "a of"))
    with pytest.raises(ActstoreError, match="column named corrupted"):
        patch(headed("gpt2"), PAIRS.drop(columns="corrupted"))
    with pytest.raises(ActstoreError, match="the same logit_diff"):
        patch(headed("gpt2"), PAIRS.assign(corrupted=PAIRS["text"]))


def test_other_pairs_in_the_same_folder_get_their_own_effects(headed, tmp_path):
    patch(headed("gpt2"), PAIRS, out=tmp_path, layers=1)
    other = PAIRS.assign(corrupted="the to to to to")
    here, alone = (patch(headed("gpt2"), other, out=out, layers="1-2").table("patching") for out in (tmp_path, None))
    np.testing.assert_allclose(here["effect"], alone["effect"], atol=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@torch.no_grad()
def test_logprob_and_entropy_are_those_of_transformers_and_give_minimal_pair_accuracy(family, headed, sample, store):
    plain, texts = Hooked(headed(family)), sample.texts["text"][:24].tolist()
    pairs = pd.DataFrame({"good": texts[::2], "bad": texts[1::2]})
    opened = extract_activations(
        headed(family), pairs, store, components="resid,logprob,entropy", layers=1, bos=True, text_column="good,bad"
    )
    logprobs, entropies = [], []
    for text in opened.texts["text"]:
        ids = [0, *plain.ids(text)]
        before = plain.logprobs(ids)[:-1]
        logprobs.append([0, *before[np.arange(len(before)), ids[1:]].tolist()])
        entropies.append([0, *(-before.exp() * before).sum(1).tolist()])
    for component, expected in (("logprob", logprobs), ("entropy", entropies)):
        values = opened.select(component=component, unit="subword").values.ravel()
        np.testing.assert_allclose(values, np.concatenate(expected), atol=1e-4)
    sums = pd.Series(map(sum, logprobs), opened.texts["text"])
    np.testing.assert_allclose(
        opened.select(component="logprob", unit="text", pool="sum").values.ravel(), sums, atol=1e-3
    )
    accuracy = analyse("pairs", opened, None).table("pairs")["accuracy"]
    assert accuracy.tolist() == [np.mean(sums[pairs["good"]].values > sums[pairs["bad"]].values)]


def test_a_masked_model_has_no_logprob(headed, store):
    with pytest.raises(ActstoreError, match="predicts the next token"):
        extract_activations(headed("bert"), ["A cat."], store, components="logprob")


@pytest.mark.slow
def test_gpt2_gives_the_reference_effects_and_agrees_with_transformer_lens(corpora):
    from benchmarks.causal import lens_model, patch_with_lens

    data = corpora / "names/names.csv"
    table = patch("gpt2", data, component="resid,attn", bos=True).table("patching")
    assert table[["clean", "corrupted"]].iloc[0].tolist() == pytest.approx([3.390, -3.390], abs=0.005)
    resid = table.query("component == 'resid'").pivot(index="layer", columns="position", values="effect")
    heads, layers = table.query("component == 'attn'").set_index(["layer", "head"])["effect"], [0, 6, 7, 8, 9, 10]
    assert resid[10][layers].tolist() == pytest.approx([1, 0.977, 0.932, 0.632, 0.050, -0.037], abs=0.005)
    assert resid[14][layers].tolist() == pytest.approx([0, 0, 0.022, 0.347, 0.930, 1.020], abs=0.005)
    expected = {
        (6, "5"): 0.300,
        (9, "6"): 0.265,
        (9, "10"): 0.242,
        (10, "9"): 0.225,
        (11, "7"): -0.564,
        (12, "10"): -0.272,
    }
    assert {site: heads[site] for site in expected} == pytest.approx(expected, abs=0.005)
    np.testing.assert_allclose(resid[:12], patch_with_lens(lens_model("gpt2"), pd.read_csv(data)), atol=1e-3)


@pytest.mark.slow
def test_gpt2_gives_the_reference_accuracy_on_minimal_pairs(corpora, store):
    settings = {"text_column": "sentence_good,sentence_bad", "components": "logprob", "unit": "text", "pool": "sum"}
    extract_activations("gpt2", corpora / "blimp", store, bos=True, **settings)
    assert analyse("pairs", store, None).table("pairs")["accuracy"][0] == pytest.approx(0.966, abs=0.003)


def test_patching_with_other_answers_keeps_the_earlier_figures(headed, tmp_path):
    for answer in (" the", " a"):
        pairs = pd.DataFrame({"text": ["the and of"], "corrupted": "the a of", "answer": answer, "distractor": " of"})
        page = write_report(patch(headed("gpt2"), pairs, layers=1, out=tmp_path), full=True).read_text()
    assert len(list((tmp_path / "figures").glob("patching*.png"))) == 2
    assert all(f"answer ' {answer}'" in html.unescape(page) for answer in ("the", "a"))
