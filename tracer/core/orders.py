"""Takes what `collector set` has ordered at a step boundary, and puts the old settings back when it runs out."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tracer.core import settings as options
from tracer.core.assembly import Core
from tracer.core.calls import Step
from tracer.protocol import globs
from tracer.protocol.messages import Order

CHANGEABLE = (
    *("level", "timing", "checked", "costs", "histograms"),
    *("include", "exclude", "every", "budget", "tensor_limit"),
)


@dataclass
class _Passing:
    changes: dict[str, Any]
    steps_left: int


class Orders:
    """The sender hands it the orders that arrive, and the session tells it when they can be taken."""

    def __init__(self, core: Core, apply: Callable[[], None]) -> None:
        """`apply` makes the core use the program's own settings with these `over` them."""
        self.received = 0
        self.report: dict[str, Any] = dict(taken=(0, 0), doubt=None)
        """The last order that was taken and the first step under it, and what looks wrong with it."""
        self._core = core
        self._apply_settings = apply
        self._lock = threading.RLock()
        self._waiting: deque[Order] = deque()
        self._lasting: dict[str, Any] = {}
        self._passing: list[_Passing] = []
        self._last: Step | None = None
        self._counting: list[_Passing] = []
        """Those in force when the last step began. Whether it is recorded is decided only after that."""

    def over(self, settings: options.Settings) -> options.Settings:
        changes = dict(self._lasting)
        for passing in self._passing:
            changes |= passing.changes
        return replace(settings, **changes)

    def receive(self, orders: list[Order]) -> None:
        """On the sender's thread."""
        for order in orders:
            if order["number"] > self.received:
                self.received = order["number"]
                self._waiting.append(order)
                self._core.steps.keep_quiet(0)
        # A program that never trains shows no boundary while nothing is traced, and is in none of our hooks.
        core = self._core
        if self._waiting and not core.features.tracing and core.steps.is_unseen and (step := core.steps.current):
            self._take(step.number + 1)

    def begin_step(self, step: Step) -> None:
        if not (self._waiting or self._passing):
            return
        with self._lock:
            if self._last and self._last.is_sampled:
                for passing in self._counting:
                    passing.steps_left -= 1
            if any(not passing.steps_left for passing in self._passing):
                self._passing = [passing for passing in self._passing if passing.steps_left]
                self._apply()
            if not step.began_unseen:
                self._take(step.number)
            self._last, self._counting = (step, list(self._passing)) if self._passing else (None, [])

    def after_training(self, step: Step) -> None:
        """A step whose forward pass nobody saw begins late, so its boundary is here, at its end."""
        if not self._core.features.tracing:
            step.forget_graph()  # an order removed the hooks as this step began
        if self._waiting and step.began_unseen:
            self._take(step.number + 1)

    def _apply(self) -> None:
        # Or else an order that switches everything off would hide the very steps that it is to count.
        self._core.features.keep_seeing_steps(bool(self._passing) and self._core.steps.is_unseen)
        self._apply_settings()

    def _take(self, first_step: int) -> None:
        with self._lock:
            while self._waiting:
                order = self._waiting.popleft()
                try:
                    outcome, doubt = self._obey(order), self._unmatched(order)
                    outcome += f"; {doubt}" if doubt else ""
                except (TypeError, ValueError) as error:
                    outcome = doubt = f"ignored: {error}"
                self._core.notes.once(f"order {order['number']}", f"collector set at step {first_step}: {outcome}")
                self._apply()
                self.report = dict(taken=(order["number"], first_step), doubt=doubt and doubt[:1000])

    def _unmatched(self, order: Order) -> str | None:
        names = self._core.names.all()
        given = [glob for option in ("include", "exclude") for glob in order["changes"].get(option, ())]
        if names and (unmatched := [glob for glob in given if not any(globs.matches(name, [glob]) for name in names)]):
            return (
                f"no node so far matches {' or '.join(map(repr, unmatched))}, so that pattern has no effect yet. "
                f"An example of a node's name is {self._core.names.example_for(unmatched)}."
            )
        return None

    def _obey(self, order: Order) -> str:
        if unknown := set(order["changes"]) - set(CHANGEABLE):
            raise ValueError(f"{min(unknown)!r} cannot be changed with `collector set`")
        changes = {
            name: None if (name, value) == ("budget", 0) else options.checked(name, value)
            for name, value in order["changes"].items()
        }
        words = [f"{name}={value!r}" for name, value in order["changes"].items()]
        if order["reset"]:
            self._lasting, self._passing = {}, []
            words.insert(0, "the program's own settings")
        if order["steps"]:
            self._passing.append(_Passing(changes, order["steps"]))
            return f"{', '.join(words)} for {order['steps']} step{'s' * (order['steps'] > 1)}"
        self._lasting |= changes
        for passing in self._passing:
            passing.changes = {name: value for name, value in passing.changes.items() if name not in changes}
        return ", ".join(words)
