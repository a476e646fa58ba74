"""Lets a tool call the program's code without a trace: no rows in its run, and no use of its random numbers."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tracer import session
from tracer.core.internals import DYNAMO

Rewind = Callable[[], None]


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Runs what `torch.compile` has compiled eagerly. Nothing is compiled before PyTorch has loaded its compiler."""
    if DYNAMO not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[Any] = sys.modules["torch"].compiler.set_stance("force_eager")
    return stance


@contextlib.contextmanager
def untraced() -> Iterator[Rewind]:
    """Yields a function that puts the global random generators back to where they are now."""
    with contextlib.ExitStack() as stack:
        states: list[tuple[Callable[[Any], object], Any]] = [
            (random.setstate, random.getstate()),
            (np.random.set_state, np.random.get_state(legacy=False)),
        ]
        if "torch" in sys.modules:
            from tracer.tools import stand_ins

            stack.enter_context(stand_ins.ops_unseen())
            states += stand_ins.random_states()

        if session.current:
            stack.enter_context(session.current.core.paused())

        def rewind() -> None:
            for restore, state in states:
                restore(state)

        stack.callback(rewind)
        yield rewind
