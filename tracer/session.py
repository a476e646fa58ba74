"""Joins the parts of an armed run: settings, the core, the adapters and the sender."""

import os
import sys
import threading
import time
import weakref
from dataclasses import replace
from typing import Any

import wrapt

from tracer import workers
from tracer.adapters.numpy import NumpyAdapter
from tracer.checks import Checks
from tracer.checks.alarms import Debug
from tracer.core import descriptors, notebook, statistics
from tracer.core.assembly import PLACES, Core
from tracer.core.calls import Step
from tracer.core.orders import Orders
from tracer.core.provenance import Ending
from tracer.core.settings import Settings
from tracer.core.steps import StepListener
from tracer.exits import Exits, holding_signals, is_terminating
from tracer.guard import guard
from tracer.protocol import place_file
from tracer.transport.sender import Sender, SenderOutput

_DESTINATION = ("dir", "collector", "run")
_FRAMEWORKS = dict(torch="PyTorch", pytensor="PyTensor", jax="JAX")
_NOTHING: dict[str, Any] = dict(
    level=0, timing=False, checked=False, record=False, costs=False, histograms=0, keep_batches=False
)
_AS_ASKED = Ending()
_LEAST_STORING_S = 2
_NEVER_OPENED = "the run is lost: the program left no file descriptors to open it with. Raise `ulimit -n`."
_lock = threading.RLock()
_watched: dict[int, tuple[weakref.ref[Any], str]] = {}
_abandoned: list["Session"] = []
current: "Session | None" = None


