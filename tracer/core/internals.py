"""The private names that code outside the adapters needs: those of multiprocessing, and the name of Dynamo's module."""

import multiprocessing
from typing import Any

DYNAMO = "torch._dynamo"
"""Nothing has been compiled before this module is loaded."""


def spawn_index() -> int | None:
    """The first argument of the function that torch.multiprocessing.spawn runs in this process."""
    process: Any = multiprocessing.current_process()
    if getattr(getattr(process, "_target", None), "__module__", None) != "torch.multiprocessing.spawn":
        return None
    return next((arg for arg in process._args if type(arg) is int), None)


def parent_and_child_number() -> tuple[int, int]:
    """The parent's process id, and the number that multiprocessing has given this process among its children."""
    process: Any = multiprocessing.current_process()
    return process._parent_pid, process._identity[-1]


def process_config() -> dict[str, object]:
    """What multiprocessing pickles for each child that it spawns."""
    process: Any = multiprocessing.current_process()
    config: dict[str, object] = process._config
    return config
