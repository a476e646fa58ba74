"""Checked mode for PyTensor: each value's origin goes along the graph's edges, to the outputs and the updates."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.link.basic import PerformLinker

from tracer.adapters.pytensor import descriptions
from tracer.adapters.pytensor.kernels import ThunkKernel
from tracer.adapters.pytensor.plan import Task
from tracer.checks import Checks, describing, origins
from tracer.checks.alarms import Alarm, Place, source_line
from tracer.core import statistics, twin
from tracer.core.calls import Call

_LOG_ZERO_OPS = ("log", "log1p", "log1mexp", "switch", None)
"""A -inf from these, or from an input, may be stored: a sampler keeps its log-probability."""
_births = itertools.count()


class Origin(NamedTuple):
    birth: int
    alarm: Alarm
    is_log_zero: bool
    """-inf in a forward pass is a log-probability like any other, until something makes worse of it."""


def worst_in(value: Any) -> int:
    is_float = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"
    return statistics.classify_array(np.asarray(value)) if is_float else twin.FINITE


def _is_log_zero(value: Any) -> bool:
    return worst_in(value) == twin.INF and not (np.asarray(value) == np.inf).any()


class Origins:
    def __init__(self, checks: Checks) -> None:
        self._alarms = checks.alarms

    def of_input(self, value: Any, name: str, place: Place) -> Origin | None:
        if not worst_in(value):
            return None
        alarm = self._alarm(value, place)
        alarm.details.insert(0, ("variable", name))
        return Origin(next(_births), alarm, _is_log_zero(value))

    def of_output(
        self, value: Any, known: Sequence[Origin | None], task: Task, call: Call, inputs: Any
    ) -> Origin | None:
        """`known` has the origins of the inputs, or for an op with an inner graph, of what went wrong inside."""
        if not (worst := worst_in(value)):
            return None
        causes = [origin for origin in known if origin]
        if worst == twin.NAN:
            causes = [o for o in causes if o.alarm.kind == "nan"] or [o for o in causes if not o.is_log_zero]
        is_log_zero = not task.is_backward and _is_log_zero(value)
        if causes:
            return min(causes, key=lambda origin: origin.birth)._replace(is_log_zero=is_log_zero)
        return Origin(next(_births), self._accuse(value, task, call, inputs), is_log_zero)

    @staticmethod
    def among(values: Sequence[Any], origin: Origin | None) -> list[Origin | None]:
        return [origin if origin and worst_in(value) else None for value in values]

    def report(self, name: str, outputs: list[Any], known: Sequence[Origin | None], updates: dict[int, str]) -> None:
        """Outside its support a log-probability is -inf, and its gradient means nothing unless it is applied."""
        found = [(at, origin) for at, origin in enumerate(known) if origin]
        is_outside = any(origin.is_log_zero and not np.ndim(outputs[at]) for at, origin in found)
        for at, origin in found:
            if at in updates and not (origin.is_log_zero and origin.alarm.place.op in _LOG_ZERO_OPS):
                self._alarms.report(origin.alarm, f"the update of {updates[at]}")
            elif not (is_outside or origin.is_log_zero):
                self._alarms.report(origin.alarm, f"output {at} of {name}")

    def _accuse(self, value: Any, task: Task, call: Call, inputs: Any) -> Alarm:
        op, line = call.node.site.op, task.line
        if isinstance(task.node.op, OpFromGraph) and worst_in(value) not in task.guilty_parts:  # too slow to repeat
            task.guilty_parts[worst_in(value)] = _guilty_inner_part(task.node.op.fgraph, worst_in(value), inputs)
        if part := task.guilty_parts.get(worst_in(value)) or _guilty_part(task.node.op, value, inputs):
            op, line = part, next((written[:2] for written in task.lines if written[2] == part), line)
        phase = "backward" if task.is_backward else "forward"
        alarm = self._alarm(value, Place(call.node.name, None, op, *line, phase, call.position))
        if self._alarms.is_known(alarm.kind, alarm.place):
            return alarm
        if part:
            alarm.details.append(("fused", f"{part}, in {descriptions.signature(task.node.op)}"))
            others = dict.fromkeys(written[:2] for written in task.lines if written[:2] != line)
            for other in list(others)[:3]:
                alarm.details += [("with", f"{where}  {code}") for where, code in source_line(*other)]
        arrays = {at: np.asarray(v) for at, v in enumerate(inputs) if isinstance(v, np.ndarray | np.generic)}
        origins.attach_inputs(alarm, arrays)
        return alarm

    def _alarm(self, value: Any, place: Place) -> Alarm:
        return self._alarms.non_finite(worst_in(value), place, lambda: np.asarray(value))


def _guilty_inner_part(graph: Any, worst: int, inputs: Any) -> str | None:
    """For a fusion of elementwise ops with indexing or a reduction: runs its inner graph in Python."""
    known = dict(zip(graph.inputs, map(copy.copy, inputs), strict=True))
    for node in graph.toposort():
        given = [known.get(v, getattr(v, "data", None)) for v in node.inputs]
        with np.errstate(all="ignore"):
            known.update(zip(node.outputs, ThunkKernel(node, PerformLinker())(*map(copy.copy, given)), strict=True))
        for value in (known[output] for output in node.outputs if worst_in(known[output]) == worst):
            return _guilty_part(node.op, value, given) or descriptions.op_name(node.op)
    return None


def _guilty_part(op: Any, value: Any, inputs: Any) -> str | None:
    """Computes a fused op's first bad element again, one scalar op at a time."""
    if type(op).__name__ != "Elemwise" or type(op.scalar_op).__name__ != "Composite":
        return None
    graph, index = op.scalar_op.fgraph, describing.first_bad_index(np.asarray(value))
    known = {v: np.broadcast_to(given, np.shape(value))[index] for v, given in zip(graph.inputs, inputs, strict=True)}
    blamed: dict[Any, str] = {}
    with np.errstate(all="ignore"):
        for node in graph.toposort():
            try:
                result = node.op.impl(*[known[v] if v in known else np.asarray(v.data)[()] for v in node.inputs])
            except (ArithmeticError, ValueError, NotImplementedError):
                return descriptions.op_name(node.op)
            for output, element in zip(node.outputs, result if len(node.outputs) > 1 else [result], strict=True):
                known[output] = element = np.asarray(element).astype(output.type.dtype)[()]
                if worst := worst_in(element):
                    sources = [
                        v for v in node.inputs if v in blamed and not (worst == twin.NAN and known[v] == -np.inf)
                    ]
                    blamed[output] = blamed[sources[0]] if sources else descriptions.op_name(node.op)
    return next((blamed[v] for v in graph.outputs if v in blamed and worst_in(known[v]) == worst_in(value)), None)
