"""Deleted files, damaged files and failed writes lose no more than they must, and the user learns what and why."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import NUMPY_PROGRAM, collector, plain, python, wait_until, write_script
from typer.testing import CliRunner

import analysis
import tracer
from collector.commands import app
from tracer.protocol import endpoints

layer = tracer.node(name="layer")(np.abs)


def train(steps):
    for _ in range(steps):
        layer(np.ones(2))


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result


def test_a_daemon_goes_on_after_its_files_are_deleted(start_daemon, capsys):
    daemon = start_daemon()
    for number, pattern in enumerate(["store/*", "store", "store/*/run=*"]):
        tracer.configure(run=f"named {number}")
        tracer.set_trace_level(1000)
        train(3)
        assert tracer.flush()
        for path in Path().glob(pattern):
            shutil.rmtree(path)
        train(2)
        assert tracer.finish()
        assert "its earlier rows are no longer there" in capsys.readouterr().err
        run = analysis.open_run(daemon.store, f"named {number}")
        assert (run.info.state, list(run.values(nodes="layer").step)) == ("finished", [3, 4])
    shutil.rmtree(daemon.store)
    tracer.set_trace_level(1000)
    train(2)
    assert tracer.finish() and list(plain("values", daemon.store).step) == [0, 1]
    assert len(set(re.findall(r"files of run (\S+) were deleted", daemon.stop()))) == 3


def test_a_deleted_live_file_does_not_stop_its_table(start_daemon, connect):
    daemon = start_daemon()
    peer = connect(daemon.endpoint)
    peer.send(1)
    wait_until(lambda: peer.ping()["committed"])
    next(daemon.store.glob("**/timings/*/*.parquet")).unlink()
    wait_until(lambda: peer.send(2, oldest=True) or peer.ping(timings=2)["sealed"].get("timings") == 2)
    assert list(plain("timings", daemon.store).step) == [2]


def test_a_deleted_spool_loses_only_its_own_rows(start_daemon, runtime_dir):
    endpoint = f"ipc://{runtime_dir}/socket"
    tracer.configure(collector=endpoint, memory_limit="100KB")
    tracer.set_trace_level(1_000_000)
    layer(np.ones(100_000))
    tracer.flush(0)
    shutil.rmtree("traces")
    layer(np.ones(100_000))
    tracer.flush(0)
    daemon = start_daemon(endpoint)
    assert tracer.flush() and tracer.finish()
    run = analysis.open_run(daemon.store)
    assert (list(run.tensors().step), list(run.values().step)) == ([1], [0, 1])
    assert "rows of `tensors` are lost: their spool" in run.info.reason


def test_a_run_whose_writes_fail_is_not_finished_until_it_is_delivered(start_daemon, tmp_path):
    daemon = start_daemon()
    obstacles = [daemon.store / "steps", daemon.store / "_live/steps"]
    for path in obstacles:
        path.touch()
    tracer.set_trace_level(1000)
    train(3)
    assert not tracer.finish(timeout=3)
    info = analysis.open_run(daemon.store).info
    assert info.state == "crashed"
    assert "`steps`" in info.reason and "cannot write to" in info.reason and "collector deliver" in info.reason
    assert "cannot write to" in endpoints.ask(daemon.endpoint, "info", 10)["trouble"]
    assert "trouble: cannot write to" in command("status").stdout
    for path in obstacles:
        path.unlink()
    command("deliver", "traces")
    run = analysis.open_run(daemon.store)
    assert (run.info.state, run.info.reason, len(run.steps())) == ("finished", None, 3)


def test_rows_that_neither_the_store_nor_the_spool_can_write_are_named(tmp_path):
    code = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # the private collector inherits it
    tracer.set_trace_level(1000000)
    layer(np.random.rand(10_000))
    """
    python(write_script(tmp_path, NUMPY_PROGRAM, code))
    info = analysis.open_run("traces").info
    assert info.state == "crashed"
    assert "Rows of `tensors` are lost, as its spool failed too: File too large" in info.reason
    command("deliver", "traces")
    run = analysis.open_run("traces")
    assert len(run.values()) == 1 and "the last rows of `tensors` are lost" in run.info.reason


@pytest.fixture(scope="module")
def three_runs(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACER_DIR", str(store))
        tracer.set_trace_level(1000)
        for name in "abc":
            tracer.configure(run=name)
            train(2)
        assert tracer.finish()
    return store


@pytest.mark.parametrize("table", ["runs", "steps"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: bytes(1000) + data[1000:],
    ],
    ids=["cut", "empty", "zeroed"],
)
def test_a_damaged_file_is_named_and_stops_no_other_run(three_runs, table, damage, monkeypatch):
    monkeypatch.setattr("analysis.info.SILENT_FOR_S", 0)
    store = shutil.copytree(three_runs, Path("store").absolute())
    ids = list(analysis.list_runs(store).id)
    for path in (store / table / f"run={ids[1]}").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    listed = command("runs", "--dir", store)
    assert [line.split()[0] for line in listed.stdout.splitlines()[2:]] == ids
    assert list(analysis.list_runs(store).state) == ["finished", "damaged", "finished"]
    assert f"{path} is damaged" in listed.stderr
    assert len(analysis.open_run(store, "a").steps()) == 2
    with pytest.raises(OSError, match="parquet is damaged"):
        analysis.open_run(store, ids[1]).steps()
    command("prune", "a", "--dir", store)
    pruned = command("prune", "--max-size", 0, "--dir", store, "--json")
    assert [run["id"] for run in json.loads(pruned.stdout)["deleted"]] == ids[1:]


def test_a_run_of_a_later_format_is_named_and_kept(three_runs, monkeypatch):
    store = shutil.copytree(three_runs, Path("store").absolute())
    path = min(store.glob("runs/*/*.parquet"))
    plain("", path).assign(format_version=99).to_parquet(path)
    listed = collector("runs", "--dir", store)
    assert "has format version 99" in listed.stderr and listed.stdout.count("finished") == 2
    command("prune", "--max-size", 0, "--dir", store)
    assert list(store.glob("runs/*")) == [path.parent]
