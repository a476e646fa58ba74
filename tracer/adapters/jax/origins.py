"""Checked mode for JAX. The compiled program only says whether a result is bad.

A function is pure, so it can then run again on the same inputs, op by op, with each bad value's origin beside it.
"""

import itertools
from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracer.adapters.jax import marks
from tracer.adapters.jax.evaluation import is_floating
from tracer.adapters.jax.graph import Block, Task, Value
from tracer.adapters.jax.layout import module_of, name_of
from tracer.adapters.jax.program import Program
from tracer.checks import describing, origins
from tracer.checks.alarms import Alarm, Alarms, Place
from tracer.checks.origins import Tag
from tracer.core import statistics, twin

Held = tuple[Any, int, Tag | None]
"""A value, the worst in it, and where that came from."""

_MOVES = {
    *("broadcast_in_dim", "reshape", "transpose", "squeeze", "rev", "copy", "tile", "stack", "unstack", "split"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "pad", "concatenate", "select_n"),
    *("max", "min", "clamp", "reduce_max", "reduce_min", "reduce_window_max", "cummax", "sort", "top_k"),
    *("stop_gradient", "name", "sharding_constraint", "reshard", "device_put", "optimization_barrier"),
}
_KEEPS_MASKS = {"add", "sub", "mul", "div", "neg", "convert_element_type", "reduce_precision"}


