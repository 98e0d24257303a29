"""import-linter sees every import statement, also within a function. This sees the modules that strings name."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def levels():
    """How high each package and module lies within its container, by import-linter's contracts."""
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    return {
        contract["containers"][0]: {
            name.strip(): level for level, layer in enumerate(contract["layers"][::-1]) for name in layer.split("|")
        }
        for contract in contracts
        if contract["type"] == "layers"
    }


def upward_names(module, code, containers):
    """The modules that this code names in a string, and may not import."""
    strings = [node.value for node in ast.walk(ast.parse(code)) if isinstance(getattr(node, "value", None), str)]
    found = []
    for named in (string for string in strings if re.fullmatch(r"(actstore\.|\.\.)[\w.]*", string)):
        if named.startswith("..") and named.strip("."):
            found.append(named)  # a relative name that leaves its package hides where it leads
        for container, level in containers.items():
            if module.startswith(f"{container}.") and named.startswith(f"{container}."):
                own, other = (name.removeprefix(f"{container}.").partition(".")[0] for name in (module, named))
                if own != other and own in level and other in level and level[other] >= level[own]:
                    found.append(named)
    return found


def test_no_string_names_a_module_above_or_beside_its_own():
    containers = levels()
    for path in (ROOT / "actstore").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        assert upward_names(module, path.read_text(), containers) == [], module


def test_such_a_string_would_be_found():
    code = """Listed("actstore.causal.patching"), load(f"actstore.probes.analyses.{name}"), load("actstore.store")"""
    assert upward_names("actstore.probes.fitting.kinds", code, levels()) == [
        "actstore.causal.patching",
        "actstore.probes.analyses.",
    ]


def test_the_contracts_of_layers_have_no_exceptions():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    assert [each["name"] for each in contracts if each["type"] == "layers" and "ignored_imports" in each] == []


def test_results_are_plotted_by_a_program_that_imports_nothing_else(tmp_path):
    code = "import shutil, sys; from actstore.results import open_results; "
    code += "print(len(open_results(shutil.copytree(*sys.argv[1:])).plot()))"
    command = [sys.executable, "-c", code, ROOT / "tests/format_1/results", tmp_path / "results"]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) > 0
