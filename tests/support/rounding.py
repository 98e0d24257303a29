"""Imitations of how a GPU's libraries round, and faults to plant in a model."""

from functools import partial

import torch
from transformers.pytorch_utils import Conv1D

# cuBLAS splits the sum of a product with few rows into more parts, and PyTorch lets it round each part.
SUMMING_ORDERS = ("one sum", "split sums", "rounded split sums")


def imitate_summing_order(model, order):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight if isinstance(layer, Conv1D) else layer.weight.T
            layer.forward = partial(_product, order, weight.detach().float(), layer.bias)
    return model


def _product(order, weight, bias, values):
    n_rows = values[..., 0].numel()
    n_parts = 1 if order == "one sum" else max(1, 8 - n_rows.bit_length())
    pairs = zip(values.float().tensor_split(n_parts, -1), weight.tensor_split(n_parts), strict=True)
    parts = [left @ right for left, right in pairs]
    if order == "rounded split sums" and n_parts > 1:
        parts = [part.to(values.dtype).float() for part in parts]
    return (sum(parts) + (0 if bias is None else bias.float())).to(values.dtype)


def _from_previous_token(output, size):
    """Leak from the text before, in a packed row, as a convolution does."""
    return output + size * torch.nn.functional.pad(output, (0, 0, 1, 0))[:, :-1]


def _from_next_token(output, size):
    """Leak from the padding."""
    return output + size * torch.nn.functional.pad(output, (0, 0, 0, 1))[:, 1:]


def _from_other_rows(output, size):
    return output + size * output.mean(0, keepdim=True)


def _from_place_in_row(output, size):
    """Count positions from the row's start, and not from the text's."""
    signs = 1 - 2 * (torch.arange(output.shape[2]) % 2)
    steps = torch.arange(output.shape[1])[:, None] * signs * 6 * size
    return (output * (1 + steps)).to(output.dtype)


LEAKS = {
    "previous token": _from_previous_token,
    "next token": _from_next_token,
    "other rows": _from_other_rows,
    "place in row": _from_place_in_row,
}


def plant_leak(model, name, block, size=0.01):
    """Returns the hook's handle."""
    leak = partial(LEAKS[name], size=size)

    def hook(_module, _inputs, output):
        return (leak(output[0]), *output[1:]) if isinstance(output, tuple) else leak(output)

    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return blocks[block].register_forward_hook(hook)
