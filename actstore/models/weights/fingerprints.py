"""Hashes of a model's weights."""

import hashlib
import json
from collections.abc import Collection

import torch
from accelerate.utils import align_module_device

from actstore.compute.checksums import checksum
from actstore.models.backends.runner import running_part


def fingerprints(model: torch.nn.Module, absent: Collection[str] = ()) -> tuple[str, ...]:
    """First that of the part that is run, whatever wraps it. Then those that stores of the first release have.

    `absent` are weights that the checkpoint lacks, and that are therefore random.
    """
    checksums = {name: value for name, value in _checksums(model).items() if name not in absent}
    paths = {module: path for path, module in model.named_modules()}

    def within(module: torch.nn.Module, leave_out: tuple[str, ...] = ()) -> dict[str, int]:
        prefix = f"{paths[module]}." if paths[module] else ""
        inside = {name.removeprefix(prefix): value for name, value in checksums.items() if name.startswith(prefix)}
        return {name: value for name, value in inside.items() if not name.startswith(leave_out)}

    ways = [
        within(running_part(model), leave_out=("pooler.", "pooler_activation.")),
        within(model.base_model, leave_out=("decoder.", "lm_head.") if model.config.is_encoder_decoder else ()),
        checksums,
    ]
    hashes = (hashlib.sha256(json.dumps(way, sort_keys=True).encode()).hexdigest()[:32] for way in ways)
    return tuple(dict.fromkeys(hashes))


def _checksums(model: torch.nn.Module) -> dict[str, int]:
    """Of every weight as loaded, wherever it is kept."""
    checksums = {}
    for path, module in model.named_modules():
        if next(module.parameters(recurse=False), None) is None:
            continue
        with align_module_device(module):
            for name, weight in module.named_parameters(prefix=path, recurse=False):
                checksums[name] = checksum(weight.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return checksums
