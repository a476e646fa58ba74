"""Turns the node events of any adapter into rows."""

import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter_ns
from types import FrameType
from typing import Any, TypeVar

from numpy.typing import NDArray

from tracer.core import source, statistics
from tracer.core.adapter import Adapter, Reading, StepListener
from tracer.core.budget import FIRST_STEPS, Budget
from tracer.core.calls import Call, Lane, Lanes
from tracer.core.gaps import Gaps
from tracer.core.later import Later
from tracer.core.leaves import leaves
from tracer.core.meter import Meter
from tracer.core.nodes import Names, Node, Site
from tracer.core.notes import Notes
from tracer.core.observers import Observers
from tracer.core.rows import Row, RowBuffer
from tracer.core.settings import STATISTICS, TENSORS, Settings
from tracer.core.steps import Step, Steps
from tracer.protocol.tables import PHASES, TIMING, VALUE_KEY

_T = TypeVar("_T")
_pack_value_key = VALUE_KEY.pack
_pack_timing = TIMING.pack
_TICK_EVERY_NS = 400_000_000
DEVICE_PATIENCE_S = 30
"""How long we wait for a device that hangs, where the program has given no timeout."""


class Recorder:
    def __init__(self, settings: Settings, on_step: Callable[[Step], None], renew: Callable[[], "Recorder"]) -> None:
        self.settings = settings
        self.renew = renew
        """Ends this run, and returns the recorder of a new one with the same settings."""
        self.rows = RowBuffer()
        self.notes = Notes(self.rows, lambda: self.steps.current.number if self.steps.current else 0)
        self.names = Names(self.rows.names, settings.selects)
        self.meter = Meter()
        self.budget = Budget(self.meter, self.notes)
        self.steps: Steps = Steps(
            self.rows, self.notes, self.meter, self._begin_step, self._end_step, self.budget.account
        )
        self.lanes = Lanes()
        self.adapters: dict[str, Adapter] = {}
        self.identity: Callable[[], tuple[str, int]] = lambda: ("", 0)
        """How the `collector` command is told of this run, and this process's rank. Set once the run is open."""
        self.keep_record: Callable[[dict[str, list[Row]]], None] = lambda tables: None
        """Set by the sender, for the copy in the job's own directory."""
        self.observers = Observers(self)
        self.is_armed = True
        """False while it serves only observers, and keeps no rows."""
        self.has_model = False
        self.tracing = False
        """Whether any node is to be recorded, checked or observed."""
        self.is_resting = False
        """Whether the current step is passed over, and nothing else wants its nodes."""
        self.ticks: list[Callable[[], None]] = []
        """The sender's thread calls these twice a second."""
        self.must_see_steps = False
        """Keeps the hooks while nothing is recorded."""
        self.checking = self.observing = self.recording = False
        self.gaps = Gaps()
        self.timeline: Any = None
        """If a device keeps this step's time, what takes the end of each stretch and the call that it belongs to."""
        self.listeners: list[StepListener] = []
        self.is_closing = self.closed = self.is_paused = self.is_capturing = False
        self.kernels = [statistics.KERNEL]
        """What has computed statistics so far. The last is the one that the run names."""
        self.on_new_kernel: Callable[[], None] = lambda: None
        self._deadline: float | None = None
        self._on_step = on_step
        self._unsampled_training = self._tick_at_ns = 0
        self._broken: set[str] = set()
        self._adapter_of: dict[type, Adapter | None] = {}
        self._tensors: tuple[type, ...] = ()
        self._records: tuple[type, ...] = ()
        self._refresh()

    # Settings

    def add(self, name: str, adapter: Adapter) -> None:
        self.adapters[name] = adapter
        self.listeners.append(adapter)
        self._adapter_of.clear()
        self._tensors += adapter.tensors
        self._records += adapter.records
        adapter.apply()

    def apply(self, settings: Settings) -> None:
        if (settings.include, settings.exclude) != (self.settings.include, self.settings.exclude):
            self.names.select(settings.selects)
        if settings.level < TENSORS or self.settings.level < TENSORS:  # full tensors are asked for in short windows
            self.budget.owed_steps = FIRST_STEPS * (settings.level >= TENSORS)
        self.settings, self.observers.are_stale = settings, False
        self._refresh()
        if not self.tracing:
            self.lanes = Lanes()  # calls in progress will not report their end
            if self.steps.current:
                self.steps.current.has_graph = False  # nor will we see the next minibatch's call
        for adapter in self.adapters.values():
            adapter.apply()

    def settle(self, final: bool, timeout_s: float | None = None) -> bool:
        """Brings all that is known into the row buffer. Returns whether the devices delivered theirs in time."""
        if self.is_capturing:
            return False  # a question to the device would spoil the capture
        self._deadline = time.monotonic() + (DEVICE_PATIENCE_S if timeout_s is None else timeout_s)
        try:
            self.steps.settle(final)
            return all([self.fetching(adapter.fetch) for adapter in self.adapters.values()])  # noqa: C419
        finally:
            self._deadline = None

    def time_left_s(self) -> float | None:
        """How much longer we may wait for a device; None outside `settle`."""
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def fetching(self, fetch: Callable[[], bool]) -> bool:
        """Unlike `guarded`, this goes on after any fault, since rows of earlier steps may still be on their way."""
        try:
            return self.closed or self.is_capturing or fetch()
        except Exception as error:
            self.fault("values", error)
            return True

    def close(self, timeout_s: float | None = None) -> bool:
        self.is_closing = True
        try:
            return self.settle(True, timeout_s)
        finally:
            self.closed = True
            self.apply(self.settings)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Sees nothing for a while. Its hooks, and the calls in progress, stay as they are."""
        was_paused, lanes = self.is_paused, self.lanes
        self.is_paused, self.lanes = True, Lanes()
        self._refresh()
        try:
            yield
        finally:
            self.is_paused, self.lanes = was_paused, lanes
            if not was_paused:
                self.apply(self.settings)

    @contextlib.contextmanager
    def keeping_out(self) -> Iterator[None]:
        """For the time in which a device's work is captured to be replayed later, as in a CUDA graph."""
        timeline, self.timeline, self.is_capturing = self.timeline, None, True
        try:
            with self.paused():
                yield
        finally:
            self.timeline, self.is_capturing = timeline, False

    @contextlib.contextmanager
    def following_capture(self) -> Iterator[Step]:
        """Like `keeping_out`, but the nodes are followed as at level 1000. They go to a step that is never stored."""
        before = self.steps, self.lanes, self.timeline
        number = self.steps.current.number + 1 if self.steps.current else 0
        self.steps = Steps(RowBuffer(), self.notes, Meter(), lambda step: None, self._end_captured, lambda *_: (0, 0))
        self.lanes, self.timeline, self.is_capturing = Lanes(), None, True
        try:
            self.steps.begin_by_hand(number)
            step = self.steps.at_node()
            step.is_sampled, step.values = True, []
            self.apply(self.settings)
            for listener in self.adapters.values():
                listener.begin_step()
            yield step
        finally:
            self.steps.settle(final=True)
            (self.steps, self.lanes, self.timeline), self.is_capturing = before, False
            self.apply(self.settings)

    def _end_captured(self, step: Step) -> None:
        for listener in self.adapters.values():
            listener.end_step(step)

    def use_kernel(self, name: str) -> None:
        if name not in self.kernels:
            self.kernels.append(name)
            self.on_new_kernel()

    def fault(self, probe: str, error: Exception, message: str | None = None) -> None:
        """A fault of our own switches `probe` off, and never reaches the program."""
        if self.settings.strict:
            raise error
        self._broken.add(probe)
        self._refresh()
        place = "".join(f" at {f.filename}:{f.lineno}" for f in traceback.extract_tb(error.__traceback__)[-1:])
        self.notes.once(
            f"fault in {probe}",
            message
            or f"{probe} switched off by a fault{place}: {type(error).__name__}: {error}. "
            "Training goes on; TRACER_STRICT=1 shows the traceback.",
        )

    def tick(self, sender_ns: int) -> None:
        """On the sender's thread, with its CPU time so far."""
        self.meter.sender_ns = sender_ns
        if (now_ns := perf_counter_ns()) > self._tick_at_ns:
            self._tick_at_ns = now_ns + _TICK_EVERY_NS
            self.steps.quiet_steps = 0  # so that listeners, the sender and the budget hear of a step now and then
            for callback in self.ticks:
                callback()

    def guarded(self, probe: str, handler: Callable[..., _T], *args: Any) -> _T | None:
        try:
            return handler(*args) if self.works(probe) else None
        except Exception as error:
            self.fault(probe, error)
            return None

    def works(self, probe: str) -> bool:
        return not (self.closed or self.is_paused) and self._broken.isdisjoint((probe, "tracing"))

    def _refresh(self) -> None:
        self._level = self.settings.level if self.works("values") else 0
        self._timing = self.settings.timing and self.works("timing")
        self.checking = self.settings.checked and self.works("checked mode")
        self.recording = self.settings.record and self.works("graph recording")
        # An alarm opens its debugger in the middle of a step, too late to hook the gradients of earlier nodes.
        may_debug = self.checking and self.settings.on_alarm == "debug"
        self.observing = (bool(self.observers.all) or may_debug) and self.works("observers")
        if self.is_capturing:  # whatever the settings are now, since they may change before a replay
            self._level = STATISTICS if self.works("values") else 0
            self._timing = self.checking = self.observing = False
        self.tracing = bool(self._level or self._timing or self.checking or self.observing)
        self.tracing |= self.must_see_steps and self.works("tracing")
        self.budget.share, self.steps.quiet_steps = self.settings.budget, 0
        if step := self.steps.current:
            self._equip(step)

    def _equip(self, step: Step) -> None:
        step.level, step.timing = (self._level, self._timing) if step.is_sampled else (0, False)
        step.is_observed, step.reads = self.observing, self.observing or bool(step.level)
        step.is_usual = 0 < step.level < TENSORS and not (self.observing or self.gaps.marks or self.is_capturing)
        step.is_followed = step.reads or step.timing or self.checking
        self.is_resting = self.tracing and not (step.is_sampled or step.is_followed)

    def _sample(self, step: Step) -> None:
        settings, steps = self.settings, self.steps
        # Validation shifts the numbers of the steps, in one run or on one rank, but not the count of those that train.
        count = steps.train_steps if step.began_training or step.follows_training else step.number
        is_due = step.number % settings.every == 0
        count = count // settings.every if self._level or self._timing else 0  # any budget chooses 0
        kind = self._level, self._timing, self.checking, settings.nodes, step.began_training
        # With several optimizers, as in a GAN, a model's gradients may come in the step after its call.
        step.is_sampled = self.budget.choose(kind, count, is_due, in_pairs=steps.has_many_optimizers)
        self._equip(step)
        if self.is_resting and settings.every > 1:
            steps.quiet_steps = (-step.number - 1) % settings.every
        else:
            steps.quiet_steps = self.budget.count_passed_after(count) if self.is_resting else 0
        self.meter.begin(self.lanes.lane, step.is_followed and self.budget.wants_clocks())
        if self.checking and settings.budget:
            self.notes.once(
                "checks and budget",
                f"checked mode looks at every step, whatever that costs: budget={settings.budget:g} spaces only "
                "the recording.",
            )

    def _begin_step(self, step: Step) -> None:
        self._on_step(step)
        if self.observers.are_stale:
            self.apply(self.settings)
        self._sample(step)
        self.gaps.begin_step()
        for listener in self.listeners:
            listener.begin_step()

    def _end_step(self, step: Step) -> None:
        for listener in self.listeners:
            listener.end_step(step)
        if not step.written:
            self._note_empty_choices(step)

    def _note_empty_choices(self, step: Step) -> None:
        if step.calls and (self.settings.include or self.settings.exclude) and not self.names.selects_any():
            example = step.calls[-1].node.name
            choice = f"include={list(self.settings.include)} and exclude={list(self.settings.exclude)}"
            self.notes.once(f"no node in {choice}", f"{choice} leave no node to record. Names are like {example}.")
        if self.tracing and step.trained and self.settings.every > 1:
            self._unsampled_training = self._unsampled_training + 1 if step.number % self.settings.every else 0
            if self._unsampled_training > 10 * self.settings.every:
                self.notes.once(
                    "every misses training",
                    f"every={self.settings.every} falls only on steps that do not train, as the loop has several steps "
                    "in each iteration. Choose a prime number, or mark each iteration with tracer.step().",
                )

    # Node events

    def enter(self, lane: Lane, step: Step, site: Site, owner: int, frame: FrameType | None, inputs: Any) -> Call:
        repeats = step.repeats
        repeat = repeats[site] = repeats[site] + 1 if site in repeats else 0  # no call, so no other thread gets between
        node = site.nodes[repeat] if repeat < len(site.nodes) else self.names.node(site, repeat)
        call = lane.top = Call(node, step, lane.top, owner, frame)
        step.calls.append(call)
        if not node.announced and step.is_followed:
            call.facts = self._describe(call, inputs)
        return call

    def start_clock(self, lane: Lane, call: Call, hook_began_ns: int, inputs: Any = None) -> None:
        """The last thing that a hook does before the node runs."""
        if self.timeline:
            self.timeline.enter(call, inputs)
        call.began_ns = hook_began_ns - lane.own_ns
        now_ns = call.start_ns = perf_counter_ns()
        lane.own_ns += now_ns - hook_began_ns

    def exit(self, lane: Lane, call: Call, result: Any, hook_began_ns: int) -> None:
        node, step, parent = call.node, call.step, call.parent
        lane.top, call.frame = parent, None
        position = call.position = next(step.positions)
        if not node.announced and hasattr(call, "facts"):
            self.announce(node, step, position, call.facts)
        if call.began_ns and self.timeline:
            self.timeline.exit(call, result)
        elif call.began_ns:
            total_ns = hook_began_ns - lane.own_ns - call.began_ns
            if parent:
                parent.children_ns += total_ns
            if node.selected:
                self.time(step, node, position, node.site.phase, call.start_ns, total_ns, total_ns - call.children_ns)
        if (step.reads and node.selected) or step.producers is not None:
            try:
                if (adapter := self._adapter_of.get(type(result))) and step.producers is None:
                    adapter.output(call, position, 0, result)
                else:
                    self._outputs(call, position, result)
            except Exception as error:
                self.fault("values", error)
            if step.is_observed and node.selected:
                self.guarded("observers", self.observers.after_call, call, result)

    def value(self, step: Step, node: Node, position: int, phase: int, index: int, reading: Reading) -> None:
        if not step.level:
            return
        if step.values is not None:
            step.values.append((node, position, phase, index, reading))
            return
        form, packed, array = reading
        if packed:
            key = _pack_value_key(step.number, position, node.index, phase, index)
            if isinstance(packed, Later):
                packed.then(lambda arrived: self.rows.add_value(key + arrived))
            else:
                self.rows.add_value(key + packed)
        forms = node.forms[phase]
        changed = forms.get(index) != form
        if changed or array is not None:
            row = dict(step=step.number, position=position, node=node.name, phase=PHASES[phase], output=index)
            if changed:
                forms[index] = form
                self.rows.add("shapes", dict(row, shape=form[0], dtype=form[1], device=form[2]))
            if isinstance(array, Later):
                array.then(functools.partial(self._add_tensor, row))
            elif array is not None:
                self._add_tensor(row, array)

    def _add_tensor(self, row: Row, array: NDArray[Any]) -> None:
        self.rows.add_tensor("tensors", dict(row, shape=array.shape, dtype=array.dtype.name), array)

    def time(
        self, step: Step, node: Node, position: int, phase: int, start_ns: int, total_ns: int, self_ns: int
    ) -> None:
        start_ns += step.clock_offset_ns
        self.rows.add_timing(_pack_timing(step.number, position, node.index, phase, start_ns, total_ns, self_ns))

    def skip(self, kind: str, message: str | None = None) -> None:
        """Counts a tensor that has no values to read."""
        if step := self.steps.current:
            step.skipped_tensors += 1
        message = message or f"{kind} tensors have no values to read; steps.skipped_tensors counts them."
        self.notes.once(f"{kind} tensors", message)

    def announce(self, node: Node, step: Step, position: int, facts: dict[str, Any]) -> None:
        """Filtered nodes are announced too, so that the graph is whole."""
        node.announced, node.source = True, (facts.get("file"), facts.get("line"))
        site = node.site
        row = dict(step=step.number, position=position, node=node.name, kind=site.kind, module=site.module, op=site.op)
        self.rows.add("nodes", row | facts)

    def add_record(self, graphs: list[Row], rewrites: list[Row]) -> None:
        step = self.steps.at_node().number
        tables = {
            name: [dict(row, step=step) for row in rows]
            for name, rows in dict(rewrites=rewrites, graphs=graphs).items()
        }
        for name, rows in tables.items():
            for row in rows:
                self.rows.add(name, row)
        self.keep_record(tables)

    def tensors_in(self, value: Any) -> Iterable[tuple[Adapter, Any]]:
        for tensor in leaves(value, self._tensors, self._records):
            if adapter := self.adapter_for(tensor):
                yield adapter, tensor

    def adapter_for(self, tensor: Any) -> Adapter | None:
        if not (adapter := self._adapter_of.get(type(tensor))):
            for adapter in self.adapters.values():
                if isinstance(tensor, adapter.tensors):
                    return self._adapter_of.setdefault(type(tensor), adapter)
            return None
        return adapter

    def _outputs(self, call: Call, position: int, result: Any) -> None:
        step = call.step
        for index, (adapter, tensor) in enumerate(self.tensors_in(result)):
            if step.producers is not None:
                adapter.produced(step.producers, tensor, call.node)
            if step.reads and call.node.selected:
                adapter.output(call, position, index, tensor)

    def _describe(self, call: Call, inputs: Any) -> dict[str, Any]:
        step = call.step
        made = step.producers = step.producers or {}
        sources = [node.name for adapter, tensor in self.tensors_in(inputs) for node in adapter.sources(made, tensor)]
        file, line = source.user_line(call.frame)
        parent = call.parent.node.name if call.parent else None
        return dict(parent=parent, inputs=list(dict.fromkeys(sources)), file=file, line=line)
