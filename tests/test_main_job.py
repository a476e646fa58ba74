"""Trace, collect, read and each command, with no framework. `./dev test-lowest` runs it on the oldest dependencies."""

import json
import time

import matplotlib.pyplot as plt
import numpy as np
import pytest
from support import collector, plain
from typer.testing import CliRunner

import analysis
import tracer
from collector.commands import app

STEPS = 30


@tracer.node
def hidden(x):
    time.sleep(0.001)
    return np.tanh(x)


@tracer.node
def net(x, scale):
    return hidden(x) * scale


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The runs `good` and `bad`, by way of a private collector. They part in step 20, where `bad` makes a NaN."""
    store = tmp_path_factory.mktemp("store")
    tracer.set_trace_level(1_000_000)
    tracer.set_node_timing(True)
    tracer.set_checked_mode(True)
    for name, late_scale in dict(good=1.0, bad=np.nan).items():
        tracer.configure(dir=store, run=name)
        for step in range(STEPS):
            net(np.full((4, 4), step / STEPS), late_scale if step >= 20 else 1.0)
    assert tracer.finish()
    return store


def command(*arguments, status=0):
    """In this process, since each new one would import pandas again."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def test_the_rows_are_read(store):
    run = analysis.open_run(store, "good")
    assert run.info.state == "finished" and len(plain("values", store)) == 4 * STEPS
    np.testing.assert_array_equal(run.tensor("hidden", 3), np.tanh(np.full((4, 4), 3 / STEPS)))
    assert list(run.values(nodes="net", steps=[0, 15])["max"]) == [0, pytest.approx(np.tanh(0.5))]
    assert run.timing_summary().node[0] == "hidden"
    assert "hidden" in str(run.graph()) and run.id in run._repr_html_()
    assert analysis.diff(run, analysis.open_run(store, "bad")).first.step == 20


@pytest.mark.parametrize(
    "plot",
    [
        *(lambda run: run.plot_timing(), lambda run: run.plot_values(), lambda run: run.plot_flame()),
        *(lambda run: run.plot_heatmap(), lambda run: run.plot_system(), lambda run: run.plot_image("hidden", 1)),
        lambda run: run.plot_histogram("hidden", 1),
    ],
)
def test_plots_are_drawn(store, plot):
    ax = plot(analysis.open_run(store, "bad"))
    ax.figure.savefig("plot.png", dpi=30)
    assert ax.has_data()
    plt.close("all")


def test_the_commands_that_read(store, tmp_path):
    assert [row["steps"] for row in json.loads(command("runs", "--dir", store, "--json"))] == [STEPS, STEPS]
    assert command("runs", "--dir", store).count("finished") == 2
    assert "NaN born in the forward pass of net, step 20" in command("show", "--dir", store)
    assert json.loads(command("show", "--dir", store, "--json"))["steps"]["count"] == STEPS
    assert "step 20" in command("diff", "good", "bad", "--dir", store, status=1)
    assert "hidden" in command("graph", "--dir", store)
    assert "NaN born" in command("replay", "--dir", store)
    assert "2 unknown" in command("audit", store)
    assert "would delete the tensors" in command("prune", "--tensors", "--dry-run", "--dir", store)
    command("export", "--dir", store, "-o", "trace.json")
    assert "hidden" in (tmp_path / "trace.json").read_text()
    command("report", "--dir", store, "-o", "report.html")
    assert "NaN born" in (tmp_path / "report.html").read_text()


def test_each_command_has_help():
    for name in (entry.callback.__name__ for entry in app.registered_commands):
        assert f"{name} [OPTIONS]" in command(name, "--help")
    assert "No such command" in collector("nothing", status=2).stderr


def test_a_daemon_on_tcp_takes_rows_and_orders(start_daemon):
    daemon = start_daemon("tcp://127.0.0.1:0")
    tracer.configure(collector=daemon.endpoint)
    tracer.set_trace_level(1000)
    net(np.ones(2), 1.0)
    assert tracer.flush()
    assert "senders: 1" in command("status", "--collector", daemon.endpoint)
    command("set", "--collector", daemon.endpoint, "--timing", "--timeout", 0)
    give_up_at = time.monotonic() + 30
    while not (daemon.store / "timings").exists():
        assert time.monotonic() < give_up_at
        net(np.ones(2), 1.0)
        assert tracer.flush()
    assert set(plain("timings", daemon.store).node) == {"net", "hidden"}
