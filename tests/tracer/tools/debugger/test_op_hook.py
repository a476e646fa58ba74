import pytest
import torch
from torch import nn
from torch_support import Net, abs_sum, train

import tracer


@pytest.mark.parametrize("nodes", ["module", "op"])
def test_a_hook_sees_the_rows_of_values_and_adds_none(finished, nodes):
    seen, other = [], nn.Tanh()

    def hook(node, phase, value):
        assert phase == node.phase and node.shape == value.shape and not other(value).requires_grad
        seen.append((node.step, node.name, phase, node.output, pytest.approx(abs_sum(value))))

    tracer.configure(nodes=nodes)
    tracer.set_trace_level(1000)
    tracer.register_op_hook(hook)
    train(nn.LSTM(4, 3), 2, loss=lambda output: output[0].sum() + output[1][1].sum())
    rows = finished().values()[["step", "node", "phase", "output", "abs_sum"]].to_numpy().tolist()
    assert sorted(map(tuple, rows)) == sorted(seen, key=lambda row: row[:4]) and len(seen) > 20


def test_variables_arm_no_run_but_a_later_call_does(finished, monkeypatch):
    monkeypatch.setenv("TRACER_TIMING", "1")
    seen = []
    tracer.register_op_hook(lambda node, phase, value: seen.append(node.name))
    model = train(Net())
    assert tracer.current_run() is None and tracer.flush()
    tracer.set_trace_level(1)
    train(model)
    run = finished()
    assert seen.count("Net") == 4 and list(run.timings(nodes="Net").step) == [0, 0]
    train(model)
    assert seen.count("Net") == 4


def test_a_hook_sees_the_steps_that_every_passes_over(finished):
    steps = set()
    tracer.configure(every=2, include="Net.fc")
    tracer.set_trace_level(1000)
    tracer.register_op_hook(lambda node, phase, value: steps.add((node.step, node.name)))
    train(Net(), 3)
    assert steps == {(step, "Net.fc") for step in range(3)} and set(finished().values().step) == {0, 2}


@pytest.mark.parametrize("nodes", ["module", "op"])
@pytest.mark.parametrize("name", ["Net.act", "Net.fc.weight"])
@pytest.mark.parametrize("wanted", ["forward", "backward"])
def test_a_hook_s_exception_reaches_the_program_before_the_update(nodes, name, wanted, monkeypatch):
    def hook(node, phase, value):
        if (node.name, phase) == (name, wanted):
            raise ArithmeticError(name)

    monkeypatch.delenv("TRACER_STRICT")
    tracer.configure(nodes=nodes)
    model = Net()
    before = model.head.bias.clone()
    with tracer.register_op_hook(hook), pytest.raises(ArithmeticError, match=f"by an op hook at {name}, {wanted}"):
        train(model)
    assert torch.equal(model.head.bias, before)
    train(model)


def test_a_hook_may_remove_itself():
    seen = []
    handle = tracer.register_op_hook(lambda node, phase, value: (seen.append(node.name), handle.remove()))
    train(Net(), 2)
    handle.remove()
    assert seen == ["Net.fc.weight"] and not nn.modules.module._global_forward_hooks


def test_a_hook_must_be_callable():
    with pytest.raises(TypeError, match="takes a function of"):
        tracer.register_op_hook(None)
