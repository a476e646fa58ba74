"""Names and plain descriptions of FX nodes, of regions and of the functions that rewrite them."""

import functools
import inspect
import re
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from tracer.adapters.torch.records import internals
from tracer.core import source

Line = tuple[str, int]
HOLE = "\0"
_MAX_LITERAL = 200
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_(\d+))+$")


class Call(NamedTuple):
    op: str
    full_name: str
    arguments: str
    """With a HOLE for each of `inputs`."""
    inputs: tuple[Node, ...]
    value: str | None
    """What it fills a tensor with, if that is all that it does."""

    def signature(self) -> str:
        return f"{self.full_name}({self.arguments.replace(HOLE, '_')})"


class Rewrite(NamedTuple):
    name: str
    defined_at: str | None
    has_switch: bool = False
    """Whether Inductor's `disabled_passes` takes its name."""


def call_of(node: Node) -> Call:
    inputs: list[Node] = []
    arguments = [_literal(value, inputs) for value in node.args]
    arguments += [f"{key}={_literal(value, inputs)}" for key, value in node.kwargs.items()]
    op, full_name = _op_names(node)
    filler = {"full": node.args[1:2], "scalar_tensor": node.args[:1]}.get(op, ())
    value = next((str(number) for number in filler if isinstance(number, int | float)), None)
    return Call(op, full_name, ", ".join(arguments), tuple(inputs), value)


def is_leaf(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def subgraph_of(node: Node) -> GraphModule | None:
    """A branch of a `cond`, the body of a loop, and the like."""
    found = getattr(node.graph.owning_module, str(node.target), None) if node.op == "get_attr" else None
    return found if isinstance(found, GraphModule) else None


def types_of(node: Node) -> list[str]:
    """Such as float32[?, 3], for each output."""
    value = internals.value_of(node)
    return [text for part in (value if isinstance(value, list | tuple) else [value]) if (text := _type_text(part))]


def lines_of(node: Node) -> tuple[Line, ...]:
    """The user's lines that made it, innermost first."""
    return _user_lines(node.meta.get("stack_trace") or "")


@functools.lru_cache(1024)
def _user_lines(stack_trace: str) -> tuple[Line, ...]:
    frames = reversed(_FRAME.findall(stack_trace))
    return tuple((file, int(line)) for file, line in frames if not source.is_library(file))


def function_name(code: CodeType) -> tuple[str, str]:
    """Such as `Net.forward`, and `:14` if this is the part after a graph break on that line."""
    owner, dot, name = code.co_qualname.rpartition("<locals>.")[2].rpartition(".")
    if resumed := _RESUMED.match(name):
        return owner + dot + resumed[1], f":{resumed[2]}"
    return "Module.forward" if internals.is_module_call(code) else owner + dot + name, ""


def rewrite_of(function: Any, name: str | None = None) -> Rewrite:
    """By its registered `name`, or else that of its function or class."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.ismethod(function):
        owner = function.__self__
        name = name or getattr(owner, "pass_name", None) or f"{type(owner).__name__}.{function.__name__}"
    own = getattr(function, "__name__", type(function).__name__)
    if own in ("fn", "_", "<lambda>"):  # says nothing without the function around it
        own = ".".join(function.__qualname__.replace("<locals>.", "").split(".")[-2:])
    bodies = function, type(function).__call__, getattr(function, "fuse", None)
    code = next(filter(None, (getattr(inspect.unwrap(body), "__code__", None) for body in bodies if body)), None)
    return Rewrite(str(name or own), code and f"{code.co_filename}:{code.co_firstlineno}")


def _op_names(node: Node) -> tuple[str, str]:
    if is_leaf(node) or node.op == "output":
        name = "subgraph" if subgraph_of(node) else dict(placeholder="input", get_attr="constant").get(node.op, node.op)
        return name, f"{name} {node.target}"
    if node.op == "call_module":
        module = node.graph.owning_module and node.graph.owning_module.get_submodule(str(node.target))
        return type(module).__name__.lower(), f"{type(module).__name__} {node.target}"
    name = node.target if isinstance(node.target, str) else _callable_name(node.target)
    return internals.operator_name(node.target) or (name.lower(), name)


def _callable_name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _literal(value: Any, inputs: list[Node]) -> str:
    if isinstance(value, Node):
        inputs.append(value)
        return HOLE
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal(part, inputs) for part in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key, inputs)}: {_literal(v, inputs)}" for key, v in value.items()) + "}"
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        return ":".join("" if bound is None else _literal(bound, inputs) for bound in bounds)
    if isinstance(value, torch.Tensor):
        return _type_text(value)
    if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
        return str(value).removeprefix("torch.")
    if value is None or value is ... or isinstance(value, int | float | complex | str | torch.SymInt | torch.SymFloat):
        return repr(value)[:_MAX_LITERAL]
    return _callable_name(value)  # its `repr` may hold an address, or run the program's code


def _type_text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        # Comparing a symbolic size would add a guard, and so change when the region is compiled again.
        is_ragged = value.is_nested and value.layout is torch.strided
        sizes = ["?"] * value.dim() if is_ragged else [size if type(size) is int else "?" for size in value.shape]
        return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, sizes))}]"
    scalars = (bool | torch.SymBool, "bool"), (int | torch.SymInt, "int64"), (float | torch.SymFloat, "float64")
    return next((f"{dtype}[]" for kinds, dtype in scalars if isinstance(value, kinds)), "")
