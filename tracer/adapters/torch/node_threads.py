"""Which thread made each node of the autograd graph.

We find the call or the op behind a node by its sequence number, and each thread counts those by itself. Nearly all
nodes come from the thread that calls `backward`. But on a GPU the backward pass runs on a thread of autograd's own,
and that thread makes nodes too: when a reentrant checkpoint runs its modules again, and under `create_graph=True`.
Those nodes get their thread's state as metadata.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.internals import GraphNode
from tracer.core.threads import ThreadState

_KEY = "nodetrace_thread"


class NodeThreads:
    """Tells whose `Makers` know an autograd node. The hook around the engine reports each pass to it."""

    def __init__(self, caller: ThreadState) -> None:
        self.caller = caller
        """The state of the thread that called the latest backward pass."""
        self.has_marked = False
        """Whether any node has ever been marked. Asking a node for its metadata is slow."""
        self.worker: ThreadState | None = None
        """The state of another thread that has made nodes in the current pass."""
        self._marked_until: dict[ThreadState, int] = {}

    def thread_of(self, node: GraphNode) -> ThreadState:
        return node.metadata.get(_KEY, self.caller) if self.has_marked else self.caller

    def begin_pass(self, thread: ThreadState) -> None:
        self.caller, self.worker = thread, None

    @contextlib.contextmanager
    def called_by(self, thread: ThreadState) -> Iterator[None]:
        caller, self.caller = self.caller, thread
        try:
            yield
        finally:
            self.caller = caller

    def note_work(self, thread: ThreadState) -> None:
        """This thread has noted the owner of some nodes that it made inside a backward pass."""
        if thread is not self.caller:
            self.worker = thread

    def before_nested_pass(self, thread: ThreadState, roots: Any) -> None:
        """A pass inside a pass runs through nodes that this thread has just made."""
        if thread is not self.caller:
            fresh = range(self._marked_until.get(thread, 0), internals.next_sequence())
            self._marked_until[thread] = fresh.stop
            self._mark(graph_nodes(roots), thread, lambda node: internals.sequence_of(node) in fresh)

    def after_graph_building_pass(self, starts: Iterable[Any], results: Iterable[Any] | None) -> None:
        """`starts` are the pass's roots and their gradients. Without `results`, those went to the leaves' `.grad`."""
        if self.worker:
            old = _reachable(graph_nodes(starts), lambda node: True)
            gradients = results or [node.variable.grad for node in old if type(node) is internals.AccumulateGrad]
            self._mark(graph_nodes(gradients), self.worker, lambda node: node not in old)

    def _mark(self, roots: list[GraphNode], thread: ThreadState, is_new: Callable[[GraphNode], bool]) -> None:
        for node in _reachable(roots, lambda node: type(node) is not internals.AccumulateGrad and is_new(node)):
            node.metadata.setdefault(_KEY, thread)
            self.has_marked = True


def graph_nodes(roots: Iterable[Any]) -> list[GraphNode]:
    """Of tensors or of gradient edges."""
    nodes = (tensors.graph_node_of(root) if isinstance(root, torch.Tensor) else root and root.node for root in roots)
    return [node for node in nodes if node is not None]


def _reachable(roots: list[GraphNode], is_wanted: Callable[[GraphNode], bool]) -> set[GraphNode]:
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in found and is_wanted(node):
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found
