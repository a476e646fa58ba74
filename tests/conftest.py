import gc
import os
import sys
import tempfile

import hypothesis
import matplotlib
import pytest
from peers import Job, Peer
from support import Daemon

import analysis
import tracer

matplotlib.use("agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is nearly all the time of a JAX test
os.environ.setdefault("NUMBA_OPT", "0")  # and of a PyTensor test
if not os.path.exists("/dev/nvidiactl"):  # Triton reads this as it is imported, which torch.compile may do at any time
    os.environ.setdefault("TRITON_INTERPRET", "1")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """The tracer searches the heap for models and functions, and need not go through all that earlier tests have left.

    So a test must build such a model or function itself, and not as its file is imported.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture
def runtime_dir():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # short, as socket paths must be
        yield directory


@pytest.fixture(autouse=True)
def isolated(tmp_path, runtime_dir, monkeypatch):
    """Each test has its own directory, and sees neither the user's daemon nor their variables."""
    for name in [name for name in os.environ if name.startswith("TRACER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TRACER_STRICT", "1")
    monkeypatch.setenv("XDG_RUNTIME_DIR", runtime_dir)
    monkeypatch.setenv("XDG_CONFIG_HOME", runtime_dir)
    monkeypatch.chdir(tmp_path)
    yield
    tracer.finish(timeout=5)
    if (frames := sys.modules.get("torch._dynamo.convert_frame")) and frames.input_codes.seen:
        sys.modules["torch"].compiler.reset()  # or a later run's records would have this test's regions


@pytest.fixture(scope="session")
def shared_daemon():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        daemon = Daemon(f"{directory}/store", env={"XDG_RUNTIME_DIR": directory, "XDG_CONFIG_HOME": directory})
        yield daemon
        daemon.stop()


@pytest.fixture
def finished(isolated, shared_daemon, monkeypatch):
    """Sends this test's rows to a running daemon. Calling it ends the run and opens it."""
    monkeypatch.setenv("TRACER_COLLECTOR", shared_daemon.endpoint)

    def finish():
        run = tracer.current_run()
        assert tracer.finish()
        return analysis.open_run(shared_daemon.store, run=run.id)

    return finish


@pytest.fixture
def start_daemon(isolated, tmp_path):
    daemons = []

    def start(endpoint=None, store=tmp_path / "store", **options):
        daemons.append(Daemon(store, endpoint, **options))
        return daemons[-1]

    yield start
    for daemon in daemons:
        if daemon.process.returncode is None:
            daemon.kill()


@pytest.fixture
def start_job(isolated):
    jobs = []

    def start(*args, **variables):
        jobs.append(Job(*args, **variables))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.kill()
        job.process.wait()


@pytest.fixture
def connect(isolated):
    peers = []

    def start(*args, **address):
        peers.append(Peer(*args, **address))
        return peers[-1]

    yield start
    for peer in peers:
        peer.socket.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        (pytest.fail if os.environ.get("NEEDS_GPU") else pytest.skip)("there is no GPU")
