"""Faster kernels for the same functions. Only for models that actstore loads itself."""

from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from actstore.compute import onednn


def fuse_activation(config: Any) -> None:
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # one kernel instead of eight


def use_onednn(model: torch.nn.Module) -> None:
    for module in model.modules():
        # Subclasses compute other things, and accelerate has its own `forward` on modules that it offloads.
        if type(module) in (torch.nn.Linear, Conv1D) and "forward" not in vars(module) and onednn.takes(module.weight):
            weight = module.weight
            if isinstance(module, Conv1D):  # its weight is transposed, which oneDNN reads more slowly
                weight = weight.detach().T.contiguous()
                module.weight.data = weight.T
            module.forward = partial(onednn.linear, weight=weight, bias=module.bias)
