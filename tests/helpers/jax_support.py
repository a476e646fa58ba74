"""Helpers for the JAX tests."""

import contextlib
import linecache

import jax
import numpy as np

W = np.array([0.5, -1.0, 2.0], np.float32)


def rows(run, phase="forward", column="abs_sum", **filters):
    values = run.values(phase=phase, **filters)
    return dict(zip(values.node, values[column], strict=True))


def code_of(row):
    return linecache.getline(row.file, int(row.line)).strip()


def sgd(loss_of):
    def step(w, *batch):
        loss, gradient = jax.value_and_grad(loss_of)(w, *batch)
        return jax.tree.map(lambda w, gradient: w - 0.1 * gradient, w, gradient), loss

    return step


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            found.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
