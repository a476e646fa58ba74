"""Runs Python programs in forks of a process that has already imported some large libraries.

A short program spends nearly all its time importing pandas or torch. Its fork is still a process of its own, with its
own variables, directory, output and exit, and it imports nodetrace afresh.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TIMEOUT_S = 240


def run(libraries, args, env):
    """Like `subprocess.run([sys.executable, *args])`, for a script or for `-m MODULE`."""
    server = _server(libraries)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"{folder}/stdout", f"{folder}/stderr"]
        print(json.dumps(dict(args=args, env=env, cwd=os.getcwd(), outputs=outputs)), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(args, status, *(Path(output).read_text() for output in outputs))


@functools.cache
def _server(libraries):
    command = [sys.executable, "-P", __file__, *libraries]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/")
    atexit.register(server.communicate)
    return server


def _next_request():
    """Returns only in a child."""
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        signal.signal(signal.SIGALRM, lambda *_, child=child: os.kill(child, signal.SIGKILL))
        signal.alarm(TIMEOUT_S)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.alarm(0)
        print(status, flush=True)
    os._exit(0)


def _become(args, env, cwd, outputs):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = [sys.executable, *args]
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = args
        sys.path.insert(0, os.path.dirname(args[0]))
        runpy.run_path(args[0], run_name="__main__")


if __name__ == "__main__":
    for library in sys.argv[1:]:
        importlib.import_module(library)
    gc.freeze()
    _become(**_next_request())
