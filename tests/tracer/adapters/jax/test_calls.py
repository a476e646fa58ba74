"""jax.jit's options, executables, waiting, records and faults."""

import functools
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import W, compilations, rows, sgd
from support import collector, python, write_script

import analysis
import tracer


def loss_of(w):
    with jax.named_scope("square"):
        y = w * w
    return y.sum()


@tracer.jax_jit(static_argnames="power", donate_argnames="x")
def raised(x, power=2):
    """Its own text."""
    return x**power if power else x + 1


@pytest.mark.parametrize("level", [0, 1000])
def test_options_decorators_and_methods(level, finished):
    class Scaler:
        @functools.partial(tracer.jax_jit, static_argnums=0)
        def scale(self, x, *, by):
            return {"y": x * by, "nothing": None}

    tracer.set_trace_level(level)
    x = jnp.array(W)
    np.testing.assert_array_equal(raised(x, 3), W**3)
    np.testing.assert_array_equal(raised(jnp.array(W), power=0), W + 1)
    assert x.is_deleted() and raised.__doc__ == "Its own text."
    result = Scaler().scale(2, by=2.0)
    assert result == {"y": 4, "nothing": None} and result["y"].weak_type
    assert raised.lower(W).as_text() == jax.jit(raised.fn, donate_argnames="x").lower(W).as_text()
    assert raised.eval_shape(W).shape == (3,) and pickle.loads(pickle.dumps(tracer.jax_jit(jnp.sum)))(W) == 1.5
    assert len(finished().steps()) == 4


def test_bad_arguments_get_jax_s_own_errors(finished):
    with pytest.raises(TypeError, match="takes a function, not 3"):
        tracer.jax_jit(3)
    with pytest.raises(TypeError, match="static_argnum"):
        tracer.jax_jit(loss_of, static_argnum=0)
    tracer.set_trace_level(1000)
    with pytest.raises(TypeError, match="abstract array"):
        tracer.jax_jit(loss_of)("text")
    with pytest.raises(jax.errors.TracerBoolConversionError):
        tracer.jax_jit(lambda x: 1 if x else 0)(1.0)


def test_going_back_to_a_level_compiles_nothing(finished):
    traces = []
    step = tracer.jax_jit(sgd(lambda w: traces.append(w) or loss_of(w)))
    counts = []
    for level in (0, 1, 1000, 1_000_000) * 2 + (5000,):
        tracer.set_trace_level(level)
        with compilations() as compiled:
            step(W)
        counts.append(len(compiled))
    assert counts == [1, 2, 1, 1] + [0] * 5  # one of the 2 is the function that only finds the program
    assert len(traces) == 2


def test_steps_that_are_not_recorded_still_train(finished):
    step, w, losses = tracer.jax_jit(sgd(loss_of)), W, []
    tracer.set_trace_level(1000)
    tracer.configure(every=2)
    for _ in range(4):
        w, loss = step(w)
        losses.append(float(loss))
    tracer.jax_jit(jax.grad(loss_of))(w)
    steps = finished().steps()
    assert list(steps.loss[:4]) == losses and steps.loss[4] == pytest.approx(loss_of(w))
    assert list(steps.train_step) == [0, 1, 2, 3, 4] and list(steps.updates) == [1, 2, 3, 4, 4]


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="this JAX itself waits for a program that has a callback")
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_host_does_not_wait_for_the_device(finished, by_hand):
    """The batch is not ready until the host, some steps ahead, says so."""
    gate, opened = threading.Event(), []
    held = jax.ShapeDtypeStruct((3,), "float32")
    load = jax.jit(lambda x: jax.pure_callback(lambda x: opened.append(gate.wait(20)) or x, held, x))
    slow = jax.jit(lambda x: (x @ x).sum() * 0 + jnp.asarray(W))
    step = tracer.jax_jit(sgd(loss_of))
    tracer.set_trace_level(1000)
    step(step(jnp.asarray(W))[0])
    w = load(slow(jnp.ones((1500, 1500))))
    for _ in range(3):
        if by_hand:
            tracer.step()
        w, loss = step(w)
    is_ahead = not loss.is_ready()
    gate.set()
    tracer.set_trace_level(0)
    run = finished()
    assert is_ahead and opened == [True]
    assert run.steps().loss.iloc[-1] == loss and len(run.values(nodes="step.square")) == 10


def test_a_hook_sees_gradients_and_parameters():
    seen = []
    with tracer.register_op_hook(lambda node, phase, value: seen.append((node.name, phase, value))):
        tracer.jax_jit(sgd(lambda w: loss_of(w["a"])))({"a": W})
    assert [(name, phase) for name, phase, _ in seen] == [
        *(("step.a", "forward"), ("step.square", "forward"), ("step.square", "backward"), ("step.a", "backward")),
        ("step", "forward"),
    ]
    assert isinstance(seen[3][2], jax.Array) and list(seen[3][2]) == list(2 * W)


