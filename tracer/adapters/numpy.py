"""NumPy: a function under `@tracer.node` is a node, and the arrays that it returns are its outputs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.checks import Checks, describing, place_of, place_of_failure, wants_note
from tracer.checks.alarms import Alarm
from tracer.checks.functions import FunctionOrigins
from tracer.core import statistics, twin
from tracer.core.adapter import Adapter
from tracer.core.assembly import PLACES, Core
from tracer.core.calls import Call, Step
from tracer.core.gaps import measure_outside
from tracer.core.nodes import Form, Site
from tracer.core.settings import STATISTICS, TENSORS
from tracer.core.threads import ThreadState

_MAX_DESCRIBED_INPUTS = 8


class NumpyAdapter(Adapter):
    """Traces the functions under `@tracer.node`, and reads NumPy arrays for any adapter."""

    tensors: tuple[type, ...] = (np.ndarray, np.generic)

    def __init__(self, core: Core, checks: Checks) -> None:
        self._core = core
        self._checks = checks
        self._origins = FunctionOrigins(self._outside_gaps)

    def output(self, call: Call, position: int, index: int, tensor: Any) -> None:
        array, level = np.asarray(tensor), call.step.plan.reading_level
        packed = None
        if level >= STATISTICS:
            if array.dtype.kind not in "fiub" and self.to_array(array) is None:
                self._core.writer.skip("non-numeric")
            elif (tensor is not array or self._core.gaps.marks) and (gaps := self._gaps_of(tensor)) is not None:
                packed = measure_outside(array, gaps)
            else:
                packed = statistics.measure_array(array)
        reading = self.form(array), packed, array if packed and level >= TENSORS else None
        self._core.writer.value(call.step, call.node, position, call.node.site.phase, index, reading)

    def to_array(self, tensor: Any) -> NDArray[Any] | None:
        return np.asarray(tensor) if np.can_cast(tensor.dtype, np.clongdouble) else None

    def form(self, tensor: Any) -> Form:
        return tensor.shape, statistics.dtype_facts(tensor.dtype)[0], "cpu"

    def copy(self, tensor: Any) -> Any:
        return tensor.copy()

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a function that is under `@tracer.node`."""
        core, thread = self._core, self._core.threads.current
        is_idle = thread.ignores_hooks or (thread.running_call and not thread.running_call.step.plan.is_followed)
        call = None if is_idle else core.faults.call("tracing", self._enter, thread, name, function, (args, kwargs))
        if call is None:
            return function(*args, **kwargs)
        result = error = None
        try:
            result = function(*args, **kwargs)
        except BaseException as raised:
            error = raised
            core.faults.call(PLACES, core.stacks.note_failure, error)
            raise
        finally:
            paused_ns = thread.program_ns()
            output = np.asarray(result) if type(result) in (float, complex) else result
            try:
                core.recorder.exit(thread, call, output, paused_ns)
            except Exception as fault:
                core.faults.report("tracing", fault)
            if error and wants_note(error):
                place = place_of_failure(call, error)
                core.faults.call("error notes", self._checks.note_error_of_call, error, place, (args, kwargs))
            elif core.features.checking:
                self._checks.guarded(self._check, call, function, (args, kwargs), output)
            del error
            thread.resume(paused_ns)
        core.deferred.raise_now()
        return result

    def _enter(self, thread: ThreadState, name: str, function: Callable[..., Any], inputs: object) -> Call:
        core, paused_ns = self._core, thread.program_ns()
        parent = thread.innermost(sys._getframe())
        module = parent.node.site.module if parent else None
        site = core.names.site(name, "function", module, getattr(function, "__name__", None))
        step = parent.step if parent else self._step_for(site, inputs)
        step.note_recording()
        call = core.recorder.enter(thread, step, site, inputs, id(function))
        if step.plan.is_observed:
            core.observers.keep_inputs(call, inputs)
        if core.features.checking:
            self._checks.guarded(self._check_inputs, call, inputs)
        core.recorder.start(thread, call, paused_ns)
        return call

    def _step_for(self, site: Site, inputs: object) -> Step:
        """In a program without a model, an outermost function stands for one."""
        steps = self._core.steps
        if steps.has_model:
            return steps.at_node()
        if self._core.features.checking:
            self._checks.before_model(self._arrays(inputs), steps.would_begin(site))
        step = steps.at_model_call(site, training=False, graph=False)
        if self._core.features.checking:
            self._checks.keep_batch(self._arrays(inputs))
        return step

    def _check_inputs(self, call: Call, inputs: Any) -> None:
        arrays = self._arrays(inputs)
        self._origins.enter(call, arrays, partial(self._alarm, call, arrays))

    def _check(self, call: Call, function: Callable[..., Any], inputs: Any, result: Any) -> None:
        arrays, outputs = self._arrays(inputs), self._arrays(result)
        # Two functions may have one name, as when a notebook defines it again.
        code = getattr(function, "__code__", None)
        self._checks.alarms.report_all(self._checks.check_ranks(call, result, outputs, code))
        if alarm := self._origins.exit(call, function, arrays, outputs, partial(self._alarm, call, arrays)):
            self._checks.alarms.report(alarm, f"the output of {call.node.name}")

    def _alarm(self, call: Call, inputs: list[Any], bad: Any, came_in: bool) -> Alarm:
        alarms, place = self._checks.alarms, place_of(call, "input" if came_in else "forward")
        alarm = alarms.non_finite(twin.classify(self._outside_gaps(bad)), place)
        alarm.index, alarm.value = describing.first_bad_index(np.asarray(bad)), alarms.kept_value(np.asarray(bad))
        for number, array in enumerate(map(np.asarray, inputs)):
            alarm.attach(f"input {number}", array)
            if number < _MAX_DESCRIBED_INPUTS:
                alarm.details.append((f"input {number}", describing.ranges(array)))
        alarm.details.append(("first at", str(list(alarm.index))))
        return alarm

    def _arrays(self, value: Any) -> list[Any]:
        found = self._core.adapters.tensors_in(value)
        return [tensor for adapter, tensor in found if adapter is self and self.to_array(tensor) is not None]

    def _outside_gaps(self, tensor: Any) -> NDArray[Any]:
        array, gaps = np.asarray(tensor), self._gaps_of(tensor)
        return array if gaps is None else array[~np.broadcast_to(gaps, array.shape)]

    def _gaps_of(self, tensor: Any) -> Any:
        is_masked = type(tensor).__name__ == "MaskedArray" and np.any(tensor.mask)
        return tensor.mask if is_masked else self._core.gaps.mask_for(tensor.shape)
