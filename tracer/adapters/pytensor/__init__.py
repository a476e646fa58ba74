"""PyTensor: a call of a compiled function is a step, and its Apply nodes are the nodes.

Functions compile as they always do. While one is traced, the graph that PyTensor made for it runs node by node.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import pytensor

from tracer.adapters.numpy import NumpyAdapter
from tracer.adapters.pytensor import descriptions, internals, kernels
from tracer.adapters.pytensor.compiling import RECORDING, Compiler
from tracer.adapters.pytensor.internals import Function
from tracer.adapters.pytensor.plan import Plan
from tracer.adapters.pytensor.runner import Runner
from tracer.checks import Checks
from tracer.core import heap, source
from tracer.core.assembly import Core
from tracer.core.nodes import suffixed
from tracer.core.patch import Patch

source.add_library(pytensor.__file__)


class Gate:
    """Stands in place of a function's `vm`, which takes the inputs from their cells and returns the outputs."""

    def __init__(self, adapter: "PyTensorAdapter", function: Any) -> None:
        self.adapter, self.function, self.vm = adapter, function, function.vm
        self.allow_gc = self.vm.allow_gc
        self.plan: Plan | None = None
        self.is_planned = self.ran_whole = False

    def __call__(self) -> Any:
        return self.adapter.run(self)

    def __getattr__(self, name: str) -> Any:
        if name == "jit_fn":  # nutpie takes the compiled code, and never calls the function
            self.adapter.bypassed(self)
        if name == "position_of_error" and not self.ran_whole:
            raise AttributeError(name)
        return getattr(self.vm, name)


class PyTensorAdapter(NumpyAdapter):
    """Values are NumPy arrays, which the NumPy adapter reads."""

    tensors = ()

    def __init__(self, core: Core, checks: Checks, on_function: Callable[[], None]) -> None:
        super().__init__(core, checks)
        self._on_function = on_function
        self._compiler = Compiler(core, self._compiled)
        self._patches: list[Patch] = []
        self._wanted = (False, False)
        self._state = self._compiler.state
        self._names: dict[str, object] = {}
        self._recorded: set[str] = set()

    def apply(self) -> None:
        wanted = self._core.features.tracing, self._core.features.recording
        if wanted == self._wanted:
            return
        self._wanted = wanted
        if any(wanted) and not self._patches:
            self._patches = self._compiler.install()
        while self._patches and not any(wanted):
            self._patches.pop().remove()
        functions = [function for function in heap.instances(Function) if hasattr(function, "vm")]
        ops = (node.op for function in functions for node in function.maker.fgraph.apply_nodes)
        inner = {id(internals.inner_function(op)) for op in ops}
        for function in functions:
            if isinstance(function.vm, Gate):
                if function.vm.adapter is self and not any(wanted):
                    function.vm = function.vm.vm
            elif any(wanted) and id(function) not in inner:
                self._gate(function)

    def _compiled(self, function: Any) -> None:
        if any(self._wanted):
            self._core.faults.call("tracing", self._name, function)  # in the order of compiling, in any process
            self._gate(function)

    def _gate(self, function: Any) -> None:
        self._on_function()
        function.vm = Gate(self, function)

    def _name(self, function: Any) -> str:
        """The function's own, or its first output's. It stays with the graph, and so reaches worker processes."""
        graph = function.maker.fgraph
        name, key = getattr(graph, "nodetrace_name", ("", None))
        if not name or self._names.setdefault(name, key) != key:
            outputs = [output.variable.name for output in function.maker.outputs[:1]]
            base = next(filter(None, (function.name, *outputs)), "function")[:200].replace("#", "_")
            name = next(name for name in suffixed(base) if name not in self._names)
            self._names[name] = key = os.urandom(8)
            graph.nodetrace_name = name, key
        return str(name)

    def run(self, gate: Gate) -> Any:
        core, function = self._core, gate.function
        thread, gate.ran_whole = core.threads.current, True
        if self._state.depth or thread.ignores_hooks or not (core.features.tracing or core.features.recording):
            return gate.vm()
        parent = thread.innermost(sys._getframe())
        step = parent.step if parent else core.steps.at_node() if core.steps.has_model else core.steps.at_call()
        name = self._name(function)
        self._record(gate, name)
        if not step.plan.is_followed:
            # So that train_step is the same whichever steps are recorded.
            if gate.plan and gate.plan.has_backward and not parent and core.features.tracing:
                step.note_backward()
            return gate.vm()
        if not gate.is_planned:
            gate.is_planned, gate.plan = True, self._plan(function, name)
        step.note_recording()
        gate.ran_whole = gate.plan is None
        cells, maker = [container.storage for container in function.input_storage], function.maker

        def whole() -> list[Any]:
            return list(gate.vm() or [container.storage[0] for container in function.output_storage])

        site = core.names.site(name, "function", None, type(maker.linker).__name__)
        self._state.depth += 1
        try:
            outputs = Runner(core, self._checks, step).function(site, gate.plan, [c[0] for c in cells], whole, maker)
        finally:
            self._state.depth -= 1
        self._core.deferred.raise_now()
        if gate.plan and not getattr(gate.vm, "need_update_inputs", True):
            for output, at in maker.fgraph.update_mapping.items():
                cells[at][0] = outputs[output]
        return outputs

    def bypassed(self, gate: Gate) -> None:
        core = self._core
        if not self._state.depth and (core.features.tracing or core.features.recording):
            core.steps.at_node()
            self._record(gate, name := self._name(gate.function))
            if core.features.tracing:
                message = f"the compiled code of {name} is run by another library, where it cannot be traced. "
                core.notes.once("bypassed", message + 'For PyMC, pass nuts_sampler="pymc".')

    def _plan(self, function: Any, name: str) -> Plan | None:
        notes, linker = self._core.notes, function.maker.linker
        backend = type(linker).__name__
        if not kernels.is_supported(linker):
            notes.once(f"opaque {backend}", f"cannot see inside {name}: with this {backend}, a function is one node.")
            return None

        def on_opaque(op: str) -> None:
            notes.once(
                "opaque op", f"cannot see inside {op}, or any op that runs its inner graph itself: it is one node."
            )

        try:
            with self._compiler.compiling(None):
                plan = Plan(function.maker.fgraph, linker, on_opaque)
        except Exception as error:
            if self._core.settings.strict:
                raise
            notes.once(f"opaque {name}", f"cannot see inside {name}: {type(error).__name__}: {error}")
            return None
        for task in plan.tasks:  # so that the debugger knows them before they run
            self._core.names.site(f"{name}/{task.label}", "op", None, descriptions.op_name(task.node.op))
        message = f"while traced, functions run node by node, each node with the code of their {backend}."
        notes.once(f"linker {backend}", message + " The first call compiles the nodes.")
        return plan

    def _record(self, gate: Gate, name: str) -> None:
        core = self._core
        if core.features.recording and name not in self._recorded:
            self._recorded.add(name)
            core.faults.call(RECORDING, self._write, gate.function.maker, name)
        if not core.features.tracing:
            gate.function.vm = gate.vm  # later calls cost nothing

    def _write(self, maker: Any, name: str) -> None:
        graphs, events = self._compiler.record(maker, name)
        self._core.writer.add_record(graphs, events)
        if graphs and graphs[0]["stage"] != "before":
            message = (
                f"{name} was compiled before recording began, so its rewrites are unknown, and `collector audit` "
                "cannot check it."
            )
            self._core.notes.once("unknown rewrites", message)
