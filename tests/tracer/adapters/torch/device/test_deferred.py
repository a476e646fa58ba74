"""On a device, the rows are those of the CPU, and the host does not wait for them."""

import json
import time

import pandas as pd
import pytest
import torch
from compiled_support import assert_same_values
from device_support import run_on_cpu, training
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch_support import CASES, Apply, Net, batch, run_case, train

import tracer
from tracer.protocol.alarms import SILENT_BUGS

TRUTH = json.loads((CASES / "cases.json").read_text())


@pytest.mark.parametrize("level", [1000, 1_000_000])
def test_the_same_rows_and_no_wait(finished, switch_on_device, level):
    expected, place = run_on_cpu(finished, level, 4), switch_on_device()
    go_on = training(place.name)
    tracer.set_trace_level(level)
    tracer.set_node_timing(True)
    with place.never_waiting():
        go_on(4)
    run = finished()
    assert_same_values(run, expected, rtol=1e-4)
    assert list(run.steps().loss) == pytest.approx(list(expected.steps().loss), rel=1e-4)
    assert len(run.tensors()) == len(expected.tensors()) and run.notes().empty
    if level > 1000:  # its memory was overwritten by the ReLU before the copy was read
        assert run.tensor("Mixed.head", 3) == pytest.approx(expected.tensor("Mixed.head", 3), abs=1e-5)


def test_one_event_a_step_and_rows_come_when_they_are_ready(finished, stand_in):
    place = stand_in()
    place.lag = 2
    tracer.set_trace_level(1000)
    training("cpu")(8)
    assert (place.recorded, place.waits) == (7, 0) and 0 < place.complete < 7
    assert tracer.flush() and (place.recorded, len(finished().steps())) == (8, 8)


def test_full_tensors_wait_only_past_the_memory_limit(finished, stand_in):
    place = stand_in()
    tracer.set_trace_level(1_000_000)
    tracer.configure(memory_limit="1MB", include="Sequential.0")
    model = nn.Sequential(nn.Linear(4, 1024))
    with place.never_waiting():
        train(model, 4, inputs=lambda: batch(32))
    train(model, 4, inputs=lambda: batch(32))
    assert place.waits >= 8 and len(finished().tensors()) == 16


@pytest.mark.parametrize("level", [1, 1000])
def test_a_compiled_graph_computes_its_own_statistics(finished, switch_on_device, level):
    torch.compiler.reset()
    expected, place = run_on_cpu(finished, level, 3), switch_on_device()
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return graph

    backend = aot_autograd(fw_compiler=keep)
    go_on = training(place.name, lambda model: torch.compile(model, backend=backend, fullgraph=True))
    tracer.set_trace_level(level)
    go_on(1)
    with place.never_waiting():
        go_on(2)
    run = finished()
    assert len(graphs) == 2 and not any("hand_over" in code for code in graphs)
    assert len(run.shapes()) == len(expected.shapes())
    if level > 1:
        assert_same_values(run, expected, rtol=1e-4)


def test_the_loss_scale_stays_on_the_device(finished, switch_on_device):
    place = switch_on_device()
    model, x = Net().to(place.name), batch().to(place.name)
    scaler = torch.amp.GradScaler(place.name, init_scale=1024.0)
    scaler.scale(x)
    tracer.set_trace_level(1000)
    with place.never_waiting():
        scaler.scale(loss := model(x).sum()).backward()
    run = finished()
    assert (run.steps().loss.item(), run.steps().loss_scale.item()) == (pytest.approx(loss.item()), 1024)
    assert run.values(nodes="Net", phase="backward").abs_sum.item() == 10


def test_padding_is_left_out(finished, switch_on_device):
    place = switch_on_device()
    model, x = nn.Sequential(nn.Identity(), nn.Linear(4, 4)).to(place.name), torch.ones(2, 3, 4, device=place.name)
    tracer.set_trace_level(1000)
    with place.never_waiting():
        model(tracer.mark_gaps(x, [3, 1]))
    assert finished().values(nodes="Sequential.0").abs_sum.item() == 16


