"""Tracing keeps no tensor past its step, and no model past its last use."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch_support import Net, batch, sgd

import tracer

MODES = {
    "statistics": lambda: (tracer.set_trace_level(1000), tracer.set_node_timing(True)),
    "checked": lambda: tracer.set_checked_mode(True),
    "ops": lambda: (tracer.configure(nodes="op"), tracer.set_trace_level(1000)),
}


class Overwriting(Net):
    def forward(self, x):
        return super().forward(x.mul_(2))


def with_a_closure(model, remember):
    optimizer = torch.optim.AdamW(model.parameters())

    def closure():
        loss = model(remember(batch())).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    for parameter in model.parameters():
        remember(parameter.grad)
    optimizer.zero_grad()


def with_a_kept_loss(model, remember):
    loss = model(remember(batch())).sum()
    loss.backward()
    sgd(model).step()
    return loss


def with_no_backward_pass(model, remember):
    output = model(remember(batch().requires_grad_() * 2))
    remember(output)


def with_a_column_expanded_last(model, remember):
    output = model(batch())
    output.sum().backward()
    remember(output.detach().sum(1)).expand(5, 5)


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_no_tensor_outlives_its_step(finished, no_garbage_collection, mode, is_compiled):
    def remember(tensor):
        storages.add(tensor.untyped_storage())
        return tensor

    model = torch.compile(Overwriting(), backend="aot_eager") if is_compiled else Overwriting()
    MODES[mode]()
    for step in (with_a_closure, with_a_kept_loss, with_no_backward_pass, with_a_column_expanded_last):
        storages = weakref.WeakSet()
        step(model, lambda tensor: tensor)  # compiling leaves garbage of its own
        tracer.step()
        kept = step(model, remember)
        tracer.step()
        assert not storages, step.__name__
        del kept
    assert len(finished().nodes()) > 3


@pytest.mark.parametrize("mode", MODES)
def test_a_compiled_model_that_keeps_its_loss_is_freed(finished, mode):
    model = nn.Sequential(Net())
    MODES[mode]()
    model.loss = torch.compile(lambda model, x: model(x), backend="aot_eager")(model, batch()).sum()
    model.loss.backward()
    tracer.step()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
