"""Real models on real corpora, against values measured with plain transformers, NumPy and scikit-learn."""

import numpy as np
import pytest

from actstore.extract import extract_activations
from actstore.probes import fit_pca, fit_probes, steer
from actstore.store import annotate

pytestmark = pytest.mark.slow
ENGLISH = {  # at layers 0, 6 and 12: ID50, ID70, ID90, inflection accuracy and lemma accuracy
    "bert-base": ([126, 99, 88], [246, 210, 192], [462, 448, 444], [0.948, 0.980, 0.957], [0.985, 0.840, 0.641]),
    "gpt2": ([35, 1, 1], [149, 1, 1], [398, 1, 3], [0.950, 0.982, 0.921], [0.980, 0.838, 0.695]),
}


@pytest.mark.parametrize("model", ENGLISH)
def test_english(model, corpora, store):
    extract_activations(model, corpora / "ud/en_gum-2.5", store, spacing="words", final_norm=True, layers="0,6,12")
    table = fit_pca(store, "inflection").dimensionality
    for name, expected in zip(("id50", "id70", "id90"), ENGLISH[model], strict=False):
        assert table[name].tolist() == pytest.approx(expected, rel=0.03, abs=2)
    scores = fit_probes(store, "inflection,lemma", alpha=0.01, intercept=False, min_count=4, split_by="example").scores
    assert scores["accuracy"].tolist() == pytest.approx(np.concatenate(ENGLISH[model][3:]), abs=0.02)
    if model == "bert-base":
        ridge, perceptron = fit_probes(store, "inflection", "ridge,mlp", layers=6).scores["accuracy"]
        flips = steer(store, "inflection", layers=6).steering.set_index(["method", "strength"])["flip_rate"]
        print(np.round([ridge, perceptron, flips["difference", 5]], 3))
        assert perceptron == pytest.approx(ridge, abs=0.02)
        assert flips["difference", 5] > 0.9


def test_dutch(corpora, store):
    extract_activations("mbert", corpora / "ud/nl_lassysmall-2.5", store, spacing="words")
    for task, layers, expected in (
        ("upos", [0, 3, 6, 9, 12], [0.858, 0.926, 0.938, 0.929, 0.921]),
        ("deprel", [0, 4, 6, 8, 12], [0.686, 0.819, 0.862, 0.860, 0.806]),
    ):
        accuracy = fit_probes(store, task, layers=layers, alpha=0.01).scores["accuracy"].tolist()
        print(task, np.round(accuracy, 3))
        assert accuracy == pytest.approx(expected, abs=0.02)


def test_truth(corpora, store):
    data = corpora / "geometry_of_truth/cities.csv.gz"
    extract_activations("HuggingFaceTB/SmolLM2-135M-Instruct", data, store, layers="0,15", unit="text")
    auroc = fit_probes(store, "label", group_by="city", alpha=10).scores["auroc"].tolist()
    print(np.round(auroc, 3))
    assert auroc == pytest.approx([0.50, 0.96], abs=0.02)


@pytest.mark.parametrize(
    ("tasks", "data", "settings"),
    [
        ("upos,deprel,constituent,ner,coref", ["ud/en_gum-2.16"], {"context": "document", "limit": 16}),
        ("srl", ["up/en_ewt-1.0"], {"limit": 1000}),
        ("spr", ["ud/en_ewt-1.2", "spr/spr2"], {}),
        ("relation", ["semeval2010_task8"], {"limit": 1500}),
    ],
)
def test_each_of_the_eight_tasks_beats_its_majority_baseline(tasks, data, settings, corpora, store):
    extract_activations("bert-base", [corpora / name for name in data], store, layers=6, **settings)
    if "constituent" in tasks:
        annotate(store, corpora / "gum_const")
    scores = fit_probes(store, tasks).scores
    print(scores[["task", "accuracy", "accuracy_low", "majority_accuracy", "n_train", "n_test"]].round(3))
    assert len(scores) == len(tasks.split(","))
    assert (scores["accuracy_low"] > scores["majority_accuracy"]).all()
