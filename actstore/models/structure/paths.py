"""Looks up the components that are a module's input or output, which are spelt as nnsight spells them.

A path such as `transformer.h[3].mlp` starts at the model, and names one module. A path such as `mlp.c_fc.input` starts
within a block, and names a module in each layer. The side is `output`, unless the path ends in `.input`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from actstore.messages import ActstoreError, unknown_choice
from actstore.points import COMPONENTS, OUTPUTS, dotted


class ModuleSide(NamedTuple):
    """What a path names."""

    module: torch.nn.Module
    side: str  # "input" or "output"


def find_below(parent: torch.nn.Module, path: str) -> ModuleSide | None:
    """Look up a path below a module, or return None."""
    modules = dict(parent.named_modules(remove_duplicate=False))
    path = dotted(path)
    if path in modules:  # first, since a module may itself be named `output`
        return ModuleSide(modules[path], "output")
    name, _, side = path.rpartition(".")
    if name and name in modules and side in ("input", "output"):
        return ModuleSide(modules[name], side)
    return None


def find_in_model(model: Any, base: torch.nn.Module, path: str) -> ModuleSide | None:
    """Look up a path from a model or from `base`, the part of it that is run, or return None.

    A path means the same whether or not the model was loaded with its head.
    """
    found = find_below(model, path) or find_below(base, path)
    prefix = f"{model.base_model_prefix}."
    if found is None and path.startswith(prefix):
        return find_below(model.base_model, path.removeprefix(prefix))
    return found


def outermost_lists(module: torch.nn.Module) -> Iterator[torch.nn.ModuleList]:
    """Yield every `ModuleList` below a module that is not inside another."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from outermost_lists(child)


def unknown_path(path: str, model: torch.nn.Module, blocks: Iterable[torch.nn.Module]) -> ActstoreError:
    """Return the error for a component that is neither a named one nor a module of this model or of its blocks."""
    in_blocks = [name for block in blocks for name, _ in block.named_modules() if name]
    elsewhere = [name for name, _ in model.named_modules() if name and not re.search(r"\.[0-9]+(\.|$)", name)]
    advice = "Hook names need --backend transformer-lens." if "hook_" in path else ""
    return unknown_choice("component", path, [*COMPONENTS, *OUTPUTS, *in_blocks, *elsewhere], advice)
