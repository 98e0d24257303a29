"""Hashes a model's weights into the fingerprints by which `identity.py` recognises it."""

import hashlib
import json
from collections.abc import Collection

import numpy as np
import torch
from accelerate.utils import align_module_device

from actstore.compute.checksums import checksum
from actstore.models.backends.runner import running_part


def fingerprints(model: torch.nn.Module, absent: Collection[str] = ()) -> tuple[str, ...]:
    """Return up to three different hashes of a model's weights.

    The first is of the part that is run, so it is the same whichever head the model was loaded with. The others are of
    the base model and of the whole, which stores of the first release recorded. `absent` names the weights to leave
    out because the checkpoint lacks them, so that they are random.
    """
    checksums = {name: value for name, value in weight_checksums(model).items() if name not in absent}
    paths = {module: path for path, module in model.named_modules()}

    def within(module: torch.nn.Module, leave_out: tuple[str, ...] = ()) -> dict[str, int]:
        """Return the checksums of a module's weights, by their names within it, except those with these prefixes."""
        prefix = f"{paths[module]}." if paths[module] else ""
        inside = {name.removeprefix(prefix): value for name, value in checksums.items() if name.startswith(prefix)}
        return {name: value for name, value in inside.items() if not name.startswith(leave_out)}

    parts = [
        within(running_part(model), leave_out=("pooler.", "pooler_activation.")),
        within(model.base_model, leave_out=("decoder.", "lm_head.") if model.config.is_encoder_decoder else ()),
        checksums,
    ]
    hashes = (hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:32] for part in parts)
    return tuple(dict.fromkeys(hashes))


def weight_checksums(model: torch.nn.Module) -> dict[str, int]:
    """Return a checksum of each parameter's bytes as loaded, by name. Offloaded ones are read back for it."""
    checksums = {}
    for path, module in model.named_modules():
        if next(module.parameters(recurse=False), None) is None:
            continue
        with align_module_device(module):
            for name, weight in module.named_parameters(prefix=path, recurse=False):
                checksums[name] = checksum(tensor_bytes(weight))
    return checksums


def tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's bytes as a flat array on the host."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
