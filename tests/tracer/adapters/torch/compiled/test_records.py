import copy
import inspect
import json
import pickle
import sys

import pytest
import torch
import torch._inductor.compile_fx
from support import collector, python, write_script
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor import pattern_matcher as patterns
from torch._inductor.custom_graph_pass import CustomGraphPass

import analysis
import tracer
from analysis.audit import audit
from analysis.audit.advisories import SHIPPED, read_advisories
from analysis.records import Records
from tracer.adapters.torch.records import internals
from tracer.adapters.torch.records.changes import Follower

aten = torch.ops.aten
real_bugs = pytest.mark.skipif(not torch.__version__.startswith("2.13.0"), reason="reproduced on this release only")
pytestmark = pytest.mark.usefixtures("quick_inductor")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(4, 4, bias=False)])
        self.act = nn.Tanh()

    def forward(self, x):
        x = self.layers[0](x)  # linear
        return self.act(x)  # act


class Wrong(CustomGraphPass):
    def __call__(self, graph):  # wrong pass
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.target = aten.sigmoid.default

    def uuid(self):
        return "wrong"


class WithPatterns(CustomGraphPass):
    def __init__(self):
        self.patterns = patterns.PatternMatcherPass()

        def tanh_is_sin(x):  # wrong pattern
            return x.tanh()

        patterns.register_replacement(tanh_is_sin, lambda x: x.sin(), [torch.ones(2)], patterns.fwd_only, self.patterns)

    def __call__(self, graph):
        self.patterns.apply(graph)

    def uuid(self):
        return "patterns"


def line_of(comment):
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"  # {comment}"))


def step(compile=torch.compile):
    """The output and the gradient."""
    torch.compiler.reset()
    model = Net()
    output = compile(model)(torch.linspace(-1, 1, 8).view(2, 4))
    output.sum().backward()
    return torch.cat([output.detach(), model.layers[0].weight.grad])


def hits():
    return counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]


def changed_by(run, rewrite):
    """Its events, and the nodes after rewriting that it led to."""
    events, nodes = run.rewrites().query("rewrite == @rewrite"), run.graphs().query("stage == 'after'")
    keys = set(zip(events.graph, events.position, strict=True))
    return events, nodes[[any((row.graph, at) in keys for at in row.rewrites) for row in nodes.itertuples()]]


def verdict(run, *advisories):
    return audit([run._source], [found for path in (SHIPPED, *advisories) for found in read_advisories(path)])


@pytest.mark.parametrize(
    ("setting", "plant", "name", "comment", "scope", "op"),
    [
        ("post_grad_custom_post_pass", Wrong, "Wrong", "wrong pass", "post-grad", "sigmoid"),
        ("joint_custom_pre_pass", WithPatterns, "tanh_is_sin", "wrong pattern", "joint", "sin"),
    ],
)
def test_a_planted_fault_is_named_cold_and_warm(finished, setting, plant, name, comment, scope, op):
    records = []
    with config.patch({setting: plant()}):
        for _ in ("cold", "warm"):
            tracer.set_graph_recording(True)
            recorded = step()
            run = finished()
            events, nodes = changed_by(run, name)
            event, node = (rows.query("graph == 'Net.forward'").squeeze() for rows in (events, nodes))
            assert (event.defined_at, event.scope) == (f"{__file__}:{line_of(comment)}", scope)
            assert (event.old, event.new) == ("tanh(mm)", f"{op}(mm)")
            for row in (event, node):
                assert (row.module, row.file, row.line) == ("act", __file__, line_of("act"))
            assert (node.op, list(node.outputs)) == (op, ["float32[2, 4]"])
            records.append([rows.to_json() for rows in (run.graphs(), run.rewrites())])
            # The caches are warm from here on, and hold what a program without a tracer compiles.
            before = hits()
            assert torch.equal(step(), recorded)
            assert all(now > then for now, then in zip(hits(), before, strict=True))
    assert records[0] == records[1]
    assert not torch.allclose(recorded, step(lambda model: model), atol=1e-2)


