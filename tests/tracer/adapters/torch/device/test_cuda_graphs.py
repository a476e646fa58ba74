"""CUDA graphs that the program captures itself."""

import contextlib

import pytest
import torch
from compiled_support import KEY, graphs_compiled
from device_support import use_stand_in_graphs
from torch import nn
from torch_support import Net, batch, sgd, train

import tracer
from tracer.adapters.torch.device import choice, fixed_rows, totals


class Job:
    """A training step on fixed memory, as a graph needs it."""

    def __init__(self, place, new_graph=None, how=lambda model: model):
        torch.manual_seed(0)
        self.model, self.batches = nn.Sequential(nn.Linear(4, 2), nn.Tanh()).to(place), torch.randn(9, 5, 4).to(place)
        self.called, self.x, self.optimizer = how(self.model), self.batches[0].clone(), sgd(self.model)
        self.graph = new_graph and new_graph()

    def step(self):
        self.optimizer.zero_grad()
        self.called(self.x).square().mean().backward()
        self.optimizer.step()

    def capture(self, work=None):
        """The stand-in runs what it captures, so the weights are put back."""
        weights = [parameter.detach().clone() for parameter in self.model.parameters()]
        with torch.cuda.graph(self.graph) if self.x.is_cuda else self._stand_in_capture():
            (work or self.step)()
        for parameter, before in zip(self.model.parameters(), weights, strict=True):
            parameter.data.copy_(before)

    def run(self, *numbers):
        for number in numbers:
            self.x.copy_(self.batches[number])
            self.graph.replay() if self.graph else self.step()

    def warm_up(self):
        """PyTorch asks for a first step on a side stream."""
        side = torch.cuda.Stream() if self.x.is_cuda else None
        torch.cuda.synchronize() if side else None
        with torch.cuda.stream(side) if side else contextlib.nullcontext():
            self.step()
        torch.cuda.synchronize() if side else None

    @contextlib.contextmanager
    def _stand_in_capture(self):
        self.graph.capture_begin()
        yield
        self.graph.capture_end()


@pytest.fixture
def graph_job(switch_on_device, monkeypatch):
    def make(kernel="triton", **options):
        place = switch_on_device(kernel)
        new_graph = torch.cuda.CUDAGraph if place.name == "cuda" else use_stand_in_graphs(monkeypatch, place)
        return Job(place.name, new_graph, **options), place

    return make


def eager_run(finished, *numbers):
    job = Job("cpu")
    job.step()
    tracer.set_trace_level(1000)
    job.run(*numbers)
    return finished(), job


def test_each_replay_is_a_step_with_the_values_of_eager_training(finished, graph_job):
    expected, eager = eager_run(finished, 1, 2, 3)
    job, place = graph_job()
    job.warm_up()
    tracer.configure(cuda_graphs=True)
    tracer.set_trace_level(1000)
    job.capture()
    with place.never_waiting():
        job.run(1, 2, 3)
    run = finished()
    found, wanted = (each.values().set_index(KEY).sort_index() for each in (run, expected))
    assert list(found.index) == list(wanted.index) and list(found.position) == list(wanted.position)
    assert list(found.fingerprint) == pytest.approx(list(wanted.fingerprint), rel=1e-4)
    assert list(run.steps().loss) == pytest.approx(list(expected.steps().loss), rel=1e-4)
    assert list(run.steps().updates) == [1, 2, 3] and run.notes().empty and run.info.kernel == "triton"
    assert len(run.shapes()) == len(expected.shapes()) and set(run.nodes().node) == set(expected.nodes().node)
    torch.testing.assert_close(job.model[0].weight.cpu(), eager.model[0].weight)


def test_the_level_changes_without_a_new_capture(finished, graph_job):
    job, _ = graph_job()
    job.warm_up()
    tracer.configure(cuda_graphs=True)
    tracer.set_trace_level(0)
    job.capture()
    from tracer.adapters.torch.cuda_graphs import _memory

    rows = _memory[job.graph].rows
    for level in (0, 1000, 1):
        rows.fill_(-7)
        tracer.set_trace_level(level)
        job.run(1)
        assert (rows[:, totals.ABS_SUM] != -7).any() == (level == 1000)  # the kernels return at once otherwise
    run = finished()
    assert list(run.steps().level) == [0, 1000, 1] and set(run.values().step) == {1} and run.steps().loss.notna().all()
    job.run(2)  # the graph outlives the run


