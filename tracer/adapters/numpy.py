"""NumPy: a function under `@tracer.node` is a node, and the arrays that it returns are its outputs."""

import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.checks import Checks, describing, origins, place_of, wants_note
from tracer.checks.alarms import MAX_EVIDENCE_BYTES, Alarm
from tracer.checks.functions import FunctionOrigins
from tracer.core import statistics, twin
from tracer.core.adapter import Adapter
from tracer.core.calls import Call
from tracer.core.gaps import measure_outside
from tracer.core.nodes import Form
from tracer.core.recorder import Recorder
from tracer.core.settings import STATISTICS, TENSORS


class NumpyAdapter(Adapter):
    tensors: tuple[type, ...] = (np.ndarray, np.generic)

    def __init__(self, recorder: Recorder, checks: Checks) -> None:
        self._recorder = recorder
        self._checks = checks
        self._origins = FunctionOrigins(self._outside_gaps)
        recorder.meter.include(self, "_enter")

    def output(self, call: Call, position: int, index: int, tensor: Any) -> None:
        array, level = np.asarray(tensor), call.step.level
        packed = None
        if level >= STATISTICS:
            if array.dtype.kind not in "fiub" and self.to_array(array) is None:
                self._recorder.skip("non-numeric")
            elif (tensor is not array or self._recorder.gaps.marks) and (gaps := self._gaps_of(tensor)) is not None:
                packed = measure_outside(array, gaps)
            else:
                packed = statistics.measure_array(array)
        reading = self.form(array), packed, array if packed and level >= TENSORS else None
        self._recorder.value(call.step, call.node, position, call.node.site.phase, index, reading)

    def to_array(self, tensor: Any) -> NDArray[Any] | None:
        return np.asarray(tensor) if np.can_cast(tensor.dtype, np.clongdouble) else None

    def form(self, tensor: Any) -> Form:
        return tensor.shape, statistics.dtype_facts(tensor.dtype)[0], "cpu"

    def copy(self, tensor: Any) -> Any:
        return tensor.copy()

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder, lane = self._recorder, self._recorder.lanes.lane
        is_idle = lane.is_aside or (lane.top and not lane.top.step.is_followed)
        call = None if is_idle else recorder.guarded("tracing", self._enter, name, function, (args, kwargs))
        if call is None:
            return function(*args, **kwargs)
        result = error = None
        try:
            result = function(*args, **kwargs)
        except Exception as raised:
            error = raised
            raise
        finally:
            began_ns = perf_counter_ns()
            output = np.asarray(result) if type(result) in (float, complex) else result
            recorder.exit(lane, call, output, began_ns)
            if error and wants_note(error):
                recorder.guarded("error notes", self._checks.note_error_of_call, error, place_of(call), (args, kwargs))
            elif recorder.checking:
                recorder.guarded("checked mode", self._check, call, function, (args, kwargs), output)
            del error
            lane.own_ns += perf_counter_ns() - began_ns
        self._checks.alarms.raise_pending()
        return result

    def _enter(self, name: str, function: Callable[..., Any], inputs: Any) -> Call:
        began_ns, recorder, lane = perf_counter_ns(), self._recorder, self._recorder.lanes.lane
        parent = lane.innermost(sys._getframe())
        site = recorder.names.site(
            name, "function", parent.node.site.module if parent else None, getattr(function, "__name__", None)
        )
        if parent:
            step = parent.step
        elif recorder.has_model:
            step = recorder.steps.at_node()
        else:
            if recorder.checking:
                self._checks.before_model(self._arrays(inputs), recorder.steps.would_begin(site))
            step = recorder.steps.at_model_call(site, training=False, graph=False)
            if recorder.checking:
                self._checks.keep_batch(self._arrays(inputs))
        step.recorded_level = max(step.recorded_level, step.level)
        call = recorder.enter(lane, step, site, id(function), None, inputs)
        if step.is_observed:
            recorder.observers.keep_inputs(call, inputs)
        if recorder.checking:
            recorder.guarded("checked mode", self._check_inputs, call, inputs)
        if step.timing:
            recorder.start_clock(lane, call, began_ns)
        return call

    def _check_inputs(self, call: Call, inputs: Any) -> None:
        arrays = self._arrays(inputs)
        self._origins.enter(call, arrays, partial(self._alarm, call, arrays))

    def _check(self, call: Call, function: Callable[..., Any], inputs: Any, result: Any) -> None:
        arrays, outputs = self._arrays(inputs), self._arrays(result)
        # Two functions may have one name, as when a notebook defines it again.
        self._checks.check_ranks(call, result, outputs, getattr(function, "__code__", None))
        if alarm := self._origins.exit(call, function, arrays, outputs, partial(self._alarm, call, arrays)):
            self._checks.alarms.report(alarm, f"the output of {call.node.name}")

    def _alarm(self, call: Call, inputs: list[Any], bad: Any, came_in: bool) -> Alarm:
        worst = twin.classify(self._outside_gaps(bad))
        index = describing.first_bad_index(np.asarray(bad))
        details = [(f"input {number}", describing.ranges(np.asarray(array))) for number, array in enumerate(inputs[:8])]
        sizes = np.cumsum([array.nbytes for array in inputs])
        return Alarm(
            str(origins.KINDS[worst]),
            place_of(call, "input" if came_in else "forward"),
            f"{origins.WORDS[worst]} {'found' if came_in else 'born'} in",
            [*details, ("first at", str(list(index)))],
            index,
            value=self._checks.alarms.kept_value(np.asarray(bad)),
            evidence={
                f"input {n}": np.array(array) for n, array in enumerate(inputs) if sizes[n] <= MAX_EVIDENCE_BYTES
            },
        )

    def _arrays(self, value: Any) -> list[Any]:
        found = self._recorder.tensors_in(value)
        return [tensor for adapter, tensor in found if adapter is self and self.to_array(tensor) is not None]

    def _outside_gaps(self, tensor: Any) -> NDArray[Any]:
        array, gaps = np.asarray(tensor), self._gaps_of(tensor)
        return array if gaps is None else array[~np.broadcast_to(gaps, array.shape)]

    def _gaps_of(self, tensor: Any) -> Any:
        is_masked = type(tensor).__name__ == "MaskedArray" and np.any(tensor.mask)
        return tensor.mask if is_masked else self._recorder.gaps.mask_for(tensor.shape)
