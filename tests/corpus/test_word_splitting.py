import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actstore.corpus import load_corpus
from actstore.corpus.word_splitting import WordRules, with_words_split
from actstore.probes import fit_probes
from actstore.workflows import score


def words(rules, text):
    return [text[start:end] for start, end in rules.ranges(text)]


@pytest.fixture(scope="module")
def rules(sample):
    return WordRules.of(sample)


def test_unicode_boundaries():
    assert words(WordRules(), "(Cats, 3.5 naïve dogs.)") == ["(", "Cats", ",", "3.5", "naïve", "dogs", ".", ")"]


def test_the_exceptions_of_a_corpus():
    french = WordRules(joiners=("-",), whole=("etc.",), openings=("l'",), endings=("n't",))
    assert words(french, "L'eau peut-être etc. don't.") == ["L'", "eau", "peut-être", "etc.", "do", "n't", "."]


def test_a_treebank_as_prose_gets_its_own_words_back(sample, rules):
    again = with_words_split(load_corpus(sample.texts["text"].tolist()), rules).words
    assert len(again.merge(sample.words, on=["text", "start", "end"])) > 0.98 * len(sample.words)


@given(st.text(st.sampled_from("ab '’-.,\n\u0301\u200d中😀1")))
def test_words_cover_everything_but_spaces_in_order(rules, text):
    assert "".join(words(rules, text)) == "".join(text.split())


def test_words_between_spaces_stay_so(rules):
    assert WordRules.of(load_corpus(["The cats sat, then ran."])) is None
    targets = load_corpus(pd.DataFrame({"text": ["Yes, cats."], "target_index": [1], "label": ["a"]}))
    assert with_words_split(targets, rules).words["form"].tolist() == ["Yes,", "cats."]


def test_a_tagger_scores_prose_as_it_scores_its_treebank(tiny_store, sample, tmp_path):
    results = fit_probes(tiny_store, "upos", out=tmp_path / "results", model="gpt2", layers=1, alpha=1, control="none")
    as_treebank, as_prose = (score(results.path, data) for data in (sample, sample.texts["text"].tolist()))
    both = as_treebank.merge(as_prose, on=["text", "start", "end"])
    assert (both["predicted_x"] == both["predicted_y"]).sum() > 0.98 * len(as_treebank)
