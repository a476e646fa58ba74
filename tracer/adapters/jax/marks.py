"""Marks what a jaxpr forgets: which values are a module's outputs, a parameter or a loss, and their gradients.

A mark is an identity whose derivative is marked too, so every transform carries it along, and no rule is lost.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, mlir

from tracer.adapters.jax import internals
from tracer.core import source
from tracer.core.patch import Patch

VALUE, DIFFERENTIATED, TANGENT, GRADIENT = "value", "differentiated", "tangent", "gradient"


@dataclass(eq=False)
class Model:
    """One outermost call of a Flax module. Only its parameters tell which of its class it is."""

    name: str
    first: "Label | int | None" = None
    """Its first parameter; the `id` of one that is a constant."""
    paths: tuple[tuple[str, ...], ...] = ()
    """Of its parameters, if it is the copy of a part of another model."""


@dataclass(eq=False)
class Label:
    """One call of a module or a scope, a parameter, or a loss. A name that begins with "." follows its parent's."""

    kind: str
    name: str
    module: str | None = None
    op: str | None = None
    line: internals.Line = internals.NO_LINE
    path: tuple[str, ...] = ()
    """A parameter's keys in its tree."""
    is_trainable: bool = False
    model: Model | None = None


class ScopeName(str):
    """A name in JAX's name stack that remembers its label."""

    label: Label


class CallName(str):
    """Tells apart the calls of a checkpointed function, which JAX traces once and then inlines with the same labels."""


mark_p = Primitive("nodetrace_mark")
mark_p.def_impl(lambda x, **_: x)
mark_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(mark_p, lambda context, x, **_: [x])
batching.defvectorized(mark_p)


def _jvp(primals: Any, tangents: Any, *, role: str, **which: Any) -> tuple[Any, Any]:
    (x,), (tangent,) = primals, tangents
    if role in (TANGENT, GRADIENT) or type(tangent) is ad.Zero:
        return mark_p.bind(x, role=role, **which), tangent
    return mark_p.bind(x, role=DIFFERENTIATED, **which), mark_p.bind(tangent, role=TANGENT, **which)


def _transpose(gradient: Any, x: Any, *, role: str, **which: Any) -> list[Any]:
    is_marked = role == TANGENT and type(gradient) is not ad.Zero
    return [mark_p.bind(gradient, role=GRADIENT, **which) if is_marked else gradient]


ad.primitive_jvps[mark_p] = _jvp
ad.primitive_transposes[mark_p] = _transpose

# Part of the key of JAX's caches, so that a jaxpr with marks never stands in for one without, nor the reverse.
_is_marking = jax.make_user_context(default_value=False)
_lock = threading.RLock()


def is_marking() -> bool:
    return bool(_is_marking.value)


def is_numeric(aval: Any) -> bool:
    """Keys, tokens and references are not."""
    return isinstance(aval, jax.core.ShapedArray) and any(jnp.issubdtype(aval.dtype, t) for t in (jnp.number, bool))


def can_mark(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and is_numeric(jax.typeof(x))


def mark(x: Any, label: Label, index: int = 0) -> Any:
    return mark_p.bind(x, role=VALUE, label=label, index=index) if can_mark(x) else x


def path_of(keys: Any) -> tuple[str, ...]:
    """Flax boxes a parameter in an object whose `value` it is."""
    is_boxed = keys and isinstance(keys[-1], jax.tree_util.GetAttrKey) and keys[-1].name in ("value", "raw_value")
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in (keys[:-1] if is_boxed else keys))


class Marking:
    """For one trace of a function. Other threads pass through its patches."""

    def __init__(self) -> None:
        self.open: list[Label] = []
        self.parameters: dict[int, tuple[Any, Label]] = {}
        """By the `id` of the marked tracer, which is kept so that the `id` stays its own."""
        self.failure: tuple[BaseException, list[Label]] | None = None
        """The last exception, and the labels that were open where it was raised."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[contextlib.ExitStack]:
        with _lock, _is_marking(True), contextlib.ExitStack() as stack:
            for place in internals.VJP:
                stack.enter_context(Patch(*place, self._wrap_vjp))
            stack.enter_context(Patch(internals.NamedScope, "__enter__", self._wrap_enter))
            stack.enter_context(Patch(internals.NamedScope, "__exit__", self._wrap_exit))
            stack.enter_context(Patch(primitives.remat_p, "bind", _wrap_remat))
            stack.callback(self.parameters.clear)
            yield stack

    @staticmethod
    def scope(label: Label) -> Any:
        name = ScopeName(label.name.rpartition(".")[2])
        name.label = label
        return jax.named_scope(name)

    def _wrap_enter(self, enter: Any) -> Any:
        def labelled(scope: Any) -> Any:
            if not is_marking():
                return enter(scope)
            given = scope.name
            if not isinstance(given, ScopeName) and _is_the_user_s(sys._getframe(1)):
                scope.name = ScopeName(given)
                own = given[:200].replace("#", "_")
                scope.name.label = Label("scope", f".{own}", op="named_scope", line=source.user_line())
            if isinstance(scope.name, ScopeName):
                self.open.append(scope.name.label)
            return enter(scope)

        return labelled

    def _wrap_exit(self, leave: Any) -> Any:
        def unlabelled(scope: Any, kind: Any, error: Any, traceback: Any) -> Any:
            if is_marking() and isinstance(scope.name, ScopeName):
                if error and not (self.failure and self.failure[0] is error):
                    self.failure = error, list(self.open)
                if self.open.pop().kind == "scope":
                    scope.name = str.__str__(scope.name)  # the program may enter the same object again
            return leave(scope, kind, error, traceback)

        return unlabelled

    def _wrap_vjp(self, vjp: Any) -> Any:
        def marking_vjp(fun: Callable[..., Any], *primals: Any, **options: Any) -> Any:
            if not (is_marking() and callable(fun)):
                return vjp(fun, *primals, **options)
            line = source.user_line()

            def parameter(keys: Any, x: Any) -> Any:
                path = path_of(keys[len(primals) == 1 :])
                label = Label("parameter", "." + (".".join(path) or "parameter"), None, None, line, path, True)
                marked = mark(x, label)
                self.parameters[id(marked)] = marked, label
                return marked

            @functools.wraps(fun, updated=())
            def marked_fun(*args: Any) -> Any:
                result = fun(*jax.tree.map_with_path(parameter, args))
                as_loss = functools.partial(jax.tree.map, lambda x: mark(x, Label("loss", "", line=line)))
                if not options.get("has_aux"):
                    return as_loss(result)
                is_pair = isinstance(result, tuple | list) and len(result) == 2
                return (as_loss(result[0]), result[1]) if is_pair else result

            return vjp(marked_fun, *primals, **options)

        return marking_vjp


def _wrap_remat(bind: Any) -> Any:
    def named_bind(*args: Any, **params: Any) -> Any:
        with jax.named_scope(CallName("remat")) if is_marking() else contextlib.nullcontext():
            return bind(*args, **params)

    return named_bind


def _is_the_user_s(frame: Any) -> bool:
    """JAX and Flax open scopes of their own, as `einsum` does. A decorator's counts if its function or caller does."""
    files = [frame.f_code.co_filename]
    if frame.f_code.co_name == "wrapper" and "func" in frame.f_locals:
        code = getattr(inspect.unwrap(frame.f_locals["func"]), "__code__", None)
        files += [frame.f_back.f_code.co_filename, *([code.co_filename] if code else [])]
    return not all(map(source.is_library, files))
