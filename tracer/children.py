"""Passes the flags of `python -m tracer` on to the processes that the program spawns."""

import multiprocessing
from typing import Any

from tracer import api
from tracer.guard import guard


class _Flags:
    """multiprocessing pickles its configuration for each spawned child. Unpickling this arms the child's run."""

    def __init__(self, chosen: dict[str, Any]) -> None:
        self._chosen = chosen

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._chosen,)


def pass_on(chosen: dict[str, Any]) -> None:
    process: Any = multiprocessing.current_process()
    process._config["nodetrace"] = _Flags(chosen)


def _arrive(chosen: dict[str, Any]) -> _Flags:
    with guard():
        api.take_flags(chosen)  # the script's top level has run by now
    return _Flags(chosen)
