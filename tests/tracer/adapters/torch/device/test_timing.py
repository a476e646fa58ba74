"""Times and origins on a device: shared events, and a backward pass on a thread with its own sequence numbers."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import Apply, Net, batch, train

import tracer
from tracer.adapters.torch.device import timeline


def pause(x):
    """Holds up x's device for 20 ms or more."""
    torch.cuda._sleep(50_000_000) if x.is_cuda else time.sleep(0.02)


class SlowBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: pause(gradient) or gradient.clone())


class SlowSecondDerivative(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: SlowBackward.apply(gradient))


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), Net()
        self.inner = nn.Sequential(nn.Linear(4, 4), inner, nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x):
        return self.last(checkpoint(self.inner, self.first(x), use_reentrant=True))


def penalise(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    slope.square().sum().backward()


def on_a_new_thread(function, *args):
    """Its sequence numbers begin at 0, as those of autograd's thread do, so the two are easily confused."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def backward_times_ms(run, step):
    return run.timings(steps=step, phase="backward").set_index("node").self_ns / 1e6


def test_times_under_a_reentrant_checkpoint(finished, switch_on_device):
    place = switch_on_device()
    model = Checkpointed(Apply(SlowBackward.apply)).to(place.name)
    tracer.set_node_timing(True)
    on_a_new_thread(train, model, 2, None, lambda: batch().to(place.name))
    run = finished()
    assert all(backward_times_ms(run, step)["Checkpointed.inner.1"] >= 20 for step in (0, 1))
    assert {f"Checkpointed.inner.{at}" for at in range(4)} <= set(backward_times_ms(run, 1).index)


def test_times_of_a_double_backward(finished, switch_on_device):
    place = switch_on_device()
    model = nn.Sequential(Net(), Apply(SlowSecondDerivative.apply), nn.Tanh(), nn.Linear(2, 1)).to(place.name)
    tracer.set_node_timing(True)
    on_a_new_thread(lambda: [penalise(model, batch().to(place.name)) for _ in range(2)])
    run = finished()
    assert all(backward_times_ms(run, step)["Sequential.1"] >= 20 for step in (0, 1))


def test_an_origin_under_a_reentrant_checkpoint(finished, switch_on_device):
    place = switch_on_device()
    model = Checkpointed(Apply(lambda x: (x * 0).sqrt())).to(place.name)
    tracer.set_checked_mode(True)
    train(model, inputs=lambda: batch().to(place.name))
    (alarm,) = finished().alarms().itertuples()
    assert (alarm.module, alarm.op, alarm.phase, alarm.file) == ("inner.1", "sqrt", "backward", __file__)


def test_an_origin_in_a_double_backward(finished, switch_on_device):
    """At 0, the first derivative of x ** 1.5 is 0 and the second is infinite."""

    def alarm(place):
        model = nn.Sequential(Net(), Apply(lambda x: (x - x.detach()) ** 1.5 + x), nn.Linear(2, 1)).to(place)
        optimizer = torch.optim.SGD(model.parameters())
        tracer.set_checked_mode(True)
        penalise(model, batch().to(place))
        optimizer.step()
        return finished().alarms()[["node", "phase", "line"]].to_dict("records")

    expected = alarm("cpu")
    assert alarm(switch_on_device().name) == expected and expected[0]["node"] == "Sequential.1/pow"


def test_the_backward_threads_tapes_stay_short(stand_in):
    place, model = stand_in(), Checkpointed(nn.ReLU())
    tracer.set_node_timing(True)
    tracer.set_checked_mode(True)
    worker, lengths = torch.autograd.Variable._execution_engine.worker, []
    for _ in range(2):
        train(model, 10)
        thread = worker.submit(lambda: tracer.session.current.core.threads.current).result()
        lengths.append((len(thread.makers.starts), len(thread.ops.makers.starts)))
    assert lengths[0] == lengths[1] and place.recorded


@pytest.fixture
def patient(monkeypatch):
    """A busy machine must not change which events are shared."""
    monkeypatch.setattr(timeline, "MAX_SHARED_GAP_NS", 10**12)


@pytest.mark.parametrize(("level", "events"), [(0, 1 + 1 + 3), (1000, 1 + 2 + 1 + 3 + 3)])
def test_neighbours_share_an_event(stand_in, patient, level, events):
    """One begins the step and one the model; each of the three layers ends with one. Statistics add one after each
    output, and two around the parameters. The model's own end needs one, since no node follows it."""
    place, model = stand_in(), nn.Sequential(Net())
    tracer.set_node_timing(True)
    tracer.set_trace_level(level)
    model(batch())
    assert place.recorded == events + 1 + 6 * bool(level)


def test_an_op_between_two_modules_stays_their_parents(finished, stand_in, patient):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            x = self.first(x)
            pause(x)
            return self.last(x.relu_())

    stand_in()
    tracer.set_node_timing(True)
    with torch.no_grad():
        Parent()(batch())
    assert finished().timings(nodes="Parent").self_ns.item() >= 20e6


def test_compiling_is_no_nodes_time(finished, stand_in):
    compile_times_ns = []

    def slow_backend(graph, inputs):
        time.sleep(0.5)
        compile_times_ns.append(500e6)
        return graph

    stand_in()
    tracer.set_node_timing(True)
    nn.Sequential(nn.Linear(4, 4), torch.compile(Net(), backend=slow_backend))(batch())
    assert finished().timings(nodes="Sequential").total_ns.item() < sum(compile_times_ns)


def test_events_are_used_again(stand_in):
    place, model = stand_in(), Net()
    place.lag = 3
    tracer.set_node_timing(True)
    train(model, 30)
    assert place.events_made < place.recorded / 8