def test_the_traced_code_and_the_program_s_own_each_have_a_record(finished):
    tracer.set_graph_recording(True)
    compiled = torch.compile(Net())
    with config.patch(post_grad_custom_post_pass=Wrong()), torch.no_grad():
        for level in (1000, 0, 1000):
            tracer.set_trace_level(level)
            compiled(torch.ones(2, 4))
    nodes = changed_by(finished(), "Wrong")[1]
    assert sorted(zip(nodes.graph, nodes.module, strict=True)) == [("Net.forward", "act"), ("Net.forward@2", "act")]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_tracing_leaves_the_record_of_another_backend_as_it_is(finished, backend):
    ops = []
    for level in (0, 1000):
        tracer.set_graph_recording(True)
        tracer.set_trace_level(level)
        step(lambda model: torch.compile(model, backend=backend))
        ops.append(finished().graphs().dropna(subset="signature")[["stage", "op", "module", "line"]].values.tolist())
    assert ops[0] == ops[1] and ["before", "tanh", "act", line_of("act")] in ops[0]


def test_both_phases_have_their_graphs_modules_and_lines(finished):
    plain = step()
    tracer.set_graph_recording(True)
    assert torch.equal(step(), plain)
    run = finished()
    ops = run.graphs().dropna(subset="signature")
    assert {key: list(rows.op) for key, rows in ops.groupby(["graph", "phase", "stage"])} == {
        ("Net.forward", "forward", "before"): ["linear", "tanh"],
        ("Net.forward", "forward", "after"): ["permute", "mm", "tanh"],
        ("Net.forward:backward", "backward", "before"): "alias mul sub mul permute mm permute permute".split(),  # noqa: SIM905
        ("Net.forward:backward", "backward", "after"): ["mul", "sub", "mul", "permute", "mm"],
    }
    assert set(zip(ops.module, ops.line, strict=True)) == {("layers.0", line_of("linear")), ("act", line_of("act"))}
    assert set(ops.query("op == 'mm'").module) == {"layers.0"}
    assert {version.split("==")[0] for version in ops.versions.iloc[0]} - {"triton"} == {"torch", "numpy"}
    events, nodes = changed_by(run, "pointless_permute_pair")
    assert list(events.graph) == ["Net.forward:backward"] and list(nodes.op) == ["mm"]
    assert events.within.iloc[0][0] == "joint_graph_passes"
    assert verdict(run).verdict == "clear"


def test_the_commands_read_the_record(finished, shared_daemon, tmp_path):
    tracer.set_graph_recording(True)
    with config.patch(post_grad_custom_post_pass=Wrong()):
        step()
    where = finished().id, "--dir", shared_daemon.store
    listed = collector("graph", *where, "--rewrites").stdout
    assert "Wrong (post-grad): tanh(mm) -> sigmoid(mm)" in listed and "led to      tanh" in listed
    assert f"{__file__}:{line_of('wrong pass')}" in listed and f"{__file__}:{line_of('act')} in act" in listed
    shown = collector("graph", *where, "--node", "Net.forward/tanh").stdout
    assert all(text in shown for text in ("aten.sigmoid(_)", "module    act", "return self.act(x)", "Wrong"))
    advisory = '[[advisory]]\npackage = "torch"\nlink = "bug.md"\nid = "{}"\nversions = "{}"\n{}\n'
    cases = dict(
        event=(
            ">=2",
            'rewrite = "Wr*"\nwhen = [{ op = "tanh" }, { at = "0", signature = "aten.mm(*", shape = [2, 4] }]',
        ),
        op=(">=2", 'op = "sigmoid"'),
        other_type=(">=2", 'rewrite = "Wrong"\nwhen = [{ at = "0", dtype = "bfloat16" }]'),
        other_arguments=(">=2", 'rewrite = "Wrong"\nwhen = [{ at = "0.0", signature = "*alpha*" }]'),
        other_version=("<2", 'rewrite = "Wrong"'),
    )
    (own := tmp_path / "own.toml").write_text("".join(advisory.format(key, *case) for key, case in cases.items()))
    (found,) = json.loads(collector("audit", tmp_path, "--advisories", own, "--json", status=1).stdout)  # its own copy
    assert {(hit["advisory"], hit["verdict"], hit["line"]) for hit in found["hits"]} == {
        ("event", "affected", line_of("act")),
        ("op", "affected", line_of("act")),
    }