def test_times_are_those_between_events(finished, stand_in):
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, x: time.sleep(0.02) or x.clone())
        backward = staticmethod(lambda context, gradient: time.sleep(0.04) or gradient)

    def timings():
        tracer.set_node_timing(True)
        tracer.set_trace_level(1000)
        train(nn.Sequential(Net(), nn.Sequential(Apply(Slow.apply))), 2)
        return finished().timings(steps=1).set_index(["node", "phase"])

    expected, place = timings(), stand_in()
    found = timings()
    assert place.recorded > len(found)
    pd.testing.assert_series_equal(found.position, expected.position)
    assert found.self_ns["Sequential.1.0", "forward"] >= 20e6 and found.self_ns["Sequential.1.0", "backward"] >= 40e6
    for phase, rows in found.groupby("phase", observed=True):
        assert rows.self_ns.sum() == rows.total_ns["Sequential", phase]


@pytest.mark.parametrize("name", TRUTH)
def test_checked_mode_on_the_samples(finished, stand_in, name):
    truth = TRUTH[name]
    if name in ("dataloader_workers", "compiled_fullgraph"):
        pytest.skip("the stand-in's counting methods can be neither pickled nor compiled")
    stand_in()
    tracer.set_checked_mode(True)
    run_case(name)
    alarms = finished().alarms()
    assert set(alarms.alarm_id) == ({0} if "step" in truth else set())
    for first in alarms[:1].itertuples():
        module, op = (None if pd.isna(text) else text for text in (first.module, first.op))
        assert [first.step, first.phase, module, op] == [truth[key] for key in ("step", "phase", "module", "op")]
        assert "# culprit" in (CASES / f"{name}.py").read_text().splitlines()[first.line - 1]


@pytest.mark.parametrize("how", [lambda model: model, lambda model: torch.compile(model, backend="aot_eager")])
@pytest.mark.parametrize(
    ("fault", "phase"), [(lambda x: (-x.abs()).log(), "forward"), (lambda x: (x * 0).sqrt(), "backward")]
)
def test_an_origin_on_the_device(finished, switch_on_device, fault, phase, how):
    torch.compiler.reset()
    place = switch_on_device()
    tracer.set_checked_mode(True)
    model = nn.Sequential(Net(), Apply(fault), nn.Linear(2, 2)).to(place.name)
    train(how(model), 1, inputs=lambda: batch().to(place.name))
    run = finished()
    (alarm,) = run.alarms().itertuples()
    assert (alarm.module, alarm.phase, alarm.file) == ("1", phase, __file__)
    assert "batch 0" in set(run.sql("SELECT name FROM evidence").name)


def test_checked_mode_reads_three_times_a_step(stand_in):
    place = stand_in()
    tracer.set_checked_mode(True, ignore=SILENT_BUGS)
    training("cpu")(5)
    assert place.waits == 3 * 5


def test_the_checks_for_silent_bugs_read_only_now_and_then(stand_in):
    place, model = stand_in(), Net()
    tracer.set_checked_mode(True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train(model, 22, optimizer)
    before = place.waits
    train(model, 9, optimizer)
    assert place.waits - before == 3 * 9


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_on_a_gpu(finished, mode):
    torch.compiler.reset()
    expected = run_on_cpu(finished, 1000, 5)
    tracer.set_trace_level(1000)
    training("cuda", lambda model: torch.compile(model, mode=mode, fullgraph=True))(5)
    assert_same_values(finished(), expected, rtol=1e-3)


@pytest.mark.gpu
def test_the_system_table_has_the_gpu(finished):
    tracer.set_trace_level(1000)
    training("cuda")(2)
    time.sleep(1.5)
    last = finished().system().iloc[-1]
    assert 0 < last.device_memory_bytes <= last.device_reserved_bytes and 0 <= last.device_percent <= 100
