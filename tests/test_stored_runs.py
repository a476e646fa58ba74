"""Runs that earlier versions stored must open in this one. tests/stored/make.py made them."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, collector, plain

import analysis
from tracer.protocol.tables import FORMAT_VERSION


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


def test_a_daemon_seals_what_was_left_in_it(store, start_daemon):
    assert len(plain("values", store)) == 40
    start_daemon(store=store)
    assert len(plain("values", store)) == len(analysis.open_run(store).values()) == 48
