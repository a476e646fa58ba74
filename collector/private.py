"""A private collector, which the tracer starts as: python -P private.py DIRECTORY ENDPOINT JOB_PID PIPE

The job is not its parent, and so gets no exit status. It learns of a failure from a byte on the descriptor PIPE.
"""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path

import psutil


def main(directory: str, endpoint: str, job_pid: str) -> None:
    from collector.server import Server

    try:
        job = psutil.Process(int(job_pid))
    except psutil.NoSuchProcess:
        return
    try:
        # The job prints what goes wrong here, as it does for any collector.
        with Server(Path(directory), log=lambda message: None) as server:
            server.open_store()
            server.listen(endpoint)
            server.serve(is_orphaned=lambda: _has_ended(job))
    except OSError as error:
        sys.exit(f"collector: {error}")
    finally:
        Path(endpoint.removeprefix("ipc://") + ".lock").unlink(missing_ok=True)


def _has_ended(job: psutil.Process) -> bool:
    try:
        return not job.is_running() or job.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _import_our(package: str) -> None:
    """PYTHONPATH may hold a user's own module of this name."""
    spec = importlib.util.spec_from_file_location(package, Path(__file__).parents[1] / package / "__init__.py")
    assert spec and spec.loader
    sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[package])


if __name__ == "__main__":
    *arguments, pipe = sys.argv[1:]
    try:
        _import_our("tracer")
        _import_our("collector")
        main(*arguments)
    except BaseException:
        with contextlib.suppress(BrokenPipeError):
            os.write(int(pipe), b"!")
        raise
    os._exit(0)  # all is on disk, and the job is waiting
