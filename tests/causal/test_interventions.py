from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel

from actstore import ActstoreError
from actstore.causal import Ablate, Add, Erase, Remove, intervene
from actstore.extract import extract_activations
from actstore.models.checking import neighbours
from actstore.models.weights import loading
from actstore.probes import compare, open_results
from actstore.probes.erasers import Eraser
from tests.support.editing import Hooked
from tests.support.models import HEADS, WIDTH

MEASURES = ["logit_diff", "kl", "loss"]


def cases(attn_width):
    """Edits, each with what it does to one text's values."""
    random = np.random.default_rng(0)
    vector, two, of_heads = (random.normal(size=shape) for shape in (WIDTH, (2, WIDTH), attn_width))
    eraser = Eraser({"mean": vector, "read": two / 6, "write": two[::-1] / 6})
    outside, head = np.eye(WIDTH) - np.linalg.pinv(two) @ two, np.arange(attn_width) // (attn_width // HEADS)
    return [
        (Add(vector, 0, 0.5), lambda x: x + 0.5 * vector),
        (Add(vector, 3, -2), lambda x: x - 2 * vector),
        (Add(of_heads, 2, component="attn"), lambda x: x + of_heads),
        (Add(vector, 1, component="mlp_out", where="position == 1"), lambda x: x + at(x, 1) * vector),
        (Remove(two, [1, 2]), lambda x: x @ outside),
        (Remove(two, 2, component="attn_out"), lambda x: x @ outside),
        (Erase(eraser, 2), lambda x: x - (x - vector) @ two.T @ two[::-1] / 36),
        (Ablate(1, heads=[1, 3]), lambda x: x * ~np.isin(head, [1, 3])),
        (Ablate(3, heads=0, mean=of_heads[head == 0]), lambda x: np.where(head == 0, of_heads, x)),
        (Ablate(2, "mlp_out"), lambda x: 0 * x),
        (Ablate("1-3", "attn_out", mean=vector), lambda x: 0 * x + vector),
    ]


def at(values, position):
    return (np.arange(values.shape[1]) == position)[:, None]


def by_hooks(plain, edit, change):
    return plain.changing(edit.component, edit.layers, lambda x: torch.as_tensor(change(x.numpy()), dtype=x.dtype))


def row_of(table, edit):
    return (
        table.query("control == ''")
        .set_index(["component", "layer", "edit"])
        .loc[edit.component, edit.layers[0], edit.name]
    )


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("gpt2", "packed"),
        ("gpt2", "apart"),
        ("olmo2", "packed"),
        ("mixtral", "packed"),
        ("gemma2", "packed"),
        pytest.param("gpt2", "workers", marks=pytest.mark.slow),
        *(
            pytest.param(family, how, marks=pytest.mark.slow)
            for family in ("olmo2", "mixtral")
            for how in ("apart", "workers")
        ),
    ],
)
def test_every_edit_equals_plain_hooks(family, how, headed, prompts, monkeypatch):
    if how == "apart":
        monkeypatch.setattr(neighbours.NeighbourTrial, "packs", lambda *_: False)
    plain, edits = Hooked(headed(family)), cases(48 if family in ("mixtral", "gemma2") else WIDTH)
    settings = {"workers": 2} if how == "workers" else {}
    table = intervene(headed(family), prompts, [edit for edit, _ in edits], controls=1, **settings).table(
        "interventions"
    )
    unedited = table[table["edit"] == "none"][MEASURES]
    np.testing.assert_allclose(unedited, [plain.measures(prompts, lambda _: nullcontext())], atol=1e-4)
    for edit, change in edits:
        expected = plain.measures(prompts, lambda _, edit=edit, change=change: by_hooks(plain, edit, change))
        assert expected[1] > 1e-4
        np.testing.assert_allclose(row_of(table, edit)[MEASURES].astype(float), expected, atol=2e-4, err_msg=str(edit))