class Session(StepListener):
    """From the first `set_*` call or observer until `finish`. It outlives a run that gives way to another.

    Until it is armed, it only serves observers: it opens no run and keeps no rows.
    """

    def __init__(self, settings: Settings, arm: bool, debug: Debug) -> None:
        self.sender: Sender | None = None
        self.worker_setup: workers.WorkerSetup | None = None
        self._is_waiting_to_open = False
        """True while the run has begun, and cannot open for lack of file descriptors."""
        self._debug = debug
        self._exits = self._watch_exits() if arm else None
        self.settings = settings
        """The program's own. The core's have the orders of `collector set` over them."""
        self.core = self._new_core(settings)
        self._cell_events = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        self._shell = notebook.shell()
        for event, callback in self._cell_events.items() if self._shell else ():
            self._shell.events.register(event, callback)

    def apply(self, settings: Settings, arm: bool) -> None:
        old, self.settings = self.settings, settings
        has_begun = self.sender or self.core.steps.current
        if arm and not self._exits:
            self._exits = self._watch_exits()
            self._renew(settings)
        elif has_begun and any(getattr(old, name) != getattr(settings, name) for name in _DESTINATION):
            self._renew(settings)
        else:
            self._apply_orders()

    def _apply_orders(self) -> None:
        self.core.apply(self._orders.over(self._in_force(self.settings)))
        if self.sender:
            self.sender.apply()

    def _in_force(self, settings: Settings) -> Settings:
        """Variables alone arm nothing."""
        return settings if self._exits else replace(settings, **_NOTHING)

    def log(self, numbers: object) -> None:
        if self.core.features.is_capturing:
            self.core.scalars.refuse("its numbers", "a CUDA graph is being captured. Log them after its replay")
        elif self.core.features.works("tracer.log"):
            if not (self.sender or self.core.steps.current):
                self._open_run()
            self.core.scalars.log(numbers)

    def _watch_exits(self) -> Exits:
        return Exits(finish, lambda: self.flush(None))

    def _end_if_signal_waits(self) -> None:
        if self._exits:
            self._exits.end_if_signal_waits()

    def _has_nothing_to_store(self) -> bool:
        return self.core.steps.current is None or not self.core.features.is_armed

    def flush(self, timeout_s: float | None) -> bool:
        with guard(core=self.core), holding_signals():
            if self._is_waiting_to_open:
                self._open_run()
            if self.sender:
                self.sender.drain()  # first, so that the step's row counts what is dropped
            began_at, is_whole = time.monotonic(), False
            with guard(core=self.core):
                is_whole = self.core.settle(False, timeout_s)
            is_stored = self.sender.flush(_left_s(timeout_s, began_at)) if self.sender else self._has_nothing_to_store()
            return is_whole and is_stored
        return False

    def end_run(self, timeout_s: float | None, ending: Ending = _AS_ASKED) -> bool:
        """The sender closes whatever happens before that, since it alone can save the rows."""
        began_at, is_whole, is_stored = time.monotonic(), False, False
        try:
            with guard(core=self.core):
                self._open_run_at_last()
                if ending.state == "crashed":
                    self.checks.blame(ending.error)
                if self.sender:
                    self.core.faults.call(PLACES, self.core.stacks.write_last_place, ending.error)
                    self.sender.stop_dropping()
        finally:
            sender, self.sender = self.sender, None
            try:
                with guard(core=self.core):
                    is_whole = self.core.close(timeout_s)
            finally:
                with guard(core=self.core):
                    left_s = _left_s(timeout_s, began_at)
                    is_stored = sender.close(ending, left_s) if sender else self._has_nothing_to_store()
        return is_whole and is_stored

    def detach(self) -> None:
        workers.remove_setup()
        if self._exits:
            self._exits.remove()
        for event, callback in self._cell_events.items() if self._shell else ():
            self._shell.events.unregister(event, callback)

    def _new_core(self, settings: Settings) -> Core:
        self._output = SenderOutput()
        core = Core(self._in_force(settings), self._exits is not None, self._output, first_listener=self)
        self._orders = Orders(core, self._apply_orders)
        self.checks = Checks(core, self._debug)
        self.functions = NumpyAdapter(core, self.checks)
        core.add_adapter("numpy", self.functions)
        for framework in _FRAMEWORKS:
            if framework in sys.modules:
                self.add_adapter(core, framework)
        return core

    def add_adapter(self, core: Core, framework: str) -> None:
        try:
            if framework == "torch":
                from tracer.adapters.torch.adapter import TorchAdapter

                core.add_adapter(framework, TorchAdapter(core, self.checks, watched_name, self._begin_new_run))
            elif framework == "jax":
                from tracer.adapters.jax.adapter import JaxAdapter

                core.add_adapter(framework, JaxAdapter(core, self.checks))
            else:
                from tracer.adapters.pytensor import PyTensorAdapter

                core.add_adapter(framework, PyTensorAdapter(core, self.checks, self._expect_workers))
        except Exception as error:
            core.faults.report(f"the {_FRAMEWORKS[framework]} adapter", error)

    def _expect_workers(self) -> None:
        """PyMC runs each chain's functions in a process of its own. Such a process joins this run as a rank."""
        if self._exits and not self.worker_setup:
            self.worker_setup = workers.WorkerSetup(self._worker_settings, apply)

    def _worker_settings(self) -> workers.WorkerSettings:
        if self.core.features.tracing or self.core.features.recording:
            self.core.steps.at_node()  # the run must be open to be joined
        return self.core.settings, self.sender.place_for_worker() if self.sender else None, self._debug

    def _begin_new_run(self) -> Core:
        self._renew(self.settings)
        return self.core

    def _renew(self, settings: Settings) -> None:
        with holding_signals(), _lock:
            self.end_run(None)
            observers, self.core = self.core.observers.all, self._new_core(settings)
            for observer in observers:
                self.core.set_observing(observer, True)

    def after_training(self, step: Step) -> None:
        self._orders.after_training(step)

    def begin_step(self, step: Step) -> None:
        if self.sender:
            self._orders.begin_step(step)
            self.sender.at_step()
        elif not self.core.features.is_armed:
            self.core.rows.discard()
        elif self.core.features.works("tracing"):
            self._open_run()

    def _open_run(self) -> None:
        core = self.core
        self._is_waiting_to_open = False
        if _is_data_worker():
            core.features.close()
            return
        try:
            with holding_signals():
                self.sender = Sender(core, self._orders, is_terminating, self._end_if_signal_waits)
        except ValueError as error:
            core.faults.report("tracing", error, f"{error}. Nothing is traced.")
            return
        except OSError as error:
            if descriptors.is_shortage(error):
                self._wait_to_open(error)
            else:
                advice = "choose a place with configure(dir=...)"
                core.faults.report("tracing", error, f"{error}. Nothing is traced: {advice}.")
            return
        self._output.connect(self.sender)
        if statistics.KERNEL == "numpy":
            core.notes.once(
                "no kernel",
                "installed without its C kernel, so statistics are slow. Install a C compiler, then nodetrace again.",
            )

    def _wait_to_open(self, shortage: OSError) -> None:
        """The rows stay in the row buffer, and each step tries again."""
        core = self.core
        if core.rows.estimated_bytes() > core.settings.memory_limit:
            core.faults.report("tracing", shortage, _NEVER_OPENED)
            return
        self._is_waiting_to_open = True
        core.notes.once(
            "late opening",
            f"the run cannot open yet: {shortage.strerror}. "
            "The tracer keeps the rows until it can, except for full tensors.",
        )

    def _open_run_at_last(self) -> None:
        if self._is_waiting_to_open:
            self._open_run()
        if self._is_waiting_to_open:
            self._is_waiting_to_open = False
            self.core.notes.once("never opened", _NEVER_OPENED)

    def _before_cell(self, info: object) -> None:
        notebook.next_cell(info)
        self.core.threads.place.set_phase(place_file.LOOP)

    def _after_cell(self, result: object) -> None:
        self.core.threads.place.set_phase(place_file.IDLE)
        with guard(core=self.core):
            self.checks.blame(getattr(result, "error_in_exec", None))
            self.core.settle(final=False)


