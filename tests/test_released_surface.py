"""Programs written against a release keep working. `released.json` is what releases had: only add to it."""

import json
from pathlib import Path

import pytest

from actstore import ActstoreError
from actstore.cli.app import build_app
from actstore.cli.commands import COMMANDS
from actstore.extract import extract_activations
from actstore.probes import compare, fit_pca, fit_probes, steer
from tests.support import surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def by_position(parameters):
    return [parameter for parameter in parameters if " positional" in parameter]


def test_every_name_takes_its_parameters_with_their_defaults():
    names = surface.names()
    for name, released in RELEASED["names"].items():
        # A parameter that had to be given may gain a default.
        present = [each.partition(" = ")[0] if each.partition(" = ")[0] in released else each for each in names[name]]
        assert set(released) <= set(present), name
        assert by_position(present)[: len(by_position(released))] == by_position(released), name
        assert all(" = " in added or " var_" in added for added in set(names[name]) - set(released)), name


@pytest.mark.parametrize("kind", ["flags", "routes"])
def test_every_flag_and_route_is_there_and_none_is_newly_required(kind, tiny_store):
    present = surface.flags(build_app(COMMANDS)) if kind == "flags" else surface.routes(tiny_store)
    for name, released in RELEASED[kind].items():
        assert set(released) <= {*present[name], *(f"{each} required" for each in present[name])}, name
        assert not any(added.endswith("required") for added in set(present[name]) - set(released)), name


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(fit_probes, ["upos"]), (fit_pca, []), (compare, []), (steer, ["upos"]), (extract_activations, [])],
)
def test_an_unknown_keyword_names_the_nearest(function, arguments, tiny_store):
    with pytest.raises(ActstoreError, match=r"^Unknown setting 'laiers'\. Did you mean 'layers'\?$") as refusal:
        function(tiny_store, *arguments, laiers=1)
    assert isinstance(refusal.value, TypeError)
