"""Raises an error at a chosen call inside the tracer, to see whether it reaches the program."""

import contextlib
import inspect
import sys
from pathlib import Path
from typing import NamedTuple

import tracer

_TRACER = str(Path(tracer.__file__).parent)
_PUBLIC = str(Path(tracer.api.__file__))

GUARD = {
    *("Faults.call", "Features.works", "TrainingHooks._guarded", "Checker.run", "Records.guarded"),
    *("BackwardPasses.enter", "BackwardPasses.leave", "BackwardPasses.undo_on_failure", "BackwardPasses.undo"),
    *("BackwardPasses.undo_all", "DeferredError.raise_now", "unseen.__exit__"),
}
"""The guard's own functions, those that count the passes around it, the one that raises the user's alarms, and the one
that gives the program its grad mode back after a fault."""
PARTS_OF_HOOKS = {
    *("OpFollower._run", "_run", "Execution.run", "Replay.run_for_real", "_hand_over", "Execution._take"),
    *("_Callback._mark", "TrainingHooks._wrap_engine.<locals>.follow_backward"),
}
"""A hook hands its whole work to these. Each must guard what it calls, as a hook does."""
INTERPRETER = "Interpreter.run_node"
"""In checked mode it takes the place of `torch.compile`'s eager backend, and the program cannot go on without it."""


class Injected(Exception):
    pass


class Place(NamedTuple):
    hook: str
    """The function of ours that PyTorch called."""
    path: tuple[str, ...]
    """The calls that lead from it to the function that is to fail."""


def _place_of(frame):
    names = []
    while frame and frame.f_code.co_filename.startswith(_TRACER):
        if frame.f_code.co_filename == _PUBLIC:
            return None
        names.append(frame.f_code.co_qualname)
        frame = frame.f_back
    if not names or names[0] in GUARD | PARTS_OF_HOOKS:
        return None
    hook, *path = reversed(names)
    if hook == INTERPRETER and GUARD.isdisjoint(path):
        return None
    return Place(hook, tuple(name for name in path if name not in GUARD | PARTS_OF_HOOKS))


@contextlib.contextmanager
def _at_each_call(action):
    def on_call(frame, event, argument):
        code = frame.f_code
        if code.co_filename.startswith(_TRACER) and not code.co_flags & inspect.CO_GENERATOR:
            action(_place_of(frame))

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def places_in(program):
    found = {}
    with _at_each_call(found.setdefault):
        program()
    return [place for place in found if place and place.path]


@contextlib.contextmanager
def failing_at(wanted):
    """Fails once, since Python drops a trace function that raises. Yields a list that then has the place."""

    def fail(place):
        if place == wanted:
            reached.append(place)
            raise Injected

    reached = []
    with _at_each_call(fail):
        yield reached
