"""Real processes for the tests: daemons, training scripts and the command line."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import fork_server
import pandas as pd

ROOT = Path(__file__).parents[2]
COLLECTOR = shutil.which("collector", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
WITH_TORCH = ("torch", "torch._dynamo")

# A program that needs no torch, and so starts quickly.
NUMPY_PROGRAM = """
import os, signal, sys, time
import numpy as np
import tracer

@tracer.node
def layer(x):
    return x + 1
"""


class Daemon:
    def __init__(self, store, endpoint=None, env=None, prefix=(), options=()):
        self.store, self.env = Path(store), env
        self.command = [*prefix, COLLECTOR, "serve", "--dir", str(store), *(["--listen", endpoint] if endpoint else [])]
        self.command += options
        self.start()

    def start(self):
        env = {**os.environ, **(self.env or {})}
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
        )
        self.banner = self.process.stdout.readline()
        assert "listening" in self.banner, self.process.stderr.read()
        self.endpoint = self.banner.split()[2]

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def stop(self):
        """Returns what it wrote to stderr."""
        if self.process.returncode is not None:
            return ""
        self.process.terminate()
        return self.process.communicate(timeout=30)[1]


def write_script(folder, *parts, name="train.py"):
    path = Path(folder, name)
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return path


def start_python(*args, env=None, prefix=(), **options):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen(
        [*prefix, sys.executable, *map(str, args)], env={**os.environ, **(env or {})}, **pipes, **options
    )


def run_command(*command, env=None, status=0, **options):
    env = {**os.environ, **(env or {})}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240, env=env, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def python(*args, **options):
    return run_command(sys.executable, *args, **options)


def forked(libraries, *args, env=None, status=0):
    done = fork_server.run(libraries, list(map(str, args)), {**os.environ, **(env or {})})
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def collector(*args, **options):
    """Each fork imports DuckDB itself: an old one starts a thread as it is imported, and would wait for it at exit."""
    return forked(("pandas", "pyarrow.dataset", "pyarrow.parquet", "jinja2", "typer"), COLLECTOR, *args, **options)


def python_with_torch(*args, **options):
    """For a program that does not care whether torch was imported before it began."""
    return forked(WITH_TORCH, *args, **options)


def start_with_torch(*args, env, stderr):
    """As `python_with_torch`, without waiting for it. `stderr` is a path."""
    variables = os.environ | {name: str(value) for name, value in env.items()}
    return fork_server.Fork(WITH_TORCH, list(map(str, args)), variables, [os.devnull, os.path.abspath(stderr)])


def plain(table, store="traces"):
    """A table as plain pandas reads it."""
    return pd.read_parquet(Path(store, table))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_s=30):
    give_up_at = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "timed out"
        time.sleep(0.05)
    return result
