import json
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import collector, plain, wait_until

import analysis
import tracer
from tracer.protocol.tables import TABLES

ODD_NAMES = ["[bold]x", "$x$", "'; DROP TABLE timings; --", "_hidden", "\x1b[2Jclear"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Two runs, in a directory whose name has characters that SQL and globs know."""
    store = tmp_path_factory.mktemp("it's [a] *store*")
    slow = tracer.node(name="Net.slow")(lambda x: time.sleep(0.003) or x)
    fast = tracer.node(name="Net.fast")(lambda x: 2 * x)
    net = tracer.node(name="Net")(lambda x: fast(slow(x)))
    tracer.configure(dir=store, run="odd [red]")
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    for name in ODD_NAMES:
        tracer.node(name=name)(np.ones)(2)
    tracer.configure(run="baseline")
    for step in range(10):
        tracer.set_trace_level(1_000_000 if step == 4 else 1000)
        net(np.full(3, float(step)))
    assert tracer.finish()
    return store


@pytest.fixture
def run(store):
    yield analysis.open_run(store)
    plt.close("all")


def test_finding_runs(store, run):
    runs = analysis.list_runs(store)
    assert runs[["name", "state", "steps", "ranks"]].to_numpy().tolist() == [
        ["odd [red]", "finished", 1, 1],
        ["baseline", "finished", 10, 1],
    ]
    assert run.id == runs.id[1]
    assert analysis.open_run(store, run="odd [red]").id == analysis.open_run(str(store), runs.id[0]).id == runs.id[0]
    assert list(plain("values", store).run.cat.categories) == list(runs.id)


def test_filters(run):
    assert list(run.values(steps=range(3, 5), nodes="Net.*").node) == ["Net.slow", "Net.fast"] * 2
    assert list(run.values(steps=[7, 2], nodes=["Net"]).abs_sum) == [12, 42]
    assert list(run.timings(steps=slice(8, None), nodes="Net", phase="forward", rank=0).step) == [8, 9]
    assert list(run.steps(steps=range(0, 10, 4)).step) == [0, 4, 8]
    assert run.values(phase="backward").empty and run.values(rank=1).empty and run.values(steps=[]).empty
    assert list(run.steps(steps=range(8, 2**70)).step) == list(run.steps(steps=slice(8, 2**70)).step) == [8, 9]
    assert list(run.steps(steps=run.steps().step[run.steps().step > 7]).step) == [8, 9]
    assert run.timing_summary(steps=slice(8, None)).calls.max() == 2
    assert run.system().rss_bytes.min() > 1e6


def test_dask_gives_the_same_rows(run):
    lazy = run.values(nodes="Net.*", engine="dask")
    pd.testing.assert_series_equal(
        lazy.groupby("node").abs_sum.sum().compute().sort_index(),
        run.values(nodes="Net.*").groupby("node").abs_sum.sum(),
        check_index_type=False,
    )


@pytest.mark.parametrize("table", ["nodes", "shapes", "values", "tensors", "timings", "alarms", "steps", "notes"])
def test_dask_keeps_bytes_and_lists(run, table):
    def cells(frame):
        columns = {name: list(frame[name].dropna().astype(object)) for name in frame}
        return {name: sorted(c.tolist() if isinstance(c, np.ndarray) else c for c in columns[name]) for name in frame}

    lazy = getattr(run, table)(engine="dask")
    assert cells(lazy.compute()) == cells(lazy.persist().repartition(npartitions=1).compute())
    assert cells(lazy.compute()) == cells(getattr(run, table)())


def test_sql_names_the_tables(run):
    assert set(run.sql("show tables").name) == set(TABLES)
    assert set(run.sql("select table_name from information_schema.tables").table_name) == set(TABLES)
    with pytest.raises(analysis.NotFound, match=r"there is no table 'tables'\. A run has runs, nodes"):
        run.sql("select * from tables")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.values(nodes="Net.sloww"), "has no node 'Net.sloww'. Did you mean 'Net.slow'"),
        (lambda run: run.plot_timing(nodes="fast"), "Did you mean 'Net.fast'"),
        (lambda run: run.tensor("Net.fats", 4), "Did you mean 'Net.fast'"),
        (lambda run: run.tensor("Net", 3), "has no forward tensor 0 of Net in step 3, rank 0.*between steps 4 and 4"),
        (lambda run: run.tensor("Net", None), "step must be an integer, not None"),
        (lambda run: run.plot_image("Net", range(9)), "step must be an integer, not range"),
        (lambda run: run.tensor("Net", 4, output="0"), "output must be an integer, not '0'"),
        (lambda run: run.evidence("1"), "alarm_id must be an integer, not '1'"),
        (lambda run: run.graph("0"), "has no rank '0': it has 0"),
        (lambda run: run.values(phase="back"), "phase must be 'forward' or 'backward', not 'back'"),
        (lambda run: run.values(steps=-1), "cannot be negative"),
        (lambda run: run.values(steps=1.5), "steps must be an integer, a range or a list"),
        (lambda run: run.values(steps=run.steps().step > 4), "steps takes numbers, not True and False"),
        (lambda run: run.values(steps=np.arange(10) > 4), "steps takes numbers, not True and False"),
        (lambda run: run.plot_timing(steps=[np.True_]), "steps takes numbers, not True and False"),
        (lambda run: run.values(rank=False), "rank takes numbers, not True and False"),
        (lambda run: run.values(steps=slice(0.5, 3)), "steps must be an integer, a range or a list"),
        (lambda run: run.values(steps=2**70), "steps cannot be above 9223372036854775807"),
        (lambda run: run.timing_summary(steps=[1, 2**70]), "steps cannot be above"),
        (lambda run: run.plot_flame(step=2**70), "steps cannot be above"),
        (lambda run: run.values(rank=2**40), "rank cannot be above 2147483647"),
        (lambda run: run.values(steps=range(0, 2**70, 2)), "steps can list up to 10,000,000 numbers"),
        (lambda run: run.tensor("Net", 2**70), "step is too large"),
        (lambda run: run.tensor("Net", 4, output=2**70), "output is too large"),
        (lambda run: run.tensor("Net", True), "step must be an integer, not True"),
        (lambda run: run.evidence(2**70), "alarm_id is too large"),
        (lambda run: run.fusion_candidates(rank=2**200), "has no rank"),
        (lambda run: analysis.diff(run, run, ranks=(0, 2**70)), "has no rank"),
        (lambda run: analysis.open_run("s3://bucket/traces"), "is a URL"),
        (lambda run: run.values(step=1), "'step' is not a filter"),
        (lambda run: run.steps(nodes="Net"), "`steps` has no node"),
        (lambda run: run.plot_values(statistic="norm"), "statistic must be one of numel, abs_sum"),
        (lambda run: run.plot_timing(steps=99), "has no timings with steps=99"),
        (lambda run: analysis.open_run(run.dir, run="baselin"), "there is no run 'baselin'.*Did you mean 'baseline'"),
        (lambda run: analysis.open_run("nowhere"), "there is no directory .*nowhere"),
        (lambda run: analysis.open_run(), "there is no run in .*traces"),
    ],
)
def test_mistakes_are_named(run, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(run)


def test_timing_summary(run):
    summary = run.timing_summary(steps=range(2, 10)).set_index("node")
    means = run.timings(steps=range(2, 10)).groupby("node")[["total_ns", "self_ns"]].mean()
    assert summary.index[0] == "Net.slow" and set(summary.calls) == {8}
    assert dict(summary.forward_ns) == pytest.approx(dict(means.total_ns))
    assert dict(summary.share) == pytest.approx(dict(means.self_ns / means.self_ns.sum()))
    assert summary.backward_ns.isna().all()


def test_sql(run):
    query = """SELECT 'é', max(abs_sum) AS top FROM values JOIN (VALUES ('Net')) AS v(node) USING (node)
            WHERE values.step < ?"""
    assert run.sql(query, [3]).top.item() == 12
    assert run.sql("SELECT count(*) AS n FROM notes").n.item() == 0


def test_plots_show_the_stored_numbers(run):
    ax = plt.figure().add_subplot()
    assert run.plot_timing(ax, top=1) is ax
    (line,) = ax.lines
    assert list(line.get_xdata()) == list(range(10))
    assert list(line.get_ydata()) == pytest.approx(list(run.timings(nodes="Net.slow").self_ns / 1e6))
    (line,) = run.plot_values(statistic="max", nodes="Net.fast").lines
    assert list(line.get_ydata()) == [2 * step for step in range(10)]


def test_a_long_plot_is_thinned_and_keeps_its_spike(finished):
    layer = tracer.node(name="layer")(np.array)
    tracer.set_trace_level(1000)
    for step in range(5000):
        layer(99.0 if step == 1234 else 1.0)
    (line,) = finished().plot_values().lines
    assert len(line.get_xdata()) <= 1000
    assert (1234, 99) in map(tuple, line.get_xydata())


def test_names_stay_text(store):
    run = analysis.open_run(store, run="odd [red]")
    for name in ODD_NAMES:
        assert list(run.values(nodes=name).node) == list(run.timing_summary(nodes=name).node) == [name]
    legend = run.plot_timing(nodes=ODD_NAMES[:4]).get_legend()
    assert {text.get_text() for text in legend.get_texts() if not text.get_parse_math()} >= set(ODD_NAMES[:4])
    shown = collector("show", "odd [red]", "--dir", store).stdout + collector("runs", "--dir", store).stdout
    assert "[bold]x" in shown and shown.count("odd [red]") == 2 and "\\x1b[2Jclear" in shown and "\x1b" not in shown


def test_show_and_runs(store, run):
    lines = collector("show", "--dir", store).stdout.splitlines()
    assert lines[0] == f"run {run.id} (baseline): finished, outcome: completed"
    assert lines[6].split()[:2] == ["Net.slow", "10"]
    shown = json.loads(collector("show", "baseline", "--dir", store, "--json").stdout)
    assert [row["node"] for row in shown["timing"]] == list(run.timing_summary().node)
    assert [row["name"] for row in json.loads(collector("runs", "--dir", store, "--json").stdout)] == [
        "odd [red]",
        "baseline",
    ]
    assert "Did you mean 'baseline'" in collector("show", "base", "--dir", store, status=2).stderr
    assert collector("runs").stdout.startswith("no runs in")


def test_the_daemon_is_found_and_a_live_run_is_read(start_daemon, capsys):
    daemon = start_daemon()
    tracer.set_trace_level(1000)
    tracer.node(name="layer")(np.ones)(2)
    assert tracer.current_run().dir == daemon.store
    wait_until(lambda: len(analysis.list_runs()))
    run = analysis.open_run()
    assert f"run {run.id} in {daemon.store}" in capsys.readouterr().err
    assert wait_until(lambda: list(run.values().abs_sum)) == [2]
    assert run.info.state == "live"
    daemon.stop()
    assert len(plain("values", daemon.store)) == 1
    tracer.finish(timeout=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--listen", "5555"], "'5555' is not an endpoint"),
        (["--dir", "/proc/traces"], "cannot write traces to /proc/traces"),
        (["--dir", "s3://bucket"], "is a URL"),
        (["--listen", "ipc://notes.txt"], "a file is there"),
        (["--listen", "ipc://missing/socket"], "No such file or directory"),
    ],
)
def test_serve_refuses(tmp_path, monkeypatch, runtime_dir, arguments, message):
    monkeypatch.chdir(runtime_dir)
    with open("notes.txt", "w") as file:
        file.write("mine")
    assert message in collector("serve", *arguments, status=2).stderr
    with open("notes.txt") as file:
        assert file.read() == "mine"
