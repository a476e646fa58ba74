"""Runs Python programs in forks of a process that has already imported some large libraries.

A short program spends nearly all its time importing pandas or torch. Its fork is still a process of its own, with its
own variables, directory, output and exit, and it imports nodetrace afresh.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TIMEOUT_S = 240


class Fork:
    """Like `subprocess.Popen([sys.executable, *args], start_new_session=True)`, for a script, `-m` or `-c`.

    `outputs` are the paths of the files for its stdout and its stderr.
    """

    def __init__(self, libraries, args, env, outputs):
        self.args, self.returncode = args, None
        self._folder = tempfile.TemporaryDirectory()
        self._status = Path(self._folder.name, "status")
        request = dict(args=args, env=env, cwd=os.getcwd(), outputs=outputs, status=str(self._status))
        server = _server(libraries)
        print(json.dumps(request), file=server.stdin, flush=True)
        self.pid = int(server.stdout.readline())

    def wait(self, timeout=TIMEOUT_S):
        give_up_at = time.monotonic() + timeout
        while self.returncode is None:
            if self._status.exists():
                self.returncode = int(self._status.read_text())
                self._folder.cleanup()
            elif time.monotonic() > give_up_at:
                self.kill()
                raise subprocess.TimeoutExpired(self.args, timeout)
            else:
                time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def run(libraries, args, env):
    """Like `subprocess.run([sys.executable, *args])`."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"{folder}/stdout", f"{folder}/stderr"]
        status = Fork(libraries, args, env, outputs).wait()
        return subprocess.CompletedProcess(args, status, *(Path(output).read_text() for output in outputs))


@functools.cache
def _server(libraries):
    command = [sys.executable, "-P", __file__, *libraries]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/")
    atexit.register(server.communicate)
    return server


def _next_request():
    """Returns only in a child."""
    status_files = {}
    while True:
        if select.select([sys.stdin], [], [], 0.01 if status_files else None)[0]:
            request = json.loads(sys.stdin.readline() or os._exit(0))
            status_file = request.pop("status")
            if (child := os.fork()) == 0:
                return request
            status_files[child] = status_file
            print(child, flush=True)
        while status_files and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            path = status_files.pop(ended[0])
            with contextlib.suppress(FileNotFoundError):  # nobody waits for it any more
                Path(f"{path}.new").write_text(str(os.waitstatus_to_exitcode(ended[1])))
                os.rename(f"{path}.new", path)


def _become(args, env, cwd, outputs):
    os.setsid()
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = [sys.executable, *args]
    if args[0] == "-m":
        sys.argv = args[1:]
        sys.path.insert(0, cwd)
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    elif args[0] == "-c":
        sys.argv = ["-c", *args[2:]]
        exec(args[1], dict(__name__="__main__"))
    else:
        sys.argv = args
        sys.path.insert(0, os.path.dirname(args[0]))
        runpy.run_path(args[0], run_name="__main__")


if __name__ == "__main__":
    for library in sys.argv[1:]:
        importlib.import_module(library)
    gc.freeze()
    _become(**_next_request())
