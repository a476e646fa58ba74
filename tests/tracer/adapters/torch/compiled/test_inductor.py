"""With the real compiler. Each graph takes seconds, so most of the sample programs are marked `slow`."""

import contextlib
import json

import pytest
import torch
from compiled_support import assert_same_values, compile_module, run_compiled_case
from device_support import StandIn
from support import collector
from torch import nn
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch_support import CASES, Net, train

import analysis
import tracer
from tracer.adapters.torch.device.measuring import Measurer

pytestmark = pytest.mark.usefixtures("quick_inductor")
TRUTH = json.loads((CASES / "cases.json").read_text())
QUICK = ["sqrt_zero_distance"]


class TanhAsSigmoid(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sigmoid.default

    def uuid(self):
        return "tanh as sigmoid"


def run_of(name, how):
    torch.compiler.reset()
    torch.manual_seed(0)
    tracer.configure(dir="traces", run=name)
    tracer.set_trace_level(1000)
    tracer.set_graph_recording(name == "wrong")
    train(how(nn.Sequential(Net(), nn.Linear(2, 16), nn.LayerNorm(16), nn.Linear(16, 2))), 3)
    assert tracer.finish()
    return analysis.open_run("traces", name)


def test_diff_against_eager_and_a_planted_pass():
    eager, compiled = run_of("eager", lambda model: model), run_of("compiled", torch.compile(fullgraph=True))
    assert set(compiled.values().node) == set(eager.values().node) and len(compiled.values()) == len(eager.values())
    collector("diff", "eager", "compiled", "--dir", "traces", "--rtol", 1e-4)
    with config.patch(post_grad_custom_post_pass=TanhAsSigmoid()):
        wrong = run_of("wrong", torch.compile(fullgraph=True))
    report = json.loads(
        collector("diff", "eager", "wrong", "--dir", "traces", "--rtol", 1e-4, "--json", status=1).stdout
    )
    assert [report["first"][key] for key in ("step", "phase", "node")] == [0, "forward", "Sequential.0.act"]
    assert "TanhAsSigmoid" in set(wrong.rewrites().rewrite)


@pytest.mark.slow
def test_the_statistics_that_inductor_fuses_for_a_gpu(monkeypatch):
    eager = run_of("eager", lambda model: model)
    counts, of_totals = [], Measurer.of_totals
    monkeypatch.setattr(Measurer, "of_totals", lambda *args: counts.append(len(args[1])) or of_totals(*args))
    with contextlib.ExitStack() as cleanup:
        StandIn(monkeypatch, cleanup)
        assert_same_values(run_of("fused", torch.compile(fullgraph=True)), eager, rtol=1e-3)
    assert counts == [6] * 3 * 2


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name, truth in TRUTH.items()
        if truth["kind"] != "transparent"
    ],
)
def test_a_sample_gets_the_alarm_that_it_gets_in_eager_mode(finished, name):
    run_compiled_case(name, finished, TRUTH[name], compile_module, fullgraph=True)
