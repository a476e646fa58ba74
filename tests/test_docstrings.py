"""Runs the example in each public docstring, so that `help()` shows code that works.

An example is what follows the line `Example:`. It may use the names that its test gives it, such as `model` and `run`.
"""

import contextlib
import inspect
import io
import re
import textwrap
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas
import pytest
import torch
from stages import Net
from torch import nn

import analysis
import tracer
from analysis.comparison.result import Diff
from analysis.graph import Graph
from tracer.tools.op_hook import OpHook


def methods(cls):
    found = inspect.getmembers(cls, inspect.isfunction)
    return {f"{cls.__name__}.{name}": method for name, method in found if not name.startswith("_")}


def exports(package):
    return {package.__name__: package} | {
        f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__
    }


RECORDS = exports(tracer) | {"OpHook.remove": OpHook.remove}
READS = exports(analysis) | methods(analysis.Run) | methods(Diff) | methods(Graph) | {"Run.info": analysis.Run.info}
PUBLIC = RECORDS | READS
USE_INDUCTOR = ("tracer.set_graph_recording", "tracer.bisect_rewrites")
"""Importing it takes seconds, so their examples run with the slow tests."""


def example_of(name):
    description, _, example = (inspect.getdoc(PUBLIC[name]) or "").partition("\n\nExample:\n\n")
    assert description and example, f"{name} needs a docstring that ends with `Example:`, an empty line and code"
    return compile(textwrap.dedent(example), f"<the example of {name}>", "exec")


def train(model, steps=2, lr=0.01, spike_at=None):
    optimizer, x, y = torch.optim.SGD(model.parameters(), lr), torch.randn(6, 4), torch.zeros(6, dtype=torch.long)
    for step in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), 1 - y if step == spike_at else y).backward()
        optimizer.step()


@contextlib.contextmanager
def recording(name, daemon, level):
    tracer.configure(run=name, collector=daemon.endpoint)
    tracer.set_trace_level(level)
    torch.manual_seed(0)
    yield Net()
    assert tracer.finish()


@pytest.fixture(scope="module")
def stored(shared_daemon, tmp_path_factory):
    """A directory with net.graph, the run "baseline" that has a bit of everything, and two tiny runs to compare."""
    directory = tmp_path_factory.mktemp("examples")
    (directory / "traces").symlink_to(shared_daemon.store)
    tracer.save_graph(Net(), directory / "net.graph", torch.randn(6, 4))
    for name, factor in dict(reference=1, port=2).items():
        with recording(name, shared_daemon, 1000) as model:
            model.head.weight.data *= factor
            train(model, 1)
    with recording("baseline", shared_daemon, 1000000) as model:
        tracer.configure(nodes="op", histograms=1)
        tracer.set_node_timing(True)
        tracer.set_node_costs(True)
        tracer.set_checked_mode(True)
        model.head.bias.data[0] += 3  # so that wrong labels make a spike
        train(model, 13, spike_at=12)
        model.head.forward = torch.log  # for an alarm
        model(torch.randn(6, 4)).sum().backward()
    return directory


@pytest.fixture(scope="module")
def opened(stored):
    run, a, b = (analysis.open_run(stored / "traces", name) for name in ("baseline", "reference", "port"))
    return dict(analysis=analysis, run=run, a=a, b=b, reference=a, port=b, graph=run.graph())


def test_each_public_name_has_an_example():
    assert all(example_of(name) for name in PUBLIC)


@pytest.mark.parametrize("name", READS)
def test_an_example_that_reads_a_run(name, stored, opened, monkeypatch):
    monkeypatch.chdir(stored)
    exec(example_of(name), dict(opened))
    plt.close("all")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in USE_INDUCTOR)) for name in RECORDS]
)
def test_an_example_that_records(name, shared_daemon, monkeypatch):
    monkeypatch.setenv("TRACER_COLLECTOR", shared_daemon.endpoint)
    monkeypatch.setattr("sys.stdin", io.StringIO("help\nc\n"))
    Path("traces").symlink_to(shared_daemon.store)
    model, x = Net(), torch.randn(6, 4)
    if name in USE_INDUCTOR:
        model = nn.Linear(4, 2)  # Inductor needs no C++ compiler for it
    names = dict(
        tracer=tracer, analysis=analysis, torch=torch, jax=jax, np=np, pandas=pandas, Net=Net, model=model, x=x
    )
    names |= dict(loader=[x, x], loss=x.sum(), train=lambda lr=0.01: train(model, lr=lr))
    exec(example_of(name), names)


def test_the_example_of_each_option():
    shown = dict(re.findall(r"(?m)^ {8}(\w+)=(\S+)  +\S", tracer.configure.__doc__))
    assert list(shown) == list(inspect.signature(tracer.configure).parameters)
    for option, value in shown.items():
        tracer.configure(**{option: eval(value)})
        tracer.configure(**{option: None})
