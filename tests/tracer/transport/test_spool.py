"""What a job does while its collector is away: memory, then the spool, then drops or waiting."""

import shlex
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import collector, plain, wait_until

import analysis
from tracer.protocol import messages
from tracer.transport import outbox
from tracer.transport.outbox import Outbox
from tracer.transport.spool import Spool


@pytest.fixture
def endpoint(runtime_dir):
    return f"ipc://{runtime_dir}/socket"


def delivery_in(errors):
    return shlex.split(errors.splitlines()[-1])[1:]


def test_rows_wait_in_the_spool_and_follow_when_the_collector_comes(endpoint, start_job, start_daemon):
    job = start_job(TRACER_COLLECTOR=endpoint, TRACER_LEVEL=1000000, TRACER_MEMORY_LIMIT="100KB")
    job("train(30, 100000)")
    wait_until(lambda: list(Path("traces/_spool").glob("*/tensors.*")))
    assert "in use by its job" in collector("deliver", *Path("traces/_spool").iterdir(), status=2).stderr
    daemon = start_daemon(endpoint)
    assert job("tracer.finish(60)")
    run = analysis.open_run(daemon.store)
    assert [run.tensor("layer", step).mean() for step in range(30)] == list(range(1, 31))
    assert run.steps().dropped_rows.sum() == 0 and not list(Path("traces/_spool").iterdir())


def test_jobs_that_end_alone_name_the_command_that_delivers_their_one_run(endpoint, start_job, start_daemon):
    jobs = [start_job(TRACER_COLLECTOR=endpoint, TRACER_RUN_ID="x", TRACER_DIR="my $dir", RANK=rank) for rank in (0, 1)]
    for job in jobs:
        job("train(5)")
    first, second = (delivery_in(job.end()) for job in jobs)
    daemon = start_daemon(endpoint)
    assert "delivered" in collector(*first).stdout
    daemon.stop()
    assert "delivered" in collector(*second, "--dir", daemon.store).stdout
    run = analysis.open_run(daemon.store)
    assert (run.info.state, run.info.ranks, len(plain("values", daemon.store))) == ("finished", [0, 1], 10)
    assert "delivered already" in collector(*first, status=2).stderr


def test_a_spool_that_a_suspended_daemon_also_has_is_stored_once(start_job, start_daemon):
    daemon = start_daemon()
    job = start_job()
    assert job("train(2) or tracer.flush()")
    daemon.process.send_signal(signal.SIGSTOP)
    job("train(3)")
    delivery = delivery_in(job.end())
    daemon.process.send_signal(signal.SIGCONT)
    collector(*delivery)
    daemon.stop()
    assert sorted(plain("values", daemon.store).step) == list(range(5))


def test_past_both_limits_tensors_go_first_and_every_drop_is_counted(endpoint, start_job, start_daemon):
    limits = dict(TRACER_MEMORY_LIMIT="1MB", TRACER_SPOOL_LIMIT="1MB")
    job = start_job(TRACER_COLLECTOR=endpoint, TRACER_LEVEL=1000000, **limits)
    job("train(100, 10000)")
    daemon = start_daemon(endpoint)
    assert job("tracer.finish(60)")
    run = analysis.open_run(daemon.store)
    dropped = run.steps().dropped_rows.sum()
    assert len(run.values()) == 100 and 0 < dropped == 100 - len(run.tensors()) < 100
    assert f"dropped rows: {dropped} of `tensors`." in run.notes().message.iloc[-1]
    assert job.end().count("memory and spool are full") == 1


def test_drops_up_to_the_very_end_are_counted(endpoint, start_job):
    job = start_job(TRACER_COLLECTOR=endpoint, TRACER_MEMORY_LIMIT=0, TRACER_SPOOL_LIMIT=0)
    job("[(train(10), time.sleep(0.3)) for _ in range(3)] and train(10)")
    collector(*delivery_in(job.end()), "--dir", "store")
    run = analysis.open_run("store")
    total = run.notes().query("topic == 'dropped in all'").message.item()
    assert f"{40 - len(run.values())} of `values`" in total and f"{40 - len(run.steps())} of `steps`" in total
    assert run.steps().dropped_rows.sum() == sum(int(word) for word in total.split()[2:] if word.isdigit())


