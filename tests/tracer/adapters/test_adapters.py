"""One suite for every adapter. A program is `Net`, which doubles its input twice through one shared `double`."""

import io
import time
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

import tracer


class NumpyProgram:
    root, inner = "Net", "double"

    def __init__(self, pause_s=0.0):
        @tracer.node
        def double(x):
            time.sleep(pause_s)
            return 2 * x

        self.run = tracer.node(name="Net")(lambda x: double(double(x)))


class TorchProgram:
    root, inner = "Net", "Net.twice"

    def __init__(self, pause_s=0.0):
        import torch
        from torch_support import Apply

        self.from_numpy = torch.from_numpy

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.unused = torch.nn.Parameter(torch.zeros(1))
                self.twice = Apply(lambda x: time.sleep(pause_s) or 2 * x)

            def forward(self, x):
                return self.twice(self.twice(x))

        self.model = Net().eval()
        tracer.configure(exclude="*.unused")

    def run(self, x):
        return self.model(self.from_numpy(x)).numpy()


class CompiledTorchProgram(TorchProgram):
    fused_into = ("Net/compiled",)

    def __init__(self, pause_s=0.0):
        import torch
        from torch_support import Apply, double

        super().__init__()
        torch.compiler.reset()
        self.model.twice = Apply(lambda x: double(x, pause_s))
        self.model = torch.compile(self.model, backend="aot_eager", fullgraph=True)


class PyTensorProgram:
    root, inner = "Net", "Net/double"

    def __init__(self, pause_s=0.0):
        import pytensor
        from pytensor_support import Double

        x, double = pytensor.tensor.fmatrix(), Double(pause_s)
        self.run = pytensor.function([x], double(double(x)), name="Net")


class JaxProgram:
    root, inner = "Net", "Net.double"
    fused_into = ()

    def __init__(self, pause_s=0.0):
        import jax

        def pause():
            time.sleep(pause_s)

        @jax.named_scope("double")
        def double(x):
            if pause_s > 0:
                jax.debug.callback(pause, ordered=True)
            else:
                pause()  # while JAX traces, where nearly all of its errors arise
            return 2 * x

        def Net(x):
            return double(double(x))

        self.run = tracer.jax_jit(Net)


def notes(run):
    return run.notes().query("not topic.str.contains('^linker|timing$')")


def timed_parts(program):
    return getattr(program, "fused_into", [program.inner, f"{program.inner}#2"])


@pytest.fixture(params=[NumpyProgram, TorchProgram, CompiledTorchProgram, PyTensorProgram, JaxProgram])
def build(request):
    return request.param


X = np.array([[1.0, -2.0, 0.0]], np.float32)


def test_names_order_and_values(build, finished):
    program = build()
    tracer.set_trace_level(1000)
    results = [program.run(X * step) for step in (1, 2)]
    run = finished()
    names = [program.inner, f"{program.inner}#2", program.root]
    values = run.values()
    assert list(values.node) == names * 2
    assert list(values.step) == [0, 0, 0, 1, 1, 1]
    assert list(values.abs_sum) == [6, 12, 12, 12, 24, 24]
    np.testing.assert_array_equal(results[1], 8 * X)
    nodes = run.nodes(nodes=names).set_index("node")
    assert list(nodes.parent[names[:2]]) == [program.root] * 2
    assert list(nodes.inputs[names[1]]) == [program.inner]
    assert {Path(file).parent for file in nodes.file} <= {Path(__file__).parent, ROOT / "tests/helpers"}


@pytest.mark.parametrize(("level", "tables"), [(1, 1), (999, 1), (1000, 2), (999_999, 2), (1_000_000, 3)])
def test_levels_are_cumulative(build, finished, level, tables):
    program = build()
    tracer.set_trace_level(level)
    program.run(X)
    run = finished()
    assert [len(rows) for rows in (run.shapes(), run.values(), run.tensors())] == [3] * tables + [0] * (3 - tables)
    assert run.timings().empty
    assert list(run.steps().level) == [level]


def test_shapes_are_stored_when_they_change(build, finished):
    program = build()
    tracer.set_trace_level(1)
    for rows in (2, 2, 3, 3, 2):
        program.run(np.ones((rows, 4), np.float32))
    shapes = finished().shapes(nodes=program.root)
    assert [(row.step, list(row.shape)) for row in shapes.itertuples()] == [(0, [2, 4]), (2, [3, 4]), (4, [2, 4])]
    assert set(zip(shapes.dtype, shapes.device, strict=True)) == {("float32", "cpu")}


def test_full_tensors(build, finished):
    program = build()
    tracer.set_trace_level(1_000_000)
    large = np.random.default_rng(0).standard_normal((1500, 1000), np.float32).T  # two chunks, and strided
    for x in (large, np.empty((0, 3), np.float32)):
        program.run(x)
    run = finished()
    np.testing.assert_array_equal(run.tensor(program.root, 0), 4 * large, strict=True)
    assert run.tensor(program.root, 1).shape == (0, 3)


def test_timing_at_level_0(build, finished):
    program = build(pause_s=0.02)
    tracer.set_node_timing(True)
    before_ns = time.time_ns()
    program.run(X)
    run = finished()
    *parts, root = run.timings().itertuples()
    assert [part.node for part in parts] == list(timed_parts(program))
    assert root.total_ns >= 40e6 and all(part.self_ns >= 40e6 / len(parts) for part in parts)
    assert root.total_ns == root.self_ns + sum(part.total_ns for part in parts)
    assert (np.diff([before_ns, root.start_ns, *(part.start_ns for part in parts), time.time_ns()]) > 0).all()
    assert run.values().empty and run.shapes().empty


