"""A function's jaxpr as blocks of tasks: calls are inlined, and each task knows its module, phase and line.

Inlining a custom rule loses nothing here, since every transform has been applied by now.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from tracer.adapters.jax import internals, marks
from tracer.adapters.jax.marks import Label

_NO_CONSTANT: Any = object()
_REDUCERS = ("scatter", "reduce", "select_and", "cond")
"""These hold a jaxpr of a scalar op, or of the code for each platform, which hides nothing of the user's."""


@dataclass(eq=False, repr=False)
class Value:
    aval: Any
    maker: "Task | None" = None
    constant: Any = _NO_CONSTANT
    users: list["Task"] = field(default_factory=list)
    becomes: list["Value"] = field(default_factory=list)
    """What it is in or after a loop or a branch."""
    was: "Value | None" = None

    @property
    def is_constant(self) -> bool:
        return self.constant is not _NO_CONSTANT


@dataclass(eq=False, repr=False)
class Region:
    """The tasks of one label in one pass. In a loop, it runs many times."""

    label: Label
    parent: "Region | None"
    block: "Block"
    is_backward: bool
    tasks: list["Task"] = field(default_factory=list)
    outputs: dict[int, Value] = field(default_factory=dict)
    """In the backward pass, their gradients."""
    is_differentiated: bool = False
    original: tuple[str, str] | None = None
    """The name and the path of the module, if a copy of it was called."""

    def chain(self) -> Iterator["Region"]:
        region: Region | None = self
        while region:
            yield region
            region = region.parent


@dataclass(frozen=True)
class Context:
    region: Region | None = None
    line: internals.Line = internals.NO_LINE
    is_backward: bool = False
    is_recomputed: bool = False
    derivatives: int = 0
    """How many `jvp`s it lies under."""
    in_library: bool = False
    """JAX traces a function such as `where` once, so its equations have the lines of the first call."""

    def regions(self) -> list[Region]:
        return list(self.region.chain()) if self.region else []


