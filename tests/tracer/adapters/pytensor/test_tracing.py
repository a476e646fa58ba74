"""PyTensor's Apply nodes, under its real backends."""

import io
import json
import linecache
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from alarm_support import assert_quiet, only_alarm
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.debug.nanguardmode import NanGuardMode
from pytensor.ifelse import ifelse
from pytensor_support import Double, scanned
from support import collector

import tracer

X = np.linspace(-1, 2, 6)


def regression(mode=None):
    x, w = pt.vector("x"), pytensor.shared(np.full(6, 0.5), "w")
    loss = pt.tanh(x @ w) ** 2
    return pytensor.function([x], loss, updates={w: w - 0.1 * pt.grad(loss, w)}, mode=mode, name="train")


def recurrent(mode=None):
    x, a = pt.vector("x"), pt.scalar("a")
    states = scanned(lambda x, h: pt.tanh(a * h + x), x, pt.zeros(()))
    function = pytensor.function([x, a], [states, pt.grad(states[-1], a)], mode=mode, name="rnn")
    return lambda x: function(x, 0.5)


def nested(mode=None):
    x = pt.vector("x")
    block = OpFromGraph([x], [pt.cumsum(pt.exp(x))])
    return pytensor.function([x], block(x)[::-2].astype("float32").sum(), mode=mode, name="nested")


def random(mode=None):
    x, rng = pt.vector("x"), pytensor.shared(np.random.default_rng(0))
    advanced, draw = pt.random.gamma(2.0, scale=1.0, size=x.shape, rng=rng, return_next_rng=True)
    return pytensor.function([x], draw, updates={rng: advanced}, mode=mode)


@pytest.mark.parametrize(
    ("build", "mode"),
    [(build, mode) for build in (regression, nested, random) for mode in (None, "FAST_COMPILE")]
    + [(regression, "CVM"), (recurrent, "FAST_COMPILE"), pytest.param(recurrent, None, marks=pytest.mark.slow)],
)
def test_results_are_those_of_the_untraced_function(finished, build, mode):
    plain = build(mode)
    expected = [plain(X * step) for step in (1, 2, 3, 4)]
    tracer.set_node_timing(True)
    tracer.set_checked_mode(True)
    tracer.set_trace_level(1000)
    traced = build(mode)
    found = [traced(X * step) for step in (1, 2)]
    run = finished()
    np.testing.assert_equal([*found, traced(X * 3), traced(X * 4)], expected)
    assert_quiet(run)
    assert list(run.steps().step) == [0, 1] and [topic.split()[0] for topic in run.notes().topic] == ["linker"]
    assert run.timings().duplicated(["step", "node"]).sum() == 0 and len(run.timing_summary()) > 1


def test_a_scan_leaves_its_first_state_and_its_generator_alone(finished):
    x, rng = pt.vector(), pytensor.shared(np.random.default_rng(0))

    def step(state, rng):
        advanced, draw = pt.random.normal(rng=rng, return_next_rng=True)
        return state * 2 + draw, advanced

    states, _ = pytensor.scan(step, outputs_info=[x, rng], n_steps=3, return_updates=False)
    function, given = pytensor.function([x], states[-1] + x), X.copy()
    expected = function(given)
    tracer.set_trace_level(1)
    np.testing.assert_equal([function(given), function(given), given], [expected, expected, X])


def test_phases_parameters_lines_and_the_loss(finished):
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    losses = [float(train(X)) for train in [regression("FAST_COMPILE")] for _ in range(2)]
    run = finished()
    rows = run.values(steps=0).merge(run.nodes()[["node", "op", "line", "file"]])
    assert rows[rows.node == "train.w"].abs_sum.item() == 3
    assert rows[rows.op == "tanh"].phase.iloc[0] == "forward"
    gradient = rows[rows.phase == "backward"]
    assert len(gradient) > 2 and set(gradient.file) == {__file__}
    assert {linecache.getline(__file__, int(line)).strip()[:6] for line in gradient.line} == {"loss =", "return"}
    assert set(run.timings(phase="backward").node) == set(gradient.node)
    assert list(run.steps().loss) == losses and list(run.steps().train_step) == [0, 1]
    assert all(run.graph().nodes[name].outputs for name in gradient.node)


@pytest.mark.parametrize("mode", ["FAST_COMPILE", pytest.param(None, marks=pytest.mark.slow)])
def test_inner_nodes_appear(finished, mode):
    tracer.set_trace_level(1_000_000)
    states, _ = recurrent(mode)(X)
    nested()(X)
    run = finished()
    third = run.nodes(nodes="rnn/scan/iteration#3/*")
    assert states[2] in [run.tensor(node, 0) for node in third.node] and set(third.parent) == {"rnn/scan/iteration#3"}
    assert set(run.values(nodes="rnn/scan#2/iteration/*").phase) == {"backward"}
    np.testing.assert_allclose(run.tensor("nested/op_from_graph/exp", 1), np.exp(X))


def test_a_long_scan_is_cut(finished, monkeypatch):
    monkeypatch.setattr("tracer.core.steps.MAX_STEP_NODES", 20)
    function = recurrent("FAST_COMPILE")
    expected = function(np.ones(50))
    tracer.set_trace_level(1000)
    np.testing.assert_equal(function(np.ones(50)), expected)
    assert "long scan" in list(finished().notes().topic)


