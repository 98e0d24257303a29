"""An argument of the wrong shape is refused in words."""

import numpy as np
import pytest

from actstore import ActstoreError, open_store
from actstore.causal import Add
from actstore.probes import fit_probes
from actstore.store import annotate


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.select("gpt2", where=["start > 0"]), "one string"),
        (lambda store: fit_probes(store, "upos", alpha=[1, 2]), "one number"),
        (lambda store: fit_probes(store, "upos", group_by=["lemma", "upos"]), "one column"),
        (lambda store: Add(np.ones(4), 1, strength=[1, 2]), "one strength"),
        (lambda store: annotate(store, ["A text"]), "path or URL"),
    ],
)
def test_a_list_or_an_object_in_place_of_one_value_is_refused(call, message, tiny_store):
    with pytest.raises(ActstoreError, match=message):
        call(open_store(tiny_store))
