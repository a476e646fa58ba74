"""CUDA graphs that the program captures itself. No Python runs in a replay, so no hook does either.

By default the tracer keeps out of a capture, which any query of ours would spoil. With `cuda_graphs=True` it follows
the capture as it would a step, its kernels become part of the graph, and each replay gives a step with those nodes.
"""

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from tracer.adapters.torch import accelerator, internals
from tracer.adapters.torch.device.fixed_rows import MAX_ROWS, FixedRow, FixedRows
from tracer.adapters.torch.device.measuring import Measurer, Scale, set_statistics
from tracer.adapters.torch.patch import Patch, Removable
from tracer.adapters.torch.values import Values, add_loss
from tracer.core.assembly import Core
from tracer.core.calls import Step
from tracer.core.later import Later
from tracer.core.settings import STATISTICS

FEATURE = "CUDA graph tracing"

_memory = weakref.WeakKeyDictionary[Any, FixedRows]()
"""A graph uses its rows and its switch for as long as it lives, which may be longer than the run."""


class CudaGraphs:
    """Wraps the capture and the replay of `torch.cuda.CUDAGraph`."""

    def __init__(self, core: Core, values: Values, measurer: Measurer) -> None:
        self._core = core
        self._values = values
        self._measurer = measurer
        self._capture = contextlib.ExitStack()
        self._captured = weakref.WeakKeyDictionary[Any, tuple[Step, FixedRows]]()

    def install(self) -> list[Removable]:
        wrappers = dict(capture_begin=self._wrap_begin, capture_end=self._wrap_end, replay=self._wrap_replay)
        return [Patch(torch.cuda.CUDAGraph, method, wrap) for method, wrap in wrappers.items()]

    # Capture

    def _wrap_begin(self, begin: Any) -> Any:
        def traced_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._captured.pop(graph, None)
            rows = self._core.faults.call(FEATURE, self._prepare_rows)
            with contextlib.ExitStack() as capture:
                capture.enter_context(self._following(graph, rows) if rows else self._core.ignoring_capture())
                result = begin(graph, *args, **kwargs)
                self._capture.push(capture.pop_all())
            return result

        return traced_begin

    def _wrap_end(self, end: Any) -> Any:
        def traced_end(*args: Any, **kwargs: Any) -> Any:
            with self._capture:
                return end(*args, **kwargs)

        return traced_end

    def _prepare_rows(self) -> FixedRows | None:
        core = self._core
        if core.threads.current.ignores_hooks or internals.is_called_by_inductor():
            return None  # a compiled region computes its own statistics
        place = accelerator.current()
        if not core.settings.cuda_graphs:
            why = "Set cuda_graphs=True before the capture to trace them."
        elif not self._measurer.choice.allows_triton(place):
            why = "Tracing them needs the Triton kernel."
        else:
            return FixedRows(place, self._measurer.choice)
        if core.features.tracing:
            core.notes.once("CUDA graph", f"the replays of a CUDA graph have no nodes and no steps. {why}")
        return None

    @contextlib.contextmanager
    def _following(self, graph: Any, rows: FixedRows) -> Iterator[None]:
        _memory[graph] = rows
        with self._values.capturing(rows), self._core.following_capture() as step:
            yield
        self._core.faults.call(FEATURE, self._accept, graph, step, rows)

    def _accept(self, graph: Any, step: Step, rows: FixedRows) -> None:
        with internals.unseen():
            if all(self._measurer.choice.has_passed(rows.place, *kernel) for kernel in rows.kernels):
                self._captured[graph] = step, rows
        if rows.left_out:
            self._core.notes.once(
                "CUDA graph tensors",
                f"{rows.left_out:,} tensors in a CUDA graph have shapes but no statistics. The graph holds those of "
                f"at most {MAX_ROWS:,} tensors on its own GPU, in float32, float16, bfloat16, integers and bool.",
            )

    # Replay

    def _wrap_replay(self, replay: Any) -> Any:
        def traced_replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            core, captured = self._core, self._captured.get(graph)
            step = captured and core.faults.call(FEATURE, self._before_replay, *captured)
            result = replay(graph, *args, **kwargs)
            if captured and step:
                core.faults.call(FEATURE, self._after_replay, step, *captured)
            return result

        return traced_replay

    def _before_replay(self, captured: Step, rows: FixedRows) -> Step | None:
        core, thread = self._core, self._core.threads.current
        is_in_node = thread.running_call or internals.running_graph_node() is not None
        if is_in_node or thread.ignores_hooks or core.features.is_capturing:
            return None  # it is the inside of a node, as with make_graphed_callables
        step = core.steps.at_replay(captured)
        if step and _wants_values(step, captured) and step.plan.level >= STATISTICS:
            rows.turn(is_on=True)
        if step and (step.plan.timing or core.features.checking or step.plan.level > STATISTICS):
            message = "the replays of a CUDA graph have shapes and statistics, but no times, checks or full tensors."
            core.notes.once("CUDA graph modes", message)
        return step

    def _after_replay(self, step: Step, captured: Step, rows: FixedRows) -> None:
        numbers: dict[int, Scale] = {}

        def in_this_replay(number: Any) -> Any:
            if isinstance(number, FixedRow) and number.row not in numbers:
                numbers[number.row] = self._measurer.number(rows.rows[number.row, 0])
            return numbers[number.row] if isinstance(number, FixedRow) else number

        if _wants_values(step, captured):
            self._record_values(step, captured, rows, in_this_replay)
        for loss, scale in rows.losses:
            add_loss(step, in_this_replay(loss), in_this_replay(scale))
        self._core.steps.after_replay(step, captured)

    def _record_values(self, step: Step, captured: Step, rows: FixedRows, in_this_replay: Any) -> None:
        assert captured.captured_values is not None
        has_statistics = step.plan.level >= STATISTICS
        first_position = step.take_positions(1 + max(value[1] for value in captured.captured_values))
        takers: list[Any] = [lambda _: None] * rows.used
        found: dict[int, Later[bytes]] = {}
        for node, position, phase, index, (form, fixed, _) in captured.captured_values:
            statistics = None
            if has_statistics and isinstance(fixed, FixedRow):
                statistics = found.setdefault(fixed.row, Later())
                takers[fixed.row] = partial(set_statistics, statistics, in_this_replay(fixed.scale))
            if node.selected:
                self._core.writer.value(step, node, first_position + position, phase, index, (form, statistics, None))
        step.note_recording(most=STATISTICS)
        if has_statistics:
            self._core.writer.use_kernel("triton")
            rows.turn(is_on=False)
            self._measurer.copy_rows(rows.rows[: rows.used], takers)


def _wants_values(step: Step, captured: Step) -> bool:
    """In a step that is marked by hand, only the first replay has nodes: a second would repeat their names."""
    has_values = bool(step.plan.level and captured.captured_values)
    return has_values and not any(site in step.repeats for site in captured.entries)
