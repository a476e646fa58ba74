"""What the recorder asks of a framework."""

import abc
import contextlib
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from numpy.typing import NDArray

from tracer.core.calls import Call
from tracer.core.gaps import Mark
from tracer.core.later import Later
from tracer.core.nodes import Form, Node
from tracer.core.steps import Step

Reading = tuple[Form, bytes | Later[bytes] | None, NDArray[Any] | Later[NDArray[Any]] | None]
"""A tensor's form, packed statistics and elements, as far as the level asks and the tensor allows."""


class StepListener:
    def begin_step(self) -> None:
        """Forgets the last step."""

    def end_step(self, step: Step) -> None:
        """Hands over what it held back. A flush calls this early, so it may come twice."""


class Adapter(StepListener, abc.ABC):
    tensors: tuple[type, ...]
    records: tuple[type, ...] = ()
    """Classes whose attributes hold a node's tensors."""

    @abc.abstractmethod
    def output(self, call: Call, position: int, index: int, tensor: Any) -> None:
        """Records a tensor that `call` returned, and arranges to see its gradient."""

    def produced(self, producers: dict[Hashable, Any], tensor: Any, node: Node) -> None:
        if type(anchor := self.anchor(tensor)).__weakrefoffset__:
            producers[id(tensor)] = weakref.ref(anchor), node

    def anchor(self, tensor: Any) -> Any:
        """What lives as long as `tensor`, and so shows that an `id` still means it."""
        return tensor

    def sources(self, producers: dict[Hashable, Any], tensor: Any) -> Iterable[Node]:
        """The nodes that `tensor` came from."""
        reference, node = producers.get(id(tensor), (None, None))
        return [node] if reference and reference() is self.anchor(tensor) else []

    def fetch(self) -> bool:
        """Waits for the rows that are still on a device. Returns whether they came before the recorder's deadline."""
        return True

    def apply(self) -> None:
        """Installs the hooks that the recorder's settings need, and removes the others."""

    def renamed(self, model: Any) -> None:
        """`watch` has given a model a name."""

    @abc.abstractmethod
    def to_array(self, tensor: Any) -> NDArray[Any] | None:
        """The elements, valid until the program goes on; None if there are none to read."""

    @abc.abstractmethod
    def form(self, tensor: Any) -> Form: ...

    @abc.abstractmethod
    def copy(self, tensor: Any) -> Any:
        """What the program's later writes do not change."""

    def without_gradients(self) -> contextlib.AbstractContextManager[Any]:
        """For an observer's code, which must not add to the program's graph."""
        return contextlib.nullcontext()

    def blame(self, error: BaseException) -> None:
        """In checked mode, reports a fault that may have led to the program's exception."""

    def mark_gaps(self, tensor: Any, mark: Mark) -> bool:
        """Begins to look for leaks from this padding, and returns whether it can."""
        return False
