"""What to measure in a program under given settings, and which node each measurement belongs to."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tracer.adapters.jax import internals, marks
from tracer.adapters.jax.graph import Block, Region, Task, Value
from tracer.adapters.jax.marks import Label
from tracer.adapters.jax.program import Program
from tracer.core.settings import Settings
from tracer.protocol.tables import BACKWARD, FORWARD

MAX_ITERATIONS = 1000
INPUT = 2
"""Beside FORWARD and BACKWARD: a node's input, which a debugger shows."""
_MAX_INPUTS = 8

Unit = Region | Task | None
"""What becomes a node each time that it runs. None is the function."""


class Wants(NamedTuple):
    """All that decides what is compiled."""

    statistics: bool
    tensors: bool
    inputs: bool
    ops: bool
    checks: bool
    filters: tuple[str, tuple[str, ...], tuple[str, ...]] | None
    """The function's name, `include` and `exclude`."""


@dataclass(eq=False)
class Probe:
    value: Value
    lengths: tuple[int, ...]
    unit: Unit = None
    phase: int = FORWARD
    index: int = 0
    has_statistics: bool = False
    has_tensor: bool = False
    is_number: bool = False
    row: int = 0
    """Its first in the array that is fetched. It has one for each iteration of the scans around it."""

    @property
    def has_row(self) -> bool:
        return self.has_statistics or self.is_number


Guard = tuple[tuple[int, int], ...]
"""The rows that say whether something ran, each with the number that it must hold."""


@dataclass(eq=False)
class Slot:
    """One run of a unit. A name that begins with "." or "/" follows the function's, or for an op, its parent's."""

    name: str
    kind: str
    module: str | None
    op: str | None
    line: internals.Line
    parent: "Slot | None"
    inputs: list["Slot"] = field(default_factory=list)
    is_trainable: bool | None = None


class Entry(NamedTuple):
    slot: Slot
    probe: Probe
    iteration: int
    guard: Guard


