"""Hands node events to the program's own code: op hooks and debuggers. They see what `values` would record."""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tracer.core import source
from tracer.core.adapter import Adapters
from tracer.core.calls import Call, Step
from tracer.core.faults import DeferredError
from tracer.core.nodes import Node
from tracer.core.threads import Threads
from tracer.protocol.tables import PHASES


@dataclass(frozen=True)
class NodeView:
    """One tensor of a node, as a hook or the debugger sees it."""

    name: str
    op_name: str
    shape: tuple[int, ...]
    dtype: str
    output: int
    kind: str
    module: str | None
    phase: str
    step: int
    file: str | None
    line: int | None

    @property
    def uid(self) -> str:
        """A node's name is already unique."""
        return self.name


@dataclass
class Event:
    outputs: list[tuple[NodeView, Any]]
    """In forward, all that the node returned. In backward, the one gradient that has just been computed."""
    call: Call | None = None
    inputs: dict[str, Any] = field(default_factory=dict)

    @property
    def node(self) -> NodeView:
        return self.outputs[0][0]


class Observer(abc.ABC):
    wants_inputs = False

    @abc.abstractmethod
    def observe(self, event: Event) -> None: ...


class Observers:
    """The op hooks and debuggers of a run. Add and remove them through `Core`, which also installs their hooks."""

    def __init__(self, adapters: Adapters, threads: Threads, deferred: DeferredError) -> None:
        self.all: tuple[Observer, ...] = ()
        self._adapters = adapters
        self._threads = threads
        self._deferred = deferred

    def add(self, observer: Observer) -> None:
        self.all = (*self.all, observer)

    def remove(self, observer: Observer) -> None:
        self.all = tuple(other for other in self.all if other is not observer)

    def keep_inputs(self, call: Call, inputs: Any, parameters: Any = (), may_change: bool = True) -> None:
        """An in-place node overwrites its input, so a debugger needs a copy from before."""
        if any(observer.wants_inputs for observer in self.all):
            with self._untraced():
                found = self._adapters.tensors_in(inputs)
                kept = [adapter.copy(tensor) if may_change else tensor for adapter, tensor in found]
            call.inputs = {f"input {index}": tensor for index, tensor in enumerate(kept)} | dict(parameters)

    def after_call(self, call: Call, result: Any) -> None:
        inputs, call.inputs = call.inputs or {}, None
        call.line = call.line or source.user_line()
        tensors = [tensor for _, tensor in self._adapters.tensors_in(result)]
        views = [self._view(call.step, call.node, call, call.node.site.phase, *entry) for entry in enumerate(tensors)]
        if views:
            self._deliver(Event(list(zip(views, tensors, strict=True)), call, inputs))

    def tensor(self, step: Step, node: Node, call: Call | None, phase: int, index: int, tensor: Any) -> None:
        """A gradient, or a parameter's value."""
        self._deliver(Event([(self._view(step, node, call, phase, index, tensor), tensor)], call))

    def run(self, function: Callable[..., None], *args: Any) -> None:
        """Runs the program's own code from inside a hook. What that code computes is no node."""
        if not self._threads.current.ignores_hooks:
            with self._untraced():
                try:
                    function(*args)
                except Exception as error:
                    self._deferred.defer(error)

    def _deliver(self, event: Event) -> None:
        for observer in self.all:
            self.run(observer.observe, event)

    def _view(self, step: Step, node: Node, call: Call | None, phase: int, index: int, tensor: Any) -> NodeView:
        adapter, site = self._adapters.owner_of(tensor), node.site
        assert adapter is not None
        shape, dtype, _ = adapter.form(tensor)
        file, line = call.line if call and call.line else node.source
        place = site.kind, site.module, PHASES[phase], step.number, file, line
        return NodeView(node.name, site.op or site.kind, shape, dtype, index, *place)

    def _untraced(self) -> contextlib.ExitStack:
        thread, stack = self._threads.current, contextlib.ExitStack()
        stack.callback(setattr, thread, "ignores_hooks", thread.ignores_hooks)
        thread.ignores_hooks = True
        for adapter in self._adapters:
            stack.enter_context(adapter.without_gradients())
        return stack
