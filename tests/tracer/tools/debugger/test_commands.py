"""Scripted sessions of the debugger."""

import copy
import gc
import io
import pickle
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import Apply, Net, batch, train

import tracer


class Script:
    """Both streams, with no more than the debugger may ask of them."""

    def __init__(self, *commands):
        self.commands, self.text = list(commands), ""

    def readline(self):
        line = self.commands.pop(0) + "\n" if self.commands else ""
        self.text += line or "\n"
        return line

    def write(self, text):
        self.text += text

    def flush(self):
        pass

    @property
    def stops(self):
        """Each as (step, phase, node)."""
        found = re.findall(r"^=+ (\w+), step (\d+) =+$|^\w+  (\S+)  ", self.text, re.MULTILINE)
        stops, where = [], ()
        for phase, step, node in found:
            where = (int(step), phase) if phase else where
            stops += [(*where, node)] * bool(node)
        return stops

    @property
    def nodes(self):
        return [node for _, _, node in self.stops]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.lstm, self.head = nn.Linear(4, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(self.fc(x)[:, None].repeat(1, 3, 1))[0][:, -1])


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.act = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True)
        self.drop, self.head = nn.Dropout(), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.drop(self.act(self.norm(self.fc(x)))))


def debug(model, *commands, steps=2, **options):
    script = Script(*commands)
    train(tracer.debug_model(model, script, script, **options), steps)
    return script


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("nodes", ["module", "op"])
@pytest.mark.parametrize("build", [Net, Tagger, Normed])
class TestEachModel:
    @pytest.fixture(autouse=True)
    def configured(self, nodes):
        tracer.configure(nodes=nodes)

    def test_n_visits_what_a_run_records(self, build, finished):
        tracer.set_trace_level(1000)
        script = debug(build(), *["n"] * 500)
        run = finished()
        rows = run.values().merge(run.nodes()[["node", "kind"]])
        rows = rows[~rows.node.str.startswith("/") & ((rows.kind != "parameter") | (rows.phase == "backward"))]
        assert set(script.stops) == set(zip(rows.step, rows.phase, rows.node, strict=True))
        passes = re.findall(r"=+ (\w+), step (\d) =+", script.text)
        assert passes == [("forward", "0"), ("backward", "0"), ("forward", "1"), ("backward", "1")]

    def test_n_k_and_an_empty_line(self, build, nodes):
        singly = debug(build(), *["n"] * 500).nodes
        tracer.finish(), tracer.configure(nodes=nodes)
        count = len(singly) // 2
        jumps = debug(build(), "n 2", "", f"n {count - 5}", "n 3", "c").nodes
        assert jumps == [singly[at] for at in (0, 2, 3, count - 2, count + 1)]

    def test_until_a_pass(self, build):
        stops = debug(build(), "u f", "u b", "u b", "u f", "c").stops
        passes = [(0, "forward"), (0, "forward"), (0, "backward"), (0, "backward"), (1, "forward")]
        assert [stop[:2] for stop in stops] == passes and stops[4][2] == stops[0][2] != stops[1][2]

    def test_until_a_name(self, build):
        root = build.__name__
        stops = debug(build(), "u head", f"u {root}.fc", "u fc.weight", "u head", "c").stops[1:]
        assert stops == [
            (0, "forward", f"{root}.head"),
            (0, "backward", f"{root}.fc"),
            (0, "backward", f"{root}.fc.weight"),
            (1, "forward", f"{root}.head"),
        ]

    def test_until_a_lambda(self, build):
        model = build()
        model.head.weight.data.fill_(1e-3), model.head.bias.data.copy_(torch.tensor([-30.0, 30.0]))
        on_head = "u lambda arg, node: node.op_name == 'Linear' and node.shape == (5, 2) and node.uid == node.name"
        script = debug(model, "u lambda arg, node: np.var(arg) > 1 and node.shape == (5, 2)", "u b", on_head, "c")
        assert script.stops[1][:2] == (0, "forward") and ".head" in script.nodes[1]
        assert script.stops[3] == (0, "backward", f"{build.__name__}.head")

    def test_print_and_pdb_in_both_passes(self, build):
        model, x = build(), batch()
        script = Script("u head", "p", "d", "p node.name, value.shape, len(inputs)", "c", "u head", "p", "d")
        script.commands += ["p value.sum().item(), node.phase", "q", "help", "c"]
        output = tracer.debug_model(model, script, script)(x)
        output.sum().backward()
        for expected in (
            "input 0: float32[5, 8]",
            "weight: float32[2, 8]",
            np.array2string(output.detach().numpy(), precision=4, prefix="  "),
            f"('{build.__name__}.head', torch.Size([5, 2]), 3)\n(Pdb) c\n[tracer forward] >>> u head",
            "gradient: float32[5, 2], all 1\n",
            "(10.0, 'backward')\n(Pdb) q\n[tracer backward] >>> help\nn, n K",
        ):
            assert expected in script.text

    @pytest.mark.parametrize("before", ["n", "u b"])
    def test_quit(self, build, before):
        with pytest.raises(SystemExit) as caught:
            debug(build(), before, "q")
        assert caught.value.code == 0
        statuses = []
        assert len(debug(build(), before, "q", "n", exit_func=statuses.append).stops) == 2 and statuses == [0]

    @pytest.mark.parametrize("last", [["c", "n"], []], ids=["c", "the end of input"])
    @pytest.mark.parametrize("before", ["n", "u b"])
    def test_running_on_removes_every_hook(self, build, before, last, tmp_path):
        engine = torch.autograd._engine_run_backward
        assert len(debug(build(), before, *last, steps=3).stops) == 2
        assert not nn.modules.module._global_forward_hooks and not torch._C._len_torch_dispatch_stack()
        assert torch.autograd._engine_run_backward is engine and not list(tmp_path.iterdir())

    def test_training_is_the_same(self, build):
        def fit(wrap):
            torch.manual_seed(1)
            model = build()
            train(wrap(model), 3)
            return model.state_dict()

        script = Script(*["p", "n"] * 500)
        plain, debugged = fit(lambda model: model), fit(lambda model: tracer.debug_model(model, script, script))
        assert script.stops[-1][:2] == (2, "backward")
        assert all(torch.equal(plain[name], debugged[name]) for name in plain)


