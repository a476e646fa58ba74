"""Passes the flags of `python -m tracer` on to the processes in which the program runs itself again."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from tracer import api
from tracer.core.patch import Patch
from tracer.guard import guard


class _Flags:
    """multiprocessing pickles its configuration for each spawned child. Unpickling this arms the child's run."""

    def __init__(self, chosen: dict[str, Any]) -> None:
        self._chosen = chosen

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._chosen,)


def pass_on(chosen: dict[str, Any], words: list[str]) -> None:
    """`chosen` has the values of the flags, and `words` has the same flags as a command line."""
    process: Any = multiprocessing.current_process()
    process._config["nodetrace"] = _Flags(chosen)

    def wrap(start: Callable[..., None]) -> Callable[..., None]:
        def start_traced(self: object, args: Any, *rest: Any, **options: Any) -> None:
            with guard():
                args = _with_tracer(args, words, options.get("cwd"))
            start(self, args, *rest, **options)

        return start_traced

    Patch(subprocess.Popen, "__init__", wrap)


def _arrive(chosen: dict[str, Any]) -> _Flags:
    with guard():
        api.take_flags(chosen)  # the script's top level has run by now
    return _Flags(chosen)


def _with_tracer(command: Any, words: list[str], cwd: Any) -> Any:
    """Puts `-m tracer` into a command that runs this same program, as Lightning's does for each further rank.

    Any other command is returned as it is.
    """
    is_text = isinstance(command, list | tuple) and all(isinstance(word, str | os.PathLike) for word in command)
    parts = list(map(os.fsdecode, command)) if is_text else []
    if parts[:1] != [sys.executable]:
        return command
    at = next((at for at, word in enumerate(parts) if at and (word == "-m" or not word.startswith("-"))), None)
    if at is None or not _is_this_program(parts[at:], os.fsdecode(cwd or "")):
        return command
    return [*parts[:at], "-m", "tracer", *words, *parts[at:]]


def _is_this_program(program: list[str], cwd: str) -> bool:
    """`program` begins with a script's path, or with `-m` and a module's name."""
    main = sys.modules["__main__"]
    if program[0] == "-m":
        name = main.__spec__.name if main.__spec__ else None
        return name is not None and program[1:2] in ([name], [name.removesuffix(".__main__")])
    file = getattr(main, "__file__", None)
    return file is not None and os.path.realpath(os.path.join(cwd, program[0])) == os.path.realpath(file)
