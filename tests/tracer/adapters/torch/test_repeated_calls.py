"""A call that goes into an event log gives the same rows as one that is named call by call."""

import contextlib
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import Apply, Net, batch, sgd, train

import tracer
from tracer import session
from tracer.adapters.torch import direct

pytestmark = pytest.mark.skipif(not direct.can_log, reason="there is no event log without the C kernel")


@tracer.node
def in_numpy(array):
    return array + 1


class Varying(nn.Module):
    """Runs its layers in the usual way, but in the steps that `detours` names."""

    def __init__(self, detours):
        super().__init__()
        self.act = nn.Tanh()
        self.first = nn.Sequential(nn.Linear(4, 4), self.act, Apply(self.detour), nn.Linear(4, 4))
        self.extra, self.last = nn.Linear(4, 4), nn.Linear(4, 2)
        self.detours, self.now = detours, None

    def detour(self, x):
        if self.now == "raises":
            raise KeyError
        if self.now == "is interrupted":
            raise KeyboardInterrupt
        if self.now == "numpy":
            in_numpy(np.ones(2))
        elif self.now == "gradient":
            torch.autograd.grad(x.sum(), self.first[0].weight, retain_graph=True)
        elif self.now == "flush":
            tracer.flush()
        elif self.now == "no_grad":
            with torch.no_grad():
                self.act(x)
        elif self.now == "new module":
            return nn.ReLU()(x)
        return self.extra(x) if self.now == "more" else x * 1

    def forward(self, x):
        self.now = self.detours.pop(0)
        x = self.first(x)
        return x if self.now == "fewer" else self.last(self.act(x))


DETOURS = ["more", "fewer", "raises", "is interrupted", "numpy", "gradient", "flush", "no_grad", "new module"]


def rows_of(finished, detours, **settings):
    torch.manual_seed(0)
    tracer.configure(exclude=settings.get("exclude"))
    tracer.set_node_timing(True)
    tracer.set_trace_level(settings.get("level", 0))
    model = Varying(list(detours))
    optimizer = sgd(model)
    for _ in detours:
        tracer.step()
        with contextlib.suppress(KeyError, KeyboardInterrupt):
            train(model, optimizer=optimizer)
    run = finished()
    timings = run.timings()
    assert (timings.self_ns >= 0).all() and (timings.self_ns <= timings.total_ns).all()
    key = ["step", "phase", "position", "node"]
    tables = timings[key], run.values()[[*key, "abs_sum"]], run.nodes()[["step", "position", "node", "parent"]]
    return [sorted(table.astype(str).itertuples(index=False)) for table in tables]


@pytest.mark.parametrize("settings", [{}, dict(level=1000), dict(level=1000, exclude="*.act*")], ids=str)
def test_the_rows_are_those_of_calls_that_are_named_one_by_one(finished, monkeypatch, settings):
    order = random.Random(0).sample(DETOURS * 2, 2 * len(DETOURS))
    detours = [step for detour in order for step in (None, None, None, detour)]
    logged = rows_of(finished, detours, **settings)
    monkeypatch.setattr(direct, "can_log", False)
    assert rows_of(finished, detours, **settings) == logged


def logs_seen(model, steps, call=None):
    """For each step, whether a log was still open as the model's last module began."""
    seen = []
    model.head.register_forward_pre_hook(lambda *_: seen.append(session.current.core.threads.current.log is not None))
    train(call or model, steps)
    return seen


def test_a_repeated_call_has_a_log(finished):
    tracer.set_node_timing(True)
    assert logs_seen(Net(), 3) == [False, True, True]


def test_so_has_one_through_a_wrapper(finished):
    tracer.set_node_timing(True)
    model = Net()
    assert logs_seen(model, 3, nn.DataParallel(model)) == [False, True, True]


@pytest.mark.parametrize("detour", [None, "more"])
def test_a_delay_belongs_to_its_node_whether_or_not_the_log_lasts(finished, detour):
    tracer.set_node_timing(True)
    model = Varying([None, None, detour])
    model.first[0].register_forward_pre_hook(lambda *_: time.sleep(0.02))
    model.first[2].register_forward_pre_hook(lambda *_: time.sleep(0.04))
    train(model, 3)
    rows = finished().timings(steps=2, phase="forward").set_index("node")
    assert rows.self_ns["Varying.first.0"] >= 2e7 and rows.self_ns["Varying.first.2"] >= 4e7
    children = rows.loc[["Varying.first.0", "Varying.act", "Varying.first.2", "Varying.first.3"]].total_ns.sum()
    assert rows.total_ns["Varying.first"] == children + rows.self_ns["Varying.first"]
    assert rows.self_ns.sum() == rows.total_ns["Varying"]


def test_a_layer_that_is_replaced_gets_its_own_rows(finished):
    tracer.set_trace_level(1000)
    model = train(Net(), 3)
    model.act = nn.Sequential(nn.ReLU())
    train(model, 3, inputs=batch)
    assert list(finished().values(nodes="Net.act.0", phase="forward").step) == [3, 4, 5]
