"""A compiled function's own graph, laid out to be run node by node."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.link.vm import VMLinker
from pytensor.scalar.basic import ScalarOp

from tracer.adapters.pytensor import descriptions, internals, kernels, lineage
from tracer.adapters.pytensor.internals import Apply, Graph, Variable
from tracer.core.nodes import Node, Site


@dataclass(eq=False)
class Task:
    """One Apply node. Its inputs and outputs are slots in a list of values."""

    node: Apply
    label: str
    is_backward: bool
    lines: tuple[lineage.Line, ...]
    inputs: list[int]
    outputs: list[int]
    kernel: Any = None
    inner: "Plan | None" = None
    is_prepared: bool = False
    guilty_parts: dict[int, str | None] = field(default_factory=dict)
    frees: list[int] = field(default_factory=list)
    sites: dict[Node, Site] = field(default_factory=dict)
    """By the node that it runs in."""

    def __post_init__(self) -> None:
        self.line: tuple[str | None, int | None] = self.lines[0][:2] if self.lines else (None, None)


class Plan:
    def __init__(self, graph: Graph, linker: Any, on_opaque: Callable[[str], None], outer: Task | None = None) -> None:
        self.graph = graph
        self.blank: list[Any] = []
        """The list of values before a call: the constants."""
        self._slots: dict[Variable, int] = {}
        self.inputs = list(map(self._slot, graph.inputs))
        self.tasks: list[Task] = []
        self.makers: dict[int, Task] = {}
        for node, label in descriptions.labels(graph.toposort()).items():
            is_backward, lines, _ = lineage.of(node)
            if outer:
                is_backward, lines = is_backward or outer.is_backward, lines or outer.lines
            inputs, outputs = list(map(self._slot, node.inputs)), list(map(self._slot, node.outputs))
            self.tasks.append(task := Task(node, label, is_backward, lineage.own_first(node, lines), inputs, outputs))
            self.makers.update(dict.fromkeys(outputs, task))
            if (inner := internals.linked_inner_graph(node.op, linker)) and kernels.is_supported(inner[1]):
                task.inner = Plan(*inner, on_opaque, task)
                continue
            task.kernel = kernels.kernel_for(node, linker)
            if internals.inner_graph(node.op) is not None and not isinstance(node.op, OpFromGraph | ScalarOp):  # fused
                on_opaque(descriptions.signature(node.op))
        self.outputs = list(map(self._slot, graph.outputs))
        self.has_backward = any(task.is_backward for task in self.tasks)
        self._is_lazy = isinstance(linker, VMLinker) and any(map(_is_if_else, self.tasks))
        if not self._is_lazy:
            for slot, last_reader in {slot: task for task in self.tasks for slot in task.inputs}.items():
                if slot in self.makers and slot not in self.outputs:
                    last_reader.frees.append(slot)

    def order(self, values: list[Any]) -> Iterator[Task] | list[Task]:
        return self._on_demand(values) if self._is_lazy else self.tasks

    def _on_demand(self, values: list[Any]) -> Iterator[Task]:
        """The C and Python backends compute only the branch that `ifelse` takes."""
        done: set[Task] = set()
        stack = [self.makers[slot] for slot in reversed(self.outputs) if slot in self.makers]
        readers = self.graph.orderings()  # they must come before the node that overwrites what they read

        def missing(slots: list[int]) -> list[Task]:
            return [self.makers[slot] for slot in slots if slot in self.makers and self.makers[slot] not in done]

        while stack:
            task, needed = stack[-1], stack[-1].inputs
            if _is_if_else(task):
                half = 1 + len(task.outputs)
                needed = needed[:1] if missing(needed[:1]) else needed[1:half] if values[needed[0]] else needed[half:]
            if task in done:
                stack.pop()
            elif waiting := missing(needed + [self._slots[node.outputs[0]] for node in readers.get(task.node, ())]):
                stack += waiting
            else:
                done.add(task)
                yield task

    def _slot(self, variable: Variable) -> int:
        if variable not in self._slots:
            self._slots[variable] = len(self.blank)
            self.blank.append(variable.data if isinstance(variable, Constant) else None)
        return self._slots[variable]


def _is_if_else(task: Task) -> bool:
    return type(task.node.op).__name__ == "IfElse"  # its module differs between versions
