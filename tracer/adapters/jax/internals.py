"""All that the adapter needs of JAX's private API. Tried on 0.10 and 0.12."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from tracer.core import source

try:
    from jax._src import api, config, source_info_util
    from jax._src.core import trace_state_clean
    from jax._src.named_sharding import UnspecifiedValue

    VJP = (api, "vjp"), (jax, "vjp")
    """`grad`, `value_and_grad` and `jacrev` all go through the first."""
    NamedScope: Any = source_info_util.ExtendNameStackContextManager
    _Transform: Any = source_info_util.Transform
except (ImportError, AttributeError) as error:
    raise ImportError(f"nodetrace supports jax 0.10 to 0.12, and this is {jax.__version__}: {error}") from error

Line = tuple[str | None, int | None]
NO_LINE: Line = None, None
CALLS = dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call", "core_call", "call"), "call_jaxpr")
CALLS |= dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr")
"""The primitives that only call a jaxpr, and the parameter that holds it."""


def is_jit_disabled() -> bool:
    return bool(config.disable_jit.value)


def is_transforming() -> bool:
    return not trace_state_clean()


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def name_stack(equation: Any) -> tuple[list[str], list[str]]:
    """The transforms that made an equation and the scopes that it lies in, outermost first."""
    stack = equation.source_info.name_stack.stack
    transforms = [entry.name for entry in stack if isinstance(entry, _Transform)]
    return transforms, [entry.name for entry in stack if not isinstance(entry, _Transform)]


def user_line(equation: Any) -> Line:
    frames = source_info_util.user_frames(equation.source_info.traceback)
    return next(((f.file_name, f.start_line) for f in frames if not source.is_library(f.file_name)), NO_LINE)


def have_one_source(a: Any, b: Any) -> bool:
    return bool(a.source_info.traceback == b.source_info.traceback)


def is_of_a_library(jaxpr: Any) -> bool:
    return source.is_library(opened(jaxpr)[0].debug_info.func_filename or "")


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried."""
    params = equation.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].update(list(equation.invars)).unpack()
    return len(list(constants)), len(list(carried))


def is_specified(sharding: Any) -> bool:
    return not isinstance(sharding, UnspecifiedValue)


@contextlib.contextmanager
def context_of(equation: Any) -> Iterator[None]:
    info = equation.source_info
    stack = source_info_util.current_name_stack() + info.name_stack
    with source_info_util.user_context(info.traceback, name_stack=stack), equation.ctx.manager:
        yield


def bind(equation: Any, inputs: list[Any]) -> list[Any]:
    primitive = equation.primitive
    with context_of(equation):
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]