@torch.no_grad()
def test_a_masked_model_with_norms_after_its_sums_reads_answers_at_its_mask(headed):
    plain, edits = Hooked(headed("bert")), cases(WIDTH)
    rows = [("The [MASK] sat down.", "cat", "zebras"), ("She was [MASK].", "quux", "here"), ("[MASK] ran", "he", "it")]
    prompts = pd.DataFrame(rows, columns=["text", "answer", "distractor"])
    table = intervene(headed("bert"), prompts, [edit for edit, _ in edits], controls=0).table("interventions")
    for edit, change in edits:
        with by_hooks(plain, edit, change):
            expected = np.mean([plain.logit_diff(*row) for row in rows])
        assert row_of(table, edit)["logit_diff"] == pytest.approx(expected, abs=2e-4), str(edit)
    with pytest.raises(ActstoreError, match=r"text 0 needs one \[MASK\]"):
        intervene(headed("bert"), prompts.assign(text="No mask."), edits[0][0])


def test_where_picks_the_last_token_or_words(headed, prompts):
    plain, vector = Hooked(headed("gpt2")), np.linspace(-1, 1, WIDTH)
    edits = [Add(vector, 1, where="last", name="last"), Add(vector, 1, where="lower == 'the'", name="the")]
    table = intervene(headed("gpt2"), prompts, edits, controls=0).table("interventions")

    def places(edit, text):
        words = [plain.tokenizer.decode([id]).strip().lower() for id in plain.ids(text)]
        return [len(words) - 1] if edit.name == "last" else [n for n, word in enumerate(words) if word == "the"]

    for edit in edits:

        def editing(text, edit=edit):
            return by_hooks(plain, edit, lambda x: x + sum(at(x, n) for n in places(edit, text)) * vector)

        np.testing.assert_allclose(
            row_of(table, edit)[MEASURES].astype(float), plain.measures(prompts, editing), atol=2e-4
        )


def test_strength_0_changes_nothing_and_controls_tell_a_real_direction_from_a_random_one(headed, prompts, notices):
    plain, data = Hooked(headed("gpt2")), prompts.assign(answer=" the", distractor=" a")
    answer, distractor = plain.model.lm_head.weight[[plain.ids(" the")[0], plain.ids(" a")[0]]]
    toward, other = answer - distractor, np.random.default_rng(5).normal(size=WIDTH) / 4
    edits = [Add(toward, 3, 0), Add(toward, 3, 2), Add(other, 3, 2, name="other"), Add(toward, 3, 1000)]
    table = intervene(headed("gpt2"), data, edits).table("interventions")
    none, zero, real, random, huge = (row for _, row in table[table["control"] == ""].iterrows())
    assert (zero[MEASURES].tolist(), zero["kl"], zero["p"]) == (none[MEASURES].tolist(), 0, 1)
    assert (real["p"], real["beats_controls"], random["beats_controls"]) == (pytest.approx(1 / 21), True, False)
    assert real["logit_diff_low"] < real["logit_diff"] < real["logit_diff_high"]
    assert table["control"].tolist() == ["", *["", "random"] * 4]
    assert huge["broken"] == (huge["loss"] > none["loss"] + 1)
    assert ("broken the model" in notices.text) == table.query("control == ''")["broken"].any()


