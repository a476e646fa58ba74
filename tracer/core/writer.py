"""Writes the rows that describe nodes."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tracer.core import exponents, statistics
from tracer.core.calls import Elements, Plan, Reading, Step
from tracer.core.later import Later
from tracer.core.nodes import Node
from tracer.core.notes import Notes
from tracer.core.rows import Output, Row, RowBuffer
from tracer.core.settings import TENSORS
from tracer.core.steps import Steps
from tracer.protocol.tables import PHASES, TABLES, TIMING, UPDATE, VALUE_KEY

_pack_value_key = VALUE_KEY.pack
_pack_timing = TIMING.pack
_TIMING_RECORD = np.dtype(TABLES["timings"].record_dtype())


class RowWriter:
    """Turns what an adapter has measured into rows of `nodes`, `shapes`, `values`, `tensors`, `histograms`, `timings`,
    `updates` and the graph records, and puts them in the row buffer."""

    def __init__(self, rows: RowBuffer, output: Output, steps: Steps, notes: Notes) -> None:
        self._rows = rows
        self._output = output
        self._steps = steps
        self._notes = notes
        self.kernels = [statistics.KERNEL]
        """What has computed statistics so far. The last is the one that the run names."""

    def announce(self, node: Node, step: Step, position: int, facts: Row) -> None:
        """Writes a node's one row of `nodes`. Filtered nodes are announced too, so that the graph is whole."""
        node.announced, node.source = True, (facts.get("file"), facts.get("line"))
        site = node.site
        row = dict(step=step.number, position=position, node=node.name, kind=site.kind, module=site.module, op=site.op)
        self._rows.add("nodes", row | facts)

    def value(self, step: Step, node: Node, position: int, phase: int, index: int, reading: Reading) -> None:
        """Writes the rows of one tensor. Its shape is written only when it has changed."""
        if not step.plan.level:
            return
        if step.captured_values is not None:
            step.captured_values.append((node, position, phase, index, reading))
            return
        form, packed, elements = reading
        if packed:
            key = _pack_value_key(step.number, position, node.index, phase, index)
            if isinstance(packed, Later):
                packed.then(lambda arrived: self._rows.add_value(key + arrived))
            else:
                self._rows.add_value(key + packed)
        forms = node.forms[phase]
        has_changed = forms.get(index) != form
        if not has_changed and elements is None:
            return
        row = dict(step=step.number, position=position, node=node.name, phase=PHASES[phase], output=index)
        if has_changed:
            forms[index] = form
            self._rows.add("shapes", dict(row, shape=form[0], dtype=form[1], device=form[2]))
        if isinstance(elements, Later):
            elements.then(partial(self._add_elements, step.plan, row))
        else:
            self._add_elements(step.plan, row, elements)

    def _add_elements(self, plan: Plan, row: Row, elements: Elements | None) -> None:
        if isinstance(elements, list):
            self._rows.add("histograms", row | exponents.columns(elements))
        elif elements is not None:
            if plan.level >= TENSORS:
                self._output.add_tensor("tensors", dict(row, shape=elements.shape, dtype=elements.dtype.name), elements)
            if plan.histograms and exponents.is_float(elements.dtype):
                self._rows.add("histograms", row | exponents.columns(exponents.count(elements)))

    def updates(self, step: int, nodes: list[int], sizes: Sequence[float]) -> None:
        """For each node, given by its index, `sizes` has the rms of its update and then that of its value before."""
        rows = [
            UPDATE.pack(step, node, update_rms, rms, update_rms / rms if rms else math.nan)
            for node, update_rms, rms in zip(nodes, sizes[::2], sizes[1::2], strict=True)
        ]
        self._rows.packed["updates"].extend(b"".join(rows))

    def time(
        self, step: Step, node: Node, position: int, phase: int, start_ns: int, total_ns: int, self_ns: int
    ) -> None:
        start_ns += step.clock_offset_ns
        self._rows.add_timing(_pack_timing(step.number, position, node.index, phase, start_ns, total_ns, self_ns))

    def forward_times(self, step: Step, *columns: NDArray[np.int64]) -> None:
        """Many rows at once, from the columns `node` (as indices), `position`, `start_ns`, `total_ns` and `self_ns`."""
        rows = np.zeros(len(columns[0]), _TIMING_RECORD)
        rows["node"], rows["position"], rows["start_ns"], rows["total_ns"], rows["self_ns"] = columns
        rows["step"] = step.number
        rows["start_ns"] += step.clock_offset_ns
        self._rows.add_timing(rows.tobytes())

    def skip(self, kind: str, message: str | None = None) -> None:
        """Counts a tensor that has no values to read."""
        if self._steps.current:
            self._steps.current.count_skipped_tensor()
        message = message or f"{kind} tensors have no values to read; steps.skipped_tensors counts them."
        self._notes.once(f"{kind} tensors", message)

    def add_record(self, graphs: list[Row], rewrites: list[Row]) -> None:
        step = self._steps.at_node().number
        tables = dict(
            rewrites=[dict(row, step=step) for row in rewrites], graphs=[dict(row, step=step) for row in graphs]
        )
        for name, rows in tables.items():
            for row in rows:
                self._rows.add(name, row)
        self._output.keep_record(tables)

    def use_kernel(self, name: str) -> None:
        if name not in self.kernels:
            self.kernels.append(name)
            self._output.name_kernel(name)
