"""Swaps faster kernels into a model, which compute the same functions. A model that the caller loaded keeps its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.activations import GELUTanh
from transformers.pytorch_utils import Conv1D

from actstore.compute import onednn
from actstore.groups import blocks

_INSTRUCTIONS = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}
# 16-bit weights are cast to float32 one panel, a block of their rows, at a time.
_PANEL_VALUES = 1 << 22
_FEWEST_PANEL_ROWS = 512


def fuse_activation(config: Any) -> None:
    """Change a config to use PyTorch's own tanh GELU in place of transformers' equal but slower one."""
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # one kernel instead of eight


def use_fast_kernels(model: torch.nn.Module) -> None:
    """Speed up a model's linear layers on a CPU, in place.

    They use oneDNN where it takes their weights, with GPT-2's GELU fused in. A 16-bit layer multiplies in float32 if
    the processor has no instructions for its type.
    """
    for module in list(model.modules()):
        if type(module).__name__ == "GPT2MLP" and type(module.act) is GELUTanh and _suits_onednn(module.c_fc):
            _replace_forward(module.c_fc, onednn.linear)
            fused = partial(onednn.linear_gelu, **module.c_fc.forward.keywords)
            module.forward = partial(_gpt2_mlp, module, fused)
        elif _suits_onednn(module):
            _replace_forward(module, onednn.linear)
        elif _is_plain_layer(module) and module.weight.is_cpu and _is_emulated(module.weight.dtype):
            _replace_forward(module, _linear_in_float32)


def _gpt2_mlp(mlp: Any, linear_gelu: Callable[..., torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    """Run GPT-2's MLP with its first layer and its GELU as one kernel, unless a hook needs them apart."""
    is_hooked = any(module._forward_hooks or module._forward_pre_hooks for module in (mlp.c_fc, mlp.act))
    if is_hooked:
        return type(mlp).forward(mlp, values)
    return mlp.dropout(mlp.c_proj(linear_gelu(values)))


def _linear_in_float32(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Apply a 16-bit linear layer as 16-bit hardware would: exact products, summed in float32 and rounded once.

    `values` are `(..., inputs)`, and `weight` is `(outputs, inputs)`.
    """
    multiply = onednn.linear if onednn.is_used() else torch.nn.functional.linear
    widened = values.float()
    result = values.new_empty((*values.shape[:-1], len(weight)))
    panel_rows = max(_FEWEST_PANEL_ROWS, _PANEL_VALUES // weight.shape[1])
    for panel in blocks(len(weight), panel_rows):
        panel_bias = None if bias is None else bias[panel].float()
        result[..., panel] = multiply(widened, weight[panel].float(), panel_bias)
    return result


def _is_emulated(dtype: torch.dtype) -> bool:
    """Tell whether this is an x86 processor without instructions for a 16-bit type, so that PyTorch is slow."""
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return dtype in _INSTRUCTIONS and all(capabilities.get(name) is False for name in _INSTRUCTIONS[dtype])


def _suits_onednn(module: torch.nn.Module) -> bool:
    return _is_plain_layer(module) and onednn.takes(module.weight)


def _is_plain_layer(module: torch.nn.Module) -> bool:
    """Tell whether this is an ordinary linear layer whose `forward` is safe to replace."""
    # Subclasses compute other things, and accelerate has its own `forward` on modules that it offloads.
    return type(module) in (torch.nn.Linear, Conv1D) and "forward" not in vars(module)


def _replace_forward(layer: torch.nn.Module, kernel: Callable[..., torch.Tensor]) -> None:
    """Make a linear layer call `kernel(values, weight=..., bias=...)` as its forward pass."""
    weight = layer.weight
    if isinstance(layer, Conv1D):  # its weight is transposed, which oneDNN reads more slowly
        weight = weight.detach().T.contiguous()
        layer.weight.data = weight.T
    layer.forward = partial(kernel, weight=weight, bias=layer.bias)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention meanwhile. It plans for every new shape, which takes longer than a batch."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
