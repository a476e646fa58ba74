"""All of PyTensor's private API that the adapter uses, and what differs between its versions."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import pytensor

if int(pytensor.__version__.split(".")[0]) < 3:
    raise ImportError(f"nodetrace needs PyTensor 3 or newer, and this is {pytensor.__version__}")

from pytensor.compile.builders import OpFromGraph
from pytensor.compile.executor import Function as Function
from pytensor.compile.maker import FunctionMaker as FunctionMaker
from pytensor.graph.op import HasInnerGraph
from pytensor.link.basic import JITLinker
from pytensor.link.numba.linker import NumbaLinker
from pytensor.scan.op import Scan

GRADIENT = pytensor.gradient, "_populate_grad_dict"
"""Builds all of one `grad`."""
GRADIENT_OF_NODE = "access_term_cache", "node"
"""The function in it that differentiates one node, and its variable for that node."""
getattr(*GRADIENT)

Apply: TypeAlias = Any
Variable: TypeAlias = Any
Graph: TypeAlias = Any


def inner_graph(op: Any) -> Graph | None:
    """As it stands, rewritten or not."""
    op = getattr(op, "core_op", op)
    return op.fgraph if isinstance(op, HasInnerGraph) else None


def linked_inner_graph(op: Any, linker: Any) -> tuple[Graph, Any] | None:
    """The inner graph that really runs, and its linker. None where the backend has its own code for the op."""
    if not isinstance(op, Scan | OpFromGraph):
        return None
    if not isinstance(linker, JITLinker):
        return op.fn.maker.fgraph, op.fn.maker.linker
    if isinstance(linker, NumbaLinker) and isinstance(op, OpFromGraph):
        from pytensor.link.numba.dispatch.basic import numba_funcify

        if numba_funcify.dispatch(type(op)) is not numba_funcify.dispatch(OpFromGraph):
            return None
    return op.fgraph, linker


def inner_function(op: Any) -> Any:
    return getattr(op, "_fn", None)


def forget_inner_function(op: Any) -> None:
    if inner_function(op) is not None:
        op._fn = None


def forget_evaluations(variable: Variable) -> None:
    variable.__dict__.pop("_fn_cache", None)


def scan_around(node: Apply, graph: Graph, iterate: Callable[[list[Any]], list[Any]]) -> Callable[..., list[Any]]:
    """PyTensor's own Python loop for a Scan, with `iterate` as its body. Ops are shared, so this uses a copy."""
    inputs, outputs = ([SimpleNamespace(storage=[None]) for _ in side] for side in (graph.inputs, graph.outputs))

    def vm() -> None:
        for cell, value in zip(outputs, iterate([cell.storage[0] for cell in inputs]), strict=True):
            # A view of an input would change as the loop writes the other outputs to its buffers.
            cell.storage[0] = value.copy() if getattr(value, "base", None) is not None else value

    op = copy.copy(node.op)
    op.mitmots_preallocated = (False,) * len(op.mitmots_preallocated)
    maker = SimpleNamespace(fgraph=graph)
    op._fn = SimpleNamespace(input_storage=inputs, output_storage=outputs, vm=vm, maker=maker)

    # Numba's inner graph overwrites a state that has no buffer, and counts on the loop to have copied it.
    destroyed = {at for places in op.destroy_map.values() for at in places}
    copied = set(op.outer_untraced_sit_sot(list(range(len(node.inputs))))) - destroyed

    def run(*values: Any) -> list[Any]:
        results: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, [copy.deepcopy(v) if at in copied else v for at, v in enumerate(values)], results)
        return [cell[0] for cell in results]

    return run
