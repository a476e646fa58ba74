"""gradcheck against a trusted version, in PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import tracer

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attention(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


def fused_attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def scaled_gradient(x, factor):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda gradient: factor * gradient)
    return x


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fused_kernel(dtype):
    inputs = torch.randn(3, 2, 2, 32, 16).to(dtype).unbind()
    assert tracer.gradcheck(fused_attention, *inputs, reference=attention).ok
    report = tracer.gradcheck(functional.scaled_dot_product_attention, *inputs, reference=attention)
    assert report.ok is False and "wrong output" in str(report)
    report = tracer.gradcheck(
        lambda q, k, v: fused_attention(q, scaled_gradient(k, 1.1), v), *inputs, reference=attention
    )
    assert report.ok is False and str(report).count("gradient of  ") == 1, report
    assert "input 1" in str(report) and "a constant factor" in str(report)


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_a_half_precision_model_against_its_float32_twin(dtype):
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4)).to(dtype)
    trusted, x = copy.deepcopy(model).float(), torch.randn(16, 8).to(dtype)
    report = tracer.gradcheck(model, x, reference=trusted)
    assert report.ok, report
    assert (model[0].weight.dtype, trusted[0].weight.dtype) == (dtype, torch.float32)
    model[1].register_forward_hook(lambda module, args, output: scaled_gradient(output, 2))
    report = tracer.gradcheck(model, x, reference=trusted)
    assert report.ok is False and "Sequential.0.weight" in str(report) and "Sequential.3" not in str(report)


def test_a_reference_that_takes_only_float64():
    def reference(x):
        return x @ torch.eye(3, dtype=torch.float64)

    assert tracer.gradcheck(torch.clone, torch.randn(4, 3), reference=reference).ok


def test_it_decides_where_finite_differences_cannot():
    x = torch.tensor([0.0, 1.0, -1.0])
    assert tracer.gradcheck(torch.relu, x).ok is None
    assert tracer.gradcheck(torch.relu, x, reference=lambda x: x * (x > 0)).ok
    report = tracer.gradcheck(torch.relu, x, reference=lambda x: x * (x >= 0))
    assert report.ok is False and "worst element  [0] is 0" in str(report)


def test_a_straight_through_estimator():
    x = torch.randn(20)
    assert tracer.gradcheck(
        lambda x: x + (x.round() - x).detach(), x, reference=lambda x: x.round() + (x - x.detach())
    ).ok


def test_both_draw_the_same_random_numbers():
    assert tracer.gradcheck(nn.Dropout(), torch.randn(50), reference=functional.dropout).ok


def test_an_output_without_a_gradient_is_compared_too():
    x = torch.randn(5)
    report = tracer.gradcheck(lambda x: (x, x.detach().sum()), x, reference=lambda x: (x, x.detach().mean()))
    assert report.ok is False and "wrong output" in str(report)


def test_a_module_against_a_function_of_its_parameters():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)

    def reference(x):
        return x @ model.weight.to(x.dtype).T + model.bias

    assert tracer.gradcheck(model, x, reference=reference).ok
    model.forward = lambda x: functional.linear(x, scaled_gradient(model.weight, -1), model.bias)
    report = tracer.gradcheck(model, x, reference=reference)
    assert report.ok is False and "Linear.weight" in str(report) and "the sign is flipped" in str(report)
    assert model.weight.grad is None


def test_an_error_in_the_reference_is_not_blamed_on_the_function():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tracer.gradcheck(torch.exp, torch.randn(3), reference=lambda x: x.exp().add_(0))
