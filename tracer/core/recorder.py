"""Follows the calls of nodes, for any adapter."""

from time import perf_counter_ns
from types import FrameType

from tracer.core import source
from tracer.core.adapter import Adapters
from tracer.core.calls import Call, Step
from tracer.core.faults import Faults
from tracer.core.nodes import Names, Site
from tracer.core.observers import Observers
from tracer.core.rows import Row
from tracer.core.threads import ThreadState
from tracer.core.writer import RowWriter
from tracer.protocol.place_file import NO_NODE


class Recorder:
    """An adapter's hooks call `enter` and `exit` around each node. The recorder gives the call its name, its parent,
    its position and its time, and has the adapters read what it returned. It keeps no state of its own."""

    def __init__(
        self, names: Names, adapters: Adapters, writer: RowWriter, observers: Observers, faults: Faults
    ) -> None:
        self._names = names
        self._adapters = adapters
        self._writer = writer
        self._observers = observers
        self._faults = faults

    def enter(
        self,
        thread: ThreadState,
        step: Step,
        site: Site,
        inputs: object,
        owner: int = 0,
        frame: FrameType | None = None,
    ) -> Call:
        """Appends the call to its step, and makes it the thread's running call."""
        repeats = step.repeats
        repeat = repeats[site] = repeats[site] + 1 if site in repeats else 0  # no call, so no other thread gets between
        node = site.nodes[repeat] if repeat < len(site.nodes) else self._names.node(site, repeat)
        call = thread.running_call = Call(node, step, thread.running_call, owner, frame)
        step.calls.append(call)
        if not node.announced and step.plan.is_followed:
            call.facts = self._describe(call, inputs)
            thread.place.file.add_node(node.index, node.name, call.facts["file"], call.facts["line"])
        thread.place.enter(node.index)
        return call

    def start(self, thread: ThreadState, call: Call, paused_ns: int, inputs: object = None) -> None:
        """The last thing that a hook does before the node runs: it resumes the program clock, and times the call."""
        step = call.step
        if not step.plan.timing:
            thread.tracer_ns = perf_counter_ns() - paused_ns
            return
        if step.device_clock:
            step.device_clock.enter(call, inputs)
        call.began_ns = paused_ns
        now_ns = call.start_ns = perf_counter_ns()
        thread.tracer_ns = now_ns - paused_ns

    def exit(self, thread: ThreadState, call: Call, result: object, paused_ns: int) -> None:
        """Ends the call, and records what it returned."""
        self.end(thread, call, result, paused_ns)
        self.record_outputs(call, result)

    def end(self, thread: ThreadState, call: Call, result: object, paused_ns: int) -> None:
        node, step, parent = call.node, call.step, call.parent
        thread.running_call, call.frame = parent, None
        thread.place.enter(parent.node.index if parent else NO_NODE)
        position = call.position = next(step.positions)
        if not node.announced and call.facts:
            self._writer.announce(node, step, position, call.facts)
        if not call.began_ns:
            return
        if step.device_clock:
            step.device_clock.exit(call, result)
            return
        total_ns = paused_ns - call.began_ns
        if parent:
            parent.children_ns += total_ns
        if node.selected:
            self_ns = total_ns - call.children_ns
            self._writer.time(step, node, position, node.site.phase, call.start_ns, total_ns, self_ns)

    def record_outputs(self, call: Call, result: object) -> None:
        step = call.step
        is_read = step.plan.reads and call.node.selected
        if not is_read and step.producers is None:
            return
        try:
            for index, (adapter, tensor) in enumerate(self._adapters.tensors_in(result)):
                if step.producers is not None:
                    adapter.produced(step.producers, tensor, call.node)
                if is_read:
                    adapter.output(call, call.position, index, tensor)
        except Exception as error:
            self._faults.report("values", error)
        if is_read and step.plan.is_observed:
            self._faults.call("observers", self._observers.after_call, call, result)

    def _describe(self, call: Call, inputs: object) -> Row:
        producers = call.step.track_producers()
        found = self._adapters.tensors_in(inputs)
        sources = [node.name for adapter, tensor in found for node in adapter.sources(producers, tensor)]
        file, line = source.user_line(call.frame)
        parent = call.parent.node.name if call.parent else None
        return dict(parent=parent, inputs=list(dict.fromkeys(sources)), file=file, line=line)
