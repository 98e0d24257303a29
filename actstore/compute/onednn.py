"""Float32 products on a CPU. PyTorch gives them to MKL, which has half of oneDNN's speed on AMD's AVX-512 cores.

The operator is private to PyTorch, so it is tried before it is trusted, and the plain one stands in for it.
"""

import os
from functools import cache
from typing import Any

import torch
from torch.nn import functional

SWITCH = "ACTSTORE_ONEDNN"  # 0 turns it off
_SMALLEST_PRODUCT = 1 << 23  # in multiplications; below it, a call for each product costs more than it saves


def is_used() -> bool:
    return os.environ.get(SWITCH) != "0" and _works()


def takes(values: torch.Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32 and is_used()


def linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`values @ weight.T + bias`, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")


def linear_gelu(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """`linear` and then GELU in its tanh form, which alone is four times slower in PyTorch."""
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "gelu", [], "tanh")


@cache
def _works() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    values, weight = torch.linspace(-1, 1, 64, dtype=torch.float32, device="cpu").view(2, 4, 8)
    bias = values[0, :4].clone()
    expected = functional.linear(values, weight, bias)
    try:
        plain, fused = linear(values, weight, bias), linear_gelu(values, weight, bias)
        return torch.allclose(plain, expected, atol=1e-5) and torch.allclose(
            fused, functional.gelu(expected, approximate="tanh"), atol=1e-5
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


def weighted_sums(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`weights @ values.mT` for stacks of matrices, where only the weights need a gradient."""
    if takes(values) and weights.shape[1] * values[0].numel() >= _SMALLEST_PRODUCT:
        return _WeightedSums.apply(weights, values)
    return torch.bmm(weights, values.mT)


class _WeightedSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(values)
        return torch.stack(list(map(linear, weights, values)))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.stack(list(map(linear, gradient, context.saved_tensors[0].mT))), None
