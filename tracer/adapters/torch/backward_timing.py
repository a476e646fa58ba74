"""Credits backward time to the call whose forward made each op.

Autograd numbers its nodes as the forward pass makes them, and the engine runs them in falling order. So the
backward pass falls into stretches that each belong to one call, and one hook at the end of each stretch times it.
"""

from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from time import perf_counter_ns

from torch.utils.hooks import RemovableHandle

from tracer.adapters.torch import direct, internals
from tracer.adapters.torch.device.timeline import Spent
from tracer.adapters.torch.internals import GraphNode
from tracer.adapters.torch.node_threads import NodeThreads
from tracer.core.assembly import Core
from tracer.core.calls import Call, Step
from tracer.core.nodes import Node
from tracer.core.writer import RowWriter
from tracer.protocol.place_file import NO_NODE
from tracer.protocol.tables import BACKWARD


class Stopwatch:
    """Times one backward pass, with any that are nested in it. Its hooks append to a log that is read later."""

    def __init__(self, core: Core, node_threads: NodeThreads, spent: Spent, step: Step, builds_graph: bool) -> None:
        self._device_clock = step.device_clock
        self._threads = core.threads
        self._caller = core.threads.current
        self._node_threads = node_threads
        self._spent = spent
        self._step = step
        self._builds_graph = builds_graph
        self._handles: list[RemovableHandle] = []
        self._last_ns = perf_counter_ns()
        self._last_tracer_ns = self._caller.tracer_ns
        self._log: list[tuple[Call | None, int, int]] = []
        self._faults = core.faults
        if builds_graph:
            self.note_maker(None)

    def hook(self, roots: Iterable[GraphNode], every_node: bool) -> None:
        """`every_node` is for a pass that runs only a part of the graph."""
        at_end: Callable[..., None] = self._faults.guard("timing", self._end_stretch)
        # Python that runs between two ops finds the caches cold, and takes several times as long as in a loop after.
        if direct.note_time and not (self._device_clock or self._builds_graph or self._step.plan.reads):
            at_end = partial(direct.note_time, self._log, perf_counter_ns, self._caller)
        nodes, leaves = walk_graph(roots)
        threads = [self._caller] * len(nodes)
        if self._node_threads.has_marked:
            threads = [self._node_threads.thread_of(node) for _, node in nodes]
            every_node |= len(set(threads)) > 1  # the numbers of two threads do not tell in which order the nodes run
        calls = [thread.makers.maker_of(sequence) for thread, (sequence, _) in zip(threads, nodes, strict=True)]
        if calls and calls[0]:
            self._caller.place.enter(calls[0].node.index)
        for (sequence, node), call, next_call in zip(nodes, calls, [*calls[1:], None], strict=False):
            if every_node or next_call is not call or sequence == nodes[-1][0]:
                # A leaf accumulates its gradient right after its last consumer has run.
                last = leaves.get(sequence, [])
                credit = partial(at_end, call, next_call.node.index if next_call else NO_NODE)
                ends = [node, *last] if every_node else last or [node]
                self._handles += [end.register_hook(credit) for end in ends]

    def _end_stretch(self, call: Call | None, next_node: int, *_: object) -> None:
        self._caller.place.enter(next_node)
        self.credit(call)

    def credit(self, call: Call | None) -> None:
        """The time since the last credit belongs to `call`."""
        if self._device_clock:
            self._device_clock.mark(call, BACKWARD)
            if call and call.backward_position < 0:
                self._place(call)
        else:
            self._log.append((call, perf_counter_ns(), self._caller.tracer_ns))
            self.read_log()
        if self._builds_graph:  # so do the nodes that this thread has made since then, for a double backward
            makers = self._threads.current.makers
            makers.mark(makers.starts[-1], call)
            self.note_maker(None)
        self._last_ns = perf_counter_ns()

    def note_maker(self, call: Call | None) -> None:
        """The nodes that this thread makes from now on belong to `call`."""
        thread = self._threads.current
        if thread is not self._caller:  # no forward pass ever trims the makers of autograd's own thread
            thread.makers.begin(self._step)
            self._node_threads.note_work(thread)
        thread.makers.mark(internals.next_sequence(), call)

    def read_log(self) -> None:
        for call, now_ns, tracer_ns in self._log:
            if call is not None:
                elapsed_ns = max(now_ns - self._last_ns - (tracer_ns - self._last_tracer_ns), 0)
                self._spent.setdefault(call, [self._last_ns, 0])[1] += elapsed_ns
                if call.backward_position < 0:
                    self._place(call)
            self._last_ns, self._last_tracer_ns = now_ns, tracer_ns
        self._log.clear()

    def credit_running_node(self) -> None:
        node = internals.running_graph_node()
        if node is not None:
            self.credit(self._node_threads.thread_of(node).makers.maker_of(internals.sequence_of(node)))

    def stop(self) -> None:
        self.read_log()
        for handle in self._handles:
            handle.remove()
        if self._builds_graph:
            self.note_maker(self._caller.running_call)

    def _place(self, call: Call) -> None:
        if call.parent and call.parent.backward_position < 0:
            self._place(call.parent)
        call.backward_position = next(self._step.positions)


def walk_graph(roots: Iterable[GraphNode]) -> tuple[list[tuple[int, GraphNode]], dict[int, list[GraphNode]]]:
    """The graph's nodes in the order in which they will run, and the leaves that follow each."""
    nodes, last_consumer = [], dict[GraphNode, int]()
    pending = [root for root in dict.fromkeys(roots) if type(root) is not internals.AccumulateGrad]
    seen = set(pending)
    for node in pending:
        sequence = internals.sequence_of(node)
        nodes.append((sequence, node))
        for following, _ in node.next_functions:
            if type(following) is internals.AccumulateGrad:
                if last_consumer.setdefault(following, sequence) > sequence:
                    last_consumer[following] = sequence
            elif following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
    nodes.sort(key=itemgetter(0), reverse=True)
    leaves: dict[int, list[GraphNode]] = {}
    for leaf, sequence in last_consumer.items():
        leaves.setdefault(sequence, []).append(leaf)
    return nodes, leaves


def write_rows(writer: RowWriter, step: Step, spent: Spent, phase: int) -> None:
    """Adds each call's own time to its ancestors' totals."""
    rows: dict[Node, list[int]] = {}
    for owner, (start_ns, self_ns) in spent.items():
        call: Call | None = owner
        while call:
            if (row := rows.get(call.node)) is None:
                position = call.backward_position if phase == BACKWARD else call.position
                row = rows[call.node] = [position, start_ns, 0, 0]
            row[2] += self_ns
            call = call.parent
        rows[owner.node][3] += self_ns
    for node, (position, start_ns, total_ns, self_ns) in rows.items():
        if node.selected and position >= 0:
            writer.time(step, node, position, phase, start_ns, total_ns, self_ns)
    spent.clear()
