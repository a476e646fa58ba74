"""A module that is made in `forward` costs the same in a deep model as in a shallow one."""

import sys

import pytest
from torch import nn
from torch_support import batch, sgd, steps_of, train

import tracer


class Block(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.make = make

    def forward(self, x):
        return self.make(self)(self.layers(x))


def assigned(block):
    block.act = nn.ReLU()
    return block.act


MAKERS = {
    "without parameters": lambda block: nn.ReLU(),
    "with parameters": lambda block: nn.LayerNorm(4),
    "a slice": lambda block: block.layers[:1],
    "assigned": assigned,
}


def calls_in_a_step(forward):
    """How many Python functions run in the forward pass of the third step."""
    for _ in range(2):
        forward(batch()).sum().backward()
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        output = forward(batch())
    finally:
        sys.setprofile(None)
    output.sum().backward()
    return events.count("call")


@pytest.mark.parametrize("maker", MAKERS)
def test_the_work_grows_as_the_depth_does(finished, maker):
    tracer.set_trace_level(1000)
    shallow, deep = (calls_in_a_step(nn.Sequential(*(Block(MAKERS[maker]) for _ in range(n)))) for n in (10, 40))
    assert deep < 4.5 * shallow


def test_so_it_does_in_a_model_whose_root_is_never_called(finished):
    def count(depth):
        layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))

        def forward(x):
            for layer in layers:
                x = nn.ReLU()(layer(x))
            return x

        return calls_in_a_step(forward)

    tracer.set_trace_level(1000)
    assert count(40) < 4.5 * count(10)


@pytest.mark.parametrize("level", [0, 1000])
def test_modules_that_join_the_model_keep_their_names_beside_those_that_do_not(finished, level):
    tracer.set_trace_level(level)
    tracer.set_node_timing(True)
    model = nn.Sequential(Block(MAKERS["without parameters"]), Block(assigned))
    train(model, 2, sgd(model))
    model[1].layers[1] = nn.ReLU()
    train(model, 1, sgd(model))
    run = finished()
    for name in ("Sequential.0/ReLU", "Sequential.1.act", "Sequential.1.layers.1"):
        assert list(run.timings(nodes=name, phase="forward").step) == [0, 1, 2]
    assert steps_of(run, "Sequential.1.act", "backward") == ([0, 1, 2] if level else [])
