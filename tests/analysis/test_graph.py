"""`collector graph`, `run.graph()` and saved graphs."""

import json
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import collector, python
from torch import nn
from torch_support import Apply, Net, batch, train

import analysis
import tracer
from collector.commands import main

TREE = """\
7  Net                    Net        float32[5, 2]
4  ├─ Net.fc              Linear     float32[5, 8]
0  │  ├─ Net.fc.weight    parameter  float32[8, 4]
1  │  └─ Net.fc.bias      parameter  float32[8]
5  ├─ Net.act             Tanh       float32[5, 8]
6  └─ Net.head            Linear     float32[5, 2]
2     ├─ Net.head.weight  parameter  float32[2, 8]
3     └─ Net.head.bias    parameter  float32[2]
"""


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.scales = nn.Linear(4, 4), nn.ParameterList([torch.ones(4)])

    def forward(self, x):
        for _ in range(10):
            x = self.cell(x)
        return x * self.scales[0]


@pytest.fixture
def graph(capsys, monkeypatch):
    """The command, in this process. It returns what was printed, or the complaint."""

    def run(*args, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["collector", "graph", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed.err if status else printed.out

    return run


@pytest.fixture
def traced(finished):
    """Runs a program, and returns the arguments that name its run."""

    def trace(program, level=1, **options):
        tracer.configure(**options)
        tracer.set_trace_level(level)
        program()
        run = finished()
        return run.id, "--dir", run.dir

    return trace


def saved(model=None, *inputs, path="net.graph", **keywords):
    tracer.save_graph(Net() if model is None else model, path, *(inputs or [batch()]), **keywords)
    return path


def names(tree):
    return re.findall(r"^[\d │├└─]*(\S+)", tree, re.MULTILINE)


def test_a_run_as_a_tree(traced):
    run = traced(lambda: train(Net(), 2))
    assert collector("graph", *run).stdout == TREE
    assert f"{analysis.open_run(run[2], run[0]).graph()}\n" == TREE


def test_an_axis_that_varies(traced, graph):
    sizes = iter([5, 3])
    assert "float32[?, 8]" in graph(*traced(lambda: train(Net(), 2, inputs=lambda: batch(next(sizes)))))


def test_depth_and_globs(graph):
    file = saved()
    assert graph(file, "--depth", 0) == "7  Net  Net  float32[5, 2]  (+7 nodes)\n"
    assert names(graph(file, "--depth", 1)) == ["Net", "Net.fc", "Net.act", "Net.head"]
    assert names(graph(file, "*.bias")) == ["Net", "Net.fc", "Net.fc.bias", "Net.head", "Net.head.bias"]
    assert names(graph(file, "--include", "Net.act")) == ["Net", "Net.act"]
    assert names(graph(file, "--exclude", "Net.fc", "--exclude", "*.bias")) == [
        *("Net", "Net.act", "Net.head", "Net.head.weight")
    ]


def test_the_name_of_a_module_list_stands_for_what_it_holds(graph):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.last = nn.ModuleList([nn.Tanh(), nn.Tanh()]), nn.ReLU()

        def forward(self, x):
            return self.last(self.blocks[1](self.blocks[0](x)))

    file = saved(Stack())
    assert names(graph(file, "Stack.blocks")) == ["Stack", "Stack.blocks.0", "Stack.blocks.1"]
    assert names(graph(file, "--exclude", "Stack.blocks")) == ["Stack", "Stack.last"]


def test_a_glob_alone_takes_the_latest_run(traced, graph):
    _, *store = traced(lambda: train(Net()))
    assert names(graph("*.act", *store)) == ["Net", "Net.act"]


def test_repeated_calls_fold(graph):
    file = saved(Looped())
    assert re.search(r"Looped.cell#3 .*\(\+7 later calls\)", graph(file)) and "cell#4" not in graph(file)
    assert "Looped.cell#10" in graph(file, "--all") and "Looped.scales.0" in graph(file)


def test_one_node_by_name_or_position(traced, graph):
    run = traced(lambda: train(Net()))
    text = graph(*run, "--node", "Net.act")
    assert text == graph(*run, "--node", 5)
    assert "input     Net.fc  Linear  float32[5, 8]" in text and "client    Net.head  Linear  float32[5, 2]" in text
    assert re.search(r"torch_support.py:\d+\n +return self.head\(self.act\(self.fc\(x\)\)\)", text)
    record = json.loads(graph(*run, "--node", 5, "--json"))
    assert (record["node"], record["inputs"], record["clients"]) == ("Net.act", ["Net.fc"], ["Net.head"])


@pytest.mark.parametrize(
    ("is_checked", "nodes", "node"),
    [(False, "module", "Sequential.1"), (True, "module", "Sequential.1/matmul"), (True, "op", "Sequential.1/matmul")],
)
@pytest.mark.parametrize("healthy_steps", [0, 2])
def test_the_position_in_an_error_s_note(traced, graph, is_checked, nodes, node, healthy_steps):
    notes = []

    def program():
        tracer.set_checked_mode(is_checked)
        model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: torch.ones(2, 5) @ x))
        train(model, healthy_steps)
        with pytest.raises(RuntimeError) as raised:
            model(batch(3))
        notes.extend(raised.value.__notes__)

    run = traced(program, nodes=nodes)
    position = re.search(r"position +(\d+)", notes[0])[1]
    text = graph(*run, "--node", position)
    assert text.startswith(f"{node}\n") and "cannot be multiplied" in text, text
    assert json.loads(graph(*run, "--node", position, "--json"))["node"] == node