def test_each_of_the_user_s_passes_runs_and_all_is_restored(finished):
    def state():
        targets = [internals.BACKEND_CALL, internals.REGION, *internals.PASSES, *internals.PATTERNS]
        modules = {sys.modules[module] for module, *_ in targets + list(internals.STAGES)}
        owners = [*modules, *(value for module in modules for value in vars(module).values() if type(value) is type)]
        owners += [torch._inductor.codecache.FxGraphCache, torch._functorch.aot_autograd.AOTAutogradCache]
        functions = [value for owner in owners for value in vars(owner).values()]
        return {id(f) for f in functions if inspect.isfunction(f) or isinstance(f, staticmethod)}

    def to_cos(graph):
        for node in [node for node in graph.nodes if node.target is torch.tanh]:
            with graph.inserting_after(node):
                node.replace_all_uses_with(graph.call_function(torch.cos, node.args))  # with no `meta`
            graph.erase_node(node)

    import torch._inductor.freezing

    calls = []
    settings = {
        f"{stage}_custom_{when}_pass": lambda graph, key=(stage, when): calls.append(key)
        for stage in ("joint", "post_grad")
        for when in ("pre", "post")
    }
    with config.patch(settings | dict(pre_grad_custom_pass=to_cos)):
        plain, plain_calls, before, configured = step(), calls[:], state(), config.get_config_copy()
        tracer.set_graph_recording(True)
        assert torch.equal(step(), plain) and calls == plain_calls * 2 and len(plain_calls) == 6
        assert state() != before and config.get_config_copy() == configured
        events, nodes = changed_by(finished(), "to_cos")
        assert state() == before and config.get_config_copy() == configured
    assert set(events.scope) == {"pre-grad"} and set(nodes.module) == {"act"} and set(nodes.line) == {line_of("act")}
    assert nodes.groupby("phase").op.agg(list).to_dict() == dict(forward=["cos"], backward=["sin", "neg", "mul"])


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        x = x @ self.weight
        torch._dynamo.graph_break()  # break
        return x @ x.t()


def test_graph_breaks_and_recompiles_are_regions_of_their_own(finished):
    tracer.set_graph_recording(True)
    model = nn.Sequential(torch.compile(Broken()))
    for size in (2, 3, 5):  # the second makes the size dynamic, and the third must fit that
        with torch.no_grad():
            model(torch.ones(size, 4))
    rows = finished().graphs().query("op == 'mm'")
    resumed = f"Broken.forward:{line_of('break')}"
    assert {row.graph: (row.outputs[0], row.module) for row in rows.itertuples()} == {
        "Broken.forward": ("float32[2, 4]", "0"),
        resumed: ("float32[2, 2]", "0"),
        "Broken.forward@2": ("float32[?, 4]", "0"),
        f"{resumed}@2": ("float32[?, ?]", "0"),
    }


def test_a_backward_graph_that_is_compiled_at_once_and_a_model_of_pytorch_s_own(finished):
    tracer.set_graph_recording(True)
    tracer.set_trace_level(1)
    torch.compile(nn.Sequential(nn.Linear(4, 3, bias=False)), dynamic=True)(torch.ones(2, 4))  # call
    rows = finished().graphs().query("op == 'mm' and stage == 'after'")
    assert set(rows.graph) == {"Sequential.forward", "Sequential.forward:backward"}
    assert set(zip(rows.module, rows.line, strict=True)) == {("0", line_of("call"))}


