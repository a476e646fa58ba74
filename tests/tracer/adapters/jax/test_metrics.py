"""`tracer.log` and histograms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax_support import W, sgd

import tracer


def test_a_logged_array_may_be_donated_afterwards(finished):
    tracer.set_trace_level(0)
    double, x = tracer.jax_jit(lambda x: 2 * x, donate_argnums=0), jnp.float32(1)
    for _ in range(3):
        x = double(x)
        tracer.log({"x": x, "many": jnp.ones(3)})
    jax.jit(lambda x: tracer.log({"inside": x}))(1.0)
    run = finished()
    assert run.scalars()[["step", "name", "value"]].values.tolist() == [[0, "x", 2], [1, "x", 4], [2, "x", 8]]
    assert ["shape [3]" in run.notes().message[0], "log it outside" in run.notes().message[1]] == [True, True]


def test_histograms_in_each_n_th_step(finished):
    tracer.configure(histograms=2)
    tracer.set_trace_level(1000)
    step = tracer.jax_jit(sgd(lambda w: (w**2).sum()))
    for _ in range(3):
        step(W)
    run = finished()
    rows = run.histograms(nodes="step.parameter")
    assert list(rows.step) == [0, 0, 2, 2] and list(rows.lowest) == [-1, 0, -1, 0] and run.tensors().empty
    np.testing.assert_array_equal(list(rows.counts), np.ones((4, 3)))