def test_a_graph_of_the_forward_and_backward_pass_with_an_eager_update(finished, graph_job):
    job, _ = graph_job()
    job.warm_up()
    tracer.configure(cuda_graphs=True, every=2)
    tracer.set_trace_level(1000)
    job.optimizer.zero_grad()
    job.capture(lambda: job.model(job.x).sum().backward())
    for number in range(3):
        job.run(number)
        job.optimizer.step()
    run = finished()
    assert list(run.steps().updates) == [1, 2, 3] and set(run.values(phase="backward").step) == {0, 2}


def test_two_replays_in_a_step_that_is_marked_by_hand(finished, graph_job):
    job, _ = graph_job()
    job.warm_up()
    tracer.configure(cuda_graphs=True)
    tracer.set_trace_level(1000)
    job.capture()
    tracer.step(7)
    job.run(1, 2)
    run = finished()
    assert list(run.steps().step) == [7] and not run.values().duplicated(KEY).any() and len(run.values()) == 10


def test_tensors_past_the_limit_keep_their_shapes(finished, graph_job, monkeypatch):
    monkeypatch.setattr(fixed_rows, "MAX_ROWS", 3)
    job, _ = graph_job()
    job.warm_up()
    tracer.configure(cuda_graphs=True)
    tracer.set_trace_level(1000)
    job.capture()
    job.run(1)
    run = finished()
    assert (len(run.values()), len(run.shapes())) == (3, 10) and list(run.notes().topic) == ["CUDA graph tensors"]


def test_a_captured_kernel_that_fails_its_comparison_stays_off(finished, graph_job, monkeypatch):
    monkeypatch.setattr(choice, "_passed", set())
    monkeypatch.setattr("tracer.adapters.torch.device.launches.CHUNK", 1024)
    monkeypatch.setattr(totals, "sign_table", lambda place, real=totals.sign_table: real(place).roll(1))
    job, _ = graph_job("auto")
    job.warm_up()
    tracer.configure(cuda_graphs=True)
    tracer.set_trace_level(1000)
    job.capture()
    job.run(1)
    tracer.step()
    run = finished()
    assert run.values().empty and list(run.notes().topic) == ["no Triton kernel"]


def test_by_default_the_tracer_keeps_out_of_a_graph(finished, graph_job):
    _, eager = eager_run(finished, 1, 2)
    job, _ = graph_job("torch")
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    job.warm_up()
    job.capture(lambda: job.step() or tracer.flush(timeout=0))
    job.run(1, 2)
    train(Net().to(job.x.device), inputs=lambda: batch().to(job.x.device))
    run = finished()
    assert list(run.steps().step) == [0, 1] and "cuda_graphs=True" in run.notes().message.item()
    torch.testing.assert_close(job.model[0].weight.cpu(), eager.model[0].weight)


def test_inductors_own_capture_gets_no_note(finished, graph_job):
    """With reduce-overhead, it also captures the program's own compiled code, for the steps that are passed over."""
    job, _ = graph_job("torch")
    tracer.set_trace_level(1000)
    job.warm_up()
    exec("job.capture(lambda: job.x + 1)", dict(job=job, __name__="torch._inductor.cudagraph_trees"))
    assert finished().notes().empty


def test_nothing_is_compiled_during_a_capture(finished, graph_job, monkeypatch):
    """Compiling waits for the device, which would spoil the capture."""
    torch.compiler.reset()
    job, _ = graph_job("torch", how=lambda model: torch.compile(model, backend="aot_eager"))
    monkeypatch.setattr("device_support.StandInGraph.ignore_compile_internals", classmethod(lambda cls: True))
    tracer.set_trace_level(1000)
    job.warm_up()
    before = graphs_compiled()
    job.capture()
    assert graphs_compiled() == before > 0