@dataclass(eq=False, repr=False)
class Task:
    op: str
    equation: Any
    context: Context
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    blocks: list["Block"] = field(default_factory=list)
    """A scan's body, a while's body and condition, or the branches of a cond."""
    copy: Callable[[list[Any]], Any] | None = None
    """Set where each output is its input: all that is left of an inlined call's barrier or shardings."""

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params  # type: ignore[no-any-return]

    @property
    def is_mark(self) -> bool:
        return self.equation.primitive is marks.mark_p

    def run(self, inputs: list[Any]) -> list[Any]:
        if self.copy:
            return list(self.copy(inputs))
        return inputs if self.is_mark else internals.bind(self.equation, inputs)

    def split(self, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """A scan's constants, carry and sequences; a while's constants of body and condition around its carry."""
        if self.op == "scan":
            constants, carried = internals.scan_counts(self.equation)
            return inputs[:constants], inputs[constants : constants + carried], inputs[constants + carried :]
        first, second = self.params["cond_nconsts"], self.params["cond_nconsts"] + self.params["body_nconsts"]
        return inputs[first:second], inputs[second:], inputs[:first]


@dataclass(eq=False, repr=False)
class Block:
    lengths: tuple[int, ...]
    """Of the scans around it, outermost first."""
    inputs: list[Value] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


class Graph:
    def __init__(self, jaxpr: Any) -> None:
        self.tasks: list[Task] = []
        """Of all blocks, each loop or cond after its own."""
        self.regions: list[Region] = []
        self.opaque: list[Task] = []
        self.top = self._block(jaxpr, Context(), ())

    def _block(self, jaxpr: Any, context: Context, lengths: tuple[int, ...]) -> Block:
        block = Block(lengths, [Value(variable.aval) for variable in internals.opened(jaxpr)[0].invars])
        block.outputs = self._inline(jaxpr, block.inputs, block, context)
        return block

    def _inline(self, closed: Any, inputs: list[Value], block: Block, outer: Context) -> list[Value]:
        jaxpr, constants = internals.opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {v: Value(v.aval, constant=c) for v, c in zip(jaxpr.constvars, constants, strict=True)}
        regions: dict[Any, Region] = {}

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            context, given = self._context(equation, outer, block, regions), list(map(read, equation.invars))
            task = Task(equation.primitive.name, equation, context, given)
            if internals.CALLS.get(task.op) in task.params:
                outputs = self._call(task, block)
            else:
                outputs = self._add(task, block, [variable.aval for variable in equation.outvars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _context(self, equation: Any, outer: Context, block: Block, regions: dict[Any, Region]) -> Context:
        transforms, scopes = internals.name_stack(equation)
        is_backward, region = outer.is_backward or "transpose" in transforms, outer.region
        calls: tuple[int, ...] = ()
        for scope in [*scopes, *([equation.params["label"]] if equation.primitive is marks.mark_p else [])]:
            label = getattr(scope, "label", scope)
            if isinstance(scope, marks.CallName):
                calls += (id(scope),)
            # remat repeats the stack
            elif isinstance(label, Label) and not (region and any(at.label is label for at in region.chain())):
                key = label, region, is_backward, calls
                if key not in regions:
                    regions[key] = Region(label, region, block, is_backward)
                    self.regions.append(regions[key])
                region = regions[key]
        line = outer.line if outer.in_library else internals.user_line(equation)
        is_recomputed = outer.is_recomputed or "rematted_computation" in scopes
        derivatives = outer.derivatives + transforms.count("jvp")
        line = line if line[0] else outer.line
        return Context(region, line, is_backward, is_recomputed, derivatives, outer.in_library)

    def _call(self, call: Task, block: Block) -> list[Value]:
        params, inputs = call.params, list(call.inputs)
        jaxpr = params[internals.CALLS[call.op]]
        if params.get("differentiated"):  # without the barrier, XLA would keep what remat is meant to drop
            wanted = params["prevent_cse"]
            wanted = wanted if isinstance(wanted, tuple) else (wanted,) * len(inputs)
            at = [n for n, value in enumerate(inputs) if wanted[n] and marks.is_numeric(value.aval)]
            self._copy(call, block, inputs, at, "optimization_barrier", jax.lax.optimization_barrier)
        self._constrain(call, block, inputs, params.get("in_shardings", ()))
        is_cached = call.op == "jit" and internals.is_of_a_library(jaxpr) and not _has_marks(jaxpr)
        outputs = self._inline(jaxpr, inputs, block, replace(call.context, in_library=is_cached))
        self._constrain(call, block, outputs, params.get("out_shardings", ()))
        return outputs

    def _constrain(self, call: Task, block: Block, values: list[Value], shardings: Any) -> None:
        at = [n for n, sharding in enumerate(shardings) if internals.is_specified(sharding)]

        def constrain(given: list[Any]) -> Any:
            return jax.lax.with_sharding_constraint(given, [shardings[n] for n in at])

        self._copy(call, block, values, at, "sharding_constraint", constrain)

    def _copy(self, call: Task, block: Block, values: list[Value], at: list[int], op: str, copy: Any) -> None:
        if at:
            task = Task(op, call.equation, call.context, [values[n] for n in at], copy=copy)
            for n, output in zip(at, self._add(task, block, [value.aval for value in task.inputs]), strict=True):
                _join([values[n]], [output])
                values[n] = output

    def _add(self, task: Task, block: Block, avals: list[Any]) -> list[Value]:
        task.outputs = [Value(aval, task) for aval in avals]
        for value in task.inputs:
            value.users.append(task)
        for region in task.context.regions():
            if region.block is block:
                region.tasks.append(task)
        if not task.copy:
            self._open(task, block.lengths)
        block.tasks.append(task)
        self.tasks.append(task)
        return task.outputs

    def _open(self, task: Task, lengths: tuple[int, ...]) -> None:
        params, context = task.params, task.context
        if task.op == "cond" and "branches_platforms" not in params:
            task.blocks = [self._block(branch, context, lengths) for branch in params["branches"]]
            for branch in task.blocks:
                _join(task.inputs[1:], branch.inputs)
                _join(branch.outputs, task.outputs)
        elif task.op == "scan" or (task.op == "while" and not params["cond_jaxpr"].out_avals[0].shape):
            constants, carry, rest = task.split(task.inputs)
            if task.op == "scan":
                task.blocks = [self._block(params["jaxpr"], context, (*lengths, params["length"]))]
            else:
                task.blocks = [self._block(params[key], context, lengths) for key in ("body_jaxpr", "cond_jaxpr")]
            body = task.blocks[0]
            _join(constants + carry + rest, body.inputs)
            _join(body.outputs, task.outputs)
            _join(body.outputs[: len(carry)], body.inputs[len(constants) :])
        elif not (task.op.startswith(_REDUCERS) or context.in_library) and any(True for _ in jaxprs_in_params(params)):
            self.opaque.append(task)


def reach(seeds: Iterable[Value], passes: Callable[[Task], bool] = lambda task: True) -> set[Value]:
    """All that is computed from `seeds`, by tasks that `passes` accepts."""
    found, stack = set[Value](), list(seeds)
    while stack:
        if (value := stack.pop()) not in found:
            found.add(value)
            stack += value.becomes
            stack += [out for t in value.users if not (t.blocks or t.copy) and passes(t) for out in t.outputs]
    return found


def origin_of(value: Value) -> Value:
    """What it was before marks, casts and loops."""
    while True:
        maker = value.maker
        if maker and (maker.is_mark or maker.op == "convert_element_type"):
            value = maker.inputs[0]
        elif value.was and not (maker and maker.blocks):
            value = value.was
        else:
            return value


def _join(values: list[Value], later: list[Value]) -> None:
    for value, other in zip(values, later, strict=False):
        value.becomes.append(other)
        other.was = other.was or value


def _has_marks(jaxpr: Any) -> bool:
    """Then it is a library's wrapper around the user's code, as nn.jit is."""
    scopes = (scope for equation in internals.opened(jaxpr)[0].eqns for scope in internals.name_stack(equation)[1])
    return any(isinstance(scope, marks.ScopeName) for scope in scopes)
