"""Which of a region's measured tensors get a gradient, when the loss uses only some of the region's results."""

import functools
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from tracer.adapters.torch import internals, markers
from tracer.adapters.torch.compiled.plan import Plan, body_of, is_checkpoint


class Reach:
    """Where it is in doubt, a tensor counts as reached: a row of zeros does less harm than a gradient that is lost."""

    def __init__(self, module: fx.GraphModule, plan: Plan) -> None:
        self._values = [slot.value for slot in plan.slots]
        self._inputs: dict[fx.Node, list[fx.Node]] = {}
        """For each value, those that its gradient flows on to."""
        self._memory: dict[fx.Node, int] = {}
        self._writers: dict[int, list[fx.Node]] = defaultdict(list)
        """For each piece of memory, the in-place ops on it. Later ops use the overwritten value's node, not theirs."""
        self._results = self._read(module)
        self.slots_without_gradient = functools.lru_cache(64)(self._find)

    def _find(self, unused_results: frozenset[int]) -> frozenset[int]:
        if not unused_results:
            return frozenset()
        pending = [value for number, value in enumerate(self._results) if number not in unused_results]
        reached = set()
        while pending:
            value = pending.pop()
            if isinstance(value, fx.Node) and value not in reached:
                reached.add(value)
                pending += self._inputs.get(value, [])
                pending += self._writers.get(self._memory.get(value, 0), [])
        return frozenset(slot for slot, value in enumerate(self._values) if value not in reached)

    def _read(self, module: fx.GraphModule) -> list[Any]:
        """Follows the graph into checkpoints, and returns its outputs."""
        inner_outputs: dict[Any, list[Any]] = {}
        for node in module.graph.nodes:
            if node.op == "output":
                return list(node.args[0]) if isinstance(node.args[0], tuple | list) else [node.args[0]]
            if node.target is markers.marker:
                continue
            if memory := _memory_of(_example(node)):
                self._memory[node] = memory
            if is_checkpoint(node.target):
                for inner, outer in zip(body_of(node).graph.find_nodes(op="placeholder"), node.args[1:], strict=False):
                    self._inputs[inner] = [outer]
                inner_outputs[node] = self._read(body_of(node))
            elif node.target is operator.getitem and node.args[0] in inner_outputs:
                self._inputs[node] = [inner_outputs[node.args[0]][node.args[1]]]
            elif node.op != "placeholder":
                self._read_op(node)
        return []

    def _read_op(self, node: fx.Node) -> None:
        result = _example(node)
        if isinstance(result, int | torch.SymInt | torch.Size):
            return
        if isinstance(result, torch.Tensor) and not result.requires_grad:
            return
        self._inputs[node] = node.all_input_nodes
        # An op that returns nothing, as `x[0] = y` does, may have written to any argument.
        for argument in node.all_input_nodes[:1] if node.target is operator.setitem else node.all_input_nodes:
            if argument in self._memory and (result is None or result is _example(argument) or _is_foreach(node)):
                self._writers[self._memory[argument]].append(node)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_foreach(node: fx.Node) -> bool:
    return "_foreach_" in str(node.target)


def _memory_of(example: Any) -> int:
    """A number that a tensor shares with its views; 0 for anything else."""
    if not isinstance(example, torch.Tensor):
        return 0
    return id(example if internals.base_of(example) is None else internals.base_of(example))
