import pandas as pd
import pytest

from actstore.extract import extract_activations
from actstore.query import copy_store
from actstore.registry import analyse
from tests.support.models import byte_level_tokenizer, tiny_model


@pytest.fixture
def append(store):
    model = tiny_model("gpt2")

    def append(count, short, long, columns):
        """The short text is the start of the long one, so it is always the likelier."""
        texts = [f"{columns} {n}" for n in range(count)]
        data = pd.DataFrame({short: texts, long: [f"{text} no" for text in texts]})
        settings = {"text_column": columns, "components": "logprob", "append": True}
        return extract_activations(model, data, store, tokenizer=byte_level_tokenizer(), **settings)

    return append


def counted(store):
    return analyse("pairs", store, None).table("pairs")[["preferred", "n_pairs", "accuracy"]].values.tolist()


def test_a_copy_that_starts_with_the_second_text_of_a_pair(append, tmp_path):
    copy = copy_store(append(6, "good", "bad", "good,bad"), tmp_path / "copy", where="text > 0")
    assert counted(copy) == [["good", 5, 1.0]]


def test_pairs_that_are_appended_under_other_headings_or_in_another_order(append):
    append(6, "good", "bad", "good,bad")
    assert counted(append(3, "right", "wrong", "right,wrong")) == [["good or right", 9, 1.0]]
    assert counted(append(2, "good", "bad", "bad,good")) == [["good or right", 11, 1.0]]