def test_only_the_branch_that_is_taken_runs(finished):
    x, flag = pt.vector(), pt.iscalar()
    function = pytensor.function([x, flag], ifelse(flag, Double()(x), Double(-1)(x)), mode="FAST_COMPILE")
    tracer.set_trace_level(1000)
    np.testing.assert_equal(function(X, 1), 2 * X)
    assert len(finished().values(nodes="*/double*")) == 1


def test_off_means_the_function_s_own_code(finished):
    change = pytensor.graph.FunctionGraph.change_node_input
    function = regression("FAST_COMPILE")
    vm = function.vm
    tracer.set_trace_level(1)
    function(X)
    loaded = pickle.loads(data := pickle.dumps(function))
    assert b"tracer" not in data.replace(b"nodetrace", b"").replace(b"tests/tracer", b"") and loaded(X) == function(X)
    tracer.set_trace_level(0)
    assert function.vm is vm and pytensor.graph.FunctionGraph.change_node_input is change
    assert {name.split("/")[0].split(".")[0] for name in finished().nodes().node} == {"train"}


def test_a_mode_with_its_own_checks_keeps_them(finished):
    x = pt.vector()
    function = pytensor.function([x], x + 1, mode=NanGuardMode(True, True, True, optimizer="fast_compile"), name="f")
    tracer.set_trace_level(1000)
    function(X)
    with pytest.raises(AssertionError, match="NaN"):
        function(X * np.nan)
    run = finished()
    assert list(run.values().node) == ["f"] and "cannot see inside f" in run.notes().message.item()


@pytest.mark.parametrize("mode", [None, "FAST_COMPILE"])
def test_an_index_out_of_bounds(finished, mode):
    x, index = pt.vector("x"), pt.lscalar("index")
    tracer.set_trace_level(1)
    function = pytensor.function([x, index], pt.cumsum(x)[index], mode=mode, name="f")
    with pytest.raises(IndexError) as caught:
        function(X, 17)
    note = next(note for note in caught.value.__notes__ if note.startswith("tracer:"))
    assert "f/subtensor, step 0" in note and "int64[] = [17]" in note and "pt.cumsum(x)[index]" in note
    run, position = finished(), note.split("position")[1].split()[0]
    shown = json.loads(collector("graph", run.id, "--dir", run.dir, "--node", position, "--json").stdout)
    assert shown["node"] == "f/subtensor" and "f/cum_op" in shown["inputs"]


def test_the_debugger_reaches_the_backward_pass():
    tracer.register_op_hook(lambda *event: None)  # so that `grad` is seen
    output = io.StringIO()
    tracer.debug_model(regression("FAST_COMPILE"), io.StringIO("u tanh\nu b\np\nc\n"), output)(X)
    assert "tanh  train/tanh  float64[" in output.getvalue() and "[tracer backward] >>> input 0" in output.getvalue()


class TestCheckedMode:
    @pytest.fixture(autouse=True)
    def checked(self, finished):
        tracer.set_checked_mode(True)

    @pytest.mark.parametrize("mode", [None, "FAST_COMPILE"])
    def test_a_nan_is_named_inside_a_fused_op_too(self, finished, mode):
        x = pt.vector()
        shifted = x - 1
        logs = pt.log(shifted)
        with np.errstate(all="ignore"):
            pytensor.function([x], pt.cumsum(logs * x + 3), mode=mode)(X)
        run = finished()
        alarm = only_alarm(run)
        assert (alarm.kind, alarm.phase, alarm.op, alarm.code) == ("nan", "forward", "log", "logs = pt.log(shifted)")
        np.testing.assert_equal(run.evidence(0)["batch 0"], X)

    def test_a_gradient_is_blamed_on_its_forward_line(self, finished):
        w = pytensor.shared(np.array([0.0, 4.0]), "w")
        roots = pt.sqrt(w)
        pytensor.function([], roots.sum(), updates={w: w - pt.grad(roots.sum(), w)})()
        alarm = only_alarm(finished())
        assert (alarm.kind, alarm.phase, alarm.reached) == ("inf", "backward", "the update of w")
        assert alarm.code == "roots = pt.sqrt(w)"

    def test_inside_a_scan(self, finished):
        x = pt.vector()
        pytensor.function([x], scanned(lambda x, h: pt.sqrt(h - x), x, pt.ones(()))[-1], name="f")(X)
        assert only_alarm(finished()).node.startswith("f/scan/iteration#5/")

    def test_a_log_probability_may_be_minus_inf_and_a_nan_may_be_discarded(self, finished):
        x = pt.vector()
        logp = pt.switch(x > 0, pt.log(x), -np.inf).sum()
        function = pytensor.function([x], [logp, pt.grad(logp, x) * pt.sqrt(x)], mode="FAST_COMPILE")
        with np.errstate(all="ignore"):
            assert function(X)[0] == -np.inf
            pytensor.function([x], pt.switch(x > 0, pt.log(x), 0), mode="FAST_COMPILE")(X)
        assert_quiet(finished())

    def test_raise_comes_before_the_update(self):
        tracer.set_checked_mode(True, on_alarm="raise")
        w = pytensor.shared(np.array([-1.0]), "w")
        for update in (pt.sqrt(w), w - 1 / (w + 1)):
            with pytest.raises(tracer.AlarmError):
                pytensor.function([], [], updates={w: update})()
        assert w.get_value() == -1


def test_steps_that_a_budget_passes_over_still_count_as_training(finished):
    tracer.configure(budget=1e-12)
    tracer.set_trace_level(1000)
    function = regression()
    for _ in range(20):
        function(X)
    steps = finished().steps()
    assert list(steps.train_step) == list(range(20)) and list(steps.query("level > 0").step) == [0, 1, 2]