def dot_edges(text):
    labels = dict(re.findall(r'(n\d+) \[label="([^\\"]*)', text))
    assert text.startswith("digraph {") and text.count("{") == text.count("}")
    return {(labels[source], labels[client]) for source, client in re.findall(r"(n\d+) -> (n\d+)", text)}


def test_dot(graph):
    assert {("Net.fc.weight", "Net.fc"), ("Net.fc", "Net.act"), ("Net.act", "Net.head")} <= dot_edges(
        graph(saved(), "--dot")
    )
    file = saved(nn.Sequential(Net(), nn.Sequential(nn.Tanh(), nn.Linear(2, 2))))
    assert ("Sequential.0", "Sequential.1") in dot_edges(graph(file, "--dot", "--depth", 1))


def test_json(graph):
    nodes = json.loads(graph(saved(), "--json"))["nodes"]
    assert [node["node"] for node in nodes] == names(TREE)
    assert nodes[0]["outputs"] == [dict(dtype="float32", shape=[5, 2])]


def test_names_stay_text(graph):
    model = nn.Sequential()
    model.add_module('a"\x1b[31m\n\\&lt;', nn.Linear(4, 4))
    file = saved(model)
    for text in (graph(file), graph(file, "--dot"), graph(file, "--node", 2), graph(file, "--node", "a", status=2)):
        assert "\x1b" not in text
    assert len(graph(file).splitlines()) == 4
    labelled = [line for line in graph(file, "--dot").splitlines() if "label" in line]
    assert len(labelled) == 4
    assert all(re.fullmatch(r' *n\d \[label="([^"\\]|\\.)*"(, \w+=\w+)*\];', line) for line in labelled)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["net.graph", "--node", "Net.akt"], "has no node 'Net.akt'.*Net.act"),
        (["net.graph", "--node", 492], "no node at position 492. Its last is at 7"),
        (["net.graph", "Net.encoder.*"], "has no node 'Net.encoder"),
        (["net.graph", "--exclude", "fc"], "has no node 'fc'.*Net.fc"),
        (["net.graph", "--dot", "--json"], "cannot go together"),
        (["net.graph", "--depth", -1], "--depth"),
        (["net.graph", "--rank", 1], "--rank, .* are for a run"),
        (["nowhere/net.graph"], "no file 'nowhere/net.graph', and there is no run"),
        (["other.graph"], "no file 'other.graph'"),
        ([__file__], "is not a file of tracer.save_graph"),
    ],
)
def test_bad_arguments(graph, args, message):
    saved()
    assert re.search(message, graph(*args, status=2))


def test_a_run_without_that_rank_or_without_a_graph(traced, graph):
    assert "has no rank 3: it has 0" in graph(*traced(lambda: train(Net())), "--rank", 3, status=2)
    assert "set_trace_level(1)" in graph(*traced(lambda: train(Net()), level=0), status=2)


