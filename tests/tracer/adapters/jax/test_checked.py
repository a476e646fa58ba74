import jax
import jax.numpy as jnp
import numpy as np
import pytest
from alarm_support import assert_quiet, only_alarm
from jax.experimental import io_callback
from jax_support import W, sgd

import tracer


@pytest.fixture(autouse=True)
def checked(finished):
    tracer.set_checked_mode(True)


def test_a_nan_born_in_a_scan(finished):
    def cell(h, x):
        with jax.named_scope("cell"):
            root = jnp.sqrt(x - h)
        return h + 0 * root, root

    step = tracer.jax_jit(sgd(lambda w, xs: jax.lax.scan(cell, w, xs)[1].sum()), donate_argnums=0)
    w, _ = step(jnp.array(W), np.array([9.0, 9.0, 9.0, 9.0]))
    for _ in range(4):
        w, _ = step(w, np.array([9.0, 9.0, 1.0, 9.0]))
    run = finished()
    alarm = only_alarm(run)
    assert (alarm.kind, alarm.phase, alarm.node, alarm.step) == ("nan", "forward", "step.cell/sqrt", 1)
    assert (alarm.code, alarm.reached, list(alarm["index"])) == ("root = jnp.sqrt(x - h)", "the loss", [2])
    assert "iteration 2 " in " ".join(alarm.message.split()) and run.evidence(0)["input 0"][2] < 0
    assert list(run.alarms()["count"]) == [1, 2, 4]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.jit], ids=["plain", "remat", "jit"])
def test_a_nan_born_in_backward(finished, wrap):
    def loss_of(w):
        distance = jnp.linalg.norm(w["a"] - W)
        return 2 * distance

    _, loss = tracer.jax_jit(sgd(wrap(loss_of)))({"a": W})
    alarm = only_alarm(finished())
    assert loss == 0 and (alarm.kind, alarm.phase, alarm.reached) == ("inf", "backward", "the gradient of step.a")
    assert alarm.code == 'distance = jnp.linalg.norm(w["a"] - W)'


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_a_discarded_value_that_ruins_a_gradient_is_of_the_forward_pass(finished, wrap):
    def loss_of(w):
        root = jnp.sqrt(w)
        return jnp.where(w > 0, root, 0).sum()

    tracer.jax_jit(sgd(wrap(loss_of)))(W)
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.phase, alarm.op, alarm.code) == ("nan", "forward", "sqrt", "root = jnp.sqrt(w)")


def test_a_nan_born_in_a_custom_backward_rule(finished):
    @jax.custom_vjp
    def faulty(x):
        return x

    faulty.defvjp(lambda x: (x, x), lambda x, gradient: (gradient * jnp.log(x),))

    def loss_of(w):
        y = faulty(w)
        return y.sum()

    tracer.jax_jit(sgd(loss_of))(W)
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.phase, alarm.op) == ("nan", "backward", "log")
    assert alarm.code.startswith("faulty.defvjp" if jax.__version_info__ >= (0, 12) else "y = faulty(w)")


def healthy(w):
    dead = jax.lax.cond(w[1] > 0, jnp.log, jnp.abs, w) + jnp.where(W > 0, jnp.log(W * jnp.ones(3)), 0)
    return (dead * jax.nn.softmax(jnp.where(W > 0, w, -jnp.inf))).sum()


def test_unselected_branches_and_masks_are_quiet(finished):
    tracer.jax_jit(sgd(healthy))(W)
    tracer.jax_jit(lambda w, mask: (jnp.where(w > 0, jnp.sqrt(w), 0), w + mask))(W, np.array([0, -np.inf, 0]))
    assert_quiet(finished())


def test_they_are_not_blamed_for_a_later_fault(finished):
    def loss_of(w):
        both = jnp.where(w > 0, jnp.sqrt(w), healthy(w))
        guilty = jnp.arccos(w)
        return jnp.where(w > 0, guilty, both).sum()

    tracer.jax_jit(loss_of)(W)
    assert only_alarm(finished()).code == "guilty = jnp.arccos(w)"


def test_a_row_that_is_all_masked(finished):
    def attend(scores, mask):
        weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
        return weights @ W

    tracer.jax_jit(attend)(np.ones((2, 3)), np.array([[1, 0, 0], [0, 0, 0]], bool))
    alarm = only_alarm(finished())
    assert alarm.code.startswith("weights = ") and (alarm.reached, list(alarm["index"])) == ("result", [1, 0])


def test_a_fault_in_the_update_raises_and_leaves_the_state(finished):
    def step(w):
        gradient = jax.grad(lambda w: (w * jnp.array([0, 1, 1])).sum())(w)
        return w - gradient / jnp.abs(gradient)

    tracer.set_checked_mode(True, on_alarm="raise")
    w = jnp.array(W)
    with pytest.raises(tracer.AlarmError, match="NaN born in the update, in step/div"):
        tracer.jax_jit(step, donate_argnums=0)(w)
    np.testing.assert_array_equal(w, W)


def test_a_side_effect_does_not_happen_twice(finished):
    seen = []

    def printing(x):
        jax.debug.callback(lambda: seen.append("print"))
        return jnp.log(x)

    def acting(x):
        return jnp.log(io_callback(lambda x: seen.append("act") or x, jax.ShapeDtypeStruct((3,), "float32"), x))

    tracer.jax_jit(printing)(W), tracer.jax_jit(acting)(W)
    jax.effects_barrier()
    alarms = finished().alarms()
    assert seen == ["print", "act"] and list(alarms.node) == ["printing/log", "acting"]
    assert "has side effects" in alarms.message[1]