def test_what_is_filtered_out_is_not_measured(finished):
    step = tracer.jax_jit(sgd(loss_of))
    tracer.configure(include="*.square")
    tracer.set_trace_level(1000)
    step(W)
    ((_, executable),) = step.describe(W).variants.values()
    assert executable.lower(W).as_text().count("@nodetrace_measure") == 2 == len(finished().values())


@pytest.mark.parametrize("part", ["capture", "Layout", "evaluate"])
def test_our_own_fault_leaves_one_node(finished, monkeypatch, part):
    monkeypatch.delenv("TRACER_STRICT")
    monkeypatch.setattr(f"tracer.adapters.jax.adapter.{part}", lambda *_: 1 / 0)
    function, vjp = tracer.jax_jit(loss_of, donate_argnums=0), jax.vjp
    tracer.set_trace_level(1000)
    assert [function(jnp.array(2.0)) for _ in range(2)] == [4, 4] and jax.vjp is vjp
    run = finished()
    assert "cannot see inside loss_of, so it is one node: ZeroDivisionError" in run.notes().message.item()
    assert rows(run, steps=1) == {"loss_of": 4}


def test_records_have_the_jaxpr_and_the_optimised_hlo(tmp_path):
    def scanned(w):
        return jax.lax.scan(lambda w, _: (jnp.tanh(w), loss_of(w)), w, length=2)[1].sum()

    step = tracer.jax_jit(sgd(scanned))
    tracer.set_graph_recording(True)
    step(W), step(W), step(W[:2])
    tracer.finish()
    graphs = analysis.open_run("traces").sql("SELECT * FROM graphs WHERE graph = 'step' ORDER BY position")
    before, after = (graphs[graphs.stage == stage].set_index("node") for stage in ("before", "after"))
    assert before.index.is_unique and after.index.is_unique and "fusion" in set(after.op)
    square = before.loc["step.square/mul"]
    assert (square.parent, list(square.outputs), square.file) == ("step/scan", ["float32[3]"], __file__)
    assert set(after.line[after.op == "tanh"]) == set(before.line[before.op == "tanh"])
    assert f"jax=={jax.__version__}" in square.versions and "backward" in set(after.phase)
    assert "step@2.square/mul" in collector("graph", "--stage", "before").stdout
    assert "fusion[kind=kLoop" in collector("graph").stdout
    assert "clear" in collector("audit", tmp_path).stdout


def test_sharded_arrays(tmp_path):
    script = """
        import jax, numpy as np, tracer
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from tracer.core import statistics

        mesh = Mesh(np.array(jax.devices()), ("data",))
        rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

        def step(w, x):
            def loss_of(w):
                with jax.named_scope("layer"):
                    y = jax.jit(lambda x: x * w, out_shardings=rows)(x)
                return jax.shard_map(lambda y: 2 * y, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(y).sum()
            return w - jax.grad(loss_of)(w), x + 1

        step = tracer.jax_jit(step, in_shardings=(whole, rows), out_shardings=(whole, rows))
        tracer.set_trace_level(1000)
        tracer.set_checked_mode(True)
        x = np.arange(2400, dtype="float32").reshape(8, 300)
        w, y = step(np.ones(300, "float32"), x)
        assert y.sharding == rows and (w == 1 - 2 * x.sum(0)).all()
        print(statistics.Statistics.unpack(statistics.measure_array(x)).fingerprint)
    """
    output = python(write_script(tmp_path, script), env={"JAX_NUM_CPU_DEVICES": "2"}).stdout
    run = analysis.open_run("traces")
    assert rows(run, column="fingerprint")["step.layer"] == float(output)
    assert list(run.notes().topic) == ["opaque shard_map"]


def test_calls_at_level_0_are_steps(finished):
    step, w = tracer.jax_jit(sgd(loss_of)), W
    for level in (0, 0, 1000, 0, 1000):
        tracer.set_trace_level(level)
        w, _ = step(w)
    run = finished()
    assert list(run.values().step.unique()) == [2, 4] and list(run.steps().step) == [0, 1, 2, 3, 4]
    assert list(run.steps().train_step[2:]) == [2, 3, 4] and list(run.steps().updates[2:]) == [3, 4, 5]


def test_a_scope_with_the_name_of_a_parameter(finished):
    def loss_of(w):
        with jax.named_scope("out"):
            y = 2 * w["out"]
        return y.sum()

    tracer.set_trace_level(1000)
    tracer.jax_jit(sgd(loss_of))({"out": W})
    assert rows(finished(), "backward") == {"step.out": 3, "step.out.parameter": 6}
