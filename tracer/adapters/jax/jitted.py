"""What `tracer.jax_jit` returns. It uses none of JAX's private API, so it works wherever `jax.jit` does."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax


class Jitted:
    def __init__(self, fn: Callable[..., Any], options: dict[str, Any], find_adapter: Callable[[], Any]) -> None:
        self.plain: Any = jax.jit(fn, **options)
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.options, self._find_adapter = fn, options, find_adapter
        self.describe: Callable[..., Any] | None = None
        """Returns the program for a call's arguments. The adapter sets it, and it outlives a run."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if adapter := self._find_adapter():
            return adapter.call(self, args, kwargs)
        return self.plain(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """`lower`, `trace`, `eval_shape` and the rest are those of the function that is not traced."""
        return getattr(object.__getattribute__(self, "plain"), name)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self.fn, self.options, self._find_adapter))

    def __repr__(self) -> str:
        return f"<jax_jit of {self.fn!r}>"

    def clear_cache(self) -> None:
        self.describe = None
        self.plain.clear_cache()

    def jit(self, body: Callable[..., Any], without: tuple[str, ...] = (), **changes: Any) -> Any:
        """Compiles `body` with this function's options. JAX matches names of arguments through its signature."""
        options = {name: value for name, value in self.options.items() if name not in without}
        return jax.jit(functools.update_wrapper(body, self.fn, updated=()), **options | changes)
