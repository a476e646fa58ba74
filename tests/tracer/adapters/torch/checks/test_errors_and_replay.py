"""An exception gets a note, an alarm keeps its evidence, and `collector replay` runs the op again."""

import json

import numpy as np
import pytest
import torch
from alarm_support import only_alarm
from checked_support import Around
from support import collector
from torch import nn
from torch_support import Apply, Net, batch, train

import tracer
from tracer.adapters.torch.replay import rerun


def note_of(program, error=RuntimeError):
    with pytest.raises(error) as raised:
        program()
    (note,) = raised.value.__notes__
    return note


def replay(run, *args):
    return collector("replay", run.id, "--dir", run.dir, *args).stdout


def test_an_op_that_raises(finished):
    def look_up(x):
        return x.T.index_select(1, torch.tensor([0, 7]))

    note = note_of(lambda: train(Around(look_up)), (IndexError, RuntimeError))
    run = finished()
    alarm = only_alarm(run)
    assert "in the forward pass of Around.middle/index_select, step 0" in note and alarm.code in note
    assert "float32[4, 5]" in note and "strides [1, 4]" in note and "int64[2] = [0, 7]" in note
    assert f"position {alarm.position} " in " ".join(note.split())
    assert (alarm.kind, alarm.op) == ("error", "index_select")
    assert "the fault came back" in replay(run)


def test_with_any_tracing_a_module_that_raises(finished):
    tracer.set_checked_mode(False)
    tracer.set_trace_level(1)
    note = note_of(lambda: Net()(torch.ones(3, 7)))
    alarm = only_alarm(finished())
    assert (
        "RuntimeError in the forward pass of Net.fc, step 0" in note and "float32[3, 7], all 1, strides [7, 1]" in note
    )
    assert alarm.kind == "error" and alarm.code == "return self.head(self.act(self.fc(x)))"


@pytest.mark.parametrize("as_node", [Apply, tracer.node], ids=["module", "function"])
def test_with_any_tracing_the_line_is_the_one_that_raised(finished, as_node):
    def parse(x):
        try:
            return json.loads("{")  # the error comes from deep inside another package
        finally:
            del x

    tracer.set_checked_mode(False)
    tracer.set_trace_level(1)
    note = note_of(lambda: as_node(parse)(torch.ones(2)), ValueError)
    assert only_alarm(finished()).code.startswith('return json.loads("{")') and "return json.loads" in note


def overwritten(x):
    result = x.exp()
    return result.add_(1)


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("not written yet")


@pytest.mark.parametrize("is_checked", [True, False])
@pytest.mark.parametrize("function", [overwritten, Broken.apply])
def test_a_backward_pass_that_raises(finished, function, is_checked):
    tracer.set_checked_mode(is_checked)
    tracer.set_trace_level(1)
    note = note_of(lambda: train(Around(function)))
    alarm = only_alarm(finished())
    assert "in the backward pass of Around.middle" in note and "float32[5, 4]" in note
    assert (alarm.kind, alarm.phase, alarm.module) == ("error", "backward", "middle")
    assert not is_checked or function is not overwritten or alarm.code == "result = x.exp()"


def test_an_op_that_raises_in_a_backward_pass(finished):
    class Misfit(Broken):
        @staticmethod
        def backward(ctx, gradient):
            return gradient @ gradient

    assert "return gradient @ gradient" in note_of(lambda: train(Around(Misfit.apply)))
    assert only_alarm(finished()).phase == "backward"


def test_evidence_has_the_op_s_inputs_and_the_batch_at_level_0(finished):
    x, model = batch(), Around(lambda x: x.log())
    expected = model.first(x).detach()
    train(model, inputs=lambda: x)
    run = finished()
    evidence = run.evidence(0)
    assert np.array_equal(evidence["input 0"], expected) and np.array_equal(evidence["batch 0"], x)
    found = json.loads(replay(run, "--json"))
    assert (found["op"], found["reproduced"]) == ("aten.log.default", True)


def in_an_update():
    model = nn.Embedding(5, 2)
    train(model, 1, torch.optim.Adam(model.parameters(), eps=0.0, foreach=True), lambda: torch.tensor([0]))


@pytest.mark.parametrize(
    "program",
    [
        lambda: train(Around(lambda x: (x * 0).sqrt())),
        lambda: train(Around(lambda x: (x - 100).log_())),
        lambda: train(Around(lambda x: (x + 1e6).bfloat16().half().float())),
        lambda: train(Around(lambda x: x), loss=lambda output: (output - torch.ones(5)).sum()),
        in_an_update,
    ],
    ids=["backward", "in place", "bfloat16", "shape", "update"],
)
def test_the_fault_comes_back(finished, program):
    program()
    run = finished()
    alarm = only_alarm(run)
    outputs = rerun(json.loads(alarm.replay), run.evidence(0))
    assert outputs[0].shape == (5, 5) if alarm.kind == "shape" else not np.isfinite(outputs[0].astype("f")).all()


def test_inputs_too_large_to_keep(finished):
    train(Around(lambda x: x + (x.sum() * torch.ones(5 << 20)).sub(1e9).log().sum()))
    run = finished()
    assert "collector replay" not in only_alarm(run).message and list(run.evidence(0)) == ["batch 0"]
    assert "too large to keep" in replay(run)


@pytest.mark.parametrize(
    "op",
    [
        *("os.system", "aten.from_file.default", "aten._print.default", "aten.save.default", "aten.set_.source_Tensor"),
        *("aten.manual_seed.default", "prims.log.default", "aten.__class__.default", "aten.log.__call__", 7),
    ],
)
def test_a_store_can_name_only_tensor_operations(op):
    with pytest.raises(ValueError, match=r"not a tensor operation|malformed"):
        rerun(dict(op=op, args=["x"], kwargs={}), {})


def test_a_run_without_that_alarm(finished):
    train(Around(lambda x: x.log()))
    run = finished()
    assert (
        "no alarm 3: its alarms are 0" in collector("replay", run.id, "--dir", run.dir, "--alarm", 3, status=2).stderr
    )


def test_a_second_backward_pass_through_a_freed_graph(finished):
    loss = Net()(batch()).sum()
    loss.backward()
    assert "in the backward pass of Net.head/linear" in note_of(loss.backward)
