"""Patching at positions that mean the same, direct effects, and attention patterns."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from actstore import ActstoreError
from actstore.causal import attention, patch
from actstore.compute.hardware import Hardware
from actstore.models import sources
from actstore.models.weights import loading
from actstore.report import write_report
from tests.support.editing import Hooked
from tests.support.models import HEADS, LAYERS, WIDTH, byte_level_tokenizer, tiny_model

ENDINGS = ["was", "was in", "was in the old"]
PAIRS = pd.DataFrame({"text": [f"So the {ending}" for ending in ENDINGS], "answer": " a", "distractor": " the"})
PAIRS["corrupted"] = PAIRS["text"].str.replace("So the", "So a")


@torch.no_grad()
def plain_effect(hooked, component, layer, is_patched, texts=range(3)):
    """`is_patched` takes a text's length, and gives a mask that broadcasts against its values."""
    changes, gaps = [], []
    for row in PAIRS.iloc[list(texts)].itertuples():
        clean = []
        with hooked.changing(component, [layer], lambda x, clean=clean: clean.append(x) or x):
            best = hooked.logit_diff(row.text, row.answer, row.distractor)
        worst = hooked.logit_diff(row.corrupted, row.answer, row.distractor)
        mask = is_patched(clean[0].shape[1])
        with hooked.changing(component, [layer], lambda x, values=clean[0], mask=mask: values.where(mask, x)):
            changes.append(hooked.logit_diff(row.corrupted, row.answer, row.distractor) - worst)
        gaps.append(best - worst)
    return float(sum(changes) / sum(gaps))


def at(place):
    return lambda length: (torch.arange(length) == place % length)[:, None]


def test_a_position_counts_only_the_texts_that_have_it(headed, tmp_path):
    hooked = Hooked(headed("gpt2"))
    lengths = [len(hooked.ids(text)) for text in PAIRS["text"]]
    for align in ("start", "end"):
        table = patch(headed("gpt2"), PAIRS, layers=[1, LAYERS], align=align, out=tmp_path).table("patching")
        for row in table.query("layer == 1").itertuples():
            texts = [n for n, length in enumerate(lengths) if -length <= row.position < length]
            assert row.n_texts == len(texts)
            assert row.effect == pytest.approx(plain_effect(hooked, "resid", 1, at(row.position), texts), abs=2e-3)
    last = table.iloc[-1]
    assert (last["position"], last["n_texts"], last["effect"]) == (-1, 3, pytest.approx(1, abs=1e-3))
    assert write_report(tmp_path).read_text().count("Patching resid of") == 2


def test_a_filter_chooses_the_tokens_for_layers_and_for_heads(headed, tmp_path):
    hooked = Hooked(headed("gpt2"))
    table = patch(headed("gpt2"), PAIRS, component="resid,attn", layers=[2, 3], where="last", out=tmp_path).table(
        "patching"
    )
    assert table.query("component == 'resid' and layer == 3")["effect"].item() == pytest.approx(1, abs=1e-3)
    is_head = torch.arange(WIDTH) // (WIDTH // HEADS) == 1
    expected = plain_effect(hooked, "attn", 2, lambda length: at(-1)(length) & is_head)
    assert table.query("name == '1.1'")["effect"].item() == pytest.approx(expected, abs=2e-3)
    row = patch(headed("gpt2"), PAIRS, layers=1, where="form == 'in'", out=tmp_path).table("patching").iloc[0]
    place = hooked.ids(PAIRS["text"][1]).index(hooked.ids(" in")[0])
    assert (row["n_texts"], row["where"]) == (2, "form == 'in'")
    assert row["effect"] == pytest.approx(plain_effect(hooked, "resid", 1, at(place), [1, 2]), abs=2e-3)
    assert "Only tokens where last are patched" in write_report(tmp_path).read_text()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "gpt_neox"])
def test_direct_effects_add_up_to_the_logit_diff(family, tmp_path):
    model = tiny_model(family, **({"final_logit_softcapping": 2.0} if family == "gemma2" else {}))
    tokenizer = byte_level_tokenizer()
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)  # gains and biases
    table = patch(model, PAIRS.drop(columns="corrupted"), method="direct", tokenizer=tokenizer, out=tmp_path).table(
        "patching"
    )
    answer, distractor = tokenizer(" a the")["input_ids"]
    with torch.no_grad():
        logits = torch.stack(
            [model(torch.tensor([ids])).logits[0, -1] for ids in tokenizer(list(PAIRS["text"]))["input_ids"]]
        )
    expected = float((logits[:, answer] - logits[:, distractor]).mean())
    assert (table["effect"].sum(), table["clean"][0]) == pytest.approx((expected, expected), abs=1e-3)
    assert table["component"].value_counts().to_dict() == {
        "attn": LAYERS * HEADS,
        "mlp_out": LAYERS,
        "embedding": 1,
        "bias": 1,
    }
    if family in ("llama", "gemma2"):  # which have no biases
        assert table.query("component == 'bias'")["effect"].item() == pytest.approx(0, abs=1e-4)
    if family == "llama":
        assert "Direct effects in" in write_report(tmp_path).read_text()


