"""An input of exactly a stated limit is accepted, and one past it is refused."""

import numpy as np
import pytest

from actstore import ActstoreError
from actstore.corpus import load_corpus
from tests.support.data import text_store


def chat(messages):
    return '{"messages": [' + ",".join(['{"role": "user", "content": "a"}'] * messages) + "]}"


FILES = {
    "line.txt": (10_000_000, lambda size: "a" * size + "\r\n"),
    "columns.csv": (
        10_000,
        lambda size: "text," + ",".join(map("c{}".format, range(1, size))) + "\na" + ",1" * (size - 1),
    ),
    "titles.csv": (29, lambda size: "A title\n" * size + "text,label\na,b\n"),
    "deep.trees": (1000, lambda size: "(S " * (size - 1) + "(NN a)" + ")" * (size - 1)),
    "chat.jsonl": (1000, chat),
}


@pytest.mark.parametrize("name", FILES)
def test_files(name, write):
    limit, of_size = FILES[name]
    assert len(load_corpus(write(name, of_size(limit))).texts) == 1
    with pytest.raises(ActstoreError):
        load_corpus(write(name, of_size(limit + 1)))


@pytest.mark.parametrize(
    ("limit", "of_size"),
    [(100_000, lambda size: "label != '" + "a" * (size - 11) + "'"), (32, lambda size: "not " * size + "label == 'x'")],
    ids=["characters", "levels"],
)
def test_where(limit, of_size, store):
    opened = text_store(store, np.ones((1, 2, 2)), label=["x", "y"])
    assert opened.select(unit="text", where=of_size(limit)).sizes["token"] >= 1
    with pytest.raises(ActstoreError, match="over the limit"):
        opened.select(unit="text", where=of_size(limit + 1))