class Search:
    """One run of a program, op by op."""

    def __init__(self, program: Program, function: Place, alarms: Alarms) -> None:
        self._program, self._function, self._alarms = program, function, alarms
        self._iterations: list[int] = []
        self._reached: dict[Alarm, str] = {}
        """The loss or the first gradient that each origin reached."""
        self._in_losses: list[Alarm] = []

    @staticmethod
    def is_possible(program: Program) -> bool:
        """A print is skipped, but a reference or an `io_callback` would act twice."""
        ops = (task for task in program.graph.tasks if not (task.blocks or task.copy))
        acts = any(task.equation.effects and task.outputs for task in ops)
        return not acts and all(isinstance(v.aval, jax.core.ShapedArray) for v in program.graph.top.inputs)

    def find(self, inputs: list[Any], bad_outputs: list[int]) -> list[tuple[Alarm, str]]:
        """Each origin, and what it reached."""
        top, names = self._program.graph.top, self._program.input_names
        outputs = self._block(top, list(map(self._input, top.inputs, inputs, names)))
        found = dict.fromkeys(self._in_losses, "the loss")
        for at in bad_outputs:
            if (tag := outputs[at][2]) and tag.origin:
                found.setdefault(tag.origin, self._reached.get(tag.origin, self._program.output_names[at]))
        # Once the loss is ruined, what the backward pass makes of it is no further cause.
        return list(found.items())[: len(self._in_losses) or None]

    def _input(self, value: Value, x: Any, name: str) -> Held:
        x = x if isinstance(x, jax.Array) else jnp.asarray(x)
        if not (worst := _worst(value, x)):
            return x, worst, None
        if describing.is_mask(np.asarray(x)):
            return x, worst, origins.ON_PURPOSE
        alarm = self._alarms.non_finite(worst, self._function._replace(phase="input", op=None), partial(np.asarray, x))
        alarm.details.insert(0, ("argument", name))
        return x, worst, origins.fault(alarm)

    def _block(self, block: Block, inputs: list[Held]) -> list[Held]:
        held = dict(zip(block.inputs, inputs, strict=True))
        uses = Counter(value for values in (block.outputs, *(task.inputs for task in block.tasks)) for value in values)

        def take(value: Value) -> Held:
            if value.is_constant:
                worst = _worst(value, value.constant)
                return value.constant, worst, origins.ON_PURPOSE if worst else None
            uses[value] -= 1
            return held[value] if uses[value] else held.pop(value)

        for task in block.tasks:
            given = list(map(take, task.inputs))
            if task.outputs:
                outputs = getattr(self, f"_{task.op}")(task, given) if task.blocks else self._op(task, given)
                held.update((value, out) for value, out in zip(task.outputs, outputs, strict=True) if uses[value])
        return list(map(take, block.outputs))

    def _cond(self, task: Task, given: list[Held]) -> list[Held]:
        return self._block(task.blocks[min(max(int(given[0][0]), 0), len(task.blocks) - 1)], given[1:])

    def _while(self, task: Task, given: list[Held]) -> list[Held]:
        constants, carry, tested = task.split(given)
        for iteration in itertools.count():
            if not self._block(task.blocks[1], tested + carry)[0][0]:
                break
            carry = self._iterate(task, iteration, constants + carry)
        return carry

    def _scan(self, task: Task, given: list[Held]) -> list[Held]:
        (constants, carry, sequences), length = task.split(given), task.params["length"]
        if not length:
            return self._op(task, given)
        variables, results = task.split(task.blocks[0].inputs)[2], {}
        for at in range(length)[:: -1 if task.params["reverse"] else 1]:
            items: list[Held] = []
            for value, (x, worst, tag) in zip(variables, sequences, strict=True):
                item = jax.lax.dynamic_index_in_dim(x, at, keepdims=False)
                worst = worst and _worst(value, item)
                items.append((item, worst, tag if worst else None))
            outputs = self._iterate(task, at, constants + carry + items)
            carry, results[at] = outputs[: len(carry)], outputs[len(carry) :]
        columns = zip(*(results[at] for at in range(length)), strict=True)
        return carry + list(map(_stacked, task.outputs[len(carry) :], columns))

    def _iterate(self, task: Task, iteration: int, inputs: list[Held]) -> list[Held]:
        self._iterations.append(iteration)
        outputs = self._block(task.blocks[0], inputs)
        self._iterations.pop()
        return outputs

    def _op(self, task: Task, given: list[Held]) -> list[Held]:
        if task.is_mark and (tag := given[0][2]) and tag.origin:
            label, role = task.params["label"], task.params["role"]
            if any(task.outputs[0] is loss.outputs[0] for loss in self._program.losses):
                self._in_losses += [tag.origin] * (tag.origin not in self._in_losses)
            elif label.kind == "parameter" and role == marks.GRADIENT:
                name = name_of(task.context.region, self._function.node)
                self._reached.setdefault(tag.origin, f"the gradient of {name}")
        if task.is_mark or task.copy:
            return given
        outputs = task.run([x for x, _, _ in given])
        return [self._judge(task, given, x, _worst(value, x)) for value, x in zip(task.outputs, outputs, strict=True)]

    def _judge(self, task: Task, given: list[Held], x: Any, worst: int) -> Held:
        if not worst:
            return x, worst, None
        suspects = given
        if task.op == "select_n":  # a bad value that was not selected is not to blame
            is_bad = ~np.isfinite(np.asarray(x))
            chosen = np.unique(np.broadcast_to(np.asarray(given[0][0]), is_bad.shape)[is_bad])
            suspects = [given[1 + int(case)] for case in chosen]
        inputs = [(kind, tag) for _, kind, tag in suspects if tag]
        is_backward = task.context.is_backward and not task.context.is_recomputed
        moves = task.op in _MOVES or (task.op == "convert_element_type" and bool(inputs))
        traits = origins.OpTraits(moves and bool(inputs), task.op in _KEEPS_MASKS, False, True, True, is_backward)

        def accuse(_: str | None = None) -> Tag:
            return origins.fault(self._accuse(task, given, x, worst))

        tag = origins.judge(worst, inputs, traits, accuse)
        if worst == twin.NAN and not tag.origin and task.op == "select_n":
            tag = accuse()._replace(status=origins.Status.ON_PURPOSE)  # as where `var` has too few elements
        return x, worst, tag

    def _accuse(self, task: Task, given: list[Held], x: Any, worst: int) -> Alarm:
        is_backward = self._program.serves_only_gradients(task)
        region = next((r for r in task.context.regions() if r.label.kind in ("module", "scope")), None)
        phase = "backward" if is_backward else "update" if task in self._program.update else "forward"
        name = f"{name_of(region, self._function.node)}/{task.op}"
        place = Place(name, module_of(region), task.op, *task.context.line, phase, self._function.position)
        alarm = self._alarms.non_finite(worst, place, partial(np.asarray, x))
        if self._alarms.is_known(alarm.kind, place):
            return alarm
        if self._iterations:
            alarm.details.append(("iteration", ", ".join(map(str, self._iterations))))
        inputs = enumerate(zip(task.inputs[: origins.MAX_DESCRIBED_INPUTS], given, strict=False))
        arrays = {at: np.asarray(held[0], v.aval.dtype) for at, (v, held) in inputs if marks.is_numeric(v.aval)}
        origins.attach_inputs(alarm, arrays)
        return alarm


def _worst(value: Value, x: Any) -> int:
    return statistics.classify_array(np.asarray(x, value.aval.dtype)) if is_floating(value) else twin.FINITE


def _stacked(value: Value, column: tuple[Held, ...]) -> Held:
    items, worst = [x for x, _, _ in column], max(worst for _, worst, _ in column)
    tags = [tag for _, kind, tag in column if tag and kind == worst]
    tag = min(tags, key=lambda tag: (tag.status is not origins.Status.FAULT, tag.birth), default=None)
    is_numeric = marks.is_numeric(value.aval)
    return jnp.asarray(np.stack(items), value.aval.dtype) if is_numeric else jnp.stack(items), worst, tag