def test_the_layers_below_an_edit_run_once_and_a_users_model_is_left_as_it_was(headed, prompts):
    plain, calls = Hooked(headed("gpt2")), []
    model = plain.model.train()
    model.transformer.h[0].mlp.register_forward_hook(lambda *_: calls.append(1))

    def state():
        return [(set(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]

    def count(strengths):
        calls.clear()
        intervene(model, prompts, [Add(np.ones(WIDTH), 2, strength) for strength in strengths], controls=3)
        return len(calls)

    before = state()
    assert count([1]) == count(range(10))
    failing = Add(np.ones(WIDTH), 2)
    failing.changed = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        intervene(model, prompts, failing)
    assert state() == before
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_a_second_call_computes_only_what_differs(headed, prompts, tmp_path, notices):
    vector = np.linspace(-1, 1, WIDTH)

    def table(edits, data=prompts, model="gpt2", out=tmp_path):
        rows = intervene(headed(model), data, edits, controls=2, out=out, name="m").table("interventions")
        return rows[["edit", "layer", "control", *MEASURES]].sort_values(["layer", "control"], ignore_index=True)

    first = table([Add(vector, 1)])
    pd.testing.assert_frame_equal(table([Add(vector, 1)]), first, check_dtype=False)
    assert "2 of 2 results are already" in notices.text
    for further in (
        {"edits": [Add(vector, 1), Add(vector, 2)]},
        {"edits": [Add(-vector, 1)]},
        {"edits": [Add(vector, 1)], "data": prompts.assign(answer=" to")},
        {"edits": [Add(vector, 1)], "model": "olmo2"},
        {"edits": [Add(vector, 1)]},
    ):
        pd.testing.assert_frame_equal(table(**further), table(**further, out=None), check_dtype=False, atol=1e-5)
    everything = open_results(tmp_path).table("interventions")
    # The same vector at a further layer joins the first run. The other vector, answer and model each have their own.
    assert (everything["run"].nunique(), everything["superseded"].any()) == (4, False)


def test_extraction_under_edits_is_another_model_of_the_store(headed, prompts, store):
    plain, texts, edits = Hooked(headed("gpt2")), prompts["text"].tolist(), cases(WIDTH)[3:5]
    extract_activations(headed("gpt2"), texts, store, final_norm=True)
    settings = {"name": "steered", "final_norm": True, "edits": [edit for edit, _ in edits]}
    opened = extract_activations(headed("gpt2"), texts, store, **settings)
    with torch.no_grad(), by_hooks(plain, *edits[0]), by_hooks(plain, *edits[1]):
        last = [plain.model.transformer(torch.tensor([plain.ids(text)])).last_hidden_state[0] for text in texts]
    both = opened.select(model=["gpt2", "steered"], unit="subword").values
    np.testing.assert_allclose(both[1, 3], torch.cat(last), atol=1e-4)
    np.testing.assert_allclose(both[1, 0], both[0, 0], atol=1e-6)
    cka = (
        compare(opened).similarity.query("model != other_model and layer == other_layer").groupby("layer")["cka"].mean()
    )
    assert cka[0] == pytest.approx(1)
    assert cka[3] < 0.99
    extract_activations(headed("gpt2"), texts, store, components="resid,attn", **settings)
    for other in ([], [edits[0][0]]):
        with pytest.raises(ActstoreError, match="other edits"):
            extract_activations(headed("gpt2"), texts, store, **{**settings, "edits": other})
    with pytest.raises(ActstoreError, match="needs a `name`"):
        extract_activations(headed("gpt2"), texts, store, edits=settings["edits"])


@pytest.mark.parametrize(
    ("edit", "columns", "message"),
    [
        (Add(np.ones(5), 1), {}, "width 5, but the model's have 32"),
        (Add(np.ones(WIDTH), 9), {}, "its layers 0-3"),
        (Add(np.ones(WIDTH), 1, where="position > 900"), {}, "No token passes"),
        (Add(np.ones(WIDTH), 1, where="nonsense > 1"), {}, "Unknown column"),
        (Add(np.ones(WIDTH), 1), {"answer": " "}, "answer of text 0 .* is empty"),
        (Add(np.ones(WIDTH), 1), {"answer": None}, "needs a column named answer"),
    ],
    ids=range(6),
)
def test_bad_input_is_refused_before_the_model_loads(edit, columns, message, headed, prompts, monkeypatch):
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(ActstoreError, match=message):
        intervene(headed("gpt2"), prompts.assign(**columns).dropna(axis=1), [edit])


def test_what_only_a_loaded_model_shows_is_refused_then(headed, prompts):
    with pytest.raises(ActstoreError, match="width 5, but the model's have 32"):
        intervene(headed("gpt2"), prompts, [Add(np.ones(5), 1, component="attn")])
    with pytest.raises(ActstoreError, match="the heads 0-3"):
        intervene(headed("gpt2"), prompts, [Ablate(1, heads=4)])
    with pytest.raises(ActstoreError, match="no output head"):
        intervene(AutoModel.from_pretrained(headed("gpt2")), prompts, [Ablate(1)])
