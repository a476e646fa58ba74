"""Daemons and jobs for the collector's benchmarks, kept apart from the user's own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


@contextlib.contextmanager
def scratch(parent=None):
    """A directory for the store. Sockets and keys get a short one of their own."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(dir=parent) as folder, tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        for name in [name for name in os.environ if name.startswith("TRACER_")]:
            del os.environ[name]
        os.environ.update(XDG_RUNTIME_DIR=runtime, XDG_CONFIG_HOME=runtime, TRACER_STRICT="1", OMP_NUM_THREADS="1")
        try:
            yield Path(folder)
        finally:
            os.environ.clear()
            os.environ.update(before)


def start_daemon(store, *options):
    """Returns the process and its endpoint, once it listens."""
    command = [sys.executable, "-P", "-m", "collector", "serve", "--dir", str(store), *options]
    daemon = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    return daemon, daemon.stdout.readline().split()[2]


def start_job(code, *args, **variables):
    command = [sys.executable, "-c", code, *map(str, args)]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)


def private_collector_of(pid):
    """It is not the job's child, but has the job's number as its last argument but one."""
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        if len(command) == 7 and command[2].endswith("private.py") and command[-2] == str(pid):
            return process
    raise LookupError(f"process {pid} has no private collector")


def end(*processes):
    for process in processes:
        process.kill()
        process.wait()


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def peak_bytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
