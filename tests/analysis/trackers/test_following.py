"""An export of a live run misses no step and doubles none, whenever its rows come and however it is stopped."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import tracker_support
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import COLLECTOR, python, wait_until
from tracker_support import assert_series, export, flags, mlflow_run, read

from analysis import NotFound
from analysis.source import Source
from analysis.trackers import exporting
from analysis.trackers.keys import Keys
from analysis.trackers.tail import Tail
from collector.store import parquet, writers
from collector.store.table import TableWriter
from tracer.protocol.tables import TABLES

RUN = "r-by-hand"
SLOW_TRACKERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("wandb", "mlflow")]


@pytest.fixture(autouse=True)
def offline(isolated, monkeypatch, tmp_path):
    tracker_support.isolate(monkeypatch, tmp_path)


class Store:
    """The collector's own writers, with the rows and the moments chosen by the test."""

    def __init__(self, root="traces", ranks=1):
        self.root = Path(root).absolute()
        self.stores = [writers.OpenStore(self.root) for _ in range(2)]
        self._tables = {}
        ending = dict(state="finished", outcome="completed", time_ns=1, format_version=1)
        self.add("runs", [dict(ending, rank=rank) for rank in range(ranks)])

    def table(self, name, writer=0):
        if (name, writer) not in self._tables:
            self._tables[name, writer] = TableWriter(self.stores[writer].writer, RUN, name)
        return self._tables[name, writer]

    def add(self, name, rows, writer=0):
        self.table(name, writer).append("stream", 1, pa.Table.from_pylist(rows, TABLES[name].arrow_schema(pa)))
        self.table(name, writer).commit()

    def add_losses(self, steps, rank=0, writer=0):
        rows = [dict(step=step, rank=rank, loss=step + 100.0 * rank, start_ns=10**18 + step) for step in steps]
        self.add("steps", rows, writer)

    def add_values(self, steps, rank=0):
        tensor = dict(node="layer", phase="forward", output=0, nan_count=0, inf_count=0)
        self.add("values", [dict(tensor, step=step, rank=rank, rms=2.0 * step + rank) for step in steps])


ACTIONS = st.tuples(st.sampled_from(["commit", "commit", "seal", "read", "read"]), st.integers(0, 1), st.integers(1, 5))


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ACTIONS, min_size=8, max_size=20))
def test_each_row_is_read_once_while_files_are_sealed(tmp_path_factory, monkeypatch, actions):
    monkeypatch.setattr(parquet, "_ROW_GROUP_ROWS", 3)
    store, positions, written, found = Store(tmp_path_factory.mktemp("store")), {}, 0, []
    for action, writer, count in [*actions, ("read", 0, 1000)]:
        if action == "commit":
            store.add_losses(range(written, written + count), writer=writer)
            written += count
        elif action == "seal":
            store.table("steps", writer).seal()
        else:
            tail = Tail(Source(store.root, RUN), "steps", ["step"], positions)
            for own, piece in tail.peek(count).items():
                found += piece.rows["step"].to_pylist()
                tail.advance(own, len(piece.rows))
    assert sorted(found) == list(range(written))


@pytest.mark.slow
@given(st.lists(st.text("aA/._2@é\n", min_size=1, max_size=6) | st.text(min_size=1), unique=True))
def test_mlflow_accepts_each_key_and_none_clash(names):
    from mlflow.utils.validation import _validate_metric_name

    from analysis.trackers.to_mlflow import MLflow

    given_keys = {}
    keys = [Keys(MLflow.key_rules, given_keys).of("own", name) for name in names]
    for key in keys:
        _validate_metric_name(key)
    folded = {key.casefold() for key in keys}
    assert len(folded) == len(names) and not any(a.startswith(f"{b}/") for a in folded for b in folded)


@pytest.mark.parametrize("tracker", ["tensorboard", *SLOW_TRACKERS])
def test_rows_that_come_late_are_exported(tracker):
    store = Store(ranks=2)
    store.add_losses(range(5, 8))
    store.add_values(range(2))
    export(*flags(tracker))
    store.add_losses(range(5), writer=1)  # as from a spool
    store.add_losses(range(8), rank=1)
    store.add_values(range(2, 8))
    store.table("steps").seal()
    export(*flags(tracker))
    scalars = read(tracker).scalars
    assert_series(sorted(scalars["loss"]), range(8), range(8))
    assert_series(scalars["rank1/loss"], range(8), range(100, 108))
    assert_series(scalars["layer/rms"], range(8), range(0, 16, 2))


