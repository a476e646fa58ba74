"""The model that `debug_model` returns."""

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

Around = Callable[..., Any]
"""Takes a function, its arguments and its keywords, and calls it under the debugger."""


def twin_of(model: Any, around: Around) -> Any:
    """A second object with the model's own attributes, so that parameters, buffers and modes cannot drift apart."""

    def debugged(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return around(function, args, kwargs)

        return call

    if not hasattr(model, "named_modules"):
        return debugged(model)
    from torch.nn import Module

    from tracer.adapters.torch.owners import real

    model = real(model)
    cls = type(model)
    # Methods such as `generate` and `training_step` call the model's parts without calling the model.
    own = [name for name in dir(cls) if not name.startswith("_") and not hasattr(Module, name)]
    methods = {name: inspect.getattr_static(cls, name) for name in own}
    members: dict[str, Any] = {name: debugged(method) for name, method in methods.items() if inspect.isfunction(method)}
    members |= dict(
        stands_for=model,
        __call__=staticmethod(debugged(model)),
        forward=staticmethod(debugged(model.forward)),
        __reduce_ex__=lambda self, protocol: (operator.itemgetter(0), ([model],)),  # a copy is a plain model
        __module__=cls.__module__,
    )
    twin: Any = object.__new__(types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(members)))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin
