import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from actstore.extract import add_activations
from actstore.probes import fit_probes

TAGS = ["NOUN", "DET", "VERB"]
TRUTH = ["NOUN", "NOUN", "DET", "DET", "VERB"]
SAID = {  # what each layer makes of each test word
    "one": ["NNN", "VNN", "DND", "DDN", "NNN"],
    "other": ["NNN", "NNN", "DDD", "VVV", "NNN"],
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """Activations are one-hot predictions, so that a probe says just what `SAID` does."""
    path, train = tmp_path_factory.mktemp("errors") / "s.zarr", TAGS * 4
    forms = [f"t{n}" for n in range(12)] + ["cat", "cat", "the", "a", "ran"]
    table = pd.DataFrame(
        {"text": [f"{n} {form} end" for n, form in enumerate(forms)], "target index": 1, "upos": train + TRUTH}
    )
    table["split"] = ["train"] * 12 + ["test"] * 5
    for model, said in SAID.items():
        letters = np.array([[tag[0]] * 3 for tag in train] + [list(path) for path in said]).T
        values = (letters[..., None] == np.array(list("NDV"))).repeat(3, axis=1)
        opened = add_activations(values.astype(np.float32), path, name=model, data=table)
    return fit_probes(opened, "upos", alpha=0.01).errors()


def test_fates(errors):
    fates = errors.fates().query("model == 'one'")
    assert fates["fate"].tolist() == ["always right", "learned", "relearned", "lost", "never right"]
    assert fates.iloc[2][["path", "context"]].tolist() == ["+-+", "14 ⟦the⟧ end"]
    assert errors.hard_examples()["label"].tolist() == TRUTH[1:]


def test_accuracy_by_group_and_f1(errors):
    first = "model == 'one' and layer == 0"
    assert errors.accuracy_by("label").query(first)["accuracy"].tolist() == [1, 0.5, 0]
    assert errors.accuracy_by("frequency").query(first)[["frequency", "examples"]].values.tolist() == [
        ["1", 3],
        ["2-3", 2],
    ]
    f1 = errors.f1().query(first)
    assert f1["f1"].tolist() == pytest.approx(
        f1_score([tag[0] for tag in TRUTH], [path[0] for path in SAID["one"]], average=None)
    )
    assert f1["tag_class"].tolist() == ["closed", "open", "open"]


def test_confusions_and_shared_errors(errors):
    def counts(*layer):
        confusions = errors.confusions(*layer).query("model == 'one'")
        return confusions[["label", "predicted", "before", "after"]].values.tolist()

    # The verb is wrong at every layer, so it must count the same on both sides of the middle.
    assert counts() == [["VERB", "NOUN", 1, 1], ["DET", "NOUN", 0, 1], ["NOUN", "VERB", 1, 0]]
    assert counts(2) == [["VERB", "NOUN", 2, 0], ["DET", "NOUN", 1, 0], ["NOUN", "VERB", 1, 0]]
    assert len(errors.mistakes().query("model == 'one'")) == 6
    # Both are best at layer 0, where they share the verb and each has a mistake of its own.
    assert errors.shared().values.tolist() == [["one", "other", 1, 1, 1, 1, 0.8]]
