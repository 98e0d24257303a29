import os
import pickle
import subprocess
import sys

import dask.array
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actstore import ActstoreError, open_store
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.store.io.files import Files
from tests.support.models import Plain, relative_error, save_tiny


@pytest.fixture(scope="module")
def opened(tiny_store):
    return open_store(tiny_store)


def test_a_selection_is_lazy_and_labelled(opened, sample, monkeypatch):
    monkeypatch.setattr(Files, "open", None)
    verbs = opened.select(layers=[2], where="upos == 'VERB'")
    assert (verbs.dims, verbs.dtype) == (("model", "layer", "token", "dim"), np.float32)
    assert isinstance(verbs.data, dask.array.Array)
    assert verbs["model"].values.tolist() == ["bert", "gpt2"]
    expected = sample.words[sample.words["upos"] == "VERB"]
    for name in ("text", "start", "end", "form", "lemma", "Tense"):
        assert verbs[name].values.tolist() == expected[name].tolist()
    assert verbs["lower"].values.tolist() == [form.lower() for form in expected["form"]]
    assert (
        opened.texts["text"][int(verbs["text"][5])][int(verbs["start"][5]) : int(verbs["end"][5])] == verbs["form"][5]
    )


@pytest.mark.parametrize("pool", ["last", "first", "mean", "max"])
def test_pooling_is_that_of_plain_transformers(opened, tiny, pool):
    plain, text = Plain(tiny("bert")), opened.texts["text"][100]
    words = opened.select("bert", pool=pool, where="text == 100")[0]
    expected = [
        plain.pooled(text, start, end, pool)
        for start, end in zip(words["start"].values, words["end"].values, strict=True)
    ]
    assert relative_error(words, np.stack(expected, axis=1)) < 1e-4
    assert (
        relative_error(opened.select("bert", unit="text", pool=pool)[0, :, 100], plain.pooled(text, 0, len(text), pool))
        < 1e-4
    )


def test_where_filters_before_pooling_and_can_ask_for_special_tokens(opened):
    subwords = opened.select("bert", layers=1, unit="subword", where="text == 3").values[0, 0]
    for where, expected in [
        ("position < 3", subwords[1:3].mean(0)),
        ("special or position < 3", subwords[[0, 1, 2, -1]].mean(0)),
    ]:
        pooled = opened.select("bert", layers=1, unit="text", pool="mean", where=f"text == 3 and ({where})")
        np.testing.assert_allclose(pooled[0, 0, 0], expected, atol=1e-6)


_CONDITIONS = st.recursive(
    st.sampled_from(
        [
            "upos == 'NOUN'",
            "lower in ('the', 'a')",
            "3 < start <= 20",
            "Number != 'Sing'",
            "text not in [1, 2]",
            "form > 'm'",
        ]
    ),
    lambda inner: (
        st.builds("not ({})".format, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=4,
)


@given(_CONDITIONS)
def test_where_means_what_it_means_in_pandas(opened, sample, where):
    words = sample.words.astype(dict.fromkeys(("upos", "form", "Number"), str)).assign(
        lower=lambda t: t["form"].str.lower()
    )
    assert opened.select("gpt2", layers=0, where=where)["token"].values.tolist() == words.query(where).index.tolist()


@given(st.data())
def test_indexing_before_reading_equals_indexing_after(opened, data):
    lazy = opened.select(pool="mean", where="text < 20")
    index = {}
    for name in data.draw(st.sets(st.sampled_from(lazy.dims))):
        number = st.integers(-lazy.sizes[name], lazy.sizes[name] - 1)
        index[name] = data.draw(number | st.slices(lazy.sizes[name]) | st.lists(number, min_size=1, max_size=5))
    expected = lazy.copy(data=lazy.values).isel(index)
    np.testing.assert_array_equal(lazy.isel(index).values, expected)
    np.testing.assert_array_equal(lazy.isel(index).compute(), expected)


def test_a_selection_behaves_as_any_dask_backed_array(opened):
    lazy = pickle.loads(pickle.dumps(opened.select("gpt2", layers=1)))
    expected = pd.DataFrame(lazy.values[0, 0]).groupby(lazy["upos"].values).mean()
    np.testing.assert_allclose(lazy.groupby("upos").mean()[0, 0], expected, atol=1e-5)
    assert lazy.where(lazy["upos"] == "NUM", drop=True).sizes["token"] == (lazy["upos"].values == "NUM").sum()


def test_unequal_models_are_refused_or_padded(tiny, store, tmp_path):
    extract_activations(tiny("gpt2"), ["The cat sat."], store)
    both = extract_activations(save_tiny(tmp_path / "small", "gpt2", hidden_size=16, num_hidden_layers=1), None, store)
    with pytest.raises(ActstoreError, match="join='outer'"):
        both.select()
    padded = both.select(join="outer").values[1]
    np.testing.assert_array_equal(padded[:2, :, :16], both.select("small")[0])
    assert np.isnan(padded[2:]).all()
    assert np.isnan(padded[..., 16:]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt"}, "Valid choices: bert, gpt2"),
        ({"layers": [4]}, "Valid choices: 0-3"),
        ({"layers": "last"}, "such as 0,4-8"),
        ({"model": "bert,gpt2", "component": "attn"}, "component of bert 'attn'. Valid choices: resid"),
        ({"unit": "subword"}, "different subwords"),
        ({"heads": [0]}, "resid has no heads"),
        ({"where": "pos == 'X'"}, "Did you mean 'upos'"),
        ({"where": "upos == VERB"}, "need quotes"),
        ({"where": "upos == 1"}, "holds text"),
        ({"where": "upos = 'X'"}, "Cannot parse"),
        ({"where": "__import__('os').getcwd()"}, "allows only"),
        ({"where": "form.__class__ == 'a'"}, "allows only"),
        ({"where": "not " * 50 + "special"}, "32 levels"),
        ({"where": "(" * 60_000}, "Cannot parse"),
        ({"where": " " * 200_000 + "a"}, "100,000 characters"),
    ],
    ids=range(15),
)
def test_mistakes(opened, arguments, message):
    with pytest.raises(ActstoreError, match=message):
        opened.select(**arguments)


def test_reading_and_probing_never_import_torch(tiny_store):
    script = (
        "import sys, actstore.cli\nassert not {'numpy', 'pandas'} & set(sys.modules)\n"
        "from actstore import open_store; from actstore.probes import fit_probes, fit_pca\n"
        "s = open_store(sys.argv[1]); s.select().values; fit_probes(s, 'upos', layers=0); fit_pca(s, layers=0)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tiny_store]).returncode == 0


def test_the_sample_is_used_without_data(tiny, store, notices):
    assert len(extract_activations(tiny("gpt2"), store=store, layers=0).texts) == SAMPLE.read_text().count("# text =")
    assert "bundled English sample" in notices.text


def test_selecting_works_with_the_query_planning_of_dask(tiny_store):
    program = (
        "import sys, actstore; print(float(actstore.open_store(sys.argv[1]).select('gpt2')[0, 1, 5:9].values.sum()))"
    )
    planning = {**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"}
    printed = subprocess.check_output([sys.executable, "-c", program, tiny_store], env=planning)
    assert float(printed) == pytest.approx(open_store(tiny_store).select("gpt2").values[0, 1, 5:9].sum(), rel=1e-4)
