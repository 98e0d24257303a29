"""Multiplies float32 matrices on a CPU with oneDNN, for models and for probes that train with PyTorch.

PyTorch gives such products to MKL, which has half of oneDNN's speed on AMD's AVX-512 cores. The oneDNN operator is
private to PyTorch, so it is tested on first use, and the ordinary one is used if it fails.
"""

import os
from functools import cache
from typing import Any

import torch
from torch.nn import functional

SWITCH = "ACTSTORE_ONEDNN"  # an environment variable: 0 turns oneDNN off
_SMALLEST_PRODUCT = 1 << 23  # in multiplications; below it, a call for each product costs more than it saves


def is_used() -> bool:
    """Tell whether oneDNN works here and has not been turned off."""
    return os.environ.get(SWITCH) != "0" and _works()


def takes(values: torch.Tensor) -> bool:
    """Tell whether products with this tensor can go through oneDNN."""
    return values.is_cpu and values.dtype == torch.float32 and is_used()


def linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `values @ weight.T + bias`, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")


def linear_gelu(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Apply `linear` and then GELU in its tanh form. On its own, that GELU is four times slower in PyTorch."""
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "gelu", [], "tanh")


@cache
def _works() -> bool:
    """Tell whether PyTorch has MKL and the private oneDNN operator, and whether that gets a small product right."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    values, weight = torch.linspace(-1, 1, 64, dtype=torch.float32, device="cpu").view(2, 4, 8)
    bias = values[0, :4].clone()
    expected = functional.linear(values, weight, bias)
    try:
        expected_gelu = functional.gelu(expected, approximate="tanh")
        linear_is_right = torch.allclose(linear(values, weight, bias), expected, atol=1e-5)
        gelu_is_right = torch.allclose(linear_gelu(values, weight, bias), expected_gelu, atol=1e-5)
        return linear_is_right and gelu_is_right
    except (AttributeError, RuntimeError, TypeError):
        return False


def weighted_sums(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `weights @ values.mT`, with oneDNN if the product is large. Only the weights may need a gradient.

    `weights` is `(stack, m, k)`, `values` is `(stack, n, k)`, and the result is `(stack, m, n)`.
    """
    if takes(values) and weights.shape[1] * values[0].numel() >= _SMALLEST_PRODUCT:
        return _WeightedSums.apply(weights, values)
    return torch.bmm(weights, values.mT)


class _WeightedSums(torch.autograd.Function):
    """`weighted_sums` with one oneDNN call for each matrix of the stack, and a gradient for the weights alone."""

    @staticmethod
    def forward(context: Any, weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(values)
        return torch.stack(list(map(linear, weights, values)))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Return `gradient @ values` as the gradient of the weights, and None for the values."""
        (values,) = context.saved_tensors
        return torch.stack(list(map(linear, gradient, values.mT))), None
