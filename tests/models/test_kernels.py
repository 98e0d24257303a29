import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Config
from transformers.pytorch_utils import Conv1D

from actstore.compute import onednn
from actstore.compute.onednn import weighted_sums
from actstore.extract import extract_activations
from actstore.models import kernels
from actstore.models.kernels import use_fast_kernels
from tests.support.models import relative_error


@pytest.fixture
def products(monkeypatch):
    """The fused operation of each call of the private operator. A test of it must not pass by not using it."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        pytest.skip("needs an x86 build of PyTorch")
    monkeypatch.delenv(onednn.SWITCH, raising=False)
    assert onednn.is_used()
    calls, operator = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda *a: (calls.append(a[3]), operator(*a))[1])
    return calls


class Doubling(torch.nn.Linear):
    def forward(self, values):
        return 2 * super().forward(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Linear(24, 40),
        lambda: torch.nn.Linear(24, 1, bias=False),
        lambda: Conv1D(24, 24),
        lambda: Conv1D(40, 24),
        lambda: Doubling(24, 40),
    ],
)
@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 5), (2, 3, 5)])
@torch.inference_mode()
def test_a_layer_computes_what_it_did_before(make, shape, products):
    torch.manual_seed(0)
    layer = make()
    strided = torch.randn(*shape, 48, dtype=layer.weight.dtype)[..., ::2]
    weight, expected = layer.weight.clone(), layer(strided)
    use_fast_kernels(layer)
    torch.testing.assert_close(layer(strided), expected)
    assert torch.equal(layer.weight, weight)
    assert products == ([] if isinstance(layer, Doubling) else ["none"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.inference_mode()
def test_sixteen_bits_without_their_instructions_are_a_float64_product_rounded(dtype, monkeypatch):
    monkeypatch.setattr(kernels, "_is_emulated", lambda _: True)
    monkeypatch.setattr(kernels, "_PANEL_VALUES", 1)
    torch.manual_seed(0)
    layer, values = torch.nn.Linear(300, 1100, dtype=dtype), torch.randn(2, 5, 300, dtype=dtype)
    use_fast_kernels(layer)
    assert layer.forward.func is kernels._linear_in_float32
    exact = values.double() @ layer.weight.double().T + layer.bias.double()
    assert (layer(values) == exact.to(dtype)).float().mean() > 0.99
    torch.testing.assert_close(layer(values), exact.to(dtype))


@pytest.mark.parametrize("trouble", ["switched off", "gone", "changed"])
def test_without_the_private_operator_values_are_the_same(trouble, tiny, store, products, monkeypatch, request):
    extract_activations(tiny("gpt2"), ["The cat sat."], store, name="with", gpus="none")
    assert set(products) == {"none", "gelu"}
    onednn._works.cache_clear()
    request.addfinalizer(onednn._works.cache_clear)
    if trouble == "switched off":
        monkeypatch.setenv(onednn.SWITCH, "0")
    else:
        other = {"gone": None, "changed": lambda values, weight, *_: values @ weight.T}[trouble]
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", other)
    products.clear()
    opened = extract_activations(tiny("gpt2"), None, store, name="without", gpus="none")
    assert (products, onednn.is_used()) == ([], False)
    assert relative_error(*opened.select().values) < 1e-5


@pytest.mark.parametrize("activation", ["gelu_pytorch_tanh", "gelu", "relu"])
@pytest.mark.parametrize("scale", [1, 30, 1e4])
@torch.inference_mode()
def test_gpt2s_perceptron_computes_what_it_did_before(activation, scale, products):
    torch.manual_seed(0)
    perceptron = GPT2MLP(96, GPT2Config(n_embd=24, activation_function=activation)).eval()
    values = scale * torch.randn(3, 5, 24)
    expected = perceptron(values) / scale
    use_fast_kernels(perceptron)
    result = perceptron(values)
    assert products == ["gelu" if activation == "gelu_pytorch_tanh" else "none", "none"]
    torch.testing.assert_close(result / scale, expected, rtol=1e-5, atol=1e-7)
    assert perceptron(values * torch.nan).isnan().all()


@pytest.mark.parametrize("rows", [3, 200])
def test_weighted_sums_and_their_gradient_are_those_of_a_float64_product(rows, products):
    torch.manual_seed(0)
    weights, values = torch.randn(3, 128, 400, requires_grad=True), torch.randn(3, rows, 400)
    results = []
    for sums in (weighted_sums(weights, values), (weights.double() @ values.double().mT).float()):
        results.append([sums, *torch.autograd.grad((sums.mT * torch.arange(128.0)).square().mean(), weights)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    assert len(products) == (6 if rows == 200 else 0)
