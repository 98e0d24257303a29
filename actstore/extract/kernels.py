"""Faster kernels for the same functions. Only for models that actstore loads itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.activations import GELUTanh
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.pytorch_utils import Conv1D

from actstore.compute import onednn


def fuse_activation(config: Any) -> None:
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # one kernel instead of eight


def use_onednn(model: torch.nn.Module) -> None:
    for module in list(model.modules()):
        if type(module) is GPT2MLP and type(module.act) is GELUTanh and _is_plain_layer(module.c_fc):
            _replace_forward(module.c_fc, onednn.linear_gelu)
            module.act = torch.nn.Identity()
        elif _is_plain_layer(module):
            _replace_forward(module, onednn.linear)


def _is_plain_layer(module: torch.nn.Module) -> bool:
    # Subclasses compute other things, and accelerate has its own `forward` on modules that it offloads.
    return type(module) in (torch.nn.Linear, Conv1D) and "forward" not in vars(module) and onednn.takes(module.weight)


def _replace_forward(layer: torch.nn.Module, kernel: Callable[..., torch.Tensor]) -> None:
    weight = layer.weight
    if isinstance(layer, Conv1D):  # its weight is transposed, which oneDNN reads more slowly
        weight = weight.detach().T.contiguous()
        layer.weight.data = weight.T
    layer.forward = partial(kernel, weight=weight, bias=layer.bias)