def test_passes_in_a_subgraph(finished):
    def choose(flag, x):
        return torch.cond(flag, lambda x: (x @ x).t().t(), lambda x: x @ x.t(), [x])

    tracer.set_graph_recording(True)
    torch.compile(choose)(torch.tensor(True), torch.ones(2, 2))
    run = finished()
    assert list(changed_by(run, "pointless_permute_pair")[1].node) == ["choose/true_graph_0/mm"]
    graph = Records(run._source).graph("after")
    assert [node.name for node in graph.children("choose/true_graph_0")][-1] == "choose/true_graph_0/mm"
    assert "choose/true_graph_0" in graph.node("choose/cond").inputs


def test_freezing(finished):
    tracer.set_graph_recording(True)
    with torch.no_grad(), config.patch(freezing=True):
        torch.compile(Net().eval())(torch.ones(2, 4))
    run = finished()
    assert "freezing" in set(run.rewrites().scope) and verdict(run).verdict == "clear"
    assert "constant" in set(run.graphs().query("stage == 'after'").op)


def test_what_was_compiled_earlier_is_unknown(finished, tmp_path):
    model = torch.compile(Net(), backend="eager")
    model(torch.ones(2, 4))
    tracer.set_graph_recording(True)
    model(torch.ones(2, 4)).sum().backward()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    run = finished()
    assert "Net.forward was compiled before recording began" in run.notes().message.str.cat()
    for stored in (run, analysis.open_run(tmp_path / "traces")):
        assert verdict(stored).unknown == [
            "Net.forward was compiled before recording began, so its rewrites are unknown"
        ]


def test_other_backends(finished, shared_daemon):
    tracer.set_graph_recording(True)
    step(lambda model: torch.compile(model, backend="aot_eager"))
    run = finished()
    assert set(zip(run.graphs().stage, run.graphs().linker, strict=True)) == {("before", "aot_eager")}
    assert "only the graph that Dynamo hands over" in run.notes().message.str.cat()
    assert verdict(run).unknown == ["the graph of Net.forward after aot_eager compiled it is not recorded"]
    assert "linear(_, _, None)" in collector("graph", run.id, "--dir", shared_daemon.store).stdout
    torch.compiler.reset()
    tracer.set_graph_recording(True)
    step(lambda model: torch.compile(model, backend="eager"))
    torch.export.export(Net(), (torch.ones(2, 4),), strict=True)
    run = finished()
    assert verdict(run).verdict == "clear" and set(run.graphs().graph) == {"Net.forward"}


def test_an_unknown_compiler_switches_only_recording_off(finished, monkeypatch):
    monkeypatch.setenv("TRACER_STRICT", "0")
    monkeypatch.setattr(internals, "PARTITION", (internals.INDUCTOR, "renamed"))
    tracer.set_graph_recording(True)
    assert torch.allclose(step(), step(lambda model: model), atol=1e-6)
    run = finished()
    assert f"does not support the compiler of torch {torch.__version__}" in run.notes().message.str.cat()
    assert verdict(run).verdict == "unknown"


@pytest.mark.slow
def test_the_compiler_is_loaded_only_by_the_program(tmp_path):
    script = """
        import sys, torch, tracer
        tracer.set_graph_recording(True)
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        assert not {"torch._dynamo", "torch._inductor"} & set(sys.modules)
        import torch._inductor.freezing  # which imports, half-way, the module that the tracer waits for

        def square(x):
            return x @ x

        torch.compile(square, options={"compile_threads": 1, "cpp.simdlen": 1})(torch.ones(2, 2))
    """
    python(write_script(tmp_path, script))
    assert list(analysis.open_run("traces").graphs().dropna(subset="signature").node) == ["square/matmul", "square/mm"]


def subtractions(*xs):
    return [torch.sub(x, y, alpha=2) for x, y in zip(xs[:5], xs[5:], strict=True)]


