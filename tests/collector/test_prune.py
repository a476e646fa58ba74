import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support import collector, plain, wait_until

import analysis
import tracer
from tracer.protocol import control, messages
from tracer.transport import delivery, watching

DAY_S = 86400


def age(store, run, days):
    for path in Path(store).glob(f"**/*{run}/*"):
        os.utime(path, (time.time() - days * DAY_S,) * 2)


def names(store="store"):
    return list(analysis.list_runs(store).name)


@pytest.fixture
def store(start_daemon):
    """Three finished runs of about 800 kB, which are 30, 10 and 0 days old."""
    daemon = start_daemon()
    for name, days in (("old", 30), ("middle", 10), ("new", 0)):
        tracer.configure(run=name)
        tracer.set_trace_level(1000000)
        tracer.node(np.ones, name="ones")(100_000)
        run = tracer.current_run().id
        assert tracer.finish()
        age(daemon.store, run, days)
    return daemon.store


def test_by_age(store):
    assert "would delete run" in collector("prune", "--older-than", "7d", "--dry-run").stdout
    assert names() == ["old", "middle", "new"]
    old = analysis.open_run(store, "old").id
    assert f"deleted run {old} (old)" in collector("prune", "--older-than", "2w").stdout
    assert names() == ["middle", "new"] and not list(store.glob(f"[!_]*/*{old}"))
    assert len(plain("values", store)) == 2


def test_by_size_the_oldest_go_first(store):
    report = json.loads(collector("prune", "--max-size", "1MB", "--json").stdout)
    assert [run["name"] for run in report["deleted"]] == ["old", "middle"] and names() == ["new"]
    assert report["left_bytes"] == analysis.list_runs(store).size_bytes.sum()


def test_only_tensors_and_the_run_says_so(store):
    collector("prune", "--tensors", "old", "new")
    runs = [analysis.open_run(store, name) for name in names()]
    assert [(len(run.tensors()), len(run.values())) for run in runs] == [(0, 1), (1, 1), (0, 1)]
    assert "removed this run's full tensors" in runs[0].notes().message.item()


def test_a_watcher_s_copy_of_the_first_row_does_not_keep_a_run_live(start_daemon, tmp_path):
    daemon = start_daemon()
    tracer.set_trace_level(1)
    tracer.step()
    run = tracer.current_run().id
    assert tracer.finish()
    label = dict(run=run, rank=0, stream="0123456789abcdef", collector=daemon.endpoint)
    first_row = dict(state="live", time_ns=1, format_version=1)
    delivery.deliver(watching._outbox(tmp_path / "spool", label, dict(runs=[first_row])), None, None, force=True)
    wait_until(lambda: len(control.heard_ranks(daemon.store)) == 2)
    assert f"deleted run {run}" in collector("prune", run).stdout


def test_a_name_that_two_runs_have(store):
    tracer.configure(run="old")
    tracer.set_trace_level(1)
    tracer.step()
    assert tracer.finish()
    ids = analysis.list_runs(store).query("name == 'old'").id
    assert f"named 'old': {' '.join(ids)}" in collector("prune", "old", status=2).stderr
    collector("prune", "old", "--older-than", "1d")
    assert names() == ["middle", "new", "old"]


def test_graph_records_stay_unless_told_otherwise(store):
    record = store / "graphs" / f"run={analysis.open_run(store, 'old').id}" / "w0-0000000001-0000000001.parquet"
    record.parent.mkdir(parents=True)
    record.write_bytes(b"a record")
    collector("prune", "old")
    assert record.exists() and analysis.open_run(store, "old").values().empty
    collector("prune", "old", "--graphs")
    assert not record.exists() and names() == ["middle", "new"]


def test_a_live_run_is_never_touched_even_when_it_is_silent(start_daemon, start_job):
    daemon = start_daemon()
    job = start_job(TRACER_LEVEL=1000000, TRACER_RUN_ID="job")
    run = job("train() or (tracer.flush() and tracer.current_run().id)")
    assert f"kept run {run}" in collector("prune", "--max-size", "0").stdout
    job.process.send_signal(signal.SIGSTOP)
    daemon.stop()
    age(daemon.store, run, 30)
    for how in (["--older-than", "1s"], ["--tensors"], [run]):
        assert f"kept run {run}" in collector("prune", "--dir", daemon.store, *how).stdout
    assert len(plain("tensors", daemon.store)) == 1
    job.process.kill()
    job.process.wait()
    collector("prune", "--dir", daemon.store, run)
    assert not [path for path in daemon.store.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_a_silent_job_on_another_host_gets_a_day(start_daemon, connect):
    daemon = start_daemon()
    peer = connect(daemon.endpoint)
    row = dict(state="live", time_ns=1, format_version=1, host="another host", name="far")
    peer.socket.send_multipart([peer.batch_header(1, "runs"), messages.encode([row]), b""])
    wait_until(lambda: peer.ping(runs=1)["sealed"])
    daemon.stop()
    for days, left in ((0.5, ["far"]), (2, [])):
        age(daemon.store, peer.address["run"], days)
        collector("prune", "--dir", daemon.store, "--older-than", "1h")
        assert names() == left


def test_bad_input_deletes_nothing(store):
    tracer.configure(dir="traces")
    tracer.set_trace_level(1)
    tracer.step()
    tracer.finish()
    for args, message in [
        ([], "say what to delete"),
        (["--older-than", "7"], "must be an age"),
        (["--max-size", "-1"], "--max-size must be a size"),
        (["--dir", store, "--max-size", "200"], "--max-size needs a unit, such as 200GB"),
        (["--dir", store, "old", "../old"], "there is no run '../old'"),
        (["--dir", ".", "old"], f"there is no run in {Path.cwd()}"),
        (["--tensors"], "choose one with --dir"),
    ]:
        assert message in collector("prune", *args, status=2).stderr
    assert len(plain("tensors", store)) == 3
