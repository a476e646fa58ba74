"""With nodes="op", each operation is a node."""

import linecache
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_support import Apply, Net, abs_sum, abs_sums, batch, steps_of, train

import tracer


@pytest.fixture(autouse=True)
def op_nodes(finished):
    tracer.configure(nodes="op")
    tracer.set_trace_level(1000)


def test_names_lines_and_edges(finished):
    def gate(x):
        doubled = x * 2
        return doubled * x.sigmoid()

    train(nn.Sequential(nn.Linear(4, 3), Apply(gate)), 2, loss=lambda output: (output - 1).sum())
    run = finished()
    nodes = run.nodes().set_index("node")
    ops = nodes[nodes.kind == "op"]
    assert list(ops.index[ops.module == "1"]) == ["Sequential.1/mul", "Sequential.1/sigmoid", "Sequential.1/mul#2"]
    second = ops.loc["Sequential.1/mul#2"]
    assert linecache.getline(second.file, int(second.line)).strip() == "return doubled * x.sigmoid()"
    assert (second.op, second.parent) == ("mul", "Sequential.1")
    assert list(second.inputs) == ["Sequential.1/mul", "Sequential.1/sigmoid"]
    assert ops.module.isna()["/sub"]
    for phase in ("forward", "backward"):
        for step in (0, 1):
            assert {"Sequential.0/linear", "Sequential.1/mul#2", "/sub"} <= set(abs_sums(run, phase, step))


def test_values_and_gradients(finished):
    kept = {}

    def function(x):
        kept["exp"] = x.exp()
        kept["exp"].retain_grad()
        return kept["exp"] * 3

    train(nn.Sequential(nn.Linear(4, 3), Apply(function)))
    run = finished()
    assert abs_sums(run, "forward")["Sequential.1/exp"] == pytest.approx(abs_sum(kept["exp"]))
    assert abs_sums(run, "backward")["Sequential.1/exp"] == pytest.approx(abs_sum(kept["exp"].grad))


@torch.library.custom_op("nodetrace_tests::dawdle", mutates_args=())
def dawdle(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.2)
    return x.clone()


dawdle.register_autograd(lambda ctx, gradient: time.sleep(0.4) or gradient)


def test_time_goes_to_the_op_in_both_passes(finished):
    tracer.set_node_timing(True)
    model = nn.Sequential(Net(), Apply(lambda x: dawdle(x.sin()).cos()))
    train(model, 2)
    timings = finished().timings(steps=1)
    slow = timings[timings.self_ns > 0.15e9]
    assert list(zip(slow.node, slow.phase, slow.self_ns > 0.39e9, strict=True)) == [
        ("Sequential.1/dawdle", "forward", False),
        ("Sequential.1/dawdle", "backward", True),
    ]


IMAGE, SEQUENCE = torch.ones(2, 4, 6, 6), torch.ones(2, 5, 4)
USER_NAMES = [
    ("linear", nn.Linear(4, 3), batch()),
    ("linear", nn.Linear(4, 3, bias=False), SEQUENCE),
    ("linear", Apply(lambda x: F.linear(x, torch.ones(3, 4), torch.ones(3))), batch()),
    ("matmul", Apply(lambda x: x @ x.mT), SEQUENCE),
    ("matmul", Apply(lambda x: x @ x.T), batch()),
    ("conv1d", nn.Conv1d(5, 2, 1), SEQUENCE),
    ("conv2d", nn.Conv2d(4, 2, 3), IMAGE),
    ("conv_transpose2d", nn.ConvTranspose2d(4, 2, 3), IMAGE),
    ("batch_norm", nn.BatchNorm2d(4), IMAGE),
    ("layer_norm", nn.LayerNorm(4), SEQUENCE),
    ("group_norm", nn.GroupNorm(2, 4), IMAGE),
    ("max_pool2d", nn.MaxPool2d(2), IMAGE),
    ("softmax", nn.Softmax(1), batch()),
    ("log_softmax", nn.LogSoftmax(1), batch()),
    ("logsigmoid", nn.LogSigmoid(), batch()),
    ("relu", Apply(lambda x: x.clone().relu_()), batch()),
    ("nll_loss", Apply(lambda x: F.cross_entropy(x, torch.zeros(5).long())), batch()),
    ("scaled_dot_product_attention", Apply(lambda x: F.scaled_dot_product_attention(x, x, x)), IMAGE),
    ("sub", Apply(lambda x: 1 - x), batch()),
    ("to", Apply(lambda x: x.double()), batch()),
    ("norm", Apply(lambda x: x.norm()), batch()),
    ("pad", Apply(lambda x: F.pad(x, (1, 1))), batch()),
    ("cdist", Apply(lambda x: torch.cdist(x, x)), batch()),
]


@pytest.mark.parametrize(("op", "module", "x"), USER_NAMES, ids=[case[0] for case in USER_NAMES])
def test_ops_have_the_names_that_users_say_in_both_passes(finished, op, module, x):
    tracer.watch(module, "m")(x.clone().requires_grad_()).sum().backward()
    run = finished()
    assert run.nodes(nodes=f"m/{op}").op.item() == op
    assert f"m/{op}" in abs_sums(run, "backward")


def test_a_negated_view_has_its_own_sign(finished):
    x = torch.arange(1.0, 5.0)
    module = Apply(lambda x: torch._neg_view(x).view(2, 2))
    for _ in range(3):
        tracer.step()
        module(x)
    values = finished().values()
    assert len(values) == 9 and set(values["max"]) == {-1}


def test_steps_that_begin_inside_a_compiled_call(finished):
    """A compiled call puts back the dispatch keys that it found, whether or not our mode came or went in between."""
    tracer.configure(every=3)
    model = Net()
    compiled = torch.compile(lambda x: model(x), backend="eager")
    for _ in range(10):
        (compiled(batch()) - 1).sum().backward()
    assert steps_of(finished(), "/sub") == [0, 3, 6, 9]
    assert torch._C._len_torch_dispatch_stack() == 0
