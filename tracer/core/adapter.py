"""What the core asks of a framework, and which adapter takes which tensor."""

import abc
import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator
from types import FrameType
from typing import Any

from numpy.typing import NDArray

from tracer.core.calls import Call
from tracer.core.gaps import Mark
from tracer.core.later import Later
from tracer.core.leaves import leaves
from tracer.core.nodes import Form, Node
from tracer.core.steps import StepListener

Stack = list[tuple[FrameType, int]]
"""Frames with their lines, the innermost first."""


class Adapter(StepListener, abc.ABC):
    """The base of each framework's adapter. It installs hooks in its framework, and reads that framework's tensors."""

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
        """Waits for the rows that are still on a device. Returns whether they came before the deadline."""
        return True

    def apply(self) -> None:
        """Installs the hooks that the features need, and removes the others."""

    def tick(self) -> None:
        """Comes about twice a second, on the sender's thread."""

    def read_stack(self, stack: Stack) -> dict[str, Any]:
        """The columns of a place that this framework can tell from a stack. It may be called on another thread."""
        return {}

    def runs_ahead_of_a_device(self) -> bool:
        return False

    def renamed(self, model: Any) -> None:
        """`watch` has given a model a name."""

    @abc.abstractmethod
    def to_array(self, tensor: Any) -> NDArray[Any] | None:
        """The elements, valid until the program goes on; None if there are none to read."""

    def number(self, tensor: Any) -> float | Later[float | None] | None:
        """The value of a tensor of one element, without waiting for a device; None if it cannot be read."""
        array = self.to_array(tensor)
        return None if array is None else float(array.item())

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


class Adapters:
    """The adapters of one run. A node of one framework may return the tensors of another."""

    def __init__(self) -> None:
        self.by_name: dict[str, Adapter] = {}
        self._by_type: dict[type, Adapter] = {}
        self._tensors: tuple[type, ...] = ()
        self._records: tuple[type, ...] = ()

    def __iter__(self) -> Iterator[Adapter]:
        return iter(list(self.by_name.values()))

    def add(self, name: str, adapter: Adapter) -> None:
        self.by_name[name] = adapter
        self._tensors += adapter.tensors
        self._records += adapter.records

    def owner_of(self, tensor: object) -> Adapter | None:
        owner = self._by_type.get(type(tensor))
        if owner is None:
            owner = next((adapter for adapter in self if isinstance(tensor, adapter.tensors)), None)
            if owner:
                self._by_type[type(tensor)] = owner
        return owner

    def tensors_in(self, value: object) -> list[tuple[Adapter, Any]]:
        """Each tensor in a node's inputs or outputs, however they are nested, with its adapter."""
        owner = self._by_type.get(type(value))
        if owner:
            return [(owner, value)]
        found = [(self.owner_of(tensor), tensor) for tensor in leaves(value, self._tensors, self._records)]
        return [(adapter, tensor) for adapter, tensor in found if adapter]
