"""Tensors that are not plain, and ops and optimizers that only a GPU has."""

import math

import pytest
import torch
from compiled_support import assert_same_values
from torch import nn
from torch_support import Apply, Net, batch, train

import tracer
from tracer.adapters.torch import tensors
from tracer.protocol.alarms import SILENT_BUGS


class Tagged(torch.Tensor):
    pass


class TaggedParameter(nn.Parameter):
    pass


class Odd(nn.Module):
    def __init__(self, output, place):
        super().__init__()
        self.weight = TaggedParameter(torch.arange(4.0, device=place))
        self.odd = Apply(output)

    def forward(self, x):
        self.odd(x)
        return x * self.weight


OUTPUTS = {
    "a subclass": lambda x: x.as_subclass(Tagged),
    "float8_e4m3fn": lambda x: x.to(torch.float8_e4m3fn),
    "float8_e5m2": lambda x: x.to(torch.float8_e5m2),
    "uint16": lambda x: (x.abs() * 9).to(torch.uint16),
    "a negated view": lambda x: x._neg_view(),
    "a ZeroTensor": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}


@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
def test_the_host_does_not_wait_for(finished, switch_on_device, output):
    x = batch()
    tracer.set_trace_level(1000)
    train(Odd(output, "cpu"), 2, inputs=lambda: x)
    expected, place = finished(), switch_on_device()
    model, x = Odd(output, place.name), x.to(place.name)
    tracer.set_trace_level(1000)
    with place.never_waiting():
        train(model, 2, inputs=lambda: x)
    assert_same_values(finished(), expected, rtol=1e-4)


def test_the_host_does_not_wait_under_torch_func(finished, switch_on_device):
    place = switch_on_device()
    model, x = Net().to(place.name), batch().to(place.name)
    tracer.set_trace_level(1000)
    with place.never_waiting():
        torch.func.grad(lambda x: model(x).sum())(x)
    assert finished().values(nodes="Net", phase="forward").numel.item() == 10


def test_a_float8_nan_is_flagged(finished, switch_on_device):
    place = switch_on_device()
    model = nn.Sequential(nn.PReLU(), Apply(lambda x: x.log().to(torch.float8_e5m2).float())).to(place.name)
    tracer.set_checked_mode(True)
    train(model, inputs=lambda: -torch.ones(3, device=place.name))
    assert list(finished().alarms().op) == ["log"]


def test_a_zero_tensor_is_never_handed_to_a_kernel(switch_on_device):
    """Its address is 0."""
    place = switch_on_device()
    assert tensors.on_device(torch._efficientzerotensor([3], device=place.name)) is None


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_gradient_penalty(finished, switch_on_device, is_checked):
    """The derivative of `sgn`, and so the second derivative of `abs`, is a ZeroTensor."""

    def run(place, is_checked):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 3), Apply(torch.abs), nn.Linear(3, 1), Apply(torch.abs)).to(place)
        x = batch().to(place).requires_grad_()
        tracer.set_trace_level(1000)
        tracer.set_checked_mode(is_checked)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (slope.square().sum() + model(x).sgn().sum()).backward()
        return finished()

    expected = run("cpu", False)
    assert_same_values(run(switch_on_device().name, is_checked), expected, rtol=1e-4)


@pytest.fixture
def padded_attention():
    """Gives the CPU memory-efficient attention, whose logsumexp is padded with +Inf."""

    def attention(query, key, value, bias, needs_logsumexp, *args, **kwargs):
        scores = query @ key.mT
        padded = nn.functional.pad(scores.logsumexp(-1), (0, 32 - query.shape[-2]), value=math.inf)
        return (
            scores.softmax(-1) @ value,
            padded,
            torch.zeros((), dtype=torch.int64),
            torch.zeros((), dtype=torch.int64),
        )

    def backward(gradient, query, key, value, *args, **kwargs):
        return gradient * 1, torch.zeros_like(key), torch.zeros_like(value), None

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", attention, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        yield


def test_the_padding_of_a_logsumexp_is_not_blamed(finished, switch_on_device, padded_attention):
    def attend(x):
        return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0]

    place = switch_on_device()
    model = nn.Sequential(nn.Linear(8, 8), Apply(attend), Apply(lambda x: (x - x.detach()).sqrt())).to(place.name)
    tracer.set_checked_mode(True)
    train(model, inputs=lambda: torch.randn(1, 2, 5, 8, device=place.name), loss=torch.sum)
    (alarm,) = finished().alarms().itertuples()
    assert (alarm.module, alarm.op, alarm.phase) == ("2", "sqrt", "backward")


@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_grad_scaler_adds_no_reads(finished, stand_in, is_fused, is_checked):
    place, model = stand_in(), Net()
    optimizer, scaler = torch.optim.SGD(model.parameters(), fused=is_fused), torch.amp.GradScaler("cpu", 2.0**127)

    def waits_in(steps):
        before = place.waits
        for _ in range(steps):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(5, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return (place.waits - before) / steps

    tracer.set_trace_level(1000)
    tracer.set_checked_mode(is_checked, ignore=SILENT_BUGS)
    waits_in(8)  # the first of which overflow
    traced, run = waits_in(3), finished()
    assert traced - waits_in(3) == 3 * is_checked
    assert run.alarms().empty and run.steps().loss_scale.iloc[-1] < 2.0**127


def test_a_tensor_that_its_parent_changes_is_read_again(finished, switch_on_device):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = nn.PReLU()

        def forward(self, x):
            return self.child(x).mul_(2)

    place = switch_on_device()
    tracer.set_trace_level(1000)
    Parent().to(place.name)(torch.ones(3, device=place.name))
    assert list(finished().values(nodes=["Parent.child", "Parent"]).abs_sum) == [3, 6]