def test_filters_and_every(build, finished):
    program = build()
    tracer.set_trace_level(1000)
    tracer.configure(include=f"{program.inner}*", exclude=["*#2"], every=3)
    for _ in range(7):
        program.run(X)
    run = finished()
    assert list(zip(run.values().step, run.values().node, strict=True)) == [(n, program.inner) for n in (0, 3, 6)]
    assert list(run.steps().level) == [1000, 0, 0, 1000, 0, 0, 1000]


def test_steps_by_hand(build, finished):
    program = build()
    tracer.set_trace_level(1000)
    for number in (100, None, 50):
        tracer.step(number)
        program.run(X)
        program.run(X)
    run = finished()
    assert list(run.values(nodes=f"{program.root}#2").step) == [100, 101, 102]
    assert "must rise" in notes(run).message.item()


def test_a_node_that_raises(build, finished):
    program = build(pause_s=-1)
    tracer.set_trace_level(1000)
    with pytest.raises(ValueError, match="non-negative"):
        program.run(X)
    del program
    program = build()
    program.run(X)
    assert list(finished().values().step) == [1, 1, 1]


def test_a_step_that_never_ends_is_cut(build, finished, monkeypatch):
    monkeypatch.setattr("tracer.core.steps.MAX_STEP_NODES", 6)
    program = build()
    tracer.set_trace_level(1000)
    tracer.step()
    for _ in range(6):
        program.run(X)
    run = finished()
    assert list(run.values().groupby("step").size()) == [6, 6, 6]
    assert list(notes(run).topic) == ["long step"]


def test_our_own_fault_switches_one_probe_off(build, finished, monkeypatch, capsys):
    monkeypatch.delenv("TRACER_STRICT")
    program = build()
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    monkeypatch.setattr("tracer.core.writer._pack_value_key", lambda *_: 1 / 0)
    for _ in range(3):
        np.testing.assert_array_equal(program.run(X), 4 * X)
    run = finished()
    assert capsys.readouterr().err.count("values switched off") == 1
    assert "ZeroDivisionError" in notes(run).message.item()
    assert len(run.timings()) == 3 * (1 + len(timed_parts(program)))


def test_our_own_fault_raises_when_strict(build, finished, monkeypatch):
    program = build()
    tracer.set_trace_level(1000)
    monkeypatch.setattr("tracer.core.writer._pack_value_key", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        program.run(X)


def test_what_a_numpy_node_can_return(finished):
    tracer.set_trace_level(1_000_000)
    masked = np.ma.array([1.0, 100.0], mask=[False, True])
    tracer.node(name="mixed")(
        lambda: {"a": (np.ones(3), None), "b": np.float32(-2), "c": np.array(["x"]), "d": masked}
    )()
    tracer.node(name="number")(lambda: -1.5)()
    run = finished()
    assert run.values()[["output", "abs_sum"]].to_numpy().tolist() == [[0, 3], [1, 2], [3, 1], [0, 1.5]]
    assert run.tensor("number", 0).shape == ()
    assert run.steps().skipped_tensors.item() == 1


def test_an_alarm_names_the_node_that_made_the_nan(build, finished):
    program = build()
    tracer.set_checked_mode(True)
    for x in (X, X * np.nan, X * np.nan):
        program.run(x)
    alarms = finished().alarms()
    assert list(zip(alarms.alarm_id, alarms.step, alarms["count"], strict=True)) == [(0, 1, 1), (0, 2, 2)]
    assert (alarms.kind[0], alarms.phase[0], alarms.node[0]) == ("nan", "input", program.root)


def test_an_error_gets_a_note_and_a_row(build, finished):
    program = build(pause_s=-1)
    tracer.set_trace_level(1)
    with pytest.raises(ValueError, match="non-negative") as caught:
        program.run(X)
    (note,) = [note for note in caught.value.__notes__ if note.startswith("tracer:")]
    assert f"forward pass of {program.inner}, step 0" in note and "float32[1, 3] = [1, -2, 0]" in note
    assert finished().alarms().kind.item() == "error"


def test_a_hook_sees_each_node_and_opens_no_run(build, tmp_path):
    program, seen = build(), []
    with tracer.register_op_hook(lambda node, phase, value: seen.append((node.name, phase, float(abs(value).sum())))):
        program.run(X)
    program.run(X)
    assert seen == [(program.inner, "forward", 6), (f"{program.inner}#2", "forward", 12), (program.root, "forward", 12)]
    assert tracer.current_run() is None and tracer.finish() and not list(tmp_path.iterdir())


def test_the_debugger_steps_and_prints(build):
    program, output = build(), io.StringIO()
    tracer.debug_model(program.run, io.StringIO(f"n\np\nu {program.inner}\nc\n"), output)(X)
    stops = [line.split()[-3:] for line in output.getvalue().split("\n") if "float32[*1, 3]" in line]
    assert [name for name, *_ in stops] == [program.inner, f"{program.inner}#2"]
    assert "input 0: float32[1, 3], -4 to 2" in output.getvalue() and "[[ 4. -8.  0.]]" in output.getvalue()
