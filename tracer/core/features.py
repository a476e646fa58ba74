"""Which of the tracer's features are on just now."""

import contextlib
from collections.abc import Callable, Iterator

from tracer.core.settings import STATISTICS, Settings


class Features:
    """Works out what is on from the settings, from the state of the run, and from the faults that we have had.

    Adapters read `tracing`, `checking` and the like to decide which hooks to install. What is recorded in one step is
    that step's `Plan`, which the sampler makes from these.
    """

    def __init__(self, settings: Settings, is_armed: bool) -> None:
        self.settings = settings
        self.is_armed = is_armed
        """False if the run serves only observers, and keeps no rows."""
        self.is_closing = self.is_closed = self.is_paused = self.is_capturing = False
        self._has_observers = self._must_see_steps = False
        self._broken: set[str] = set()
        self._subscribers: list[Callable[[], None]] = []
        self._refresh()

    def subscribe(self, on_change: Callable[[], None]) -> None:
        self._subscribers.append(on_change)

    def works(self, feature: str) -> bool:
        """True unless the run is closed or paused, or a fault has switched off this feature or all tracing."""
        return not (self.is_closed or self.is_paused) and self._broken.isdisjoint((feature, "tracing"))

    def is_broken(self, feature: str) -> bool:
        return feature in self._broken

    def apply(self, settings: Settings, has_observers: bool) -> None:
        self.settings, self._has_observers = settings, has_observers
        self._refresh()

    def switch_off(self, feature: str) -> None:
        self._broken.add(feature)
        self._refresh()

    def keep_seeing_steps(self, is_needed: bool) -> None:
        """From the next `apply` on, keeps `tracing` true even while nothing is recorded."""
        self._must_see_steps = is_needed

    def begin_closing(self) -> None:
        self.is_closing = True

    def close(self) -> None:
        self.is_closed = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        self._refresh()
        try:
            yield
        finally:
            self.is_paused = was_paused

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """For the time in which a device's work is captured to be replayed later, as in a CUDA graph."""
        self.is_capturing = True
        try:
            yield
        finally:
            self.is_capturing = False

    def _refresh(self) -> None:
        settings = self.settings
        level = STATISTICS if self.is_capturing else settings.level  # the level may change before a replay
        is_live = not self.is_capturing
        self.level = level if self.works("values") else 0
        self.timing = is_live and settings.timing and self.works("timing")
        self.checking = is_live and settings.checked and self.works("checked mode")
        self.recording = settings.record and self.works("graph recording")
        # An alarm opens its debugger in the middle of a step, too late to hook the gradients of earlier nodes.
        may_debug = self.checking and settings.on_alarm == "debug"
        self.observing = is_live and (self._has_observers or may_debug) and self.works("observers")
        wants_nodes = bool(self.level) or self.timing or self.checking or self.observing
        self.costs = is_live and settings.costs and self.works("costs")
        self.histograms = settings.histograms if is_live and self.works("values") else 0
        self.keeping_batches = is_live and (settings.keep_batches or self.checking) and self.works("keeping batches")
        # These look at the call that begins a step. Most steps then need no hook on the modules inside it.
        self.wants_first_calls = self.costs or self.keeping_batches or bool(self.histograms)
        self.tracing = wants_nodes or self.wants_first_calls or (self._must_see_steps and self.works("tracing"))
        for on_change in self._subscribers:
            on_change()