def apply(settings: Settings, arm: bool, debug: Debug) -> Session:
    global current
    with _lock:
        if current:
            current.apply(settings, arm)
        else:
            current = Session(settings, arm, debug)
        return current


def finish(timeout_s: float | None, ending: Ending = _AS_ASKED) -> bool:
    global current
    with holding_signals(), _lock:
        session, current = current, None
        _watched.clear()
        if session is None:
            return True
        try:
            return session.end_run(timeout_s, ending)
        finally:
            with guard(core=session.core):
                session.detach()


def watch(model: Any, name: str) -> None:
    if watched_name(model) == name:
        return
    key = id(model)
    _watched[key] = weakref.ref(model, lambda _: _watched.pop(key, None)), name
    for adapter in current.core.adapters if current else ():
        adapter.renamed(model)


def watched_name(model: Any) -> str | None:
    return _watched.get(id(model), (None, None))[1]


def _left_s(timeout_s: float | None, began_at: float) -> float | None:
    """A device that hangs uses up the timeout, and the rows that say so still need a moment to be stored."""
    if timeout_s is None:
        return None
    return max(timeout_s - (time.monotonic() - began_at), min(timeout_s, _LEAST_STORING_S))


@guard()
def _on_import(framework: Any) -> None:
    if current and framework.__name__ not in current.core.adapters.by_name:
        current.add_adapter(current.core, framework.__name__)


def _is_data_worker() -> bool:
    """A spawned DataLoader worker runs the script's top level again, and so arms a run of its own."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


@guard()
def _before_fork() -> None:
    if current and current.worker_setup:
        current.worker_setup.prepare()


def _after_fork() -> None:
    global current, _lock
    session, current, _lock = current, None, threading.RLock()
    if session:
        _abandoned.append(session)  # closing an inherited socket would hang, so it must never be collected
        session.core.features.close()
        with guard(core=session.core):
            if session.sender:
                session.sender.leave_to_parent()
            session.detach()
        with guard(core=session.core):
            session.core.apply(session.core.settings)
            if session.worker_setup:
                session.worker_setup.join_after_fork()


for _framework in _FRAMEWORKS:
    wrapt.register_post_import_hook(_on_import, _framework)
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
