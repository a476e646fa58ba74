"""Runs a program under `jax.jit` with a layout's probes, whose results leave loops and branches as outputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracer.adapters.jax import internals, marks, measuring
from tracer.adapters.jax.graph import Block, Task, Value
from tracer.adapters.jax.layout import Layout, Probe

Found = dict[Probe, tuple[Any, Any]]
"""A probe's row and tensor, or None for either, with a leading axis for each scan that it has left."""


class Readings(NamedTuple):
    rows: Any
    tensors: list[Any]
    worst: Any
    """In checked mode, for each output."""


def evaluate(layout: Layout, args: Any, kwargs: Any) -> tuple[Any, Readings]:
    program = layout.program
    outputs, found = _Evaluation(layout).block(program.graph.top, program.inputs((args, kwargs)))
    rows = [found[probe][0].reshape(-1, measuring.WORDS) for probe in layout.probes if probe.has_row]
    tensors = [found[probe][1] for probe in layout.probes if probe.has_tensor]
    worst = None
    if layout.wants.checks and outputs:
        pairs = zip(program.graph.top.outputs, outputs, strict=True)
        worst = jnp.stack([measuring.classify(x, layout.by_kernel) if _can_be_bad(v) else 0 for v, x in pairs])
    return program.output_tree.unflatten(outputs), Readings(jnp.concatenate(rows) if rows else None, tensors, worst)


def is_floating(value: Value) -> bool:
    return marks.is_numeric(value.aval) and bool(jnp.issubdtype(value.aval.dtype, jnp.inexact))


def _can_be_bad(output: Value) -> bool:
    """What is only handed back does no harm here."""
    return is_floating(output) and output.maker is not None


class _Evaluation:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def block(self, block: Block, inputs: list[Any]) -> tuple[list[Any], Found]:
        values, found, layout = dict(zip(block.inputs, inputs, strict=True)), Found(), self._layout

        def read(value: Value) -> Any:
            return value.constant if value.is_constant else values[value]

        for task in block.tasks:
            given = list(map(read, task.inputs))
            if task in layout.inside:
                with internals.context_of(task.equation):
                    outputs = getattr(self, f"_{task.op}")(task, block, given, found)
            else:
                outputs = task.run(given)
            values.update(zip(task.outputs, outputs, strict=True))
        places: list[Task | Block] = [*block.tasks, block]
        for at in places:
            found.update((probe, self._take(probe, read(probe.value))) for probe in layout.after.get(at, ()))
        return list(map(read, block.outputs)), found

    def _take(self, probe: Probe, x: Any) -> tuple[Any, Any]:
        if not (probe.has_row or probe.has_tensor):
            return None, None
        x = jnp.asarray(x, probe.value.aval.dtype)
        if probe.is_number:
            return measuring.number(x), None
        row = measuring.measure(x, self._layout.by_kernel) if probe.has_statistics else None
        return row, x if probe.has_tensor else None

    def _blanks(self, probes: list[Probe], block: Block) -> list[tuple[Any, Any]]:
        def blank(probe: Probe) -> tuple[Any, Any]:
            lengths, aval = probe.lengths[len(block.lengths) :], probe.value.aval
            row = jnp.zeros((*lengths, measuring.WORDS), np.uint32) if probe.has_row else None
            return row, jnp.broadcast_to(jnp.zeros_like(aval), lengths + aval.shape) if probe.has_tensor else None

        return list(map(blank, probes))

    def _scan(self, task: Task, block: Block, inputs: list[Any], found: Found) -> list[Any]:
        (constants, start, sequences), probes = task.split(inputs), self._layout.inside[task]

        def body(carry: list[Any], items: list[Any]) -> tuple[Any, Any]:
            outputs, inner = self.block(task.blocks[0], constants + carry + items)
            return outputs[: len(carry)], (outputs[len(carry) :], [inner[probe] for probe in probes])

        options = {name: task.params[name] for name in ("length", "reverse", "unroll")}
        carry, (stacked, taken) = jax.lax.scan(body, start, sequences, **options)
        found.update(zip(probes, taken, strict=True))
        return [*carry, *stacked]

    def _cond(self, task: Task, block: Block, inputs: list[Any], found: Found) -> list[Any]:
        probes = self._layout.inside[task]

        def branch(body: Block) -> Any:
            def run(*operands: Any) -> tuple[Any, Any]:
                outputs, inner = self.block(body, list(operands))
                blanks = self._blanks(probes, block)
                return outputs, [inner.get(probe, blank) for probe, blank in zip(probes, blanks, strict=True)]

            return run

        outputs, taken = jax.lax.switch(inputs[0], list(map(branch, task.blocks)), *inputs[1:])
        found.update(zip(probes, taken, strict=True))
        found[self._layout.flags[task]] = measuring.number(jnp.clip(inputs[0], 0, len(task.blocks) - 1)), None
        return list(outputs)

    def _while(self, task: Task, block: Block, inputs: list[Any], found: Found) -> list[Any]:
        (constants, start, tested), probes = task.split(inputs), self._layout.inside[task]

        def body(state: Any) -> Any:
            outputs, inner = self.block(task.blocks[0], constants + state[0])
            return outputs, [inner[probe] for probe in probes], np.int32(1)

        def goes_on(state: Any) -> Any:
            return self.block(task.blocks[1], tested + state[0])[0][0]

        outputs, taken, ran = jax.lax.while_loop(goes_on, body, (start, self._blanks(probes, block), np.int32(0)))
        found.update(zip(probes, taken, strict=True))
        found[self._layout.flags[task]] = measuring.number(ran), None
        return list(outputs)
