"""NumPy: a function under `@tracer.node` is a node, and the arrays that it returns are its outputs."""

import sys
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import numpy as np

from tracer.core import statistics, twin
from tracer.core.adapter import Adapter
from tracer.core.calls import Call
from tracer.core.recorder import Recorder
from tracer.core.settings import STATISTICS, TENSORS
from tracer.protocol.tables import FORWARD


class NumpyAdapter(Adapter):
    tensors = (np.ndarray, np.generic)

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def output(self, call: Call, position: int, index: int, tensor: Any) -> None:
        array, level = np.asarray(tensor), call.step.level
        packed = None
        if level >= STATISTICS:
            if not np.can_cast(array.dtype, np.clongdouble):
                self._recorder.skip("non-numeric")
            elif np.any(mask := getattr(tensor, "mask", False)):
                packed = twin.measure(array[~mask], index=np.flatnonzero(~mask))
            else:
                packed = statistics.measure_array(array)
        reading = (array.shape, array.dtype.name, "cpu"), packed, array if packed and level >= TENSORS else None
        self._recorder.value(call.step, call.node, position, FORWARD, index, reading)


def call_as_node(recorder: Recorder, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    began_ns, lane = perf_counter_ns(), recorder.lanes.lane
    try:
        site = recorder.names.site(name, "function", None, getattr(function, "__name__", None))
        if parent := lane.innermost(sys._getframe()):
            step = parent.step
        elif recorder.has_model:
            step = recorder.steps.at_node()
        else:
            step = recorder.steps.at_model_call(site, training=False, graph=False)
        step.recorded_level = max(step.recorded_level, step.level)
        call = recorder.enter(lane, step, site, id(function), None, (args, kwargs))
        if step.timing:
            recorder.start_clock(lane, call, began_ns)
    except Exception as error:
        recorder.fault("tracing", error)
        call = None
    result = None
    try:
        result = function(*args, **kwargs)
        return result
    finally:
        if call:
            began_ns = perf_counter_ns()
            recorder.exit(lane, call, np.asarray(result) if type(result) in (float, complex) else result, began_ns)
            lane.own_ns += perf_counter_ns() - began_ns