class Layout:
    def __init__(self, program: Program, wants: Wants, by_kernel: bool) -> None:
        self.program, self.wants, self.by_kernel = program, wants, by_kernel
        self.notes: dict[str, str] = {}
        self.after: dict[Task | Block, list[Probe]] = defaultdict(list)
        """The probes that follow a task, or end a block."""
        self.flags: dict[Task, Probe] = {}
        """Which branch a cond took, and whether a while ran."""
        self.inside: dict[Task, list[Probe]] = {}
        self.losses: list[tuple[Probe, int, Guard]] = []
        self._place_probes()
        self.probes = self._gather(program.graph.top)
        rows = 0
        for probe in (probe for probe in self.probes if probe.has_row):
            probe.row, rows = rows, rows + math.prod(probe.lengths)
        self.root = Slot("", "function", None, "jit", internals.NO_LINE, None)
        self.slots: list[Slot] = []
        self._entries: dict[object, Entry] = {}
        self._running: dict[Unit, Slot] = {None: self.root}
        self._latest: dict[Unit, Slot] = {}
        self._calls: dict[Label, list[Slot]] = defaultdict(list)
        self._unanswered: dict[Label, list[Slot]] = defaultdict(list)
        self._sources = self._find_sources()
        self._expand(program.graph.top, 0, (), MAX_ITERATIONS)
        self.entries = list(self._entries.values())

    # Probes

    def _place_probes(self) -> None:
        program, wants = self.program, self.wants
        for block in [program.graph.top, *(block for task in program.graph.tasks for block in task.blocks)]:
            for task in (task for task in block.tasks if wants.ops and self._is_op(task)):
                self._probe(task, block, task, task.inputs, dict(enumerate(task.outputs)), task.context.is_backward)
        for region in reversed(program.graph.regions):  # children first
            if region in program.losses:
                self.after[region.tasks[-1]].append(Probe(region.outputs[0], region.block.lengths, is_number=True))
            elif region.outputs and region.label.kind != "loss" and region.tasks:
                at = region.tasks[0 if region.is_backward and len(region.outputs) == 1 else -1]
                self._probe(at, region.block, region, _inputs(region), region.outputs, region.is_backward)
        top = program.graph.top
        outputs = {at: v for at, v in enumerate(top.outputs) if marks.is_numeric(v.aval)}
        outputs = {at: v for at, v in outputs.items() if not (v.aval.shape and program.is_state(v))}
        self._probe(top, top, None, top.inputs, outputs, False)

    def _probe(
        self, at: Task | Block, block: Block, unit: Unit, inputs: list[Value], outputs: dict[int, Value], back: bool
    ) -> None:
        wants, is_selected, phase = self.wants, self._may_be_selected(unit), BACKWARD if back else FORWARD
        probes = []
        if wants.inputs and is_selected and not (isinstance(unit, Region) and (back or unit.label.kind == "parameter")):
            shown = [value for value in inputs if marks.is_numeric(value.aval)][:_MAX_INPUTS]
            probes += [Probe(v, block.lengths, unit, INPUT, index, has_tensor=True) for index, v in enumerate(shown)]
        read = wants.statistics and is_selected, wants.tensors and is_selected
        numeric = [(index, value) for index, value in sorted(outputs.items()) if marks.is_numeric(value.aval)]
        probes += [Probe(value, block.lengths, unit, phase, index, *read) for index, value in numeric]
        place = 0 if back and isinstance(unit, Region) else len(self.after[at])  # a gradient reaches a parent first
        self.after[at][place:place] = probes

    def _is_op(self, task: Task) -> bool:
        return not (task.is_mark or task.copy or task.context.is_recomputed or task in self.program.update)

    def _may_be_selected(self, unit: Unit) -> bool:
        """Which call a node is may depend on the rest of the step, so this errs on the side of measuring."""
        if not self.wants.filters:
            return True
        function, include, exclude = self.wants.filters
        if any(sign in pattern for pattern in include + exclude for sign in "#?["):
            return True
        name = name_of(_owner(unit) if isinstance(unit, Task) else unit, function)
        names = [name, f"{name}#2"]
        if isinstance(unit, Task):
            names = [f"{owner}/{unit.op}{repeat}" for owner in names for repeat in ("", "#2")]
        return any(map(Settings(include=include, exclude=exclude).selects, names))

    def _gather(self, block: Block) -> list[Probe]:
        probes = []
        for task in block.tasks:
            bodies = task.blocks[:1] if task.op == "while" else task.blocks
            if inside := [probe for body in bodies for probe in self._gather(body)]:
                if task.op != "scan":
                    self.flags[task] = Probe(task.inputs[0], block.lengths, is_number=True)
                    probes.append(self.flags[task])
                self.inside[task] = inside
            probes += inside + self.after.get(task, [])
        return probes + self.after.get(block, [])

    # Nodes

    def _find_sources(self) -> dict[Unit, list[Unit]]:
        """For each unit, the nearest units that its inputs came from."""
        makers: dict[Value, list[Unit]] = defaultdict(list)
        for probe in self.probes:
            is_parameter = isinstance(probe.unit, Region) and probe.unit.label.kind == "parameter"
            if probe.unit and probe.phase != INPUT and not is_parameter:
                makers[probe.value].append(probe.unit)
        carried: dict[Value, list[Unit]] = {}

        def sources(values: list[Value], around: list[Region]) -> list[Unit]:
            found: list[Unit] = []
            for value in values:
                while value.was and value not in makers and value not in carried:
                    value = value.was
                found += [unit for unit in makers.get(value, ()) if unit not in around][-1:] or carried.get(value, [])
            return list(dict.fromkeys(found))[:64]

        for task in self.program.graph.tasks:
            if not (task.blocks or task.copy) and (self.wants.ops or not task.context.is_backward):
                carried.update(dict.fromkeys(task.outputs, sources(task.inputs, task.context.regions())))
        return {
            unit: sources(unit.inputs, unit.context.regions())
            if isinstance(unit, Task)
            else sources(_inputs(unit), list(unit.chain()))
            for unit in {probe.unit for probe in self.probes}
            if unit and not (isinstance(unit, Region) and (unit.is_backward or unit.label.kind == "parameter"))
        }

    def _expand(self, block: Block, iteration: int, guard: Guard, room: int) -> None:
        """Every iteration and branch gets slots, so that a node has its name whichever branch is taken."""
        for task in block.tasks:
            if task in self.inside:
                self._expand_inner(task, iteration, guard, room)
            for probe in self.after.get(task, ()):
                self._enter(probe, iteration, guard)
        for probe in self.after.get(block, ()):
            self._enter(probe, iteration, guard)
        for unit in [unit for unit in self._running if isinstance(unit, Region) and unit.block is block]:
            del self._running[unit]
        for task in block.tasks:
            self._running.pop(task, None)

    def _expand_inner(self, task: Task, iteration: int, guard: Guard, room: int) -> None:
        place = "{}:{}".format(*task.context.line)
        if task.op == "scan":
            length = task.params["length"]
            if length > room:
                self.notes["long scan"] = f"of the {length:,} iterations of the scan at {place}, {room:,} have nodes."
            for at in range(min(length, room))[:: -1 if task.params["reverse"] else 1]:
                self._expand(task.blocks[0], iteration * length + at, guard, max(room // length, 1))
            return
        if task.op == "while":
            self.notes["while loop"] = f"the nodes in a while loop, as at {place}, show only its last iteration."
        for number, body in [(1, task.blocks[0])] if task.op == "while" else enumerate(task.blocks):
            self._expand(body, iteration, (*guard, (self.flags[task].row + iteration, number)), room)

    def _enter(self, probe: Probe, iteration: int, guard: Guard) -> None:
        if probe.is_number:
            self.losses.append((probe, iteration, guard))
        elif slot := self._slot(probe.unit):
            key = slot, probe.phase, probe.index, guard
            self._entries.pop(key, None)  # a gradient of a gradient comes later, and is the one that trains
            self._entries[key] = Entry(slot, probe, iteration, guard)

    def _slot(self, unit: Unit) -> Slot | None:
        if unit in self._running:
            return self._running[unit]
        assert unit is not None
        if isinstance(unit, Region) and unit.is_backward:
            # The backward pass meets a label's calls in reverse.
            waiting = self._unanswered[unit.label] = self._unanswered[unit.label] or list(self._calls[unit.label])
            return self._running.setdefault(unit, waiting.pop()) if waiting else None
        parent = self._slot(_owner(unit)) or self.root
        if isinstance(unit, Task):
            slot = Slot(f"/{unit.op}", "op", parent.module, unit.op, unit.context.line, parent)
        else:
            label = unit.label
            slot = Slot(name_of(unit, ""), "module", module_of(unit), label.op, label.line, parent)
            if label.kind == "parameter":
                slot.kind, slot.is_trainable, slot.parent = "parameter", label.is_trainable, self.root
            if unit.is_differentiated:
                self._calls[label].append(slot)
                self._unanswered[label].append(slot)
        slot.inputs = [self._latest[source] for source in self._sources.get(unit, ()) if source in self._latest]
        self._running[unit] = self._latest[unit] = slot
        self.slots.append(slot)
        return slot


def name_of(region: Region | None, function: str) -> str:
    """Without the number of the call."""
    if region is None:
        return function
    if region.original:
        return region.original[0]
    label = region.label
    if label.kind == "scope":
        return name_of(region.parent, function) + label.name
    return function + label.name if label.name.startswith(".") or not label.name else label.name


def module_of(region: Region | None) -> str | None:
    if region and region.original:
        return region.original[1]
    if region is None or region.label.kind != "scope":
        return region.label.module if region else None
    return ((module_of(region.parent) or "") + region.label.name).removeprefix(".")


def _owner(unit: Region | Task) -> Region | None:
    around = unit.context.regions() if isinstance(unit, Task) else list(unit.chain())[1:]
    return next((region for region in around if region.outputs and region.label.kind in ("module", "scope")), None)


def _inputs(region: Region) -> list[Value]:
    """What it takes from outside, but for parameters."""
    inside = set(region.tasks)
    values = dict.fromkeys(v for task in region.tasks for v in task.inputs if v.maker not in inside)
    return [value for value in values if not (value.is_constant or _is_parameter(value.maker))]


def _is_parameter(maker: Task | None) -> bool:
    return maker is not None and maker.is_mark and maker.params["label"].kind == "parameter"