def test_a_stop_shows_op_name_shape_and_line():
    line = Net.forward.__code__.co_firstlineno + 1
    assert debug(Net(), "c").text.split("\n")[:4] == [
        f"{'=' * 27} forward, step 0 {'=' * 28}",
        "Linear  Net.fc  float32[*5, 8]",
        f"  torch_support.py:{line}  return self.head(self.act(self.fc(x)))",
        "[tracer forward] >>> c",
    ]


def test_the_lambda_of_the_manual_as_typed():
    model = Net()
    model.head.bias.data.copy_(torch.tensor([-3.0, 3.0]))
    assert debug(model, "u lambda arg, node: np.var(arg) > 1", "c").nodes == ["Net.fc", "Net.head"]


def test_an_axis_that_changes_is_free():
    script = Script(*["n"] * 9)
    model = tracer.debug_model(nn.GRU(4, 3), script, script)
    for size in (2, 7):
        model(torch.randn(5, size, 4))[0].sum().backward()
    assert "float32[*5, 2, 3], float32[1, 2, 3]" in script.text
    assert "float32[*5, *7, 3], float32[1, *7, 3]" in script.text


@pytest.mark.parametrize("nodes", ["module", "op"])
def test_an_in_place_node_shows_its_input_from_before(nodes):
    tracer.configure(nodes=nodes)
    script = Script("p")
    tracer.debug_model(nn.ReLU(inplace=True), script, script)(torch.tensor([-1.0, 2.0]))
    assert "input 0: float32[2], -1 to 2" in script.text and "value: float32[2], 0 to 2" in script.text


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("x", "'x' is not a command"),
        ("n 0", "n takes a number of nodes"),
        ("n two", "not 'two'"),
        ("n ²", "n takes a number"),
        ("u", "u needs a goal"),
        ("p value", "p takes no argument"),
        ("u haed", "there is no node 'haed'. Did you mean head"),
        ("u head/linear", 'only after tracer.configure(nodes="op")'),
        ("u lambda arg, node:", "SyntaxError"),
        ("u lambda arg: True", "TypeError: too many positional arguments. Write, say:"),
        ("\x1b[2J", "'\\x1b[2J' is not a command"),
    ],
)
def test_a_mistake_is_explained_and_costs_no_step(command, words):
    script = debug(Net(), command, "n", "c")
    assert words in script.text and script.nodes == ["Net.fc", "Net.act"]


def test_a_lambda_that_fails_stops_there():
    script = debug(Net(), "u lambda arg, node: arg > 0", "n", "c")
    assert "the lambda failed at Net.act: ValueError: The truth value" in script.text
    assert script.nodes == ["Net.fc", "Net.act", "Net.head"]


def test_a_lambda_cannot_change_the_training_and_gets_float32_for_bfloat16():
    script = Script("u lambda arg, node: arg.fill(0) or arg.dtype != np.float32")
    output = tracer.debug_model(Net().bfloat16(), script, script)(batch().bfloat16())
    assert output.all() and script.nodes == ["Net.fc"]


def test_a_name_that_never_runs():
    script = debug(Net(), "u act#2", "u act#2", steps=6)
    assert script.stops[1:] == [(2, "forward", "Net.fc")] and "act#2 did not run in a whole step" in script.text


def test_the_original_is_untouched_and_shares_everything():
    model, script = Normed(), Script(*["n"] * 100)
    before = dict(vars(model))
    debugged = tracer.debug_model(model, script, script)
    train(model)
    assert not script.text and vars(model) == before and type(model) is Normed
    assert isinstance(debugged, Normed) and debugged.fc.weight is model.fc.weight
    assert list(debugged.state_dict()) == list(model.state_dict())
    assert debugged.eval().to("cpu") is debugged and not model.training
    debugged(batch())
    stops = script.stops
    train(model.train(), 2)
    assert stops and script.stops == stops
    assert type(copy.deepcopy(debugged)) is type(pickle.loads(pickle.dumps(debugged))) is Normed