def test_a_heads_direct_effect_is_its_output_through_the_fixed_norm():
    model, tokenizer, seen = tiny_model("gpt2"), byte_level_tokenizer(), {}
    model.transformer.ln_f.weight.data.uniform_(0.5, 2)
    projection, norm = model.transformer.h[1].attn.c_proj, model.transformer.ln_f
    table = patch(model, PAIRS[:1], method="direct", component="attn", layers=2, tokenizer=tokenizer).table("patching")
    for module in (projection, norm):
        module.register_forward_pre_hook(lambda module, x: seen.update({module: x[0][0, -1]}))
    with torch.no_grad():
        model(torch.tensor([tokenizer(PAIRS["text"][0])["input_ids"]]))
        added = torch.einsum("hd,hdw->hw", seen[projection].view(HEADS, -1), projection.weight.view(HEADS, -1, WIDTH))
        normed = norm.weight * (added - added.mean(1, keepdim=True)) / (seen[norm].var(correction=0) + norm.eps).sqrt()
        answer, distractor = model.lm_head.weight[tokenizer(" a the")["input_ids"]]
    np.testing.assert_allclose(table["effect"], normed @ (answer - distractor), atol=1e-4)
    assert table["name"].tolist() == ["1.0", "1.1", "1.2", "1.3"]


def test_direct_effects_are_refused_where_they_are_not_defined(headed):
    for model, rows, message in (
        (headed("gpt2"), PAIRS.assign(answer=" zebras"), "one token each"),
        (headed("gpt2"), PAIRS.drop(columns="distractor"), "column named distractor"),
        (headed("bert"), PAIRS.assign(text="a [MASK]"), "predicts the next token"),
        (tiny_model("opt", do_layer_norm_before=False), PAIRS, "not the sum of what its blocks add"),
    ):
        tokenizer = None if model == headed("bert") else byte_level_tokenizer()
        with pytest.raises(ActstoreError, match=message):
            patch(model, rows, method="direct", tokenizer=tokenizer)


@pytest.mark.slow
def test_direct_effects_of_gpt2_are_those_of_transformer_lens():
    from transformer_lens.model_bridge import TransformerBridge

    text = "When Mary and John went to the store, John gave a drink to"
    row = {"text": text, "answer": " Mary", "distractor": " John"}
    table = patch("gpt2", [row], method="direct", bos=True).table("patching")
    lens = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    lens.enable_compatibility_mode(fold_value_biases=False)  # which would move each head's bias out of it
    with torch.no_grad():
        _, cache = lens.run_with_cache(text)
        direction = lens.W_U[:, lens.to_single_token(" Mary")] - lens.W_U[:, lens.to_single_token(" John")]
        heads = cache.stack_head_results(layer=-1, pos_slice=-1, apply_ln=True)[:, 0] @ direction
        mlps = (
            cache.decompose_resid(layer=-1, mode="mlp", incl_embeds=False, pos_slice=-1, apply_ln=True)[:, 0]
            @ direction
        )
    found = table.query("component == 'attn'").astype({"head": int}).sort_values(["layer", "head"])
    np.testing.assert_allclose(found["effect"], heads, atol=1e-3)
    np.testing.assert_allclose(table.query("component == 'mlp_out'")["effect"], mlps, atol=1e-3)
    assert found.loc[found["effect"].idxmax(), "name"] == "9.9"


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_attention_is_that_of_plain_transformers(family, tiny, tmp_path):
    texts = ["The cat sat on the mat", "It ran"]
    model = transformers.AutoModel.from_pretrained(tiny(family))
    given = model if family == "llama" else tiny(family)
    arrays = attention(given, texts, heads=["2.3", "0.1"], out=tmp_path / "patterns.png")
    assert model.config._attn_implementation == "sdpa"
    model.set_attn_implementation("eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(family))
    for text, array in zip(texts, arrays, strict=True):
        ids = tokenizer(text)["input_ids"]
        with torch.no_grad():
            expected = torch.cat(model(torch.tensor([ids]), output_attentions=True).attentions)
        assert array.dims == ("layer", "head", "query", "key")
        np.testing.assert_allclose(array, expected[[0, 2]][:, [3, 1]], atol=1e-5)
        assert array["key"].values.tolist() == [tokenizer.decode([token]) for token in ids]
    assert arrays[0].sel(layer=3, head=3)["name"] == "2.3"
    assert (tmp_path / "patterns.png").stat().st_size > 10_000


def test_attention_refuses_what_cannot_fit_before_the_model_loads(tiny, monkeypatch):
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(ActstoreError, match="Unknown head 4"):
        attention(tiny("gpt2"), ["a cat"], heads=4)
    with pytest.raises(ActstoreError, match="takes 1 to 128"):
        attention(tiny("gpt2"), ["a cat " * 100])
    monkeypatch.setattr(sources, "survey", lambda *_, **__: Hardware(100_000))
    with pytest.raises(ActstoreError, match=r"Give texts of under \d+ tokens"):
        attention(tiny("gpt2"), ["a cat " * 30])
