"""Builds the parts of the core, from the bottom, and does what concerns them all: new settings, pausing and closing."""

import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter_ns

from tracer.core.adapter import Adapter, Adapters
from tracer.core.budget import Budget
from tracer.core.calls import Step
from tracer.core.deadline import Deadline
from tracer.core.faults import DeferredError, Faults
from tracer.core.features import Features
from tracer.core.gaps import Gaps
from tracer.core.nodes import Names
from tracer.core.notes import Notes
from tracer.core.observers import Observer, Observers
from tracer.core.recorder import Recorder
from tracer.core.rows import Output, RowBuffer
from tracer.core.sampling import Sampler
from tracer.core.scalars import Scalars
from tracer.core.settings import Settings
from tracer.core.stacks import Stacks
from tracer.core.steps import StepListener, Steps
from tracer.core.threads import Threads
from tracer.core.writer import RowWriter

PLACES = "the record of where the job is"
_TICK_EVERY_NS = 400_000_000


class Core(StepListener):
    """The parts of one run that no framework and no transport is needed for. An adapter takes those that it uses."""

    def __init__(self, settings: Settings, is_armed: bool, output: Output, first_listener: StepListener) -> None:
        """`first_listener` hears of each step before its plan is made, and so may still change the settings for it."""
        self.output = output
        self.rows = RowBuffer()
        self.notes: Notes = Notes(self.rows, lambda: self.steps.number())
        self.features = Features(settings, is_armed)
        self.faults = Faults(self.features, self.notes)
        self.deferred = DeferredError()
        self.deadline = Deadline()
        self.names = Names(self.rows.names, settings.selects)
        self.threads = Threads()
        self.gaps = Gaps()
        self.budget = Budget(self.notes)
        self.steps: Steps = Steps(self.rows, self.notes, self.threads, self.budget)
        self.sampler = Sampler(
            self.features, self.steps, self.budget, self.gaps, self.names, self.notes, self.threads.place
        )
        self.adapters = Adapters()
        self.writer = RowWriter(self.rows, output, self.steps, self.notes)
        self.scalars = Scalars(self.rows, self.steps, self.adapters, self.notes)
        self.stacks = Stacks(self.threads, self.steps, self.adapters, self.features, self.rows, self.notes)
        self.observers = Observers(self.adapters, self.threads, self.deferred)
        self.recorder = Recorder(self.names, self.adapters, self.writer, self.observers, self.faults)
        self._are_hooks_stale = False
        self._tick_at_ns = 0
        for listener in (first_listener, self, self.sampler):
            self.steps.subscribe(listener)

    @property
    def settings(self) -> Settings:
        return self.features.settings

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        self.adapters.add(name, adapter)
        self.steps.subscribe(adapter)
        adapter.apply()

    def apply(self, settings: Settings) -> None:
        """Takes new settings at once, and has each adapter install or remove its hooks."""
        self.threads.current.close_log()
        if (settings.include, settings.exclude) != (self.settings.include, self.settings.exclude):
            self.names.select(settings.selects)
        self._are_hooks_stale = False
        self.features.apply(settings, has_observers=bool(self.observers.all))
        if not self.features.tracing:
            self.threads.forget_calls()
            if self.steps.current:
                self.steps.current.forget_graph()
        for adapter in self.adapters:
            adapter.apply()

    def set_observing(self, observer: Observer, is_observing: bool) -> None:
        if is_observing == (observer in self.observers.all):
            return
        (self.observers.add if is_observing else self.observers.remove)(observer)
        self._are_hooks_stale = True
        if not self.threads.current.ignores_hooks:  # hooks cannot come and go from inside an observer's code
            self.apply(self.settings)

    def begin_step(self, step: Step) -> None:
        if self._are_hooks_stale:
            self.apply(self.settings)

    def tick(self, sender_cpu_ns: int) -> None:
        """The sender's thread calls this a few times a second."""
        self.budget.note_sender_time(sender_cpu_ns)
        now_ns = perf_counter_ns()
        if now_ns > self._tick_at_ns:
            self._tick_at_ns = now_ns + _TICK_EVERY_NS
            self.steps.keep_quiet(0)  # so that listeners, the sender and the budget hear of a step now and then
            self.faults.call(PLACES, self.stacks.look)
            for adapter in self.adapters:
                adapter.tick()

    def settle(self, final: bool, timeout_s: float | None = None) -> bool:
        """Brings all that is known into the row buffer. Returns whether the devices delivered theirs in time."""
        if self.features.is_capturing:
            return False  # a question to the device would spoil the capture
        self.threads.current.close_log()
        with self.deadline.within(timeout_s):
            self.steps.settle(final)
            return all([self.fetch(adapter.fetch) for adapter in self.adapters])  # noqa: C419

    def fetch(self, from_device: Callable[[], bool]) -> bool:
        """Unlike `Faults.call`, this goes on after any fault, since rows of earlier steps may still be on their way."""
        try:
            return self.features.is_closed or self.features.is_capturing or from_device()
        except Exception as error:
            self.faults.report("values", error)
            return True

    def close(self, timeout_s: float | None = None) -> bool:
        self.features.begin_closing()
        try:
            return self.settle(True, timeout_s)
        finally:
            self.features.close()
            self.apply(self.settings)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Sees nothing for a while. The hooks, and the calls in progress, stay as they are."""
        try:
            with self.threads.hiding_calls(), self.features.paused():
                yield
        finally:
            if not self.features.is_paused:
                self.apply(self.settings)

    @contextlib.contextmanager
    def ignoring_capture(self) -> Iterator[None]:
        """For the capture of a CUDA graph, which any question to the device would spoil."""
        with self.paused(), self.features.capturing():
            yield

    @contextlib.contextmanager
    def following_capture(self) -> Iterator[Step]:
        """Follows the nodes of a capture as at level 1000. They go to a step that is never stored."""
        try:
            with self.threads.hiding_calls(), self.features.capturing(), self.steps.capturing(self.adapters) as step:
                self.apply(self.settings)
                for adapter in self.adapters:
                    adapter.begin_step(step)
                yield step
        finally:
            self.apply(self.settings)
