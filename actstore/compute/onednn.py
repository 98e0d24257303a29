"""Float32 products on a CPU. PyTorch gives them to MKL, which has half of oneDNN's speed on AMD's AVX-512 cores."""

from typing import Any

import torch

_SMALLEST_PRODUCT = 1 << 23  # in multiplications; below it, a call for each product costs more than it saves


def takes(values: torch.Tensor) -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and values.is_cpu and values.dtype == torch.float32


def linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`values @ weight.T + bias`, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")


def linear_gelu(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """`linear` and then GELU in its tanh form, which alone is four times slower in PyTorch."""
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "gelu", [], "tanh")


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
