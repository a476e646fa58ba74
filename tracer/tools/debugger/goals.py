"""What the debugger runs to: the meaning of `n` and of each kind of `u`."""

import difflib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.core.observers import Event, NodeView
from tracer.protocol.tables import PHASES

Goal = Callable[[Event], bool]
"""Whether to stop at this event."""


class Mistake(Exception):
    """A command that cannot be followed. The message says why."""


def _is_computed(node: NodeView) -> bool:
    """Nothing computes a parameter's value, and all are read at once, so stepping passes over them."""
    return node.kind != "parameter" or node.phase != "forward"


def libraries() -> dict[str, Any]:
    """For the user's own code."""
    return {"np": np} | {name: sys.modules[name] for name in ("torch",) if name in sys.modules}


def nodes_on(text: str = "") -> Goal:
    if text and not (text.isascii() and text.isdigit() and len(text) < 19 and int(text)):
        raise Mistake(f"n takes a number of nodes, 1 or more, not {text!r}")
    left = int(text or 1)

    def is_reached(event: Event) -> bool:
        nonlocal left
        left -= _is_computed(event.node)
        return not left

    return is_reached


def phase(letter: str) -> Goal:
    wanted = next(name for name in PHASES if name.startswith(letter))
    return lambda event: event.node.phase == wanted and _is_computed(event.node)


def condition(text: str, to_array: Callable[[Any], NDArray[Any] | None]) -> Goal:
    try:
        test = eval(compile(text, "<u>", "eval"), libraries())
        inspect.signature(test).bind("arg", "node")
    except Exception as error:
        raise Mistake(f"{_explained(error)}. Write, say: u lambda arg, node: np.var(arg) > 1") from None

    def is_reached(event: Event) -> bool:
        for node, tensor in event.outputs:
            try:
                if (array := to_array(tensor)) is not None and test(array, node):
                    return True
            except Exception as error:
                raise Mistake(f"the lambda failed at {node.name}: {_explained(error)}") from None
        return False

    return is_reached


class Named:
    """A node's name, with or without its model's; a module's path; or else the end of a name."""

    def __init__(self, name: str, known: set[str], seen: set[str], has_ops: bool, step: int) -> None:
        spellings = {spelling for full in known for spelling in _spellings(full)}
        self._name, self._is_an_end = name, name not in spellings
        # An op or a repeated call is known only once it has run, so here only its module can be checked.
        owner = name.partition("/")[0].partition("#")[0]
        if not any(map(self._is_meant, known)):
            if owner and not any(owner in _spellings(full) or _ends_in(full, owner) for full in known):
                near = difflib.get_close_matches(name, spellings, cutoff=0.5) or sorted(known)[:3]
                raise Mistake(f"there is no node {name!r}. Did you mean {', '.join(near)}?")
            if "/" in name and not has_ops:
                raise Mistake(f'{name!r} names an op, and ops are nodes only after tracer.configure(nodes="op")')
        self._last_step = None if any(map(self._is_meant, seen)) else step + 1

    def __call__(self, event: Event) -> bool:
        node = event.node
        if self._is_meant(node.name) or (node.kind == "module" and node.module == self._name):
            return True
        if self._last_step is not None and node.step > self._last_step and _is_computed(node):
            raise Mistake(
                f"{self._name} did not run in a whole step. Give the same command again to keep waiting for it."
            )
        return False

    def _is_meant(self, full: str) -> bool:
        return self._name in _spellings(full) or (self._is_an_end and _ends_in(full, self._name))


def _spellings(name: str) -> tuple[str, str]:
    return name, name.partition(".")[2] or name


def _ends_in(full: str, end: str) -> bool:
    return full.endswith((f".{end}", f"/{end}"))


def _explained(error: Exception) -> str:
    return f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
