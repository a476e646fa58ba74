"""What happens after an alarm for a silent bug, and when a rule itself fails."""

import pytest
import torch
from silent_support import assert_found, assert_healthy, class_loss, fit, mlp
from torch import nn

import tracer
from tracer.adapters.torch.checks.rules import loss_input
from tracer.protocol.alarms import SILENT_BUGS


def with_softmax():
    return nn.Sequential(mlp(), nn.Softmax(1))


@pytest.mark.parametrize("on_alarm", ["raise", "debug"])
def test_on_alarm_does_not_stop_a_program_for_the_new_kinds(finished, on_alarm):
    tracer.set_checked_mode(True, on_alarm=on_alarm)
    fit(with_softmax())
    assert_found(finished, "loss_input", "gets probabilities")


def test_on_silent_bug_does(finished):
    tracer.set_checked_mode(True, on_silent_bug="raise")
    with pytest.raises(tracer.AlarmError, match="gets probabilities") as raised:
        fit(with_softmax())
    assert (raised.value.kind, raised.value.node) == ("loss_input", "Sequential.1/softmax")


@pytest.mark.parametrize("pattern", ["loss_input", "Sequential.1"])
def test_ignore(finished, pattern):
    tracer.set_checked_mode(True, ignore=pattern)
    fit(with_softmax())
    assert_healthy(finished)


def test_a_fault_in_one_rule_leaves_the_others_on(finished, monkeypatch):
    tracer.finish()
    monkeypatch.delenv("TRACER_STRICT")
    monkeypatch.setattr(loss_input, "readable", None)
    tracer.set_checked_mode(True)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        class_loss(model).backward()
        optimizer.step()
    run = finished()
    assert set(run.alarms().kind) == {"stale_gradient"}
    assert run.notes().message.item().startswith("the check for loss_input switched off")


def test_a_compiled_model_keeps_the_checks_of_the_loop_and_notes_the_others(finished):
    model = mlp(nn.BatchNorm1d(16))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    optimizer = fit(compiled, steps=3)
    with torch.no_grad():
        class_loss(compiled.eval())
    for _ in range(5):
        class_loss(compiled).backward()
        optimizer.step()
    run = finished()
    assert set(run.alarms().kind) == {"stale_gradient", "mode"}
    assert "inside compiled regions, sample_leak" in " ".join(run.notes().message)


def test_the_checks_own_ops_are_no_nodes(finished):
    def rows(ignore):
        torch.manual_seed(0)
        tracer.configure(nodes="op")
        tracer.set_trace_level(1000)
        tracer.set_checked_mode(True, ignore=ignore)
        model = mlp(nn.BatchNorm1d(16), nn.Dropout())
        optimizer = fit(model, lambda model: class_loss(model, 32) * 256, 11, torch.optim.Adam(model.parameters()))
        with torch.no_grad():
            class_loss(model.eval())
        fit(model, optimizer=optimizer)
        return finished().values()[["step", "position", "node", "phase", "abs_sum"]]

    assert rows(ignore=()).equals(rows(ignore=SILENT_BUGS))


def test_a_misspelt_kind_is_pointed_out(finished):
    tracer.set_checked_mode(True, ignore=["sample_leaks", "model"])
    fit(mlp())
    assert "is spelled 'sample_leak'" in finished().notes().message.item()
