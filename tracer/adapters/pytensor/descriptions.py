"""Names and plain descriptions of PyTensor's ops, types and constants."""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.rewriting.basic import FromFunctionGraphRewriter

from tracer.adapters.pytensor.internals import Apply, Variable

_MAX_SIGNATURE = 300
_MAX_CONSTANT_ELEMENTS = 8


def op_name(op: Any) -> str:
    """Such as `log`, `sum` or `advanced_subtensor`. An elementwise op is its scalar op."""
    if type(op).__name__ in ("Elemwise", "Blockwise"):
        op = getattr(op, "scalar_op", None) or op.core_op
    return _spelled(type(op).__name__)


@functools.cache
def _spelled(class_name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", class_name.strip("_")).lower().replace("dim_shuffle", "dimshuffle")


def signature(op: Any) -> str:
    """The op with its properties, as `dprint` shows it."""
    return str(op).split("\n")[0][:_MAX_SIGNATURE]


def labels(nodes: Iterable[Apply]) -> dict[Apply, str]:
    """`add`, `add#2` and so on."""
    counts: Counter[str] = Counter()
    return {node: numbered(op_name(node.op), counts) for node in nodes}


def numbered(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}#{counts[name]}"


def leaf_kind(variable: Variable) -> str:
    return (
        "constant" if isinstance(variable, Constant) else "shared" if isinstance(variable, SharedVariable) else "input"
    )


def type_text(kind: Any) -> str:
    """Such as float64[?, 3]."""
    if not hasattr(kind, "dtype"):
        return type(kind).__name__
    return f"{kind.dtype}[{', '.join('?' if size is None else str(size) for size in getattr(kind, 'shape', ()))}]"


def constant_text(variable: Variable) -> str | None:
    """The elements of a small constant, or its one value if it has no other."""
    data = variable.data if isinstance(variable, Constant) else None
    if not isinstance(data, np.ndarray | np.generic) or not data.size:
        return None
    if (unique := getattr(variable, "unique_value", None)) is not None or data.size == 1:
        return str(data.item() if unique is None else np.asarray(unique).item())
    return str(data.tolist()) if data.size <= _MAX_CONSTANT_ELEMENTS else None


def rewrite_name(rewriter: Any) -> str:
    """The name under which it is registered, or else that of its function or class."""
    if rewriter is None or isinstance(rewriter, str):
        return rewriter or "unnamed"
    function = getattr(rewriter, "fn", None) if isinstance(rewriter, FromFunctionGraphRewriter) else None
    names: Any = (
        getattr(rewriter, "name", None),
        getattr(rewriter, "__name__", None),
        getattr(function, "__name__", None),
    )
    is_pattern = hasattr(rewriter, "in_pattern")
    names = tuple(name for name in names if name and not name.startswith("<class "))  # coined from its address
    return next(iter(names), str(rewriter)[:_MAX_SIGNATURE] if is_pattern else type(rewriter).__name__)
