"""Faster kernels for the same functions. Only for models that actstore loads itself."""

from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D


def fuse_activation(config: Any) -> None:
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # one kernel instead of eight


def use_onednn(model: torch.nn.Module) -> None:
    """PyTorch gives float32 products to MKL, which runs at half of oneDNN's speed on AMD processors with AVX-512."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return
    for module in model.modules():
        # Subclasses compute other things, and accelerate has its own `forward` on modules that it offloads.
        if type(module) not in (torch.nn.Linear, Conv1D) or "forward" in vars(module):
            continue
        if module.weight.dtype == torch.float32 and module.weight.is_cpu:
            if isinstance(module, Conv1D):  # its weight is a transposed one, which oneDNN reads more slowly
                module.weight.data = module.weight.T.contiguous().T
            module.forward = partial(
                _linear, module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias
            )


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, values: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
