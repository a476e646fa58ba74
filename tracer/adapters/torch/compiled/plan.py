"""The module calls in one of Dynamo's graphs, read from its markers."""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from tracer.adapters.torch import markers
from tracer.core.nodes import Form


@dataclass
class Output:
    """One tensor of a call, as Dynamo knew it when the call returned."""

    shape: tuple[Any, ...]
    """A size that may vary is a SymPy expression."""
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    version: int
    unreadable: str | None


class Maker(NamedTuple):
    """Where a value comes from: the entry of a call among the marks, or else an input of the graph."""

    is_call: bool
    number: int


@dataclass(eq=False)
class Mark:
    """One end of a module's call."""

    is_entry: bool
    source: str | None
    """The expression that gives the module. One graph serves every module of a class, so it is evaluated each time."""
    module: weakref.ref[Any] | None
    class_name: str
    has_grad: bool
    line: tuple[str, int] | None
    outputs: list[Output] = field(default_factory=list)
    makers: set[Maker] = field(default_factory=set)
    """At an entry, those of all that the call reads from outside."""


@dataclass
class Slot:
    """A tensor to measure. A module that returns its child's output shares the child's slot."""

    output: Output
    value: fx.Node
    marker: fx.Node
    owners: list[tuple[int, int]] = field(default_factory=list)
    """Each exit among the marks, with the index of this output there."""


def is_checkpoint(target: Any) -> bool:
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


def body_of(checkpoint: fx.Node) -> fx.GraphModule:
    return getattr(checkpoint.graph.owning_module, checkpoint.args[0].target)  # type: ignore[union-attr, no-any-return, arg-type]


def graphs_in(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    return (found for found in module.modules() if isinstance(found, fx.GraphModule))


class Plan:
    def __init__(self, module: fx.GraphModule, describe: Callable[[torch.Tensor], Output]) -> None:
        self.marks: list[Mark] = []
        self.slots: list[Slot] = []
        self.unseen: set[str] = set()
        """The higher-order ops inside which modules are called."""
        self._slot_of: dict[tuple[fx.Node, int], Slot] = {}
        self._made: dict[fx.Node, tuple[int, frozenset[Maker]]] = {}
        """For each value, how many marks came before it, and its makers."""
        self._open: list[int] = []
        self._symbols: dict[Any, tuple[int, int | None]] = {}
        inputs = module.graph.find_nodes(op="placeholder")
        for number, node in enumerate(inputs):
            self._made[node] = 0, frozenset([Maker(False, number)])
            example = node.meta.get("example_value")
            sizes = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
            self._symbols |= {size.node.expr: (number, axis) for axis, size in sizes if isinstance(size, torch.SymInt)}
        self.output_makers = [self._made.get(value, (0, frozenset()))[1] for value in self._read(module)]
        self.shared_results: dict[int, int] = {}
        """The slot of each result that the graph itself uses too: autograd outside sees only a part of its gradient."""
        self._add_shared_results(module.graph, describe)
        self._forms = functools.lru_cache(256)(self._evaluate_forms)
        del self._slot_of, self._made

    def forms(self, args: Any) -> list[list[Form]]:
        """For each mark, those of its outputs in a call with these inputs. A size that depends on values is -1."""
        places = self._symbols.values()
        return self._forms(tuple(args[number] if axis is None else args[number].shape[axis] for number, axis in places))

    def _evaluate_forms(self, sizes: tuple[int, ...]) -> list[list[Form]]:
        known = dict(zip(self._symbols, sizes, strict=True))

        @functools.cache
        def evaluate(size: Any) -> int:
            size = size if isinstance(size, int) else size.subs(known)
            return int(size) if isinstance(size, int) or size.is_number else -1

        return [
            [(tuple(map(evaluate, o.shape)), str(o.dtype).removeprefix("torch."), str(o.device)) for o in mark.outputs]
            for mark in self.marks
        ]

    def _read(self, module: fx.GraphModule) -> list[Any]:
        """Follows the graph in order, into checkpoints, and returns its outputs."""
        inner_outputs: dict[fx.Node, list[Any]] = {}
        for node in module.graph.nodes:
            if node.op == "output":
                return list(node.args[0]) if isinstance(node.args[0], tuple | list) else [node.args[0]]
            if node.target is markers.marker:
                self._read_marker(node)
            elif is_checkpoint(node.target):
                for inner, outer in zip(body_of(node).graph.find_nodes(op="placeholder"), node.args[1:], strict=False):
                    self._made[inner] = self._made.get(outer, (0, frozenset()))
                inner_outputs[node] = self._read(body_of(node))
            elif node.op == "call_function" and node.all_input_nodes[:1] and node.all_input_nodes[0] in inner_outputs:
                if (inner := inner_outputs[node.all_input_nodes[0]][node.args[1]]) in self._made:
                    self._made[node] = self._made[inner]
            elif node.op != "placeholder":
                self._made[node] = len(self.marks), self._use(node)
        return []

    def _add_shared_results(self, graph: fx.Graph, describe: Callable[[torch.Tensor], Output]) -> None:
        end = graph.output_node()
        users = (node for node in graph.nodes if node is not end and node.target is not markers.marker)
        used = {id(value.meta.get("example_value")) for node in users for value in node.all_input_nodes}
        for number, value in enumerate(end.args[0] if isinstance(end.args[0], tuple | list) else ()):
            example = value.meta.get("example_value") if isinstance(value, fx.Node) else None
            if not (isinstance(example, torch.Tensor) and example.requires_grad and id(example) in used):
                continue
            if not (output := describe(example)).unreadable:
                assert isinstance(value, fx.Node)
                slot = self._slot(value, output, end)
                self.shared_results[number] = next(at for at, other in enumerate(self.slots) if other is slot)

    def _slot(self, value: fx.Node, output: Output, marker: fx.Node) -> Slot:
        if (value, output.version) not in self._slot_of:
            self.slots.append(self._slot_of.setdefault((value, output.version), Slot(output, value, marker)))
        return self._slot_of[value, output.version]

    def _use(self, node: fx.Node) -> frozenset[Maker]:
        used = [self._made[value] for value in node.all_input_nodes if value in self._made]
        for entry in self._open:
            self.marks[entry].makers.update(maker for born, makers in used if born <= entry for maker in makers)
        return frozenset().union(*(makers for _, makers in used))

    def _read_marker(self, node: fx.Node) -> None:
        mark = node.meta[markers.KEY]
        if isinstance(mark, str):
            self.unseen.add(mark)
            return
        number = len(self.marks)
        self.marks.append(mark)
        if mark.is_entry:
            self._open.append(number)
            return
        self._use(node)
        entries = [at for at, entry in enumerate(self._open) if self.marks[entry].source == mark.source]
        for index, (value, output) in enumerate(zip(node.args, mark.outputs, strict=True)):
            assert isinstance(value, fx.Node)
            if entries:
                self._made[value] = number, frozenset([Maker(True, self._open[entries[-1]])])
            if not output.unreadable:
                self._slot(value, output, node).owners.append((number, index))
        if entries:  # with any calls above it that an exception ended
            del self._open[entries[-1] :]
