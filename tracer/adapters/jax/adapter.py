"""Runs each call of a `jax_jit` function with the executable that the settings ask for."""

import contextlib
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from tracer.adapters.jax import internals, marks, measuring, records
from tracer.adapters.jax.checks import Watch
from tracer.adapters.jax.evaluation import evaluate
from tracer.adapters.jax.jitted import Jitted
from tracer.adapters.jax.layout import Layout, Wants
from tracer.adapters.jax.numbers import Numbers
from tracer.adapters.jax.program import Program, capture
from tracer.adapters.jax.reporting import Report, device_of
from tracer.checks import Checks, wants_note
from tracer.checks.alarms import Place
from tracer.core import source, statistics
from tracer.core.adapter import Adapter
from tracer.core.assembly import Core
from tracer.core.calls import Call, Step
from tracer.core.later import Later
from tracer.core.nodes import Form, suffixed
from tracer.core.settings import STATISTICS, TENSORS
from tracer.protocol.tables import FORWARD

MAX_CALLS_AHEAD = 4
"""How many calls the host may have begun before it waits for the oldest one's readings."""
_DONATION = ("donate_argnums", "donate_argnames")

source.add_library(jax.__file__)


class _Pending(NamedTuple):
    is_ready: Callable[[], bool]
    write: Callable[[], None]
    arrival: Later[None]


class _Unmarked(Exception):
    """The function could not be traced with marks. The fault is ours only if `jax.jit` can trace it."""

    def __init__(self, error: Exception, labels: list[marks.Label]) -> None:
        self.error, self.labels = error, labels


