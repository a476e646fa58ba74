"""A fault of ours in any hook or patch leaves the program's results alone, and is stored in the run."""

import pytest
import torch
from fault_injection import failing_at, places_in
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import Apply, batch, sgd

import tracer
from tracer.adapters.torch import direct


class Model(nn.Module):
    """Has a leaf and two views for outputs, and a layer that reentrant checkpoints share."""

    def __init__(self):
        super().__init__()
        self.same, self.first, self.shared = nn.Identity(), nn.Linear(4, 4), nn.Linear(4, 4)
        self.fold, self.unfold = nn.Unflatten(1, (2, 2)), nn.Flatten()

    def forward(self, x):
        x = self.unfold(self.fold(self.first(self.same(x))).relu_())
        return checkpoint(self.shared, checkpoint(self.shared, x, use_reentrant=True), use_reentrant=True)


def eager():
    model = Model()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")

    def closure():
        model(batch().requires_grad_()).sum().backward()

    for _ in range(2):
        closure()
        optimizer.step()
    scaler.scale(model(batch()).sum()).backward()
    scaler.step(optimizer)
    optimizer.step(closure)
    with torch.no_grad():
        model.eval()(batch())
    return model


def failing():
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3, 7))
    output = model(batch()).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.mul_(2).sum().backward()
    return model


def padded():
    model = nn.Linear(4, 4)
    for needs_gradient in (False, True):
        x = tracer.mark_gaps(torch.randn(2, 3, 4, requires_grad=needs_gradient), [3, 2])
        model(x)[:, :2].sum().backward()
        sgd(model).step()
    return model


def call(model, x):
    return model(x)


def compiled(backend):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    for _ in range(2):
        torch.compile(call, backend=backend)(model, batch()).sum().backward()
        sgd(model).step()
    return model


def record(**options):
    tracer.configure(**options)
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)


def check():
    tracer.set_checked_mode(True)


def compiling():
    torch.compiler.reset()
    model = nn.Linear(4, 4)
    torch.compile(model)  # which asks for global hooks
    torch.compile(call, backend="aot_eager")(model, batch()).sum().backward()
    sgd(model).step()
    return model


SCENES = {
    "modules": (eager, record),
    "steps that are passed over": (eager, lambda: record(every=100)),
    "checked ops": (eager, lambda: (record(nodes="op"), check())),
    "errors": (failing, lambda: (record(nodes="op"), check())),
    "padding": (padded, check),
    "compiled": (lambda: compiled("aot_eager"), lambda: (record(), check())),
    "compiled by the eager backend": (lambda: compiled("eager"), lambda: (record(), check())),
    "compiling": (compiling, lambda: (record(), tracer.set_graph_recording(True))),
}
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def assert_faults_stay_inside(scene, choose, finished, capsys):
    """Runs the scene's program with a fault at each of the places that `choose` picks, one at a time."""
    program, switch_on = SCENES[scene]

    def result():
        torch.default_generator.manual_seed(0)
        return [parameter.tolist() for parameter in program().parameters()]

    expected = result()
    switch_on()
    assert result() == expected  # this compiles the traced code
    tracer.finish(0)
    switch_on()
    places, failures, reached_count = choose(places_in(result)), [], 0
    for place in places:
        tracer.finish(0)
        capsys.readouterr()
        switch_on()
        try:
            with failing_at(place) as reached:
                found = result()
        except Exception as error:
            failures.append((place, repr(error)))
            continue
        reached_count += len(reached)
        if found != expected:
            failures.append((place, "other results"))
        elif reached and "switched off by a fault" not in capsys.readouterr().err:
            failures.append((place, "no warning"))
    assert not failures, "\n".join(map(str, failures))
    assert reached_count > max(0.9 * len(places), 3)  # a few calls depend on the clock
    if reached and tracer.current_run():
        assert finished().notes().message.str.contains("Injected").any()


@pytest.mark.parametrize("scene", [scene for scene in SCENES if scene not in ("padding", "compiling")])
def test_a_fault_in_each_hook(finished, monkeypatch, capsys, scene):
    def one_for_each_hook(places):
        return list({place.hook: place for place in places if len(place.path) == 1}.values())

    monkeypatch.delenv("TRACER_STRICT")
    assert_faults_stay_inside(scene, one_for_each_hook, finished, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("scene", SCENES)
def test_a_fault_in_each_call_that_a_hook_makes(finished, monkeypatch, capsys, scene):
    depth = 1 if scene == "compiling" else 3
    monkeypatch.delenv("TRACER_STRICT")
    assert_faults_stay_inside(scene, lambda places: [p for p in places if len(p.path) <= depth], finished, capsys)


def test_the_kernel_leaves_a_gradient_that_it_fails_on_to_python():
    taken, no_step = [], object()
    targets, gradient = [(None, 0, None)], torch.ones(2)
    direct.record_gradient([(bytearray(), no_step, 1.0)], lambda *args: taken.append(args), targets, gradient)
    assert taken == [(targets, gradient)]


def test_an_alarm_from_a_compiled_region_is_not_taken_for_a_fault(finished, monkeypatch):
    monkeypatch.delenv("TRACER_STRICT")
    model = nn.Sequential(nn.Linear(4, 1), Apply(lambda column: (column - column.sum(1)).relu()))
    tracer.set_checked_mode(True, on_alarm="raise")
    with pytest.raises(tracer.AlarmError, match="column broadcast"):
        torch.compile(call, backend="aot_eager")(model, batch())
    assert list(finished().notes().topic) == ["compiled silent bugs"]
