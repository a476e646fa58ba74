"""Watches `grad` and each compilation, so that a function's nodes know their lines, phases and rewrites."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pytensor.graph.basic import Apply

from tracer.adapters.pytensor import internals, lineage, records, rewrites
from tracer.adapters.pytensor.internals import Function, FunctionMaker
from tracer.adapters.pytensor.records import Compilation
from tracer.core.assembly import Core
from tracer.core.patch import Patch
from tracer.core.rows import Row

RECORDING = "graph recording"


class Compiler:
    def __init__(self, core: Core, on_function: Callable[[Any], None]) -> None:
        """`on_function` gets each function that the program compiles, but none of an op's own."""
        self._core = core
        self._on_function = on_function
        self._rewrites = rewrites.Rewrites(core)
        self.state = self._rewrites.state

    def install(self) -> list[Patch]:
        return [
            Patch(FunctionMaker, "__init__", self._wrap_init),
            Patch(FunctionMaker, "create", self._wrap_create),
            Patch(*internals.GRADIENT, self._wrap_gradient),
            Patch(FunctionMaker, "prepare_fgraph", self._wrap_prepare, staticmethod),
            Patch(Function, "copy", _with_history),
            *self._rewrites.install(),
        ]

    def record(self, maker: Any, name: str) -> tuple[list[Row], list[Row]]:
        """A function's rows of `graphs` and of `rewrites`."""
        if not self._core.features.works(rewrites.FEATURE):  # a history with holes must not pass an audit
            maker.fgraph.nodetrace_compilation = None
        with self.compiling(_compilation_of(maker)):  # the C and Python backends compile some inner graphs only now
            return records.rows(name, maker)

    @contextlib.contextmanager
    def compiling(self, compilation: Compilation | None) -> Iterator[None]:
        state, is_outermost = self.state, not self.state.depth
        if is_outermost:
            state.compilation, state.log = compilation, compilation.events if compilation else None
        state.depth += 1
        try:
            yield
        finally:
            state.depth -= 1
            if is_outermost:
                state.compilation = state.log = None
                self._rewrites.forget()

    def _wrap_init(self, init: Any) -> Any:
        def traced_init(maker: Any, *args: Any, **kwargs: Any) -> None:
            compilation = Compilation() if self._core.features.recording and not self.state.depth else None
            with self.compiling(compilation):
                init(maker, *args, **kwargs)
            if compilation and compilation.before:
                maker.fgraph.nodetrace_compilation, compilation.maker = compilation, maker

        return traced_init

    def _wrap_prepare(self, prepare: Any) -> Any:
        def traced_prepare(inputs: Any, outputs: Any, updates: Any, fgraph: Any, *args: Any) -> Any:
            self._core.faults.call("tracing", lineage.spread_backward, fgraph)
            if self.state.depth == 1 and self.state.compilation:
                self._core.faults.call(RECORDING, self.state.compilation.begin, fgraph)
            return prepare(inputs, outputs, updates, fgraph, *args)

        return traced_prepare

    def _wrap_create(self, create: Any) -> Any:
        def traced_create(maker: Any, *args: Any, **kwargs: Any) -> Any:
            with self.compiling(_compilation_of(maker)):  # Numba rewrites inner graphs as it links
                function = create(maker, *args, **kwargs)
            if not self.state.depth:
                self._on_function(function)
            return function

        return traced_create

    def _wrap_gradient(self, differentiate: Any) -> Any:
        def marking(init: Any) -> Any:
            def marked(node: Any, *args: Any, **kwargs: Any) -> None:
                init(node, *args, **kwargs)
                self._core.faults.call("tracing", lineage.mark_as_gradient, node)

            return marked

        def traced_gradient(*args: Any, **kwargs: Any) -> Any:
            with Patch(Apply, "__init__", marking):
                return differentiate(*args, **kwargs)

        return traced_gradient


def _compilation_of(maker: Any) -> Compilation | None:
    found = getattr(maker.fgraph, "nodetrace_compilation", None)
    return found if isinstance(found, Compilation) else None


def _with_history(copy: Any) -> Any:
    def copied(function: Any, *args: Any, **kwargs: Any) -> Any:
        twin = copy(function, *args, **kwargs)
        twin.maker.fgraph.nodetrace_compilation = getattr(function.maker.fgraph, "nodetrace_compilation", None)
        return twin

    return copied
