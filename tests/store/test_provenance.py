import json
from dataclasses import replace
from pathlib import Path

import pytest

from actstore.store.activations.provenance import Provenance

PLANS = sorted(Path(__file__).parents[1].glob("format_*/store.zarr/models/*/plan.json"))


@pytest.mark.parametrize("path", PLANS, ids=range(len(PLANS)))
def test_a_released_record_is_written_back_as_it_was_read(path):
    content = json.loads(path.read_text())["content"]["provenance"] | {"of_a_later_release": [1]}
    record = Provenance.from_json(content)
    assert (record.as_json(), record.identity.fingerprints[0]) == (content, content["fingerprint"])
    assert replace(record, copied_from=["a"]).as_json() == content | {"copied_from": ["a"]}
