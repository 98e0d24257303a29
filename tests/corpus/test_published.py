"""Published corpora against the counts of sentences and words in their own files."""

import pytest

from actstore import ActstoreError
from actstore.corpus import load_corpus

COUNTS = {
    "ud/en_gum-2.5": {"train": (3753, 69760), "dev": (784, 15593), "test": (890, 15924)},
    "ud/en_gum-2.16": {"dev": (1575, 28119), "test": (1464, 28397)},
    "ud/en_ewt": {"dev": (2001, 25147), "test": (2077, 25094)},
    "ud/en_ewt-1.2": {"dev": (2002, 25148), "test": (2077, 25096)},
    "ud/zh_gsd": {"dev": (500, 12665), "test": (500, 12010)},
    "ud/zh_gsd-1.4": {"train": (3997, 98608), "dev": (500, 12663), "test": (500, 12012)},
    "ud/de_gsd": {"dev": (799, 12480), "test": (977, 16499)},
    "ud/de_gsd-2.9": {"dev": (799, 12486), "test": (977, 16498)},
    "ud/fr_gsd": {"dev": (1476, 35721), "test": (416, 10018)},
    "ud/ru_gsd": {"dev": (579, 11709), "test": (601, 11385)},
    "ud/tr_imst": {"train": (3435, 37522), "dev": (1100, 10542), "test": (1100, 10032)},
    "ud/nl_lassysmall-2.5": {"dev": (676, 11397), "test": (875, 11556)},
    "ud/nl_lassysmall-1.4": {"train": (6641, 88929), "dev": (350, 4616), "test": (350, 4562)},
    "ud/nl_alpino-2.5": {"dev": (718, 11541), "test": (596, 11046)},
    "conll2002_nl": {"train": (15806, 202644), "dev": (2895, 37687), "test": (5195, 68875)},
    "up/en_ewt-1.0": {"dev": (2002, 25148), "test": (2077, 25096)},
    "semeval2010_task8": {"train": (8000, 137593), "test": (2717, 46873)},
    "gum_const": {"dev": (794, 14679), "test": (741, 14548)},
    "jiant_edge_probing": {"train": (2, 48), "test": (2, 33)},
    "geometry_of_truth/cities.csv.gz": {"": (1496, 11033)},
    "geometry_of_truth/neg_cities.csv.gz": {"": (1496, 12529)},
    "geometry_of_truth/sp_en_trans.csv.gz": {"": (354, 2190)},
    "geometry_of_truth/larger_than.csv.gz": {"": (1980, 9900)},
    "conllu_valid_cases": {"dev": (10, 32)},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name.startswith("ud/") else name for name in COUNTS]
)
def test_counts(corpora, name):
    corpus = load_corpus(corpora / name, encoding="latin-1" if name == "conll2002_nl" else "utf-8")
    splits = corpus.texts["split"].astype(str)
    words = splits[corpus.words["text"]].value_counts()
    assert {split: (count, words[split]) for split, count in splits.value_counts().items()} == COUNTS[name]


def test_target_words(corpora):
    corpus = load_corpus(corpora / "controlled_sentences")
    targets = corpus.spans["target_words"]
    assert (len(targets), len(corpus.texts)) == (485, 461)
    assert corpus.words["text"].value_counts()[targets["text"]].sum() == 1595


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needs"),
    [("up/de_gsd-2.0", "Dependencies 2.9.*German-GSD"), ("spr/spr2", "English 1.2"), ("spr/spr1", "Penn Treebank")],
)
def test_stand_off_files_say_what_they_need(corpora, name, needs):
    with pytest.raises(ActstoreError, match=needs):
        load_corpus(corpora / name)


@pytest.mark.slow
def test_stand_off_files_join_their_treebanks(corpora, notices):
    roles = load_corpus([corpora / "ud/en_ewt-1.2", corpora / "spr/spr2"])
    assert roles.texts["split"][roles.spans["spr"]["text"]].value_counts().to_dict() == {"dev": 632, "test": 582}
    exact = load_corpus([corpora / "ud/de_gsd-2.9", corpora / "up/de_gsd-2.0"]).spans["srl"]
    notices.clear()
    later = load_corpus([corpora / "ud/de_gsd", corpora / "up/de_gsd-2.0"]).spans["srl"]
    assert len(later) < len(exact)
    assert "do not line up" in notices.text
    with pytest.raises(ActstoreError, match="does not line up"):
        load_corpus([corpora / "ud/en_ewt", corpora / "spr/spr2"])
