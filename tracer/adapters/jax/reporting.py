"""Turns one call's readings into rows and into events for observers."""

import copy
import itertools
import math
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from tracer.adapters.jax import measuring
from tracer.adapters.jax.evaluation import Readings
from tracer.adapters.jax.layout import INPUT, Entry, Guard, Layout, Probe, Slot
from tracer.core.assembly import Core
from tracer.core.calls import Call
from tracer.core.nodes import Node
from tracer.core.observers import Event, NodeView
from tracer.core.settings import TENSORS
from tracer.protocol.tables import PHASES


class Report:
    """Names and positions are taken at once. The rest can wait until the device has finished."""

    def __init__(self, core: Core, root: Call, layout: Layout, readings: Readings) -> None:
        self._core, self._layout, self._readings = core, layout, readings
        self._step = copy.copy(root.step)  # with the level as it is now
        self._calls = {layout.root: root}
        self._positions: dict[tuple[Slot, bool], int] = {}
        self._rows: Any = None
        for slot in layout.slots:
            self._calls[slot] = self._call(slot, root)
        for slot, probe, _, _ in layout.entries:
            if slot is not layout.root and (key := (slot, _is_gradient(slot, probe))) not in self._positions:
                self._positions[key] = next(root.step.positions)
        self._positions[layout.root, False] = root.position = next(root.step.positions)
        if readings.rows is not None:
            readings.rows.copy_to_host_async()

    def is_ready(self) -> bool:
        return self._readings.rows is None or bool(self._readings.rows.is_ready())

    def fetch(self) -> None:
        if self._rows is None and self._readings.rows is not None:
            self._rows = np.asarray(self._readings.rows)

    def loss(self) -> float | None:
        """The sum of what was differentiated. One that a scan computes again and again counts by its mean."""
        found: dict[Probe, list[float]] = defaultdict(list)
        for probe, iteration, guard in self._layout.losses:
            if self._ran(guard):
                found[probe].append(measuring.read_number(self._rows[probe.row + iteration]))
        return sum(sum(losses) / len(losses) for losses in found.values()) if found else None

    def write(self) -> None:
        core, step, layout = self._core, self._step, self._layout
        rows = self._readings.rows
        device = jax.default_backend() if rows is None else device_of(rows)
        tensors = {p: np.asarray(x) for p, x in self._tensors().items()} if step.plan.reading_level >= TENSORS else {}
        for slot, probe, iteration, guard in layout.entries:
            if probe.phase == INPUT or (guard and not self._ran(guard)):
                continue
            node, position = self._calls[slot].node, self._positions[slot, _is_gradient(slot, probe)]
            if not node.announced:
                self._announce(slot, node, position)
            if node.selected and step.plan.level:
                aval, packed = probe.value.aval, None
                if probe.has_statistics:
                    packed = measuring.unpack(self._rows[probe.row + iteration], aval, layout.by_kernel)
                array = _item(tensors[probe], probe, iteration) if probe in tensors else None
                reading = (aval.shape, aval.dtype.name, device), packed, array
                core.writer.value(step, node, position, probe.phase, probe.index, reading)

    def observe(self) -> None:
        """The program has run by now, so observers see copies, in the order of the nodes."""
        observers, tensors = self._core.observers, self._tensors()
        entries = [e for e in self._layout.entries if e.probe in tensors and self._ran(e.guard)]
        for (slot, _), group in itertools.groupby(entries, self._event_of):
            call, found = self._calls[slot], [(e.probe, _item(tensors[e.probe], e.probe, e.iteration)) for e in group]
            inputs = {f"input {probe.index}": tensor for probe, tensor in found if probe.phase == INPUT}
            outputs = [(self._view(call, probe), tensor) for probe, tensor in found if probe.phase != INPUT]
            for observer in observers.all if outputs and call.node.selected else ():
                observers.run(observer.observe, Event(outputs, call, inputs))

    @staticmethod
    def _event_of(entry: Entry) -> tuple[Slot, int | None]:
        return entry.slot, entry.probe.index if _is_gradient(entry.slot, entry.probe) else None

    def _view(self, call: Call, probe: Probe) -> NodeView:
        site, aval = call.node.site, probe.value.aval
        place = site.kind, site.module, PHASES[probe.phase], self._step.number, *(call.line or (None, None))
        return NodeView(call.node.name, site.op or site.kind, aval.shape, aval.dtype.name, probe.index, *place)

    def _tensors(self) -> dict[Probe, Any]:
        return dict(zip((p for p in self._layout.probes if p.has_tensor), self._readings.tensors, strict=True))

    def _ran(self, guard: Guard) -> bool:
        return all(measuring.read_number(self._rows[row]) == number for row, number in guard)

    def _call(self, slot: Slot, root: Call) -> Call:
        names, step, parent = self._core.names, root.step, self._calls[slot.parent or self._layout.root]
        prefix = parent.node.name if slot.kind == "op" else root.node.site.name if slot.name[0] == "." else ""
        site = names.site(prefix + slot.name, slot.kind, slot.module, slot.op)
        repeat = step.count_repeat(site)
        call = Call(site.nodes[repeat] if repeat < len(site.nodes) else names.node(site, repeat), step, parent)
        call.line = slot.line
        step.calls.append(call)
        return call

    def _announce(self, slot: Slot, node: Node, position: int) -> None:
        call = self._calls[slot]
        parent = call.parent.node.name if call.parent else None
        if slot.kind == "parameter" and slot.module is not None:
            owner = node.site.name.rpartition(".")[0]
            parent = owner if any(other.name == owner for other in self._layout.slots) else parent
        inputs = list(dict.fromkeys(self._calls[source].node.name for source in slot.inputs))
        facts = dict(parent=parent, inputs=inputs, file=slot.line[0], line=slot.line[1], trainable=slot.is_trainable)
        self._core.writer.announce(node, self._step, position, facts)


def device_of(array: Any) -> str:
    device = min(array.sharding.device_set, key=lambda device: device.id)
    return "cpu" if device.platform == "cpu" else f"{device.platform}:{device.id}"


def _is_gradient(slot: Slot, probe: Probe) -> bool:
    """An op of the backward pass has that phase, but its rows describe its own output."""
    return probe.phase == PHASES.index("backward") and slot.kind != "op"


def _item(stacked: Any, probe: Probe, iteration: int) -> Any:
    if not probe.lengths:
        return stacked
    index = tuple(iteration // math.prod(probe.lengths[axis + 1 :]) % size for axis, size in enumerate(probe.lengths))
    return stacked[(*index, ...)]
