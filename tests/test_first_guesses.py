"""What users try before they read the reference: imports, spellings, counting from the end, and substrings."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import actstore
from actstore import ActstoreError, add_activations, extract_activations, fit_probes, load_probe, open_store, score
from actstore.causal import Ablate, Add, Together, editing, intervene
from actstore.cli import main
from actstore.workflows import generate

TEXTS = ["The dog is running.", "Are cats sleeping?", "No.", "A bird sings all day long"]


@pytest.fixture(scope="module")
def texts_store(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("guesses") / "texts.zarr"
    extract_activations(tiny("gpt2"), TEXTS[:2], path)
    extract_activations(tiny("gpt2"), TEXTS[2:], path, append=True)
    return open_store(path)


@pytest.fixture(scope="module")
def last_layer(texts_store):
    return int(texts_store.select().layer.max())


def test_the_everyday_names_are_those_of_their_packages():
    for name in actstore.__all__:
        assert getattr(actstore, name).__name__ == name


def test_singular_and_plural_keywords_mean_the_same(tiny, tiny_store, store, tmp_path):
    opened = open_store(tiny_store)
    expected = opened.select("gpt2", "attn", [1], heads=[1]).values
    assert np.array_equal(opened.select(models=["gpt2"], components=["attn"], layer=1, head=1).values, expected)
    assert np.array_equal(next(iter(opened.batches("gpt2", layers=[1]))), next(iter(opened.batches("gpt2", 1))))

    results = fit_probes(tiny_store, task="upos", probe="ridge", models="gpt2", layer=1, seed=3, out=tmp_path / "out")
    assert results.scores[["task", "model", "layer", "seed"]].values.tolist() == [["upos", "gpt2", 1, 3]]
    assert load_probe(results.path, layers=[1], tasks=["upos"]).record.layer == 1
    assert Ablate(layers=[1, 2], head=0).for_the_record() == Ablate([1, 2], heads=[0]).for_the_record()

    extract_activations(tiny("gpt2"), TEXTS, store, component="attn", layer=1)
    assert open_store(store).select().layer.values.tolist() == [1]


def test_two_spellings_of_one_keyword_are_refused(tiny_store):
    with pytest.raises(ActstoreError, match="layer and layers mean the same"):
        fit_probes(tiny_store, "upos", layer=1, layers=2)
    with pytest.raises(ActstoreError, match="one component at a time"):
        open_store(tiny_store).select("gpt2", components=["resid", "attn"])


def test_singular_and_plural_flags_mean_the_same(tiny_store, tmp_path, last_layer):
    out = tmp_path / "out"
    flags = ["probe", str(tiny_store), "--task", "upos", "--models=gpt2", "--probes", "ridge", "--out", str(out)]
    with pytest.raises(SystemExit) as stop:
        main([*flags, "--layer", "-1"])
    assert stop.value.code == 0
    scores = actstore.open_results(out).scores
    assert scores[["model", "layer"]].values.tolist() == [["gpt2", last_layer]]
    with pytest.raises(SystemExit, match="Give --layers once"):
        main([*flags, "--layer", "0", "--layer", "1"])


def test_layers_count_from_the_models_end(tiny, texts_store, store, last_layer):
    for layers in ([-1, 0], "-1,0", [-1, last_layer, 0]):
        selection = texts_store.select(layers=layers)
        assert selection.layer.values.tolist() == [last_layer, 0]
        assert np.array_equal(selection.values, texts_store.select(layers=[last_layer, 0]).values)
    with pytest.raises(ActstoreError, match="no resid layer -9 "):
        texts_store.select(layers=-9)

    extract_activations(tiny("gpt2"), TEXTS, store, layers=-2)
    assert open_store(store).select().layer.values.tolist() == [last_layer - 1]
    with pytest.raises(ActstoreError, match=f"no resid layer {last_layer} "):  # and not the last that is stored
        open_store(store).select(layers=-1)


def test_a_saved_probes_layer_counts_from_the_models_end(tiny_store, tmp_path, last_layer):
    results = fit_probes(tiny_store, "upos", model="gpt2", layers=range(last_layer), out=tmp_path / "out")
    assert load_probe(results.path, layer=-2).record.layer == last_layer - 1
    with pytest.raises(ActstoreError, match=f"Unknown layer '{last_layer}'"):
        load_probe(results.path, layer=-1)


def test_an_edit_counts_layers_and_positions_from_the_end(tiny, store, last_layer):
    model = AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    tokenizer = AutoTokenizer.from_pretrained(tiny("gpt2"))
    vector = np.linspace(-1, 1, model.config.hidden_size)
    from_end = Together([Add(vector, -1, where="position == -1"), Ablate(-2, heads=[0])], name="both")
    from_start = Together([Add(vector, last_layer, where="last"), Ablate(last_layer - 1, heads=[0])], name="both")

    logits = []
    for edit in (from_end, from_start):
        with editing(model, [edit]), torch.no_grad():
            logits.append(model(**tokenizer(TEXTS[0], return_tensors="pt")).logits)
        extract_activations(tiny("gpt2"), TEXTS, store, edits=[edit], name=f"edit{len(logits)}")
    assert torch.equal(*logits)
    first, second = open_store(store).select(unit="subword").values
    assert np.array_equal(first, second)

    prompts = pd.DataFrame({"text": TEXTS, "answer": " a dog", "distractor": " the cat"})
    tables = [
        intervene(tiny("gpt2"), prompts, [edit], controls=0).table("interventions") for edit in (from_end, from_start)
    ]
    pd.testing.assert_frame_equal(*(table.select_dtypes("number") for table in tables))
    with pytest.raises(ActstoreError, match="Write `last`"):
        generate(tiny("gpt2"), TEXTS, store.with_name("replies"), edits=[from_end], name="edited", max_new_tokens=2)


@pytest.mark.parametrize("negated", ["", "not "])
def test_a_list_of_positions_from_both_ends_leaves_an_answer_alone(tiny, negated):
    prompts = pd.DataFrame({"text": TEXTS, "answer": " a big dog", "distractor": " the old cat"})
    filters = [f"position {negated}in (0, 1, -1)", f"{negated}(position < 2 or last)"]
    edits = [Ablate(1, "mlp_out", where=where, name=str(number)) for number, where in enumerate(filters)]
    _, in_list, spelt_out = intervene(tiny("gpt2"), prompts, edits, controls=0).table("interventions")["logit_diff"]
    assert in_list == spelt_out


def test_a_mean_of_something_else_is_refused(tiny_store):
    store = open_store(tiny_store)
    whole = store.select("gpt2", "attn", 1, where="text < 3")
    own = Ablate(1, heads=[0, 2], mean=store.select("gpt2", "attn", 1, heads=[0, 2], where="text < 3"))
    expected = whole.values[0, 0].mean(axis=0)[np.isin(whole["head"], [0, 2])]
    assert np.allclose(own.parts[0].arrays["mean"], expected, atol=1e-6)
    wrong_means = {
        "of the heads": [store.select("gpt2", "attn", 1, heads=heads) for heads in ([2, 0], [1, 3], [0, 1])],
        "selection of resid": [store.select("gpt2")],
        "pooled by sum": [store.select("gpt2", "attn", pool="sum")],
        "without layer 1": [store.select("gpt2", "attn").sel(layer=2)],
        "Open the store": [tiny_store],
    }
    for message, means in wrong_means.items():
        for mean in means:
            with pytest.raises(ActstoreError, match=message):
                Ablate(1, heads=[0, 2], mean=mean)


def test_a_list_of_answers_is_refused(tiny):
    prompts = [{"text": "The capital is", "answer": ["Paris", "paris"]}]
    with pytest.raises(ActstoreError, match="answer of text 0 is a list"):
        intervene(tiny("gpt2"), prompts, [Ablate(1)])
    tables = [
        intervene(tiny("gpt2"), data, [Ablate(1)], **settings).table("interventions")["logit_diff"].tolist()
        for data, settings in ((prompts, {"columns": "answer=answer.0"}), ([prompts[0] | {"answer": "Paris"}], {}))
    ]
    assert tables[0] == tables[1]


@pytest.mark.parametrize(
    ("where", "passes"),
    [
        ("position == -1", lambda position, length: position == length - 1),
        ("-2 <= position", lambda position, length: position >= length - 2),
        ("position in (0, -2)", lambda position, length: position in (0, length - 2)),
        ("position not in (0, -1)", lambda position, length: 0 < position < length - 1),
        ("0 < position < -1", lambda position, length: 0 < position < length - 1),
        ("position > -1", lambda position, length: True),
    ],
)
def test_a_negative_position_counts_from_the_texts_end(tiny, texts_store, where, passes):
    lengths = [len(ids) for ids in AutoTokenizer.from_pretrained(tiny("gpt2"))(TEXTS)["input_ids"]]
    expected = [(text, at) for text, length in enumerate(lengths) for at in range(length) if passes(at, length)]
    selection = texts_store.select(unit="subword", where=where)
    assert list(zip(selection.text.values, selection.position.values, strict=True)) == expected


def test_where_tests_for_substrings(texts_store, tmp_path):
    assert texts_store.select(where="'ing' in form").form.values.tolist() == ["running.", "sleeping?", "sings"]
    assert texts_store.select(where="'ing' in form and '?' not in text").form.values.tolist() == ["running.", "sings"]
    assert texts_store.select(unit="text", where="'.' in text").text.values.tolist() == [0, 2]
    actstore.copy_store(texts_store, tmp_path / "copy", where="'cats' in text")
    assert open_store(tmp_path / "copy").texts["text"].tolist() == [TEXTS[1]]
    with pytest.raises(ActstoreError, match="start: it holds numbers"):
        texts_store.select(where="'1' in start")


def test_a_probe_takes_a_substring_of_the_text_as_its_filter(tiny_store, sample):
    results = fit_probes(tiny_store, "upos", model="gpt2", layers=1, where="'the' in text", min_count=1)
    has_it = sample.texts["text"].str.contains("the").to_numpy()
    assert len(results.table("splits")) == has_it[sample.words["text"]].sum()


@pytest.mark.parametrize(
    ("where", "advice"),
    [("(start > 0) & (end < 9)", "and"), ("start > 0 | end < 9", "or"), ("~special", "not")],
)
def test_an_operator_of_pandas_is_answered_with_its_word(texts_store, where, advice):
    with pytest.raises(ActstoreError, match=f"write `{advice}`"):
        texts_store.select(where=where)


def test_a_model_or_component_that_is_left_out_is_the_one_that_fits(tiny_store, store, sample):
    shutil.copytree(tiny_store, store)
    values = np.random.default_rng(0).normal(size=(len(sample.words), 5)).astype(np.float32)
    add_activations(values, store, name="voxels", component="bold")
    opened = open_store(store)
    for selection in (opened.select("voxels"), opened.select(component="bold")):
        assert np.array_equal(selection.values[0, 0], values)
    assert len(opened.top(values[0], model="voxels", k=3)) == 3
    assert set(fit_probes(store, "upos", layers=1).scores["model"]) == {"bert", "gpt2"}
    assert set(fit_probes(store, "upos", model="voxels").scores["component"]) == {"bold"}
    with pytest.raises(ActstoreError, match="Unknown component of voxels 'resid'"):
        opened.select("voxels", "resid")


def test_a_zipped_store_is_to_be_unpacked(tiny_store, tmp_path):
    archive = shutil.make_archive(tmp_path / "store", "zip", tiny_store)
    with pytest.raises(ActstoreError, match="unpack it"):
        open_store(archive).select()


@pytest.mark.parametrize(
    ("labels", "kind"), [([0, 1], "i"), ([False, True], "b"), ([0.5, 1.5], "f"), (["01", "02"], "O")]
)
def test_scored_labels_keep_their_type(tiny, store, tmp_path, labels, kind):
    table = pd.DataFrame({"text": [f"{word} {n}" for n in range(20) for word in ("cat", "a dog")], "y": labels * 20})
    extract_activations(tiny("gpt2"), table, store, layers=1)
    results = fit_probes(store, "y", out=tmp_path / "out")
    scored = score(results.path, store, tmp_path / "scored.parquet")
    assert scored["label"].tolist() == table["y"].tolist()
    assert set(scored["predicted"]) == set(labels)
    assert scored["predicted"].dtype.kind == scored["label"].dtype.kind == kind
    assert pd.read_parquet(tmp_path / "scored.parquet")["predicted"].tolist() == scored["predicted"].tolist()


def test_booleans_keep_their_type_beside_an_empty_cell_and_in_an_earlier_probe(tiny, store, tmp_path):
    table = pd.DataFrame({"text": [f"cat {n}" for n in range(41)], "y": [False, True] * 20 + [None]})
    extract_activations(tiny("gpt2"), table, store, layers=1)
    probe = load_probe(fit_probes(store, "y", out=tmp_path / "out").path)
    assert score(probe, store)["label"][:40].tolist() == table["y"][:40].tolist()
    as_numbers = table[:4].assign(y=[0, 1, 0, 1])
    assert score(probe, as_numbers)["label"].tolist() == [False, True, False, True]
    del probe.description["label_type"]
    assert score(probe, store)["predicted"].dtype == bool
