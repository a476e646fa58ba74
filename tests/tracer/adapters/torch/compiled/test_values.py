"""A compiled model gives the rows of the eager one. Inductor's own tests are in test_inductor.py."""

import collections
import dataclasses
import warnings

import pandas as pd
import pytest
import torch
from compiled_support import KEY, WAYS, assert_same_values, compile_function, compile_module, graphs_compiled
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import Apply, Net, batch, sgd, train

import tracer

AOT = dict(backend="aot_eager", fullgraph=True)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor
    label: str
    more: dict


class Awkward(nn.Module):
    """A shared module, an in-place op on a view, a module that returns its input, and one that is made on the fly."""

    def __init__(self):
        super().__init__()
        self.first = nn.Identity()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.act = nn.ReLU(inplace=True)
        self.split = Apply(lambda x: Result(x.sin(), "x", dict(pair=Pair(x.cos(), x.argmax(-1)))))
        self.frozen = nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)[None]
        for layer in self.layers:
            x = self.act(layer(x))
        parts = self.split(x)
        with torch.no_grad():
            offset = self.frozen(x)
        return nn.Tanh()(parts.hidden + parts.more["pair"].first + offset)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = Net(), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(checkpoint(self.inner, x, use_reentrant=False))


def sequential():
    return Apply(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU()))


def with_a_break():
    return nn.Sequential(Net(), Apply(lambda x: torch._dynamo.graph_break() or x.exp()), nn.Linear(2, 2))