def test_block_waits_and_drops_nothing(endpoint, start_job, start_daemon):
    limits = dict(TRACER_MEMORY_LIMIT="12MB", TRACER_SPOOL_LIMIT=0, TRACER_WHEN_FULL="block")
    job = start_job(TRACER_COLLECTOR=endpoint, TRACER_LEVEL=1000000, **limits)
    with ThreadPoolExecutor() as pool:
        training = pool.submit(job, "train(12, 300000)")
        time.sleep(2)
        assert not training.done()
        daemon = start_daemon(endpoint)
    assert job("tracer.finish(60)")
    assert sorted(plain("tensors", daemon.store).step) == list(range(12))
    assert job.end().count("training waits for the collector") == 1
    assert {"blocked", "blocked in all"} <= set(plain("notes", daemon.store).topic)


def test_block_waits_only_when_the_rows_do_not_fit(endpoint, start_job):
    limits = dict(TRACER_MEMORY_LIMIT="1MB", TRACER_SPOOL_LIMIT=0, TRACER_WHEN_FULL="block")
    job = start_job(TRACER_COLLECTOR=endpoint, TRACER_LEVEL=1000000, **limits)
    job("[(train(50), time.sleep(0.3)) for _ in range(3)]")  # with no collector, a wait would never end
    assert "training waits" not in job.end()


def test_a_blocked_sender_s_rows_are_committed_at_once(start_daemon, connect):
    never = "import collector.store.table as t; t.COMMIT_AFTER_S = 1e9; from collector.commands import main"
    daemon = start_daemon(prefix=(sys.executable, "-c", f"{never}; import sys; del sys.argv[0]; main()"))
    peer = connect(daemon.endpoint)
    peer.send(1)
    assert not peer.ping()["committed"]
    ping = messages.header("ping", **peer.address, seal={}, blocked=True)
    wait_until(lambda: peer.ask(ping)["committed"])


def test_batches_do_not_pile_up_while_the_collector_is_away(endpoint, start_job):
    job = start_job(TRACER_COLLECTOR=endpoint)
    job("train() or time.sleep(3.5)")
    count = "sys.modules['tracer.session'].current.sender._outbox.last['values']"
    before = job(count)
    job("[(train(), time.sleep(0.1)) for _ in range(20)]")
    assert job(count) - before <= 1


def test_the_cap_on_tensors_is_shared_by_the_ranks_and_spares_statistics(start_daemon, start_job):
    daemon = start_daemon()
    job = start_job(TRACER_LEVEL=1000000, TRACER_TENSOR_LIMIT=80000, RANK=1, WORLD_SIZE=2)
    job("train(20, 1000)")
    assert job.end().count("of the run's tensor_limit") == 1
    run = analysis.open_run(daemon.store)
    assert list(run.tensors().step) == list(range(5))
    assert (len(run.values()), run.steps().dropped_rows.sum()) == (20, 15)


def test_alarms_are_the_last_to_be_refused(tmp_path):
    box = Outbox(Spool(tmp_path / "spool", {}), 100_000, 100_000)
    for table in ("tensors", "values", "steps", "alarms"):
        assert box.put(table, b"", bytes(700))
        while box.put(table, b"", bytes(700)):
            pass
    assert box.spool.size_bytes <= 100_000


def test_the_spool_holds_a_bounded_number_of_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_SPOOLED_BATCHES", 10)
    box = Outbox(Spool(tmp_path / "spool", {}), 0, 1 << 30)
    assert sum(box.put("alarms", b"[]", b"") for _ in range(20)) == 10
    box.acknowledge({"alarms": 10})
    assert box.put("alarms", b"[]", b"")


@given(st.lists(st.tuples(st.binary(max_size=20), st.binary(max_size=20)), min_size=1, max_size=6), st.integers(0, 400))
def test_a_spool_that_is_cut_anywhere_gives_its_whole_batches(tmp_path_factory, batches, cut_at):
    written = Spool(tmp_path_factory.mktemp("spool"), {})
    places = [written.write("steps", seq, *frames) for seq, frames in enumerate(batches, 1)]
    written.close()
    path = places[0].segment.path
    path.write_bytes(path.read_bytes()[:cut_at])
    whole = sum(place.offset + place.meta_bytes + place.data_bytes <= cut_at for place in places)
    assert [place.read() for _, _, place in Spool(written.directory, {}).scan()] == batches[:whole]


def test_a_damaged_label_is_named(tmp_path):
    (tmp_path / "stream.json").write_text('{"run": "../x", "stream": "y", "rank": 0}')
    assert "stream.json is damaged" in collector("deliver", tmp_path, status=2).stderr
