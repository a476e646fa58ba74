"""Makes a stored spool with the nodetrace that Python imports: python make_spool.py NAME. Keep the earlier ones."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# No collector listens, so the job leaves all its rows in its spool.
TRAINING = """
import socket, sys, numpy, tracer
sys.orig_argv, socket.gethostname = ["python", "train.py"], lambda: "trainer"
tracer.configure(run="spooled", collector="ipc:///nowhere/socket")
tracer.set_trace_level(1000000)
tracer.set_node_timing(True)
double = tracer.node(name="double")(lambda x: 2 * x)
for step in range(3):
    double(numpy.full(4, 1.0 + step))
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        variables = os.environ | dict(XDG_RUNTIME_DIR=folder)
        subprocess.run([sys.executable, "-c", TRAINING], cwd=folder, env=variables, check=True)
        (spool,) = Path(folder, "traces/_spool").iterdir()
        shutil.copytree(spool, Path(__file__).with_name(sys.argv[1]), ignore=shutil.ignore_patterns("lock"))
