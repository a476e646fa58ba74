"""Rows for `runs`: what ran, where, and how it ended. Environment variables are left out, as they hold secrets."""

import importlib.metadata
import os
import platform
import socket
import subprocess
import sys
import time
from typing import NamedTuple

from tracer.core.rows import Row
from tracer.protocol.tables import FORMAT_VERSION

_PACKAGES = ("numpy", "torch", "jax", "flax", "pytensor", "pymc", "transformers", "lightning", "accelerate")


class Ending(NamedTuple):
    """How a rank's run ends."""

    state: str = "finished"
    reason: str | None = None
    outcome: str = "completed"
    error: BaseException | None = None
    awaits_status: bool = False
    """True if the process is exiting, and nothing has told with which status."""


def first_row(name: str | None, kernel: str) -> Row:
    versions = {"python": platform.python_version(), "nodetrace": importlib.metadata.version("nodetrace")}
    versions |= {
        package: getattr(sys.modules[package], "__version__", "?") for package in _PACKAGES if package in sys.modules
    }
    return dict(
        state="live",
        time_ns=time.time_ns(),
        name=name,
        format_version=FORMAT_VERSION,
        command=sys.orig_argv,
        cwd=os.getcwd(),
        host=socket.gethostname(),
        pid=os.getpid(),
        versions=[f"{package}=={version}" for package, version in versions.items()],
        git_commit=_git_commit(),
        kernel=kernel,
    )


def loaded_versions(*packages: str) -> list[str]:
    """For a graph record. Only its own compiler's packages belong there, or another's advisories would match it."""
    loaded = [package for package in packages if sys.modules.get(package)]
    return [f"{package}=={getattr(sys.modules[package], '__version__', '?')}" for package in loaded]


def last_row(ending: Ending) -> Row:
    return dict(
        state=ending.state,
        reason=ending.reason,
        outcome=ending.outcome,
        time_ns=time.time_ns(),
        format_version=FORMAT_VERSION,
    )


def _git_commit() -> str | None:
    """Of the main script's checkout, or else of the working directory's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    for directory in (script and os.path.dirname(script), "."):
        try:
            command = ["git", "rev-parse", "HEAD"]
            return subprocess.check_output(
                command, cwd=directory or ".", stderr=subprocess.DEVNULL, text=True, timeout=2
            ).strip()
        except (OSError, subprocess.SubprocessError):
            continue
    return None
