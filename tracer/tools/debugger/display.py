"""What the debugger prints of a node."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.checks import describing
from tracer.checks.alarms import source_line
from tracer.core.gaps import Gaps
from tracer.core.observers import NodeView

_MAX_OUTPUTS = 6


class FreeAxes:
    """Which axes may change from step to step: the batch, marked time, and any that has been seen to."""

    def __init__(self) -> None:
        self._leading: tuple[int, ...] = ()
        self._first: dict[tuple[str, int], Sequence[int]] = {}
        self._changed: dict[tuple[str, int], set[int]] = {}

    def model_called(self, inputs: Iterable[Any]) -> None:
        """Token ids have no feature axis, so both of their axes are free."""
        first = next((tensor for tensor in inputs if tensor.ndim), None)
        is_ids = first is not None and "int" in str(first.dtype) and first.ndim == 2
        self._leading = () if first is None or getattr(first, "is_nested", False) else tuple(first.shape[: 1 + is_ids])

    def see(self, node: NodeView) -> None:
        first = self._first.setdefault((node.name, node.output), node.shape)
        if first != node.shape and len(first) == len(node.shape):
            changed = (axis for axis, size in enumerate(first) if size != node.shape[axis])
            self._changed.setdefault((node.name, node.output), set()).update(changed)

    def form(self, node: NodeView, gaps: Gaps) -> str:
        """Such as float32[*8, 16]."""
        free = set(self._changed.get((node.name, node.output), ()))
        if node.kind != "parameter":
            kept = itertools.takewhile(lambda sizes: sizes[0] == sizes[1], zip(node.shape, self._leading, strict=False))
            free.update(range(len(list(kept))))
            free.update(next(filter(None, (mark.axes_in(node.shape) for mark in gaps.marks)), ()))
        return f"{node.dtype}[{', '.join('*' * (axis in free) + str(size) for axis, size in enumerate(node.shape))}]"


def banner(node: NodeView) -> str:
    return f" {node.phase}, step {node.step} ".center(72, "=")


def stop(node: NodeView, forms: list[str]) -> str:
    more = f", and {len(forms) - _MAX_OUTPUTS} more" * (len(forms) > _MAX_OUTPUTS)
    output = f"output {node.output}: " * bool(node.output)
    lines = [f"  {place}  {code}" for place, code in source_line(node.file, node.line)]
    return "\n".join([f"{node.op_name}  {node.name}  {output}{', '.join(forms[:_MAX_OUTPUTS])}{more}", *lines])


def tensor(label: str, array: NDArray[Any] | None) -> str:
    if array is None:
        return f"{label}: no values to read"
    elements = np.array2string(plain(array), max_line_width=100, precision=4, threshold=100, prefix="  ")
    return f"{label}: {describing.ranges(array)}\n  {elements}"


def plain(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that NumPy computes well with: float32 in place of bfloat16 or float8."""
    return np.array(array, None if array.dtype.isbuiltin == 1 else np.float32)