@pytest.fixture
def traced(finished):
    def run(build, how=None, level=1000, steps=2, inputs=batch, options=AOT, **settings):
        torch.manual_seed(0)
        model = build()
        tracer.set_trace_level(level)
        tracer.configure(**settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*global hooks")
            train(how(model, **options) if how else model, steps, sgd(model), inputs)
        return finished()

    return run


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("build", [Net, sequential, Awkward, Checkpointed])
def test_the_same_rows_as_eager(traced, build, how):
    eager, compiled = traced(build), traced(build, how)
    assert_same_values(compiled, eager)
    assert compiled.notes().empty
    pd.testing.assert_frame_equal(*(run.steps()[["train_step", "updates", "loss"]] for run in (compiled, eager)))
    found, expected = (run.nodes().set_index("node").sort_index() for run in (compiled, eager))
    pd.testing.assert_frame_equal(*(nodes[["kind", "parent", "module", "op"]] for nodes in (found, expected)))
    inner = expected.index[expected.file == __file__]
    assert list(found.line[inner]) == list(expected.line[inner])
    assert list(compiled.values(phase="forward").node) == list(eager.values(phase="forward").node)


class Hidden(nn.Module):
    """Returns values that it also uses: a child's, its own, and one that was changed in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        a = self.first(x)
        b, c = a.sin(), 2 * a
        c.relu_()
        return a, b, c, self.second(b + c)


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("used", [slice(None), slice(3, None)], ids=["all", "the last"])
def test_an_output_that_the_region_uses_too_has_its_whole_gradient(finished, how, used):
    def run(how):
        torch.manual_seed(0)
        model = how(Hidden(), **AOT)
        tracer.set_trace_level(1000)
        sum(output.square().sum() for output in model(batch())[used]).backward()
        return finished()

    compiled = run(how)
    assert_same_values(compiled, run(lambda model, **_: model))
    assert len(compiled.values(nodes="Hidden", phase="backward")) == 4


def test_the_edges_of_the_graph(traced):
    found, expected = (
        run.nodes().set_index("node").inputs.map(sorted) for run in (traced(Net, compile_module), traced(Net))
    )
    assert found.to_dict() == expected.to_dict()


@pytest.mark.parametrize("how", WAYS)
def test_graph_breaks(traced, how):
    assert_same_values(traced(with_a_break, how, options=dict(backend="aot_eager")), traced(with_a_break))


@pytest.mark.parametrize("build", [Awkward, Checkpointed])
def test_a_backend_that_runs_the_graph_as_it_is(traced, build):
    assert_same_values(traced(build, compile_module, options=dict(backend="eager", fullgraph=True)), traced(build))


def test_blocks_that_share_one_graph_keep_their_own_names(traced):
    def block_by_block(model, **options):
        for block in model:
            block.compile(**options)
        return model

    def build():
        return nn.Sequential(*(nn.Sequential(Net(), nn.Linear(2, 4)) for _ in range(3)))

    inputs, before = lambda: batch().requires_grad_(), graphs_compiled()
    assert_same_values(
        traced(build, block_by_block, inputs=inputs, options=dict(backend="aot_eager")), traced(build, inputs=inputs)
    )
    assert graphs_compiled() - before == 1


@pytest.mark.parametrize("level", [1, 1000])
def test_sizes_that_vary(traced, level):
    def shapes(how):
        sizes = iter([5, 7, 9, 9])
        run = traced(Awkward, how, level, steps=4, inputs=lambda: batch(next(sizes)))
        return run.shapes().set_index(KEY).sort_index()["shape"].map(list).to_dict()

    assert shapes(compile_module) == shapes(None)


def test_full_tensors_of_chosen_nodes(traced):
    compiled, eager = (traced(Net, how, 1_000_000, include="Net.act") for how in (compile_module, None))
    assert set(compiled.tensors().node) == {"Net.act"}
    for phase in ("forward", "backward"):
        assert (compiled.tensor("Net.act", 1, phase) == eager.tensor("Net.act", 1, phase)).all()


@pytest.mark.parametrize("how", WAYS)
def test_every(traced, how):
    compiled, eager = (traced(Net, way, steps=8, every=3) for way in (how, None))
    assert_same_values(compiled, eager)
    assert set(compiled.values().step) == {0, 3, 6} and list(compiled.steps().train_step) == list(range(8))


@pytest.mark.parametrize("how", WAYS)
def test_a_change_of_level_compiles_once_and_going_back_never(finished, how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = Net()
    compiled, optimizer, counts = how(model, backend=backend, fullgraph=True), sgd(model), []
    train(compiled, 1, optimizer)
    with torch._dynamo.config.patch(recompile_limit=1):
        for level in (0, 1000, 0, 1000, 1, 1_000_000, 1000, 1, 0):
            tracer.set_trace_level(level)
            train(compiled, 1, optimizer)
            counts.append(len(graphs))
    assert counts == [1, 2, 2, 2, 3, 4, 4, 4, 4]
    assert ["tracer" in code for code in graphs] == [False, True, False, True]
    assert sorted(set(finished().values(nodes="Net.act").step)) == [1, 3, 5, 6]
    tracer.set_trace_level(1000)
    train(compiled, 1, optimizer)
    assert len(graphs) == 4 and len(finished().values(nodes="Net.act")) == 2


def test_results_and_gradients_are_the_same_bits():
    def weights(level):
        torch.manual_seed(0)
        model = nn.Sequential(Awkward(), nn.Dropout())
        tracer.set_trace_level(level)
        train(torch.compile(model, **AOT), 3)
        return torch.cat([p.flatten() for p in model.parameters()])

    assert torch.equal(weights(1000), weights(0))


def test_a_whole_training_step(traced, finished):
    torch.manual_seed(0)
    model = Net()
    optimizer = sgd(model)

    @torch.compile(backend="aot_eager")
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    tracer.set_trace_level(1000)
    for _ in range(2):
        step(batch())
    compiled = finished()
    assert_same_values(compiled, traced(Net))
    assert list(compiled.steps().updates) == [1, 2]


def test_inference_and_autograd_grad(finished):
    model = compile_function(Net().eval(), **AOT)
    tracer.set_trace_level(1000)
    with torch.inference_mode():
        model(batch())
        model(batch())
    x = batch().requires_grad_()
    torch.autograd.grad(model(x).sum(), x)
    values = finished().values(nodes="Net.act")
    assert list(zip(values.step, values.phase, strict=True)) == [
        (0, "forward"),
        (1, "forward"),
        (2, "forward"),
        (2, "backward"),
    ]


@pytest.mark.parametrize(("how", "region"), [(compile_module, "Net/compiled"), (compile_function, "/compiled")])
def test_timing_is_of_the_region_and_says_so(finished, how, region):
    model = Net()
    tracer.set_node_timing(True)
    train(how(model, **AOT), 2, sgd(model))
    run = finished()
    timings = run.timings(steps=1)
    assert set(timings.node) - {"Net"} == {region}
    assert list(timings[timings.node == region].phase) == ["forward", "backward"] and (timings.total_ns > 0).all()
    (row,) = run.nodes(nodes=region).itertuples()
    assert row.kind == "region" and {"Net.fc", "Net.act", "Net.head"} <= set(row.contains)
    assert "timed whole" in run.notes().message.item()


@pytest.mark.xfail(torch.__version__ < "2.12", reason="a known limit: see Platforms in docs/limits.md")
def test_what_cannot_be_seen_is_named(finished):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

        def forward(self, x):
            return self.head(torch.cond(x.sum() > 0, lambda x: self.left(x), lambda x: self.right(x), (x,)))

    tracer.set_trace_level(1000)
    tracer.configure(nodes="op")
    train(torch.compile(Branching(), **AOT))
    run = finished()
    assert sorted(run.notes().topic) == ["compiled cond", "compiled ops"]
    assert len(run.values(nodes="Branching.head")) == 2


def test_our_own_fault_leaves_the_region_compiled(finished, monkeypatch):
    monkeypatch.delenv("TRACER_STRICT")
    monkeypatch.setattr("tracer.adapters.torch.compiled.taps._Trace.measure", lambda *_: 1 / 0)
    tracer.set_trace_level(1000)
    train(torch.compile(Net(), **AOT), 2)
    run = finished()
    assert "tracing inside torch.compile switched off" in run.notes().message.item()
    assert len(run.values(nodes="Net")) == 4


def test_a_function_that_the_program_keeps_from_the_compiler_stays_eager():
    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x + torch.compiler.is_compiling()

    tracer.set_trace_level(1)
    assert torch.compile(lambda x: eager(2 * x), backend="eager")(torch.ones(1)).item() == 2


def test_export_is_left_alone():
    tracer.set_trace_level(1000)
    assert "nodetrace" not in torch.export.export(Net(), (batch(),), strict=True).graph_module.code
