"""Credits backward time to the call whose forward made each op.

Autograd numbers its nodes as the forward pass makes them, and the engine runs them in falling order. So the
backward pass falls into stretches that each belong to one call, and one hook at the end of each stretch times it.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter_ns
from typing import Any, Generic, TypeVar

from tracer.adapters.torch import direct, internals
from tracer.adapters.torch.device.timeline import Spent, Timeline
from tracer.adapters.torch.internals import GraphNode
from tracer.adapters.torch.node_threads import NodeThreads
from tracer.core.calls import Call, Lane
from tracer.core.nodes import Node
from tracer.core.recorder import Recorder
from tracer.core.steps import MAX_STEP_NODES, Step
from tracer.protocol.tables import BACKWARD

_Owner = TypeVar("_Owner")
_TAPE_STEPS = 8
"""A graph may be older than the step of its backward pass (a GAN's generator). Older ones get no backward times."""


class Tape(Generic[_Owner]):
    """Which call or op was running when one thread made each autograd node."""

    def __init__(self) -> None:
        self.starts: list[int] = [-1]
        self._owners: list[_Owner | None] = [None]
        self._steps: list[tuple[Step | None, int]] = []

    def mark(self, sequence: int, owner: _Owner | None) -> None:
        if self.starts[-1] >= sequence:
            self._owners[-1] = owner
        else:
            self.starts.append(sequence)
            self._owners.append(owner)

    def owner(self, sequence: int) -> _Owner | None:
        return self._owners[bisect_right(self.starts, sequence) - 1]

    def begin(self, step: Step | None) -> None:
        """Forgets old steps. A step that goes on and on counts as several."""
        if self._steps and self._steps[-1][0] is step and self.starts[-1] - self._steps[-1][1] < MAX_STEP_NODES:
            return
        self._steps.append((step, self.starts[-1]))
        if len(self._steps) > _TAPE_STEPS:
            del self._steps[0]
            kept = max(bisect_right(self.starts, self._steps[0][1]) - 1, 1)
            del self.starts[1:kept], self._owners[1:kept]


def tape_of(lane: Lane) -> Tape[Call]:
    tape: Tape[Call] = lane.tape or Tape()
    lane.tape = tape
    return tape


class Stopwatch:
    """Times one backward pass, with any that are nested in it."""

    def __init__(self, recorder: Recorder, threads: NodeThreads, spent: Spent, step: Step, builds_graph: bool) -> None:
        self._timeline: Timeline | None = recorder.timeline
        self._lanes = recorder.lanes
        self._lane = lane = recorder.lanes.lane
        self._threads = threads
        self._guarded = partial(recorder.guarded, "timing")
        self._spent = spent
        self._step = step
        self._builds_graph = builds_graph
        self._handles: list[Any] = []
        self._last_ns = perf_counter_ns()
        self._last_own_ns = lane.own_ns
        self._log: list[tuple[Call | None, int, int]] = []
        # Python that runs between two ops finds the caches cold, and takes several times as long as in a loop after.
        self._logs_directly = bool(direct.note_time) and not (self._timeline or builds_graph or step.reads)
        if builds_graph:
            self.note_maker(None)

    def hook(self, roots: Iterable[GraphNode], every_node: bool) -> None:
        """`every_node` is for a pass that runs only a part of the graph."""
        nodes, leaves = walk_graph(roots)
        if self._threads.has_marked:
            lanes = [self._threads.lane_of(node) for _, node in nodes]
            owners = [tape_of(lane).owner(sequence) for lane, (sequence, _) in zip(lanes, nodes, strict=True)]
            every_node |= len(set(lanes)) > 1  # the numbers of two threads do not tell in which order the nodes run
        else:
            owners = list(map(tape_of(self._lane).owner, (sequence for sequence, _ in nodes)))
        at_end: Callable[..., None] = partial(self._guarded, self.credit)
        if self._logs_directly and direct.note_time:
            at_end = partial(direct.note_time, self._log, perf_counter_ns, self._lane)
        for at, (sequence, node) in enumerate(nodes):
            call = owners[at]
            if every_node or at + 1 == len(nodes) or owners[at + 1] is not call:
                # A leaf accumulates its gradient right after its last consumer has run.
                last = leaves.get(sequence, [])
                credit = partial(at_end, call)
                self._handles += [
                    end.register_hook(credit) for end in ([node, *last] if every_node else last or [node])
                ]

    def credit(self, call: Call | None, *_: Any) -> None:
        """The time since the last credit belongs to `call`."""
        if self._timeline:
            self._timeline.mark(call, BACKWARD)
            if call and call.backward_position < 0:
                self._place(call)
        else:
            self._log.append((call, perf_counter_ns(), self._lane.own_ns))
            self.read_log()
        if self._builds_graph:  # so do the nodes that this thread has made since then, for a double backward
            tape = tape_of(self._lanes.lane)
            tape.mark(tape.starts[-1], call)
            self.note_maker(None)
        self._last_ns = perf_counter_ns()

    def note_maker(self, call: Call | None) -> None:
        """The nodes that this thread makes from now on belong to `call`."""
        lane = self._lanes.lane
        tape = tape_of(lane)
        if lane is not self._lane:  # no forward pass ever trims the tape of autograd's own thread
            tape.begin(self._step)
            self._threads.note_work(lane)
        tape.mark(internals.next_sequence(), call)

    def read_log(self) -> None:
        for call, now_ns, own_ns in self._log:
            if call is not None:
                elapsed_ns = max(now_ns - self._last_ns - (own_ns - self._last_own_ns), 0)
                if spent := self._spent.get(call):
                    spent[1] += elapsed_ns
                else:
                    self._spent[call] = [self._last_ns, elapsed_ns]
                    if call.backward_position < 0:
                        self._place(call)
            self._last_ns, self._last_own_ns = now_ns, own_ns
        self._log.clear()

    def credit_running_node(self) -> None:
        if (node := internals.running_graph_node()) is not None:
            self.credit(tape_of(self._threads.lane_of(node)).owner(internals.sequence_of(node)))

    def stop(self) -> None:
        self.read_log()
        for handle in self._handles:
            handle.remove()
        if self._builds_graph:
            self.note_maker(self._lane.top)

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
    nodes.sort(key=_first, reverse=True)
    leaves: dict[int, list[GraphNode]] = {}
    for leaf, sequence in last_consumer.items():
        leaves.setdefault(sequence, []).append(leaf)
    return nodes, leaves


def _first(pair: tuple[int, GraphNode]) -> int:
    return pair[0]


def write_rows(recorder: Recorder, step: Step, spent: Spent, phase: int) -> None:
    """Adds each call's own time to its ancestors' totals."""
    rows: dict[Node, list[int]] = {}
    for owner, (start_ns, self_ns) in spent.items():
        call: Call | None = owner
        while call:
            if (row := rows.get(call.node)) is None:
                position = call.backward_position if phase == BACKWARD else getattr(call, "position", -1)
                row = rows[call.node] = [position, start_ns, 0, 0]
            row[2] += self_ns
            call = call.parent
        rows[owner.node][3] += self_ns
    for node, (position, start_ns, total_ns, self_ns) in rows.items():
        if node.selected and position >= 0:
            recorder.time(step, node, position, phase, start_ns, total_ns, self_ns)
    spent.clear()
