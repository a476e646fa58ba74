"""The event log. Most steps repeat the one before, so the hooks only append, and the rows are made later, in bulk."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer.core.calls import Call
from tracer.core.threads import ThreadState
from tracer.core.writer import RowWriter

EVENT = np.dtype([("program_ns", np.int64), ("real_ns", np.int64), ("position", np.int64)])


class CallOrder:
    """The calls inside one outermost call, as they were named when they last ran one by one through the `Recorder`."""

    def __init__(self, root: Call, calls: Sequence[Call], callees: Sequence[weakref.ref[Any]]) -> None:
        """`calls` are in the order in which they began. Number 0 stands for the root, and they count from 1."""
        numbers = {call: number for number, call in enumerate([root, *calls])}
        self.calls = [(call.node, numbers[call.parent or root], call.owner) for call in calls]
        self.repeats = {call.node.site: call.node.site.nodes.index(call.node) for call in calls}
        events: list[tuple[bool, int]] = []
        running = [0]
        for number, (_, parent, _) in enumerate([*self.calls, (root.node, 0, 0)], 1):
            while running[-1] != parent:
                events.append((False, running.pop()))
            events.append((True, number))
            running.append(number)
        events.pop()  # the entry that was added to end the last calls
        self.expected = [(callees[number - 1], is_entry, number) for is_entry, number in events]
        self.running_after = [number if is_entry else self.calls[number - 1][1] for is_entry, number in events]
        nodes = [root.node, *(call.node for call in calls)]
        self.nodes_after = [nodes[number].index for number in self.running_after]
        indices = {event: index for index, event in enumerate(events)}
        self.entries, self.exits = (
            np.array([indices[is_entry, number] for number in range(1, len(calls) + 1)]) for is_entry in (True, False)
        )
        self.parents = np.array([parent for _, parent, _ in self.calls])
        self.node_indices = np.array([call.node.index for call in calls])


class EventLog:
    """One outermost call that is expected to repeat a `CallOrder`. `kernel/events.c` appends its events.

    It is closed when that call ends, or earlier, at the first event that is not the expected one. The calls that are
    running then go on through the `Recorder`, as if they had begun there.
    """

    def __init__(
        self,
        order: CallOrder,
        root: Call,
        thread: ThreadState,
        writer: RowWriter,
        autograd: tuple[Callable[[], int], Callable[[], bool]],
        wrapped: object,
        wants_outputs: bool,
    ) -> None:
        """`autograd` gives the next node's number and the grad mode. `wrapped` is a callee for which `root` stands."""
        self._order, self._thread, self._writer = order, thread, writer
        self._step = step = root.step
        self._is_timed = step.plan.timing
        self.calls = calls = [root]
        for node, parent, owner in order.calls:
            calls.append(Call(node, step, calls[parent], owner))
        step.repeats.update(order.repeats)
        self._events = bytearray(EVENT.itemsize * len(order.expected))
        self._sequences: list[int] = []
        place = order.expected, calls, self._events, self._sequences, thread, step
        self.state: tuple[object, ...] = *place, *autograd, autograd[1](), wrapped, wants_outputs, order.nodes_after

    @property
    def is_complete(self) -> bool:
        return len(self._sequences) == len(self._order.expected)

    def close(self) -> None:
        order, step, calls, count = self._order, self._step, self.calls, len(self._sequences)
        entered = int(order.entries.searchsorted(count))
        step.calls += calls[1 : entered + 1]
        for call in calls[entered + 1 :]:
            step.take_back_repeat(call.node.site)
        if self._is_timed and count:
            self._thread.makers.mark_all(self._sequences, [calls[number] for number in order.running_after[:count]])
            self._write_times(entered, count)

    def _write_times(self, entered: int, count: int) -> None:
        order, calls, events = self._order, self.calls, np.frombuffer(self._events, EVENT)
        has_ended = order.exits[:entered] < count
        entries, exits = events[order.entries[:entered]], events[order.exits[:entered]]
        total_ns = (exits["program_ns"] - entries["program_ns"]) * has_ended
        children_ns = np.bincount(order.parents[:entered], total_ns, entered + 1).astype(np.int64)
        calls[0].children_ns += int(children_ns[0])
        for at in np.flatnonzero(~has_ended).tolist():
            calls[at + 1].began_ns, calls[at + 1].start_ns, _ = entries[at].item()
            calls[at + 1].children_ns += int(children_ns[at + 1])
        is_written = has_ended & [call.node.selected for call in calls[1 : entered + 1]]
        self_ns = total_ns - children_ns[1:]
        columns = order.node_indices[:entered], exits["position"], entries["real_ns"], total_ns, self_ns
        self._writer.forward_times(self._step, *(column[is_written] for column in columns))
