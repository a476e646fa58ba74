"""Control flow, transforms and custom rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import W, code_of, rows, sgd

import tracer


@jax.named_scope("square")
def square(x):
    return x * x


def test_a_custom_vjp_rule_and_a_custom_jvp_rule_are_kept(finished):
    @jax.custom_vjp
    def reverse(x):
        return x

    @jax.custom_jvp
    def straight_through(x):
        return jnp.round(x)

    reverse.defvjp(lambda x: (x, None), lambda _, gradient: (-3 * gradient,))
    straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))
    gradient = tracer.jax_jit(jax.grad(lambda w: straight_through(reverse(square(w))).sum()))
    tracer.set_trace_level(1000)
    np.testing.assert_array_equal(gradient(W), -6 * W)
    assert rows(finished(), "backward") == {"lambda.square": 9, "lambda.parameter": 21}


def test_under_another_transform_it_is_jax_jit(finished):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))

    @tracer.jax_jit
    def inner(w):
        return reverse(square(w)).sum()

    tracer.set_trace_level(1000)
    np.testing.assert_array_equal(jax.grad(inner)(W), -2 * W)
    np.testing.assert_array_equal(jax.vmap(inner)(W), W * W)
    np.testing.assert_array_equal(jax.jit(lambda w: inner(W) * w)(W), 5.25 * W)
    np.testing.assert_array_equal(tracer.jax_jit(jax.grad(inner))(W), -2 * W)
    run = finished()
    assert rows(run)["inner@2.square"] == 5.25 and len(run.steps()) == 1
    assert "inner is not traced under another transform" in run.notes().message.item()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.jit], ids=["plain", "remat", "jit"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_has_the_nodes_of_the_same_loop_in_python(finished, wrap, reverse):
    @wrap
    def cell(h, x):
        with jax.named_scope("cell"):
            return jnp.tanh(h * x + square(h)), None

    def scanned(w):
        return jax.lax.scan(cell, w, jnp.array([1.0, 2.0, 3.0]), reverse=reverse)[0].sum()

    def unrolled(w):
        for x in (1.0, 2.0, 3.0)[:: -1 if reverse else 1]:
            w = cell(w, x)[0]
        return w.sum()

    step = tracer.jax_jit(lambda w, loss_of: sgd(loss_of)(w), static_argnums=1)
    tracer.set_trace_level(1000)
    step(W / 9, scanned), step(W / 9, unrolled)
    run = finished()
    for phase in ("forward", "backward"):
        assert rows(run, phase, steps=0) == pytest.approx(rows(run, phase, steps=1), rel=1e-4)
        assert {"lambda.cell", "lambda.cell#3", "lambda.cell.square#3"} <= set(rows(run, phase, steps=0))
    assert rows(run, "backward", steps=0)["lambda.cell#3"] == 3 and run.notes().empty


def test_only_the_branch_that_ran_has_rows(finished):
    def loss_of(w, flag):
        return jax.lax.cond(flag, lambda: square(w), lambda: square(2 * w)).sum()

    step = tracer.jax_jit(sgd(loss_of))
    tracer.set_trace_level(1_000_000)
    step(W, False), step(W, True)
    values = finished().values(nodes="step.square*")
    assert values[["step", "node", "phase", "abs_sum"]].to_numpy().tolist() == [
        *([0, "step.square", "forward", 21], [0, "step.square", "backward", 3]),
        *([1, "step.square#2", "forward", 5.25], [1, "step.square#2", "backward", 3]),
    ]


def test_a_while_loop_shows_its_last_iteration(finished):
    grow = tracer.jax_jit(lambda x: jax.lax.while_loop(lambda x: x < 100, square, x))
    tracer.set_trace_level(1_000_000)
    assert (grow(2.0), grow(200.0)) == (256, 200)
    run = finished()
    assert (rows(run, steps=0), rows(run, steps=1)) == ({"lambda.square": 256, "lambda": 256}, {"lambda": 200})
    assert "last iteration" in run.notes().message.item()


def test_gradients_per_example_in_a_scan_of_micro_batches(finished):
    def step(w, batches):
        def add(total, batch):
            gradients = jax.vmap(jax.grad(lambda w, x: square(w["a"] * x).sum()), (None, 0))(w, batch)
            return total + gradients["a"].sum(0), None

        return {"a": w["a"] - jax.lax.scan(add, jnp.zeros(3), batches)[0]}

    batches = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    tracer.set_trace_level(1_000_000)
    np.testing.assert_allclose(tracer.jax_jit(step)({"a": W}, batches)["a"], jax.jit(step)({"a": W}, batches)["a"])
    run = finished()
    np.testing.assert_allclose(run.tensor("step.square#2", 0), (W * batches[1]) ** 2)
    np.testing.assert_allclose(run.tensor("step.a#2", 0, "backward"), 2 * W * batches[1] ** 2)
    assert run.steps().updates.item() == 1


def test_an_inner_gradient_is_no_parameter(finished):
    def loss_of(w, x):
        return (jax.grad(lambda x: square(w["a"] * x).sum())(x) ** 2).sum()

    tracer.set_trace_level(1000)
    _, loss = tracer.jax_jit(sgd(loss_of))({"a": W}, W)
    run = finished()
    assert list(run.nodes().query("kind == 'parameter'").node) == ["step.a"] and run.steps().loss.item() == loss
    assert rows(run, "backward")["step.a"] == pytest.approx(np.abs(16 * W**5).sum())


def test_ops_have_their_phase_and_line(finished):
    def loss_of(w):
        jnp.where(w > 0, w, 0)
        kept = jnp.where(w > 0, square(w), 0)
        return kept.sum()

    tracer.configure(nodes="op")
    tracer.set_trace_level(1000)
    tracer.jax_jit(sgd(loss_of))(W)
    run = finished()
    nodes, forward, backward = run.nodes().set_index("node"), rows(run), rows(run, "backward")
    assert (forward["step.square/mul"], forward["step/reduce_sum"], backward["step.square/mul#2"]) == (5.25, 4.25, 2.5)
    assert code_of(nodes.loc["step.square/mul#2"]) == "return x * x"
    assert code_of(nodes.loc["step/select_n#2"]).startswith("kept = ")
    assert list(nodes.inputs["step/reduce_sum"]) == ["step/select_n#2"] and "step/sub" not in nodes.index


def test_what_stays_opaque_is_named(finished, monkeypatch):
    monkeypatch.setattr("tracer.adapters.jax.layout.MAX_ITERATIONS", 2)

    def function(x):
        x = jax.vmap(lambda x: jax.lax.while_loop(lambda x: x < 9, square, x))(x)
        return jax.lax.scan(lambda x, _: (square(x), None), x / 10, length=3)[0]

    tracer.set_trace_level(1000)
    np.testing.assert_array_equal(tracer.jax_jit(function)(W + 3), jax.jit(function)(W + 3))
    run = finished()
    assert set(run.notes().topic) == {"long scan", "opaque while loop under vmap"}
    assert list(rows(run)) == ["function.square", "function.square#2", "function"]


def test_remat_still_recomputes():
    step = tracer.jax_jit(sgd(lambda w: jax.checkpoint(lambda w: jnp.sin(square(w)))(w).sum()))
    with tracer.register_op_hook(lambda *_: None):
        step(W)
    ((_, executable),) = step.describe(W).variants.values()
    assert "optimization_barrier" in executable.lower(W).as_text()