def test_the_steps_of_two_writers_come_in_order(monkeypatch):
    monkeypatch.setattr(exporting, "BATCH_ROWS", 4)
    store = Store()
    store.add_losses(range(10, 20), writer=0)
    store.add_losses(range(10), writer=1)
    export(*flags("tensorboard"))
    assert_series(read("tensorboard").scalars["loss"], range(20), range(20))


def test_ranks():
    store = Store(ranks=10)
    for rank in range(10):
        store.add_losses([0], rank)
        store.add_values([0], rank)
    store.add("alarms", [dict(step=0, rank=9, alarm_id=0, kind="nan", count=1, message="NaN")])
    assert "for rank 0, and the loss and scalars for 8 ranks" in export(*flags("tensorboard")).stderr
    scalars, _, texts = read("tensorboard")
    assert set(scalars) == {"loss", "layer/rms", *(f"rank{rank}/loss" for rank in range(1, 8))}
    assert list(texts) == ["rank9/alarms/nan_0"]
    shutil.rmtree("out")
    export(*flags("tensorboard"), "--rank", 9, "--rank", 3)
    wanted = {"loss": 300, "layer/rms": 3, "rank9/loss": 900, "rank9/layer/rms": 9}
    assert read("tensorboard").scalars == {key: [(0, value)] for key, value in wanted.items()}


def test_a_run_that_loses_files_is_not_exported_with_a_gap():
    store = Store()
    store.add_losses(range(5))
    export(*flags("tensorboard"))
    shutil.rmtree(store.root / "_live/steps")
    with pytest.raises(NotFound, match="were deleted"):
        export(*flags("tensorboard"))


KILLED_IN_A_BATCH = """
import os, signal, sys
from analysis.trackers import bookmark, exporting
from collector.commands import main

def save(self, path, save=bookmark.Bookmark.save):
    if self.batches == 2:  # the tracker has the second batch, and the bookmark does not say so
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, path)

bookmark.Bookmark.save, exporting.BATCH_ROWS = save, 4
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("tracker", ["tensorboard", "wandb", "mlflow"])
def test_an_export_that_is_killed_goes_on(tracker):
    store = Store()
    store.add_losses(range(10))
    python("-c", KILLED_IN_A_BATCH, "export", *flags(tracker), status=-signal.SIGKILL)
    assert tracker == "wandb" or len(read(tracker).scalars["loss"]) == 8
    store.add_losses(range(10, 12))
    assert ("begins again" in export(*flags(tracker)).stderr) == (tracker == "wandb")
    assert_series(read(tracker).scalars["loss"], range(12), range(12))


@pytest.mark.slow
@pytest.mark.parametrize("tracker", ["tensorboard", "wandb", "mlflow"])
def test_a_live_job_is_followed_to_its_end_with_a_stop_between(start_job, tracker):
    def follow():
        command = [sys.executable, COLLECTOR, "export", *flags(tracker), "--follow"]
        followers.append(subprocess.Popen(command, stdout=-1, stderr=-1, text=True, start_new_session=True))
        assert any("following" in line for line in followers[-1].stderr)
        return followers[-1]

    def train(count):
        job(f"[(train(), tracer.log(dict(count=step))) for _ in range({count})] and tracer.flush()")

    job, followers = start_job(), []
    try:
        train(5)
        first = follow()
        with pytest.raises(OSError, match="another `collector export`"):
            export(*flags(tracker))
        train(5)
        if tracker != "wandb":  # offline, W&B writes its file in blocks
            wait_until(lambda: len(read(tracker).scalars["count"]) == 10)
        os.killpg(first.pid, signal.SIGINT)  # as Ctrl-C does
        assert "goes on from here" in first.communicate(timeout=60)[1] and first.returncode == 0
        train(5)
        second = follow()
        job("train(5)")
        job.end()
        assert "goes on from here" not in second.communicate(timeout=60)[1] and second.returncode == 0
    finally:
        for follower in followers:
            follower.kill()
    scalars = read(tracker).scalars
    assert_series(scalars["layer/rms"], range(20), range(1, 21))
    assert_series(scalars["count"], range(15), range(1, 16))
    assert [step for step, _ in scalars["step_ms"]] == list(range(20))
    assert tracker != "mlflow" or mlflow_run()[1].info.status == "FINISHED"