def test_a_part_of_a_model_keeps_its_names():
    model, script = nn.Sequential(nn.Linear(4, 4), Net(), nn.Tanh()), Script(*["n"] * 4)
    model[1] = tracer.debug_model(model[1], script, script)
    train(model)
    assert script.nodes == [f"Sequential.1{path}" for path in (".fc", ".act", ".head", "", "")]


def test_a_method_that_calls_the_parts():
    class Lit(Net):
        def training_step(self, x):
            return self.fc(x).sum()

    script = Script("n")
    tracer.debug_model(Lit(), script, script).training_step(batch()).backward()
    assert script.stops == [(0, "forward", "Lit.fc"), (0, "backward", "Lit.fc")]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint(reentrant):
    net = Net()
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: checkpoint(net, x, use_reentrant=reentrant)))
    stops = debug(model, *["n"] * 100, steps=1).stops
    assert stops.count((0, "forward", "Net.act")) == stops.count((0, "backward", "Net.act")) == 1


def test_a_compiled_model_runs_eagerly():
    assert debug(torch.compile(Net(), backend="eager"), "n", "c").nodes == ["Net.fc", "Net.act"]


def test_a_debugged_model_that_is_dropped_lets_go():
    model = Net()
    debug(model, *["n"] * 100)
    train(model), gc.collect(), train(model, 3)
    assert not nn.modules.module._global_forward_hooks


def test_a_function_with_no_nodes_says_so():
    script = Script()
    assert tracer.debug_model(np.abs, script, script)(-1) == 1 and "@tracer.node" in script.text


def test_waiting_at_the_prompt_is_no_node_s_time(finished, monkeypatch):
    from tracer.adapters.torch.hooks import module_calls
    from tracer.core import recorder, threads

    class Slow(Script):
        waited_ns = 0

        def readline(self):
            self.waited_ns += 10**12
            return super().readline()

    script, clock = Slow(*["n"] * 4), threads.perf_counter_ns
    for module in (module_calls, recorder, threads):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: clock() + script.waited_ns)
    tracer.set_node_timing(True)
    tracer.debug_model(Net(), script, script)(batch())
    assert script.waited_ns and finished().timings().total_ns.max() < 10**12


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([Net], "takes a model"), ([Net(), "n"], "in_stream needs readline"), ([Net(), None, None, 0], "exit_func must")],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(TypeError, match=words):
        tracer.debug_model(*arguments)


class TestAtAnAlarm:
    @pytest.fixture(autouse=True)
    def checked(self, finished):
        tracer.set_checked_mode(True, on_alarm="debug")

    def test_it_opens_at_the_guilty_op_once_and_steps_on(self, monkeypatch, capsys):
        monkeypatch.setattr("sys.stdin", io.StringIO("p\nd\np np.isnan(value).sum() > 0\nc\nn\nc\nn\n"))
        train(nn.Sequential(nn.Linear(4, 3), Apply(lambda x: (x - 9).log())))
        shown = capsys.readouterr().out
        assert "log  Sequential.1/log  float32[*5, 3]" in shown and shown.count("stopped by the alarm (nan)") == 1
        assert "value: float32[5, 3], 15 NaN" in shown and "input 0: float32[5, 3], -" in shown
        assert "batch 0: float32[5, 4]" in shown and "np.True_" in shown
        assert "Sequential  Sequential  float32[*5, 3]" in shown and shown.endswith("[tracer backward] >>> ")

    def test_quitting_comes_before_the_update(self, monkeypatch, capsys):
        monkeypatch.setattr("sys.stdin", io.StringIO("q\n"))
        model = nn.Sequential(nn.Linear(4, 3), Apply(lambda x: (x * 0).sqrt()))
        with pytest.raises(SystemExit):
            train(model, loss=torch.sum)
        assert "backward, step 0" in capsys.readouterr().out and model[0].weight.isfinite().all()

    def test_with_no_input_the_training_goes_on(self, finished):
        train(nn.Sequential(nn.Linear(4, 3), Apply(lambda x: (x - 9).log())), 3)
        assert len(finished().steps()) == 3

    def test_an_error_goes_on_afterwards(self, monkeypatch, capsys):
        monkeypatch.setattr("sys.stdin", io.StringIO("p\nc\n"))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            Net()(torch.ones(2, 3))
        assert "Net.fc/linear" in capsys.readouterr().out


def test_the_end_of_a_name_will_do():
    assert debug(nn.Sequential(nn.Linear(4, 4), nn.Sequential(Net())), "u 0.head").nodes[1] == "Sequential.1.0.head"


def test_up_in_pdb_is_the_user_s_frame():
    assert "(Pdb) p type(self).__name__\n'Net'" in debug(Net(), "d", "up", "p type(self).__name__").text
