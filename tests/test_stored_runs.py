"""Runs and spools that earlier versions stored must open in this one. The scripts in tests/stored made them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, collector, plain

import analysis
from tracer.protocol.tables import FORMAT_VERSION
from tracer.transport.delivery import deliver_spool
from tracer.transport.spool import SPOOL_VERSION, Spool


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr("analysis.info.SILENT_FOR_S", 0)  # a copy's files are new
    return shutil.copytree(ROOT / f"tests/stored/format-{request.param}", tmp_path / "store")


def test_it_opens(store):
    run = analysis.open_run(store, "stored")
    assert (run.info.ranks, run.info.state, run.info.command) == ([0, 1], "crashed", ["python", "train.py"])
    assert set(run.nodes().node) == {"Net", "Net.0", "Net.0.weight", "Net.1"}
    assert list(run.steps().loss) == [3, 33, 6, 36, 9, 39]
    assert list(run.values(nodes="Net.1", phase="forward", rank=1)["mean"]) == [11, 12, 13]
    assert list(run.shapes(nodes="Net.0.weight")["shape"][0]) == [3, 2]
    np.testing.assert_array_equal(run.tensor("Net.0.weight", 2, "backward", rank=1), np.full((3, 2), 13))
    assert run.timing_summary().set_index("node").calls.to_dict() == {"Net": 6, "Net.0": 6, "Net.1": 6}
    assert run.sql("SELECT count(*) AS n FROM values").n[0] == len(run.values(engine="dask")) == 48
    shown = json.loads(collector("show", "--dir", store, "--json").stdout)
    assert shown["steps"]["count"] == 3 and shown["overhead"]["share"] is None
    assert "overhead" not in collector("show", "--dir", store).stdout


def test_the_tables_that_it_lacks_are_empty(store):
    run = analysis.open_run(store, "stored")
    assert all(table().empty for table in (run.scalars, run.updates, run.costs, run.histograms, run.spikes))
    assert list(run.losses(rank=1).loss) == [33, 36, 39]
    assert list(run.steps(updates=2, during="training").step) == [1, 1]


def test_a_daemon_seals_what_was_left_in_it(store, start_daemon):
    assert len(plain("values", store)) == 40
    start_daemon(store=store)
    assert len(plain("values", store)) == len(analysis.open_run(store).values()) == 48


def copy_spool(name):
    return shutil.copytree(ROOT / "tests/stored" / name, Path("spool"))


@pytest.mark.parametrize("name", ["spool-without-version", *(f"spool-{n}" for n in range(1, SPOOL_VERSION + 1))])
def test_a_spool_is_delivered(name, shared_daemon):
    run_id, store = deliver_spool(copy_spool(name), shared_daemon.endpoint, None)
    run = analysis.open_run(store, run_id)
    assert (run.name, run.info.state, run.info.reason) == ("spooled", "finished", None)
    assert list(run.values(nodes="double")["mean"]) == [2, 4, 6] and len(run.timings()) == len(run.steps()) == 3
    np.testing.assert_array_equal(run.tensor("double", 2), np.full(4, 6.0))


def test_a_new_spool_has_its_version_and_a_later_one_is_kept():
    spool = Spool(Path("spool"), {})
    spool.write("steps", 1, b"[]", b"")
    spool.close()
    label = Path("spool/stream.json")
    assert json.loads(label.read_text()) == dict(spool_version=SPOOL_VERSION)
    label.write_text(json.dumps(dict(spool_version=SPOOL_VERSION + 1)))
    with pytest.raises(ValueError, match=f"has spool version {SPOOL_VERSION + 1}, .* upgrade it"):
        deliver_spool(Path("spool"), None, Path("store"))
    assert Path("spool/steps.1").exists()


def test_a_spool_that_was_cut_short_says_what_it_lacks():
    steps = max(copy_spool(f"spool-{SPOOL_VERSION}").glob("steps.*"))
    steps.write_bytes(steps.read_bytes()[:-1])
    deliver_spool(Path("spool"), None, Path("store"))
    run = analysis.open_run("store")
    assert len(run.values()) == 3 and "the last rows of `steps` are lost" in run.info.reason
