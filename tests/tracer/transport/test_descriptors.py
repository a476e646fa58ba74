"""A program that runs out of file descriptors for a while ends as it would have, and is traced again afterwards."""

import time
from pathlib import Path

from peers import STEERED
from support import NUMPY_PROGRAM, plain, wait_until

import analysis

HOARDING = """
import gc, resource
held = []

def hoard(spare=0):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    try:
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        release(spare)

def release(count=None):
    for _ in range(len(held) if count is None else count):
        os.close(held.pop())
"""
PROGRAM = NUMPY_PROGRAM + HOARDING + STEERED


def test_tracing_goes_on_and_finish_works_without_descriptors(start_job):
    job = start_job(PROGRAM)
    assert job("train(2) or tracer.flush()")
    job("hoard() or train(2) or time.sleep(1.7) or release() or train(2) or time.sleep(1.7)")
    assert job("hoard() or train(2) or tracer.finish()")
    job("release() or gc.collect()")
    assert "fault" not in job.end()
    run = analysis.open_run("traces")
    assert (run.info.state, list(run.values().step)) == ("finished", list(range(8)))
    assert list(run.notes().topic) == ["no descriptors"] and 5 in set(run.system().step)


def test_a_run_opens_once_there_are_descriptors(start_job, start_daemon):
    daemon, job = start_daemon(), start_job(PROGRAM)
    job("hoard()")
    for _ in range(12):  # with a few, ZeroMQ would begin to open its own, and abort the process
        job("train() or release(1)")
    assert job("release() or train() or tracer.finish()")
    assert job.end().count("cannot open yet: Too many open files") == 1
    run = analysis.open_run(daemon.store)
    assert (list(run.values().step), list(run.nodes().node)) == (list(range(13)), ["layer"])


def test_a_run_that_can_never_open_says_so(start_job):
    job = start_job(PROGRAM)
    assert job("hoard() or train(2) or tracer.finish()") is False
    assert "the run is lost: the program left no file descriptors" in job.end()


def test_the_spool_is_read_once_there_are_descriptors(start_job, start_daemon, runtime_dir):
    endpoint = f"ipc://{runtime_dir}/socket"
    job = start_job(PROGRAM, TRACER_COLLECTOR=endpoint, TRACER_MEMORY_LIMIT=0)
    job("train(3) or tracer.flush(0)")
    wait_until(lambda: list(Path("traces/_spool").glob("*/values.*")))
    job("hoard(spare=1)")  # enough to connect, and not to read the spool too
    daemon = start_daemon(endpoint)
    time.sleep(1)
    assert job("release() or train() or tracer.finish()")
    assert sorted(plain("values", daemon.store).step) == [0, 1, 2, 3]
