"""A planted delay is credited to one node and phase, and to no other."""

import json
import time

import pytest
import torch
from support import collector
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import Apply, batch, train

import tracer

DELAY_S = 0.02


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(DELAY_S)
        return gradient


def slow_forward(x):
    time.sleep(DELAY_S)
    return x * 1


def slow_hook(x):
    x = x * 1
    x.register_hook(lambda gradient: time.sleep(DELAY_S))
    return x


class Parent(nn.Module):
    def __init__(self, first=torch.sin, between=torch.sin, second=torch.sin, aside=torch.sin):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 4), Apply(first))
        self.second = nn.Sequential(Apply(second), nn.Linear(4, 4))
        self.between, self.aside = between, aside

    def forward(self, x):
        x = self.first(x)
        skipping = self.aside(x)
        return self.second(self.between(x)) + skipping


def delayed(finished):
    """The nodes that have a delay in every step. The minimum over steps is deaf to a busy machine."""
    timings = finished().timings()
    assert not timings.duplicated(["step", "node", "phase"]).any()
    assert (timings.self_ns >= 0).all() and (timings.total_ns >= timings.self_ns).all()
    least = timings.groupby(["node", "phase"]).self_ns.min() / 1e9 / DELAY_S
    return {key: round(share) for key, share in least.items() if share > 0.25}


@pytest.fixture(params=[0, 1_000_000], autouse=True)
def timed(request, finished):
    tracer.set_trace_level(request.param)
    tracer.set_node_timing(True)


def test_three_delays_at_once(finished):
    train(Parent(first=slow_forward, between=slow_forward, second=SlowBackward.apply), 5)
    assert delayed(finished) == {
        ("Parent.first.1", "forward"): 1,
        ("Parent", "forward"): 1,
        ("Parent.second.0", "backward"): 1,
    }


@pytest.mark.parametrize("delay", [SlowBackward.apply, slow_hook])
@pytest.mark.parametrize(
    ("place", "node"),
    [("first", "Parent.first.1"), ("second", "Parent.second.0"), ("between", "Parent"), ("aside", "Parent")],
)
def test_backward_delay(finished, delay, place, node):
    train(Parent(**{place: delay}), 5)
    assert delayed(finished) == {(node, "backward"): 1}


def test_delay_in_a_parameter_s_hook(finished):
    model = Parent()
    model.second[1].weight.register_hook(lambda gradient: time.sleep(DELAY_S))
    train(model, 5)
    assert delayed(finished) == {("Parent.second.1", "backward"): 1}


def test_delay_outside_any_module(finished):
    train(
        Parent(),
        5,
        inputs=lambda: SlowBackward.apply(batch().requires_grad_()),
        loss=lambda y: SlowBackward.apply(y).sum(),
    )
    assert delayed(finished) == {}


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_backward_time_of_the_module_recomputed(finished, reentrant):
    class Checkpointed(Parent):
        def forward(self, x):
            return checkpoint(self.second, self.first(x), use_reentrant=reentrant)

    train(Checkpointed(second=lambda x: SlowBackward.apply(slow_forward(x))), 5)
    assert delayed(finished) == {("Checkpointed.second.0", "forward"): 1, ("Checkpointed.second.0", "backward"): 2}


def test_both_passes_of_a_double_backward_add_up(finished):
    model = Parent(first=SlowBackward.apply)
    for _ in range(5):
        x = batch().requires_grad_()
        output = model(x).sum()
        (slope,) = torch.autograd.grad(output, x, create_graph=True)
        (output + slope.square().sum()).backward()
    assert delayed(finished) == {("Parent.first.1", "backward"): 2}


def test_totals_hold_the_children(finished):
    train(Parent(second=SlowBackward.apply))
    rows = finished().timings(phase="backward").set_index("node")
    assert rows.total_ns["Parent"] == rows.self_ns.sum()
    assert rows.total_ns["Parent.second"] == rows.self_ns.filter(like="second").sum()
    assert list(rows.index) == [
        "Parent",
        "Parent.second",
        "Parent.second.1",
        "Parent.second.0",
        "Parent.first",
        "Parent.first.1",
        "Parent.first.0",
    ]


def test_the_tracer_s_own_work_is_left_out(finished, monkeypatch):
    from tracer.adapters.torch import tensors

    measure = tensors._measure
    monkeypatch.setattr(tensors, "_measure", lambda *args: time.sleep(DELAY_S / 2) or measure(*args))
    train(Parent(), 3)
    assert delayed(finished) == {}


@pytest.mark.parametrize("slow", ["data", "forward", "between_passes", "backward", "after_backward"])
def test_show_finds_the_slow_part_of_a_step(finished, slow):
    def pause(part):
        time.sleep(5 * DELAY_S * (part == slow))

    def layer(x):
        pause("forward")
        x = x * 1
        x.register_hook(lambda _: pause("backward"))
        return x

    tracer.set_node_timing(True)
    model = nn.Sequential(nn.Linear(4, 4), Apply(layer))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        pause("data")
        loss = model(batch()).sum()
        pause("between_passes")
        loss.backward()
        pause("after_backward")
        optimizer.step()
    run = finished()
    parts = json.loads(collector("show", run.id, "--dir", run.dir, "--json").stdout)["step_parts"]
    assert max(parts, key=parts.get) == f"{slow}_ns"
    assert sum(parts.values()) == pytest.approx(run.steps(steps=[1, 2]).duration_ns.mean())


def test_show_leaves_the_first_call_out_of_the_means(finished):
    delays = iter([10 * DELAY_S, 0, 0, 0])
    tracer.set_node_timing(True)
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: time.sleep(next(delays)) or x * 1))
    for _ in range(4):
        model(batch()).sum().backward()
    run = finished()
    shown = json.loads(collector("show", run.id, "--dir", run.dir, "--json").stdout)["timing_by_kind"]["training"]
    (row,) = (row for row in shown if row["node"] == "Sequential.1")
    later = run.timings(nodes="Sequential.1", phase="forward", steps=[1, 2, 3])
    assert (row["calls"], row["forward_ns"]) == (4, pytest.approx(later.total_ns.mean()))