@real_bugs
@pytest.mark.parametrize(
    ("advisory", "option", "function", "shapes"),
    [
        ("torch-195442", "batch_aten_sub", subtractions, [(2, 2)] * 10),
        ("torch-196577", "decompose_mm_pass", lambda *xs: [torch.addmm(*xs, beta=0.5)], [(32,), (1, 32), (32, 32)]),
    ],
)
def test_the_shipped_advisories_are_real(finished, advisory, option, function, shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    tracer.set_graph_recording(True)
    compiled = torch.compile(function, options=dict(post_grad_fusion_options={option: {}}))
    assert not torch.allclose(compiled(*inputs)[0], function(*inputs)[0], atol=1e-2)
    assert {(hit.advisory, hit.verdict) for hit in verdict(finished()).hits} == {(advisory, "affected")}


@pytest.mark.parametrize(("plant", "name"), [(Wrong, "Wrong"), (WithPatterns, "tanh_is_sin")])
def test_bisection(plant, name, capsys):
    model, x = Net(), torch.ones(2, 4)
    compiled = torch.compile(model)
    with config.patch(post_grad_custom_post_pass=plant()), torch.no_grad():
        wrong = compiled(x)
        assert tracer.bisect_rewrites(lambda: torch.isclose(compiled(x), model(x)).all()) == [name]
        assert f"{name} is defined at {__file__}" in capsys.readouterr().err
        assert torch.equal(compiled(x), wrong)  # no trial's graph is left in a cache


def test_bisection_of_inductor_s_own_pass_beside_those_that_it_needs(monkeypatch, capsys):
    def is_right():
        x = torch.ones(2)
        return torch.equal(torch.compile(lambda x: x.tanh() + (torch.rand(2) > 2))(x).round(decimals=2), x * 0.76)

    monkeypatch.setattr("torch._inductor.fx_passes.post_grad.remove_assert_ops", Wrong())
    assert tracer.bisect_rewrites(is_right) == ["remove_assert_ops"]
    assert "torch._inductor.config.disabled_passes = 'remove_assert_ops'" in capsys.readouterr().err
    with config.patch(disabled_passes="remove_assert_ops"):
        assert is_right()


def test_a_sum_of_gradients_has_its_module(finished):
    class Twice(nn.Module):
        def forward(self, x):
            return x @ x

    tracer.set_graph_recording(True)
    torch.compile(nn.Sequential(Twice()))(torch.ones(2, 2, requires_grad=True)).sum().backward()
    rows = finished().graphs().dropna(subset="signature").query("phase == 'backward'")
    assert "add" in set(rows.op) and set(rows.module) == {"0"}


def test_a_copy_of_the_graph_is_no_change():
    module = torch.fx.symbolic_trace(lambda x: x.sin() * 2)
    follower = Follower(module)
    follower.module = copy.deepcopy(module)
    assert follower.changes() == []
    list(follower.module.graph.nodes)[1].target = "cos"
    assert [(change.old, change.new) for change in follower.changes()] == [("sin(x)", "cos(x)")]


def erase(graph, nodes):
    graph.erase_node(nodes["exp"])


def add(graph, nodes):
    with graph.inserting_before(nodes["output"]):
        graph.call_method("zero_", (nodes["x"],))


def rename(graph, nodes):
    nodes["sin"].name = "renamed"


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda graph, nodes: None, []),
        (lambda graph, nodes: nodes["mul"].update_arg(1, 2), []),
        (lambda graph, nodes: nodes["mul"].update_arg(1, 2.0), [("mul(sin, 2)", "mul(sin, 2.0)")]),
        (lambda graph, nodes: nodes["sin"].replace_all_uses_with(nodes["x"]), [("sin(x)", "x")]),
        (lambda graph, nodes: nodes["mul"].append(nodes["exp"]), [("sin(x)", "(moved, as later nodes may be)")]),
        (erase, [("exp(x)", "nothing")]),
        (add, [("nothing", "zero_(x)")]),
        (rename, [("sin(x)", "sin(x)")]),
    ],
)
def test_every_kind_of_edit_is_seen(edit, expected):
    module = torch.fx.symbolic_trace(lambda x: (x.exp(), x.sin() * 2)[1])
    follower = Follower(module)
    edit(module.graph, {node.name: node for node in module.graph.nodes})
    assert [(change.old, change.new) for change in follower.changes()] == expected
    assert follower.changes() == []
    assert b"tracer" not in pickle.dumps([node.meta for node in module.graph.nodes])