class JaxAdapter(Adapter):
    tensors = (jax.Array,)

    def __init__(self, core: Core, checks: Checks) -> None:
        self._core, self._checks, self._watch = core, checks, Watch(checks)
        self._names: weakref.WeakKeyDictionary[Jitted, str] = weakref.WeakKeyDictionary()
        self._latest: weakref.WeakKeyDictionary[Jitted, Program] = weakref.WeakKeyDictionary()
        self._unseen_calls: weakref.WeakKeyDictionary[Jitted, int] = weakref.WeakKeyDictionary()
        self._opaque: weakref.WeakSet[Jitted] = weakref.WeakSet()
        self._recorded: weakref.WeakSet[Program] = weakref.WeakSet()
        self._record_names: set[str] = set()
        self._pending: deque[_Pending] = deque()
        self._numbers = Numbers()
        self._lock = threading.RLock()

    # Arrays, as a function under `@tracer.node` or a debugger meets them

    def output(self, call: Call, position: int, index: int, tensor: Any) -> None:
        level = call.step.plan.reading_level
        array = self.to_array(tensor) if level >= STATISTICS else None
        if array is None and level >= STATISTICS:
            self._core.writer.skip("abstract or non-numeric JAX")
        packed = None if array is None else statistics.measure_array(array)
        reading = self.form(tensor), packed, array if level >= TENSORS else None
        self._core.writer.value(call.step, call.node, position, FORWARD, index, reading)

    def to_array(self, tensor: Any) -> NDArray[Any] | None:
        is_readable = not isinstance(tensor, jax.core.Tracer) and not tensor.is_deleted()
        return np.asarray(tensor) if is_readable and marks.is_numeric(jax.typeof(tensor)) else None

    def number(self, tensor: Any) -> Later[float | None] | None:
        if isinstance(tensor, jax.core.Tracer) or tensor.is_deleted() or not marks.is_numeric(jax.typeof(tensor)):
            return None
        self._numbers.take_ready()
        return self._numbers.expect(tensor)

    def end_step(self, step: Step) -> None:
        self._numbers.take_ready()

    def form(self, tensor: Any) -> Form:
        return tensor.shape, tensor.dtype.name, "abstract" if isinstance(tensor, jax.core.Tracer) else device_of(tensor)

    def copy(self, tensor: Any) -> Any:
        return tensor

    # Calling

    def call(self, jitted: Jitted, args: Any, kwargs: Any) -> Any:
        core, thread = self._core, self._core.threads.current
        if thread.ignores_hooks:  # inside another jax_jit function, of which this is a part, or in an observer's code
            return jitted.plain(*args, **kwargs)
        if not (core.features.tracing or core.features.recording):
            core.faults.call("step counting", self._count, jitted)
            return jitted.plain(*args, **kwargs)
        call = core.faults.call("tracing", self._begin_call, jitted)
        if call is None:
            return jitted.plain(*args, **kwargs)
        thread.ignores_hooks = True  # what Python runs now is being traced by JAX, or is a callback
        try:
            result, report = self._run(jitted, call, args, kwargs)
        finally:
            thread.ignores_hooks = False
        if report:
            report()
        self._core.deferred.raise_now()
        return result

    def _begin_call(self, jitted: Jitted) -> Call | None:
        """None for a call that cannot be traced."""
        core, name = self._core, self._name(jitted)
        if internals.is_transforming() or internals.is_jit_disabled():
            message = f"{name} is not traced under another transform, or while jit is disabled. "
            core.notes.once(f"untraced {name}", message + "Put tracer.jax_jit outermost, around grad and vmap.")
            return None
        parent = core.threads.current.innermost(sys._getframe())
        step = parent.step if parent else core.steps.at_node() if core.steps.has_model else core.steps.at_call()
        site = core.names.site(name, "function", None, "jit")
        repeat = step.count_repeat(site)
        call = Call(core.names.node(site, repeat), step, parent)
        call.line = source.user_line()
        step.calls.append(call)
        return call

    def _count(self, jitted: Jitted) -> None:
        """At level 0, where the function is not looked into. It is taken to do what it did when it last was."""
        if not (self._core.steps.has_model or internals.is_transforming()):
            step = self._core.steps.at_call()
            if program := self._latest.get(jitted):
                self._count_training(jitted, program, step)
            else:
                self._unseen_calls[jitted] = self._unseen_calls.get(jitted, 0) + 1

    def _count_training(self, jitted: Jitted, program: Program, step: Step) -> None:
        steps, earlier = self._core.steps, self._unseen_calls.pop(jitted, 0)
        self._latest[jitted] = program
        if program.trains:
            step.note_backward()
            steps.count_earlier(earlier, program.updates)
            steps.after_update(id(jitted)) if program.updates else steps.after_backward()

    def _run(self, jitted: Jitted, call: Call, args: Any, kwargs: Any) -> tuple[Any, Callable[[], None] | None]:
        core, step = self._core, call.step
        program = layout = problem = None
        executable = jitted.plain
        try:
            if jitted not in self._opaque:
                program = self._program(jitted, args, kwargs)
                layout, executable = self._variant(jitted, program, call, args, kwargs)
        except Exception as error:
            problem = error
        if is_timed := step.plan.timing and call.node.selected:
            jax.block_until_ready((args, kwargs))
        if program and core.features.recording and program not in self._recorded and not problem:
            core.faults.call("graph recording", self._record, jitted, program, args, kwargs)
        start_ns = perf_counter_ns()
        try:
            result = executable(*args, **kwargs)
            if is_timed:
                jax.block_until_ready(result)
        except Exception as error:
            if wants_note(error) and core.features.tracing:
                core.faults.call("error notes", self._note_error, error, problem, call, (args, kwargs))
            raise
        took_ns = perf_counter_ns() - start_ns if is_timed else 0
        if problem:
            self._give_up(jitted, problem.error if isinstance(problem, _Unmarked) else problem)
        result, readings = result if layout else (result, None)
        inputs = (args, kwargs) if core.features.checking else None
        finish = partial(self._finish, jitted, call, program, layout, readings, result, inputs, (start_ns, took_ns))
        return result, partial(core.faults.call, "tracing", finish) if core.features.tracing else None

    def _program(self, jitted: Jitted, args: Any, kwargs: Any) -> Program:
        """A function that computes nothing finds it, so that `jax.jit`'s own cache tells one signature from another."""
        if jitted.describe is None:
            plain = jitted.plain

            def describe(*args: Any, **kwargs: Any) -> Program:
                marking = marks.Marking()
                try:
                    return capture(plain, args, kwargs, marking)
                except Exception as error:
                    is_placed = marking.failure and marking.failure[0] is error
                    raise _Unmarked(error, marking.failure[1] if marking.failure and is_placed else []) from None

            jitted.describe = jitted.jit(describe, (*_DONATION, "out_shardings", "keep_unused"))
        program: Program = jitted.describe(*args, **kwargs)
        return program

    def _variant(
        self, jitted: Jitted, program: Program, call: Call, args: Any, kwargs: Any
    ) -> tuple[Layout | None, Any]:
        core, step, settings = self._core, call.step, self._core.settings
        if not (step.plan.level or core.features.checking or core.observers.all):
            if step.plan.timing and None not in program.variants:
                program.variants[None] = jitted.plain.lower(*args, **kwargs).compile()  # so that it is not timed
            return None, jitted.plain
        observers = core.observers.all if step.plan.is_observed else ()
        has_filters = settings.include or settings.exclude
        wants = Wants(
            statistics=step.plan.level >= STATISTICS,
            tensors=step.plan.reading_level >= TENSORS or bool(observers),
            inputs=any(observer.wants_inputs for observer in observers),
            ops=settings.nodes == "op",
            checks=core.features.checking,
            filters=(call.node.site.name, settings.include, settings.exclude) if has_filters else None,
        )
        if wants not in program.variants:
            options = jitted.options
            is_placed = any(options.get(name) is not None for name in ("in_shardings", "out_shardings"))
            layout = Layout(program, wants, not is_placed and measuring.suits_kernel((args, kwargs)))
            changes = dict(out_shardings=(options["out_shardings"], None)) if "out_shardings" in options else {}
            # The search for an origin needs the inputs after the call.
            kept = _DONATION if wants.checks else ()
            executable = jitted.jit(lambda *args, **kwargs: evaluate(layout, args, kwargs), kept, **changes)
            executable.lower(*args, **kwargs).compile()
            program.variants[wants] = layout, executable
        variant: tuple[Layout, Any] = program.variants[wants]
        return variant

    def _finish(
        self,
        jitted: Jitted,
        call: Call,
        program: Program | None,
        layout: Layout | None,
        readings: Any,
        result: Any,
        inputs: Any,
        time_ns: tuple[int, int],
    ) -> None:
        core, step = self._core, call.step
        step.note_recording()
        report = Report(core, call, layout, readings) if layout else None
        if not report:
            call.position = next(step.positions)
        if step.plan.is_followed and not call.node.announced:
            parent, (file, line) = call.parent and call.parent.node.name, call.line or (None, None)
            core.writer.announce(call.node, step, call.position, dict(parent=parent, inputs=[], file=file, line=line))
        if time_ns[1]:
            core.writer.time(step, call.node, call.position, FORWARD, *time_ns, time_ns[1])
            if call.parent:
                call.parent.children_ns += time_ns[1]
        if layout and report:
            self._note_limits(layout, call.node.site.name)
            self._defer(step, report.is_ready, partial(self._write, step, report))
        elif program and (at := program.returned_loss()) is not None:
            loss = jax.tree.leaves(result)[at]
            self._defer(step, lambda: loss.is_deleted() or loss.is_ready(), partial(self._write_loss, step, loss))
        elif not program and step.plan.reads:
            for index, (adapter, tensor) in enumerate(core.adapters.tensors_in(jax.tree.leaves(result))):
                core.faults.call("values", adapter.output, call, call.position, index, tensor)
        must_wait = layout is not None and (layout.wants.tensors or layout.wants.checks)
        self._drain(0 if must_wait else MAX_CALLS_AHEAD)
        if layout and report and layout.wants.tensors and step.plan.is_observed:
            core.faults.call("observers", report.observe)
        if layout and report and layout.wants.checks:
            self._checks.guarded(self._check, call, layout.program, report, readings.worst, inputs)
        if program and call.parent is None and not core.steps.has_model:
            self._count_training(jitted, program, step)

    def _check(self, call: Call, program: Program, report: Report, worst: Any, inputs: Any) -> None:
        report.fetch()
        place = Place(call.node.site.name, None, "jit", *(call.line or (None, None)), "forward", call.position)
        self._watch.check(program, place, program.inputs(inputs), worst, report.loss())

    # Readings that are still on the device

    def _defer(self, step: Step, is_ready: Callable[[], bool], write: Callable[[], None]) -> None:
        self._pending.append(_Pending(is_ready, write, step.expect_loss()))

    def _drain(self, calls_ahead: int) -> None:
        with self._lock, jax.transfer_guard("allow"):
            pending = self._pending
            while pending and (len(pending) > calls_ahead or pending[0].is_ready()):
                oldest = pending.popleft()
                try:
                    oldest.write()
                finally:
                    oldest.arrival.set(None)

    def _write(self, step: Step, report: Report) -> None:
        try:
            report.fetch()
        except jax.errors.JaxRuntimeError as error:  # the program meets it too, when it reads the call's results
            self._core.notes.once("failed call", f"a call failed on the device, and has no rows: {error}"[:1000])
            return
        step.add_loss(report.loss())
        self._core.faults.call("values", report.write)

    def _write_loss(self, step: Step, loss: Any) -> None:
        with contextlib.suppress(RuntimeError):  # it was donated, or the call failed
            step.add_loss(float(np.real(np.asarray(loss))))

    def fetch(self) -> bool:
        self._drain(0)
        self._numbers.take_all()
        return True

    def apply(self) -> None:
        if not self._core.features.tracing:  # no later call would fetch them
            self._core.faults.call("tracing", self.fetch)

    # Names, notes and records

    def _name(self, jitted: Jitted) -> str:
        if not (name := self._names.get(jitted)):
            fn = jitted.fn
            while isinstance(fn, partial):
                fn = fn.func
            base = str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")[:200].replace("#", "_") or "function"
            taken = set(self._names.values())
            name = self._names[jitted] = next(name for name in suffixed(base) if name not in taken)
        return name

    def _give_up(self, jitted: Jitted, error: Exception) -> None:
        if self._core.settings.strict:
            raise error
        self._opaque.add(jitted)
        name, cause = self._name(jitted), f"{type(error).__name__}: {error}"[:1000]
        self._core.notes.once(f"opaque {name}", f"cannot see inside {name}, so it is one node: {cause}")

    def _note_error(self, error: Exception, problem: Exception | None, call: Call, inputs: Any) -> None:
        name, module, op, line = call.node.site.name, None, None, call.line or (None, None)
        for label in problem.labels if isinstance(problem, _Unmarked) else ():
            name = name + label.name if label.kind == "scope" else label.name
            module, op, line = label.module, label.op, label.line
        place = Place(name, module, op, *line, "forward", next(call.step.positions))
        self._checks.note_error_of_call(error, place, jax.tree.leaves(inputs)[-8:])

    def _note_limits(self, layout: Layout, name: str) -> None:
        notes, program = self._core.notes, layout.program
        for topic, message in layout.notes.items():
            notes.once(topic, message)
        for task in program.graph.opaque:
            what = "while loop under vmap" if task.op == "while" else task.op
            place = "{}:{}".format(*task.context.line)
            notes.once(f"opaque {what}", f"cannot see inside a {what}, as at {place}: it is one op.")
        for label in program.unclear_scopes[:1]:
            message = f"the gradients of the scope {label.name[1:]} in {name} cannot be matched with its outputs"
            notes.once("unclear scope", message + ", so some have no rows. Give each output a scope of its own.")
        if program.twins:
            which = ", ".join(f"{model} has {argument}" for model, argument in program.twins.items())
            message = f"models of one class are named in the order of their parameters among the arguments: in {name}, "
            notes.once(f"models in {name}", message + f"{which}.")
        if self._core.gaps.marks:
            notes.once(
                "gaps in JAX",
                f"the statistics and the checks of {name} include the padding: mark_gaps() has no effect on them.",
            )

    def _record(self, jitted: Jitted, program: Program, args: Any, kwargs: Any) -> None:
        self._recorded.add(program)
        name = next(name for name in suffixed(self._name(jitted)) if name not in self._record_names)
        self._record_names.add(name)
        hlo = jitted.plain.lower(*args, **kwargs).compile().as_text()
        self._core.writer.add_record(records.rows(name, program, hlo or "", jax.default_backend()), [])
