"""Runs one Apply node alone, with the code that its function's own backend has for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.link.basic import JITLinker, PerformLinker
from pytensor.link.c.basic import CLinker, OpWiseCLinker
from pytensor.link.numba.linker import NumbaLinker
from pytensor.link.vm import VMLinker
from pytensor.scalar.basic import ScalarType
from pytensor.tensor.type import DenseTensorType


def is_supported(linker: Any) -> bool:
    """A linker with a callback, as NanGuardMode and MonitorMode have, must run the function itself."""
    if isinstance(linker, JITLinker):
        return isinstance(linker, NumbaLinker)
    is_known = isinstance(linker, VMLinker | PerformLinker | CLinker | OpWiseCLinker)
    return is_known and not (getattr(linker, "callback", None) or getattr(linker, "callback_input", None))


class ThunkKernel:
    """For the C and Python backends."""

    def __init__(self, node: Any, linker: Any) -> None:
        cells = {v: [v.data if isinstance(v, Constant) else None] for v in (*node.inputs, *node.outputs)}
        is_python = isinstance(linker, PerformLinker) or not getattr(linker, "c_thunks", True)
        self._thunk = node.op.make_thunk(node, cells, {v: [True] for v in cells}, [], impl="py" if is_python else None)
        self._inputs, self._outputs = [cells[v] for v in node.inputs], [cells[v] for v in node.outputs]

    def prepare(self, values: Sequence[Any]) -> None:
        """Does what is no part of the node's time."""

    def __call__(self, *values: Any) -> list[Any]:
        for cell, value in zip(self._inputs, values, strict=True):
            cell[0] = value
        try:
            self._thunk()
            return [cell[0] for cell in self._outputs]
        finally:
            for cell in (*self._inputs, *self._outputs):
                cell[0] = None


class NumbaKernel:
    """A graph of this one node, so that Numba's cache on disk serves it."""

    def __init__(self, node: Any, linker: Any) -> None:
        inputs = [variable if isinstance(variable, Constant) else variable.type() for variable in node.inputs]
        self._given = [at for at, variable in enumerate(inputs) if not isinstance(variable, Constant)]
        self._takes_all = len(self._given) == len(inputs)
        outputs = Apply(node.op, inputs, [variable.type() for variable in node.outputs]).outputs
        graph = FunctionGraph([inputs[at] for at in self._given], outputs, clone=False)
        self._function = NumbaLinker().accept(graph).make_thunk()[0].jit_fn
        # Numba returns scalars as Python's numbers, which would widen in the next node.
        self._scalars = [
            (at, isinstance(variable.type, ScalarType), np.dtype(variable.type.dtype))
            for at, variable in enumerate(node.outputs)
            if isinstance(variable.type, ScalarType)
            or (isinstance(variable.type, DenseTensorType) and not variable.ndim)
        ]

    def prepare(self, values: Sequence[Any]) -> None:
        import numba

        self._function.get_call_template(tuple(numba.typeof(values[at]) for at in self._given), {})  # compiles

    def __call__(self, *values: Any) -> list[Any]:
        outputs = list(self._function(*(values if self._takes_all else [values[at] for at in self._given])))
        for at, is_scalar, dtype in self._scalars:
            outputs[at] = dtype.type(outputs[at]) if is_scalar else np.asarray(outputs[at], dtype)
        return outputs


def kernel_for(node: Any, linker: Any) -> ThunkKernel | NumbaKernel:
    return NumbaKernel(node, linker) if isinstance(linker, NumbaLinker) else ThunkKernel(node, linker)
