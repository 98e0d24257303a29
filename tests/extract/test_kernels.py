import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Config
from transformers.pytorch_utils import Conv1D

from actstore.compute.onednn import weighted_sums
from actstore.extract.kernels import use_onednn


class Doubling(torch.nn.Linear):
    def forward(self, values):
        return 2 * super().forward(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Linear(24, 40),
        lambda: torch.nn.Linear(24, 1, bias=False),
        lambda: torch.nn.Linear(24, 24, dtype=torch.bfloat16),
        lambda: Conv1D(24, 24),
        lambda: Conv1D(40, 24),
        lambda: Doubling(24, 40),
    ],
)
@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 5), (2, 3, 5)])
@torch.inference_mode()
def test_a_layer_computes_what_it_did_before(make, shape):
    torch.manual_seed(0)
    layer = make()
    strided = torch.randn(*shape, 48, dtype=layer.weight.dtype)[..., ::2]
    weight, expected = layer.weight.clone(), layer(strided)
    use_onednn(layer)
    torch.testing.assert_close(layer(strided), expected)
    assert torch.equal(layer.weight, weight)


@pytest.mark.parametrize("activation", ["gelu_pytorch_tanh", "gelu", "relu"])
@pytest.mark.parametrize("scale", [1, 30, 1e4, float("nan")])
@torch.inference_mode()
def test_gpt2s_perceptron_computes_what_it_did_before(activation, scale):
    torch.manual_seed(0)
    perceptron = GPT2MLP(96, GPT2Config(n_embd=24, activation_function=activation)).eval()
    values = scale * torch.randn(3, 5, 24)
    expected = perceptron(values) / scale
    use_onednn(perceptron)
    result = perceptron(values)
    assert result.isnan().all() == values.isnan().all()
    torch.testing.assert_close(result / scale, expected, rtol=1e-5, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("rows", [3, 200])
def test_weighted_sums_and_their_gradient_are_those_of_a_float64_product(rows):
    torch.manual_seed(0)
    weights, values = torch.randn(3, 128, 400, requires_grad=True), torch.randn(3, rows, 400)
    results = []
    for sums in (weighted_sums(weights, values), (weights.double() @ values.double().mT).float()):
        results.append([sums, *torch.autograd.grad((sums.mT * torch.arange(128.0)).square().mean(), weights)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
