"""A run stays with its store, or else everyone is told."""

import ctypes
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
from support import collector, plain

import analysis
import tracer


def spool_in(errors):
    return shlex.split(errors.splitlines()[-1])[-1]


def assert_opens_whole(store, steps):
    run = analysis.open_run(store, "named")
    assert (run.info.state, list(run.nodes().node), list(run.shapes().node)) == ("finished", ["layer"], ["layer"])
    assert list(run.values(nodes="layer").step) == steps
    return run


@pytest.mark.parametrize("other", ["other", "store"])
def test_a_daemon_that_comes_back_without_the_run(start_daemon, start_job, tmp_path, other):
    first, job = start_daemon(), start_job(TRACER_RUN="named")
    assert job("train(3) or tracer.flush()")
    first.stop()
    if other == "store":
        shutil.rmtree(first.store)
    second = start_daemon(store=tmp_path / other)
    assert job("train(2) or tracer.flush(20)")
    assert job("str(tracer.current_run().dir)") == str(second.store)
    errors = job.end()
    fate = f"stay in {first.store}." if other == "other" else "are no longer there."
    told = f"is split: its collector now writes to {second.store}, and its earlier rows {fate}"
    assert errors.count(told) == 1 and "deliver" not in errors
    assert second.stop().count(f"has earlier rows that are not in {second.store}") == 1
    assert any(told in note for note in assert_opens_whole(second.store, [3, 4]).notes().message)


def test_a_run_that_returns_to_its_first_store_has_each_node_once(start_daemon, start_job, tmp_path):
    daemon, job = start_daemon(), start_job(TRACER_RUN="named")
    for store in ("other", "store"):
        assert job("train(2) or tracer.flush(20)")
        daemon.stop()
        daemon = start_daemon(store=tmp_path / store)
    job("train(2)")
    assert job.end().count("is split") == 2
    assert_opens_whole(daemon.store, [0, 1, 4, 5])


def test_a_store_that_has_only_moved_splits_nothing(start_daemon, start_job, tmp_path):
    daemon, job = start_daemon(), start_job(TRACER_RUN="named")
    assert job("train(2) or tracer.flush()")
    daemon.stop()
    daemon = start_daemon(store=daemon.store.rename(tmp_path / "moved"))
    job("train(2)")
    errors = job.end()
    assert "split" not in errors and f"goes to {daemon.store}" in errors
    assert_opens_whole(daemon.store, [0, 1, 2, 3])


def test_a_spool_knows_its_store(start_daemon, start_job, tmp_path):
    daemon, job = start_daemon(), start_job(TRACER_RUN="named")
    assert job("train(2) or tracer.flush()")
    daemon.stop()
    job("train(2)")
    spool = spool_in(job.end())
    shutil.copytree(spool, "copy")
    assert f"went to {daemon.store}, and" in collector("deliver", spool, "--dir", "wrong", status=2).stderr
    assert not Path("wrong").exists()
    other = start_daemon(store=tmp_path / "other")
    assert f"went to {daemon.store}, and" in collector("deliver", spool, status=2).stderr
    assert analysis.list_runs(other.store).empty
    collector("deliver", "copy", "--force")
    assert_opens_whole(other.store, [2, 3])
    collector("deliver", spool, "--dir", daemon.store.rename("moved"))
    assert_opens_whole("moved", [0, 1, 2, 3])


def test_all_the_spools_of_a_directory_are_delivered_past_a_bad_one(start_job, runtime_dir):
    jobs = [start_job(TRACER_COLLECTOR=f"ipc://{runtime_dir}/nobody", TRACER_RUN_ID="x") for _ in range(2)]
    for job in jobs:
        job("train(2)")
    Path("traces/_spool/bad").mkdir(parents=True)
    Path("traces/_spool/bad/stream.json").write_text("{}")
    for job in jobs:
        job.end()
    done = collector("deliver", "traces/_spool", "--dir", "store", status=2)
    assert done.stdout.count("delivered") == 2 and "is damaged" in done.stderr and "1 of the 3" in done.stderr
    assert sorted(plain("values", "store")["rank"]) == [0, 0, 1, 1]
    assert "is damaged" in collector("deliver", "traces", status=2).stderr


def test_readers_and_prune_look_where_the_variable_sends_jobs(start_job, monkeypatch):
    for job in (start_job(TRACER_DIR="there", TRACER_RUN="wanted"), start_job(TRACER_RUN="other")):
        job("train()"), job.end()
    monkeypatch.setenv("TRACER_DIR", "there")
    assert analysis.open_run().name == "wanted" and "wanted" in collector("show").stdout
    assert "other" not in collector("runs").stdout and "other" in collector("runs", "--dir", "traces").stdout
    assert collector("prune", "--max-size", 0).stdout.startswith(f"runs in {Path('there').absolute()}\n")
    assert analysis.list_runs("there").empty and len(analysis.list_runs("traces")) == 1


def test_a_suspended_daemon_is_not_called_absent(start_daemon):
    daemon = start_daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    assert "is there, but suspended" in collector("status", status=2).stderr
    assert "its store is left out" in collector("runs").stderr
    daemon.kill()
    assert not collector("runs").stderr


def test_a_program_that_holds_the_gil_for_long_does_not_blame_its_collector(finished):
    tracer.set_trace_level(1)
    tracer.step()
    assert tracer.flush()
    ctypes.PyDLL(None).sleep(4)  # as a compiler or a large garbage collection may
    time.sleep(0.5)
    assert finished().notes().empty
