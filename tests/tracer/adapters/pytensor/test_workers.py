"""Worker processes join the run of the process that compiled their functions."""

import importlib.util
import json

import pytest
from support import collector, python, write_script

import analysis

WORKERS = """
import multiprocessing, sys
import pytensor, pytensor.tensor as pt, tracer

if __name__ == "__main__":
    tracer.set_trace_level(1000)
    tracer.set_graph_recording(True)
    x = pt.vector()
    here, there = (pytensor.function([x], op(x), mode="FAST_COMPILE") for op in (pt.sin, pt.cos))
    here([1.0])
    workers = [multiprocessing.get_context(sys.argv[1]).Process(target=there, args=([0.0],)) for _ in range(2)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
"""
SAMPLING = """
import sys
import numpy as np, pymc as pm, tracer

def sample():
    with pm.Model():
        spread = pm.HalfNormal("spread")
        pm.Normal("y", pm.Normal("mean"), spread, observed=[0.3, 1.2, 0.8])
        options = dict(chains=2, cores=2, random_seed=0, progressbar=False, compute_convergence_checks=False)
        return pm.sample(20, tune=20, nuts_sampler="pymc", mp_ctx=sys.argv[1], **options).posterior["mean"].values

if __name__ == "__main__":
    plain = sample()
    tracer.set_trace_level(1000)
    tracer.set_checked_mode(True)
    tracer.set_graph_recording(True)
    np.testing.assert_allclose(sample(), plain, rtol=1e-6)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_are_ranks(tmp_path, method):
    python(write_script(tmp_path, WORKERS), method)
    (run_id,) = analysis.list_runs("traces").id
    run = analysis.open_run("traces", run_id)
    assert (run.info.ranks, run.info.state) == ([0, 1, 2], "finished")
    assert run.values(nodes="function@2/cos")[["rank", "abs_sum"]].to_numpy().tolist() == [[1, 1], [2, 1]]
    assert json.loads(collector("audit", "--json").stdout)[0]["verdict"] == "clear"


@pytest.mark.skipif(not importlib.util.find_spec("pymc"), reason="PyMC needs Python 3.12: ./dev test-newest")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_pymc_samples_as_it_does_untraced(tmp_path, method):
    python(write_script(tmp_path, SAMPLING), method)
    run = analysis.open_run("traces")
    assert run.info.ranks == [0, 1, 2] and run.alarms().empty
    for rank in (1, 2):
        assert len(run.steps(rank=rank)) > 40 and set(run.values(rank=rank).phase) == {"forward", "backward"}
    assert "earlier" in set(run.rewrites().scope)
    assert json.loads(collector("audit", "--json").stdout)[0]["verdict"] == "clear"
