"""No row is lost or doubled, whatever happens to the collector."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import private_collector_of
from soak import soak
from support import collector, plain, wait_until

import analysis
from collector.server import FORGET_AFTER_S
from tracer.protocol import endpoints


def steps_in(store, table="values"):
    return sorted(plain(table, store).step)


def live_files(store):
    return list(store.glob("_live/*/run=*/*.parquet"))


def test_a_few_kills_under_three_senders_and_a_reader(tmp_path):
    rows, reads = soak(tmp_path, kills=4, seed=1)
    assert rows > 1000 and reads > 0


def test_only_the_next_batch_is_taken(start_daemon, connect):
    daemon = start_daemon()
    peer = connect(daemon.endpoint)
    for seq in (1, 1, 3, 2, 1, 3):
        peer.send(seq)
    wait_until(lambda: peer.ping(timings=3)["sealed"] == {"timings": 3})
    assert steps_in(daemon.store, "timings") == [1, 2, 3]


def test_what_was_acknowledged_outlasts_a_kill_and_is_sealed_by_the_restart(start_daemon, connect):
    daemon = start_daemon()
    peer = connect(daemon.endpoint)
    peer.send(1)
    wait_until(lambda: peer.ping()["committed"])
    daemon.kill()
    daemon.start()
    assert steps_in(daemon.store, "timings") == [1] and not live_files(daemon.store)
    peer = connect(daemon.endpoint, **peer.address)
    peer.send(1, oldest=True), peer.send(2)
    assert peer.ping()["received"] == {"timings": 2}
    daemon.stop()
    assert steps_in(daemon.store, "timings") == [1, 2] and not live_files(daemon.store)


def test_a_store_that_is_behind_the_sender_says_so(start_daemon, connect):
    daemon = start_daemon()
    peer = connect(daemon.endpoint)
    peer.send(5, oldest=True)
    wait_until(lambda: peer.ping(timings=5)["sealed"])
    daemon.stop()
    assert "batches 1 to 4 of `timings` are not in this store" in plain("notes", daemon.store).message[0]


def test_a_stream_that_was_forgotten_returns(start_daemon, start_job):
    daemon = start_daemon()
    sleeper, other, alone = (start_job(TRACER_RUN_ID=run, RANK=rank) for run, rank in (("a", 0), ("a", 1), ("b", 0)))
    for job in (sleeper, other, alone):
        job("train(5)")
    wait_until(lambda: endpoints.ask(daemon.endpoint, "info", 10)["senders"] == 3)
    time.sleep(0.5)  # so that batches are under way and not yet acknowledged
    for job in (sleeper, alone):
        job.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: endpoints.ask(daemon.endpoint, "info", 10)["senders"] == 1, FORGET_AFTER_S + 30)
    for job in (sleeper, other, alone):
        job.process.send_signal(signal.SIGCONT)
        job("train(5)")
        assert "deliver" not in job.end()
    found = plain("values", daemon.store).groupby(["run", "rank"], observed=True).step.apply(sorted)
    assert list(found) == [list(range(10))] * 3


def test_a_flush_outlasts_a_restart(start_daemon, start_job):
    daemon = start_daemon()
    job = start_job()
    assert job("train(3) or tracer.flush()")
    daemon.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        flushed = pool.submit(job, "train(3) or tracer.flush(60)")
        time.sleep(1)  # its batches and its wish for a seal go to the daemon that is about to die
        assert not flushed.done()
        daemon.kill()
        daemon.start()
        assert flushed.result()
    assert steps_in(daemon.store) == list(range(6))


def test_a_private_collector_that_is_killed_is_replaced(start_job):
    job = start_job()
    for _ in range(2):
        assert job("train(3) or tracer.flush()")
        job("train(3)")
        private_collector_of(job.process.pid).kill()
    job.end()
    assert steps_in("traces") == list(range(12))


def test_two_daemons_share_a_store_and_a_stream_moves_between_them(start_daemon, connect, runtime_dir):
    first, second = (start_daemon(f"ipc://{runtime_dir}/{name}") for name in "ab")
    peer = connect(first.endpoint)
    peer.send(1)
    wait_until(lambda: peer.ping()["committed"])
    moved = connect(second.endpoint, **peer.address)
    assert "another collector for this directory" in moved.ping()["refusal"]
    first.kill()
    moved.send(1, oldest=True), moved.send(2)
    wait_until(lambda: moved.ping(timings=2).get("sealed") == {"timings": 2})
    assert steps_in(first.store, "timings") == [1, 2]


def test_a_damaged_file_stops_only_its_own_run(start_daemon, start_job, connect, tmp_path):
    damaged = tmp_path / "store/_live/timings/run=r-by-hand/w0-0000000001-0000000001.parquet"
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"PAR1 and no more")
    daemon = start_daemon()
    assert f"{damaged} is damaged" in connect(daemon.endpoint).ping()["trouble"]
    job = start_job()
    job("train(3)")
    assert "cannot write" not in job.end()
    assert steps_in(daemon.store) == [0, 1, 2]
    assert daemon.stop().count("is damaged") == 1


def test_a_killed_trainer_keeps_what_it_had_sent_and_counts_as_crashed(start_daemon, start_job, monkeypatch):
    daemon = start_daemon()
    job = start_job()
    job("train(5)")
    wait_until(lambda: len(runs := analysis.list_runs(daemon.store)) and runs.steps[0] == 4)
    monkeypatch.setattr("analysis.info.SILENT_FOR_S", 0)
    assert analysis.open_run(daemon.store).info.state == "live"  # silent, but its process is there
    job.process.kill()
    job.process.wait()
    assert analysis.open_run(daemon.store).info.state == "crashed"
    daemon.stop()
    assert steps_in(daemon.store) == list(range(5))


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting is not allowed here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_loses_nothing_and_is_said_once(small_disk, start_daemon, start_job):
    daemon = start_daemon(store=small_disk / "store")
    job = start_job(TRACER_LEVEL=1000000)
    assert job("train(3) or tracer.flush()")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(9 << 20))
    for _ in range(3):
        assert not job("train(3, 10000) or tracer.flush(1.5)")
        assert steps_in(daemon.store) == [0, 1, 2]
    (small_disk / "ballast").unlink()
    assert job("tracer.flush(60)")
    assert job.end().count("No space left on device. Jobs keep their rows until writing works again.") == 1
    assert steps_in(daemon.store) == steps_in(daemon.store, "tensors") == list(range(12))
    assert "finished" in collector("runs").stdout
    assert daemon.stop().count("No space left on device") == 1


def test_a_job_whose_own_disk_is_full_too_says_what_is_lost(small_disk, start_job, runtime_dir):
    job = start_job(TRACER_COLLECTOR=f"ipc://{runtime_dir}/nobody", TRACER_DIR=small_disk / "job")
    job("train(3)")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(9 << 20))
    errors = job.end()
    assert "are lost: no collector took them" in errors and "Traceback" not in errors
