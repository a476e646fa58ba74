"""Makes the stored run of today's format version. Run it once for each new version, and keep the earlier runs."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tracer.protocol.tables import FORMAT_VERSION

# Rank 0 finishes. Rank 1 dies with its collector, so that its last rows are in live files.
TRAINING = """
import glob, os, socket, sys, time, torch, tracer
sys.orig_argv, socket.gethostname, rank = ["python", "train.py"], lambda: "trainer", int(os.environ["RANK"])
tracer.set_trace_level(1000000)
tracer.set_node_timing(True)
model = tracer.watch(torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.ReLU()), "Net")
torch.nn.init.constant_(model[0].weight, 0.5)
for step in range(3):
    tracer.step()
    model(torch.full((1, 2), 1.0 + step + 10 * rank)).sum().backward()
    if step == 1:
        assert tracer.flush()
if rank == 1:
    tracer.step()
    while not glob.glob("traces/_live/steps/*/*.parquet"):
        time.sleep(0.1)
    os.kill(sys.modules["tracer.session"].current.sender._destination._private._process._pid, 9)
    os._exit(0)
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for rank in "01":
            variables = dict(TRACER_RUN_ID="stored", TRACER_DIR="traces", RANK=rank, XDG_RUNTIME_DIR=folder)
            subprocess.run([sys.executable, "-c", TRAINING], cwd=folder, env=os.environ | variables, check=True)
        target = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
        shutil.copytree(Path(folder, "traces"), target, ignore=shutil.ignore_patterns("_writers", "_ledgers", "_board"))
