"""Compiling is in the time of no node. The tests move the clock by an hour where a compiler would work."""

import sys
import time

import pytest
from compiled_support import compile_in_place, compile_module
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch_support import Net, batch, train

import tracer

HOUR_NS = 3600 * 10**9


@pytest.fixture
def compilations(monkeypatch):
    """Each entry puts the tracer's clock an hour ahead."""
    import tracer.adapters.torch.compiled.backend  # noqa: F401

    compiled = []
    for name, module in list(sys.modules.items()):
        if name.startswith("tracer.") and hasattr(module, "perf_counter_ns"):
            monkeypatch.setattr(module, "perf_counter_ns", lambda: time.perf_counter_ns() + HOUR_NS * len(compiled))
    return compiled


@pytest.mark.parametrize("how", [compile_module, pytest.param(compile_in_place, marks=pytest.mark.slow)])
def test_the_first_compilation_a_later_one_and_those_of_the_backward_pass(finished, compilations, how):
    def compiler(graph, inputs):
        compilations.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=compiler, bw_compiler=compiler)
    model = nn.Sequential(nn.Linear(4, 4), how(Net(), backend=backend, dynamic=False))
    tracer.set_node_timing(True)
    train(model, 3, inputs=iter(map(batch, (5, 5, 7))).__next__)
    timings = finished().timings()
    assert len(compilations) == 4
    assert len(timings[timings.node == "Sequential.1/compiled"]) == 6
    assert timings.self_ns.between(0, HOUR_NS / 2).all() and timings.total_ns.between(1, HOUR_NS / 2).all()
