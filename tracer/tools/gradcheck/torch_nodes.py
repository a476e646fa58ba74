"""Runs a function once, and keeps each module call and custom autograd function with the inputs that it had."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.checkpoint import CheckpointFunction

from tracer.adapters.torch import internals, owners, tensors
from tracer.adapters.torch.models import Model, Models
from tracer.core import source
from tracer.core.nodes import Names
from tracer.tools.gradcheck.torch_problem import Invocation, is_floating, tensors_in
from tracer.tools.stand_ins import model_name, standing_in
from tracer.tools.structures import replaced

Apply = Callable[..., Any]


@contextlib.contextmanager
def intercepted(handler: Apply = lambda cls, apply, *args, **kwargs: apply(*args, **kwargs)) -> Iterator[None]:
    """Sends each custom function's call to `handler`."""

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is CheckpointFunction:  # its backward pass refuses `autograd.grad`, and it only saves memory
            return args[0](*args[2:])
        original = before.__get__(None, cls) if before else super(base, cls).apply
        return handler(cls, original, *args, **kwargs)

    base = internals.FUNCTION_BASE
    before = vars(base).get("apply")
    base.apply = classmethod(apply)
    try:
        yield
    finally:
        if before is None:
            del base.apply
        else:
            base.apply = before


def with_own_gradients(classes: Collection[Any]) -> contextlib.AbstractContextManager[None]:
    """The backward passes of these custom functions get contiguous copies of their gradients."""

    def copies(gradients: Any) -> Any:
        return tuple(g if g is None else g.clone(memory_format=torch.contiguous_format) for g in gradients)

    def handler(cls: Any, apply: Apply, *args: Any, **kwargs: Any) -> Any:
        result = apply(*args, **kwargs)
        if cls in classes:
            for graph_node in {output.grad_fn for output in tensors_in(result)}:
                if graph_node is not None:
                    graph_node.register_prehook(copies)
        return result

    return intercepted(handler)


@dataclass(eq=False)
class Node:
    name: str
    parent: "Node | None"
    call: Invocation
    source: tuple[str | None, int | None] = None, None
    model: Model | None = None
    function_class: Any = None
    """None unless it is a custom function."""
    edges: list[tuple[internals.GraphNode, int]] = field(default_factory=list)
    """A function's outputs, in the autograd graph."""
    called: dict[str, Module] = field(default_factory=dict)
    """The modules that ran in it, itself first, by their names."""


