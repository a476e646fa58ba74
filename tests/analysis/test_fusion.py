import inspect

import fusion
import pytest
import torch
from torch import nn
from torch_support import Apply, Net, train

import analysis
import tracer


@pytest.fixture
def record(finished):
    def record(step):
        tracer.configure(nodes="op")
        tracer.set_node_timing(True)
        for _ in range(12):
            step()
        return finished()

    return record


def lines_of(function):
    lines, start = inspect.getsourcelines(function)
    return [f"{fusion.__file__}:{number}" for number in range(start + 1, start + len(lines))]


def test_a_hand_written_gelu(record):
    (top,) = record(fusion.stepper(*fusion.gelu())).fusion_candidates(min_launch_share=0.1).itertuples()
    assert top.ops == ["mul", "pow", "mul", "add", "mul", "tanh", "add", "mul"]
    assert (top.node, top.repeats, len(top.nodes)) == ("Sequential.1/mul", 12, 96)
    assert top.source == lines_of(fusion.Gelu.forward) and 0 < top.saving_ns < top.time_ns


def test_an_lstm_cell_is_cut_at_each_product(record):
    """The cell's state feeds the next time step directly, but that step must also wait for a matmul."""
    (top,) = record(fusion.stepper(*fusion.lstm())).fusion_candidates(min_launch_share=0.1).itertuples()
    assert (len(top.ops), top.repeats, top.source) == (10, 12, lines_of(fusion.Cell.forward))


@pytest.mark.parametrize("has_graph", [True, False])
def test_chains_cross_modules_and_the_longer_comes_first(record, has_graph):
    short, long = [nn.Tanh(), nn.ReLU(inplace=False)], [Apply(lambda x: (x * 2).add_(1)) for _ in range(10)]
    model = nn.Sequential(nn.Linear(4, 4), *short, nn.Linear(4, 4), *long, nn.Linear(4, 4), nn.Tanh())
    with torch.set_grad_enabled(has_graph):
        run = record(lambda: tracer.step() or model(torch.ones(2, 4)))
    assert list(run.nodes(nodes="Sequential.2/relu").inputs[0]) == ["Sequential.1/tanh"]
    assert list(run.fusion_candidates(min_launch_share=0).ops) == [["mul", "add"] * 10, ["tanh", "relu"]]


def test_large_ops_are_no_candidates(record):
    model, x = nn.Sequential(nn.Linear(1, 2000), fusion.Gelu()), torch.ones(1000, 1)
    with torch.no_grad():
        run = record(lambda: model(x))
    assert run.fusion_candidates().empty and len(run.fusion_candidates(min_launch_share=0)) == 1


def test_a_run_without_ops(finished):
    tracer.set_node_timing(True)
    train(Net())
    run = finished()
    with pytest.raises(analysis.NotFound, match="has no rank 1: it has 0"):
        run.fusion_candidates(rank=1)
    with pytest.raises(analysis.NotFound, match=r'no timed ops on rank 0. tracer.configure\(nodes="op"\)'):
        run.fusion_candidates()