def test_a_file_opens_without_torch_or_pickle():
    model = Net()
    program = """if True:
        import pickle, sys
        sys.modules["torch"] = None
        import analysis
        from collector.commands import main
        pickle.load = pickle.loads = pickle.Unpickler = None
        print(analysis.load_graph(sys.argv[2]).parameters["Net.fc.bias"].tolist())
        main()
    """
    assert python("-c", program, "graph", saved(model)).stdout == f"{model.fc.bias.tolist()}\n{TREE}"
    assert tracer.current_run() is None and [path.name for path in Path().iterdir()] == ["net.graph"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_saves_tensors_bit_for_bit_and_leaves_the_model_alone(dtype):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout()).to(dtype)
    model.to(memory_format=torch.channels_last).register_buffer("empty", torch.ones(0, 2))
    x = torch.randn(4, 2, 3, 3, dtype=dtype)
    before = {f"Sequential.{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()
    found = analysis.load_graph(saved(model, x))
    assert set(found.parameters) == {f"Sequential.{name}" for name, _ in model.named_parameters()}
    arrays = found.parameters | found.buffers
    assert set(arrays) == set(before) and torch.equal(torch.get_rng_state(), random_state)
    for name, tensor in zip(before, model.state_dict().values(), strict=True):
        assert torch.equal(tensor, before[name]) and f"torch.{arrays[name].dtype}" == str(tensor.dtype)
        assert np.array_equal(arrays[name].astype(np.float64), tensor.double().numpy())


def test_a_frozen_model_under_inference_mode_has_its_edges():
    model = Net().requires_grad_(False)
    with torch.inference_mode():
        found = analysis.load_graph(saved(model, batch()))
    assert found.node("Net.act").inputs == ["Net.fc"] and not model.fc.weight.requires_grad


def test_tied_weights_keywords_and_nested_outputs():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    tied = analysis.load_graph(saved(model))
    assert len(tied.parameters) == 3
    assert tied.node("Sequential.0.weight").clients == ["Sequential.0", "Sequential.1"]
    state = torch.zeros(1, 3), torch.zeros(1, 3)
    found = analysis.load_graph(saved(nn.LSTM(4, 3), batch(), hx=state))
    assert [output.shape for output in found.node("LSTM").outputs] == [(5, 3), (1, 3), (1, 3)]


def test_a_part_of_a_model_and_a_compiled_one():
    whole = nn.Sequential(Net())
    assert f"{analysis.load_graph(saved(whole[0]))}\n" == TREE
    assert f"{analysis.load_graph(saved(torch.compile(Net(), backend='eager')))}\n" == TREE


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_torchscript_model_keeps_its_parameters():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this release of torch has no TorchScript")
    model = Net()
    found = analysis.load_graph(saved(torch.jit.trace(model, batch()))).parameters
    assert {name.partition(".")[2]: array.tolist() for name, array in found.items()} == {
        name: tensor.tolist() for name, tensor in model.named_parameters()
    }


def test_a_path_in_the_home_directory(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert f"{analysis.load_graph(saved(path='~/net.graph'))}\n" == TREE


def test_ops_are_saved_if_they_are_nodes():
    tracer.configure(nodes="op")
    found = analysis.load_graph(saved())
    assert found.node("Net.act/tanh").inputs == ["Net.fc/linear"]


def test_a_failed_save_keeps_the_earlier_file():
    before = Path(saved()).read_bytes()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        saved(Net(), torch.ones(1, 7))
    assert Path("net.graph").read_bytes() == before
    assert not torch.nn.modules.module._global_forward_hooks


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: saved(torch.sin), TypeError, "takes a model"),
        (lambda: saved(Net), TypeError, "takes a model"),
        (lambda: saved(path="nowhere/net.graph"), ValueError, "a directory that exists"),
        (lambda: tracer.save_graph(Net(), batch(), "net.graph"), TypeError, "path before the inputs"),
        (lambda: saved(path="."), ValueError, "the path of a file"),
        (lambda: saved(nn.LazyLinear(2)), ValueError, "call the model once first"),
    ],
)
def test_bad_input_to_save_graph(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.update(version=2), "has format version 2, and this nodetrace reads 1"),
        (lambda document: document.update(format="other"), "is not a file of"),
        (lambda document: document.pop("shapes"), "'shapes' is missing"),
        (lambda document: document["nodes"][0].update(inputs=[1]), r"\[1\] as its inputs"),
        (lambda document: document["nodes"][-1].update(parent="Net.fc"), "lies within itself"),
        (lambda document: document["tensors"][0].update(dtype="object"), "not a numeric dtype"),
        (lambda document: document["tensors"][0].update(shape=[10**12]), "do not fit its shape"),
    ],
)
def test_a_file_with_wrong_contents(change, message):
    with zipfile.ZipFile(saved()) as old, zipfile.ZipFile("changed.graph", "w") as new:
        document = json.loads(old.read("graph.json"))
        change(document)
        for name in old.namelist():
            new.writestr(name, json.dumps(document) if name == "graph.json" else old.read(name))
    with pytest.raises(ValueError, match=message):
        analysis.load_graph("changed.graph")


def test_a_file_that_is_cut_short_or_has_a_flipped_bit():
    model = Net()
    path = Path(saved(model))
    whole = path.read_bytes()
    at = whole.index(model.fc.weight.detach().numpy().tobytes())
    for data in (whole[: len(whole) // 2], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"net\.graph is damaged"):
            analysis.load_graph(path)
