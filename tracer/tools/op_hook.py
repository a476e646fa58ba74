"""`tracer.register_op_hook`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tracer import session
from tracer.core.observers import Event, NodeView, Observer
from tracer.guard import guard


class OpHook(Observer, AbstractContextManager["OpHook"]):
    """The handle of a registered callback. A `with` block removes it at its end."""

    def __init__(self, callback: Callable[[NodeView, str, Any], object]) -> None:
        if not callable(callback):
            raise TypeError(f"register_op_hook() takes a function of (node, phase, value), not {callback!r:.100}")
        self._callback = callback

    def observe(self, event: Event) -> None:
        for node, tensor in event.outputs:
            try:
                self._callback(node, node.phase, tensor)
            except Exception as error:
                error.add_note(f"tracer: raised by an op hook at {node.name}, {node.phase}, step {node.step}")
                raise

    def remove(self) -> None:
        """Stops calling the callback.

        Example:

            hook = tracer.register_op_hook(lambda node, phase, value: print(node.name))
            model(x)
            hook.remove()
        """
        if session.current:
            with guard("observers"):
                session.current.core.set_observing(self, False)

    def __exit__(self, *error: object) -> None:
        self.remove()