class Capture:
    """Each model that it meets works on copies of its tensors, until `stack` closes."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._models = Models(Names([], lambda name: True), model_name, lambda model: None)
        self._protected: dict[int, Module] = {}
        self._twins: dict[int, Tensor] = {}

    def run(self, name: str, call: Invocation) -> list[Node]:
        """The nodes that a gradient can pass through, each after its children. The last stands for `call` itself."""
        root = self._top = Node("", None, call)
        self._nodes: list[Node] = []
        self._repeats: Counter[str] = Counter()
        # By a tensor's `id` and version: the tensor, which keeps the `id` its own, and its values at that time.
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        if isinstance(owner := getattr(call.function, "__self__", call.function), Module):
            root.called[self._place(owner, sys._getframe())[0]] = owner
        args, kwargs = replaced((call.args, call.kwargs), (Tensor,), self._input, in_objects=True)
        try:
            with (
                register_module_forward_pre_hook(self._before),
                register_module_forward_hook(self._after, always_call=True),
                intercepted(self._apply),
            ):
                is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
                function = getattr(owner, call.function.__name__) if is_apply else call.function  # now intercepted
                result = function(*args, **kwargs)
        finally:
            self._copies = {}
        if not any(map(is_floating, tensors_in(result))):
            found = result.dtype if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"gradcheck() needs floating tensors as outputs, and {name} returned none: got {found}")
        nodes = self._nodes
        last_function = nodes[-1].call.function if nodes else None
        is_a_node = isinstance(call.function, Module) or owner is getattr(last_function, "__self__", 0)
        root.name = nodes.pop().name if nodes and is_a_node and nodes[-1].parent is root else name
        reached = _reached(_edges(result))
        for node in (*nodes, root):
            node.call.unused = {number for number, edge in enumerate(node.edges) if edge not in reached}
            node.edges = []
            self._add_modules(node)
        if not isinstance(call.function, Module):  # it may read the tensors of modules that it does not call
            call.modules = list(self._protected.values())
        return [*nodes, root]

    def _input(self, tensor: Tensor) -> Tensor:
        for twin, original in self._copies.values():
            if original is tensor:
                return twin
        call = self._top.call
        twin = tensor.detach().to(call.type_of(tensor), copy=True).requires_grad_(id(tensor) in call.varied).clone()
        self._copies[id(twin), internals.version_of(twin)] = twin, tensor
        return twin

    def _place(self, module: Module, frame: Any) -> tuple[str, Model | None]:
        member = self._models.find(module, self._top.model, frame)
        for whole in (member.model.ref() if member else None, module):
            if whole is not None and id(whole) not in self._protected:
                new = {id(part): part for part in whole.modules() if id(part) not in self._protected}
                self._protected |= new
                self._stack.enter_context(standing_in(new.values(), self._stand_in))
        if member is None:
            return f"{self._top.name}/{owners.class_name(module)}", self._top.model
        return member.site.name, member.model

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._twins:
            twin = tensor.detach().clone()
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            self._twins[id(tensor)] = torch.nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
        return self._twins[id(tensor)]

    def _node(self, name: str, function: Any, args: Any, kwargs: Any, frame: Any) -> Node:
        varied = set()

        def copy(tensor: Tensor) -> Tensor:
            if internals.is_wrapped(tensor):
                return tensor
            if (key := (id(tensor), internals.version_of(tensor))) not in self._copies:
                self._copies[key] = tensor, tensor.detach().clone()
            if tensor.requires_grad:
                varied.add(id(self._copies[key][1]))
            return self._copies[key][1]

        self._repeats[name] += 1
        name += f"#{self._repeats[name]}" * (self._repeats[name] > 1)
        args, kwargs = replaced((args, kwargs), (Tensor,), copy, in_objects=True)
        device = next((tensor.device.type for tensor in tensors_in(args)), "cpu")
        autocast = partial(torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        call = Invocation(function, args, kwargs, varied, autocast=autocast)
        return Node(name, self._top, call, source.user_line(frame), self._top.model)

    def _before(self, module: Module, args: Any) -> None:
        frame = sys._getframe(1)
        name, model = self._place(module, frame)
        if owners.wrapped_by(module) is None:
            node = self._top = self._node(name, module, args, frame.f_locals.get("kwargs", {}), frame)
            node.model, node.called[name] = model, module

    def _after(self, module: Module, args: Any, result: Any) -> None:
        if (node := self._top).parent and node.call.function is module:
            self._top = node.parent
            self._top.called |= node.called
            self._keep(node, result)

    def _apply(self, cls: Any, apply: Apply, *args: Any, **kwargs: Any) -> Any:
        # PyTorch makes a function of this name for each op from `torch.library`.
        op = re.fullmatch(r"GeneratedBackwardFor_[^_]+_(.+)_[^_]+", cls.__name__)
        if not op and cls.__module__.startswith("torch."):
            return apply(*args, **kwargs)
        node = self._node(f"{self._top.name}/{op[1] if op else cls.__name__}", apply, args, kwargs, sys._getframe())
        node.function_class = cls
        result = apply(*args, **kwargs)
        node.edges = _edges(result)
        self._keep(node, result)
        return result

    def _keep(self, node: Node, result: Any) -> None:
        outputs = tensors_in(result)
        if torch.is_grad_enabled() and any(map(is_floating, outputs)) and not any(map(internals.is_wrapped, outputs)):
            self._nodes.append(node)

    def _add_modules(self, node: Node) -> None:
        seen: set[int] = set()
        for name, called in node.called.items():
            for path, module in owners.unwrapped(called).named_modules(prefix=name):
                if id(module) not in seen:
                    seen.add(id(module))
                    node.call.modules.append(module)
                    own = dict(module.named_parameters(path, recurse=False))
                    node.call.parameters |= {key: tensor for key, tensor in own.items() if id(tensor) not in seen}
                    seen.update(map(id, own.values()))


def _edges(result: Any) -> list[tuple[internals.GraphNode, int]]:
    return [(tensors.graph_node_of(output), output.output_nr) for output in tensors_in(result)]


def _reached(edges: list[tuple[internals.GraphNode, int]]) -> set[tuple[internals.GraphNode, int]]:
    reached = set()
    while edges:
        if (edge := edges.pop())[0] is not None and edge not in reached:
            reached.add(edge)
            edges += edge[0].next_functions
    return reached
