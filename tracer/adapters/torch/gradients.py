"""Records the gradients of node outputs, by hooks on the graph: a module's backward hook forbids in-place ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from tracer.adapters.torch import direct, internals, tensors
from tracer.adapters.torch.values import Scale, Values
from tracer.core.assembly import Core
from tracer.core.calls import Call, Reading, Step
from tracer.core.nodes import Node
from tracer.core.threads import ThreadState
from tracer.protocol.tables import BACKWARD

Target = tuple[Node, int, Call | None]
"""Whose gradient it is: a node, the index of its output, and its call."""


def transient(hook: Callable[..., None]) -> Callable[..., None]:
    """Marks a tensor hook, so that saving the tensor does not warn that the hook is left out."""
    hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
    return hook


class Gradients:
    """Hooks each tensor that a node returns, and writes the rows of its gradient when the engine has computed it."""

    def __init__(self, core: Core, values: Values) -> None:
        self._core = core
        self._values = values
        self._guarded = partial(core.faults.call, "values")
        self.divisor: Scale = 1.0
        self.provisional = False
        """True inside `autograd.grad`, whose gradients count only if `backward` brings no others in the step."""
        self._record_guarded = core.faults.guard("values", self.record)
        self._held: dict[tuple[Node, int], tuple[int, Reading]] = {}
        self._leaf_hooks: list[Any] = []
        self._last: tuple[Any, int, list[Target]] = (None, 0, [])
        self._diverted: dict[tuple[Any, int], list[Target]] = {}
        self.direct_pass: list[tuple[bytearray, Step, float, ThreadState]] = []
        """Has one entry while the kernel may take gradients from the engine by itself, with no Python between."""
        self._take_gradient = partial(direct.record_gradient, self.direct_pass, self._record_guarded)

    def begin_pass(self, step: Step, final: bool, scale: Scale | None) -> None:
        self.provisional, self.divisor = not final, 1.0 if scale is None else scale
        self.direct_pass.clear()
        if final and isinstance(self.divisor, float) and not (self._held or step.has_gradless_call):
            self.direct_pass.append((self._core.rows.packed["values"], step, self.divisor, self._core.threads.current))

    def begin_step(self) -> None:
        self.direct_pass.clear()
        self.remove_leaf_hooks()

    def end_pass(self) -> None:
        self.provisional = False
        self.direct_pass.clear()
        self.after_forward()

    def watch(self, call: Call, index: int, tensor: torch.Tensor) -> None:
        base, target = internals.base_of(tensor), (call.node, index, call)
        graph_node = tensor.grad_fn if base is None else tensors.graph_node_of(tensor)
        if graph_node is None:
            if base is None:
                hook = transient(partial(self._record_guarded, [target]))
                self._leaf_hooks.append(tensor.register_hook(hook))
            return
        slot = tensor.output_nr
        if self._diverted and (diverted := self._diverted.get((graph_node, slot))) is not None:
            diverted.insert(0, target)
            return
        if self._last[0] is graph_node and self._last[1] == slot:
            self._last[2].insert(0, target)  # a parent returns its child's output: one reading serves both
            return
        targets: list[Target] = [target]
        self._last = graph_node, slot, targets
        if base is not None and _is_plain_view(tensor, base):
            self._watch_view(tensor, base, targets)
        else:
            internals.on_gradient(tensor, graph_node, partial(self._take_gradient, targets))

    def divert(self, tensor: torch.Tensor, targets: list[Target]) -> None:
        """A call that returns `tensor` joins `targets`, whose owner knows its whole gradient."""
        self._diverted[tensors.graph_node_of(tensor), tensor.output_nr] = targets

    def watch_op(self, call: Call, index: int, tensor: torch.Tensor) -> None:
        if (graph_node := tensors.graph_node_of(tensor)) is not None:
            internals.on_gradient(tensor, graph_node, partial(self._take_gradient, [(call.node, index, call)]))

    def _watch_view(self, view: torch.Tensor, base: torch.Tensor, targets: list[Target]) -> None:
        """An in-place op on a view takes the view's node out of the graph. The gradient then reaches only the base."""
        witness, first = internals.version_witness(view), internals.version_of(view)
        base_layout = base.shape, base.stride()
        window = view.shape, view.stride(), int(view.storage_offset() - base.storage_offset())

        def on_view(gradient: Any) -> None:
            if internals.version_of(witness) == first:
                direct.record_gradient(self.direct_pass, self.record, targets, gradient)

        def cut_window(gradient: torch.Tensor) -> torch.Tensor:
            with internals.unseen():
                return gradient.new_empty_strided(*base_layout).copy_(gradient).as_strided(*window)

        def on_base(gradient: Any) -> None:
            if internals.version_of(witness) != first:
                self.record(targets, gradient, cut_window)

        internals.on_gradient(view, view.grad_fn, partial(self._guarded, on_view))
        internals.on_gradient(base, base.grad_fn, partial(self._guarded, on_base))

    def record(self, targets: list[Target], gradient: torch.Tensor | None, prepare: Any = None) -> None:
        core = self._core
        step = core.steps.current
        if gradient is None or step is None or not step.plan.reads or (self.provisional and step.has_backward):
            return
        thread = core.threads.local.state
        paused_ns = thread.program_ns()
        try:
            if prepare and not internals.is_wrapped(gradient) and not internals.is_legacy_batched(gradient):
                gradient = prepare(gradient)
            self._write(step, targets, None, gradient)
            if targets[-1][2]:  # the backward pass of that call is next
                thread.place.enter(targets[-1][0].index)
        except Exception as error:
            core.faults.report("values", error)
        thread.resume(paused_ns)

    def record_reading(self, targets: list[Target], reading: Reading) -> None:
        """For a gradient that never left a compiled graph."""
        step = self._core.steps.current
        if step and step.plan.level and not (self.provisional and step.has_backward):
            self._write(step, targets, reading, None)

    def _write(self, step: Step, targets: list[Target], reading: Reading | None, gradient: Any) -> None:
        is_direct = reading is None and len(targets) == 1 and not (self.provisional or self._held)
        for node, index, call in targets:
            # A call of an earlier step keeps its gradient there, if this step has a node of the same name.
            own_step = call.step if call and call.step is not step and node.site in step.repeats else step
            if call is None:
                position = next(step.positions)
            elif (position := call.backward_position) < 0:
                position = call.backward_position = next(own_step.positions)
            if is_direct and self._values.record_directly(
                own_step, node, position, BACKWARD, index, gradient, self.divisor
            ):
                return
            reading = reading or self._values.read(gradient, step.plan, self.divisor, call is not None)
            if step.plan.is_observed and gradient is not None:
                self._core.observers.tensor(own_step, node, call, BACKWARD, index, gradient)
            if self.provisional:
                form, packed, array = reading
                self._held[node, index] = position, (form, packed, array.copy() if type(array) is np.ndarray else array)
                continue
            if self._held:
                self._held.pop((node, index), None)
            self._core.writer.value(own_step, node, position, BACKWARD, index, reading)

    def after_forward(self) -> None:
        self._last = (None, 0, [])  # holding a graph node would keep the whole graph alive
        self._diverted.clear()

    def release(self, step: Step) -> None:
        held, self._held = self._held, {}
        for (node, index), (position, reading) in held.items():
            self._core.writer.value(step, node, position, BACKWARD, index, reading)

    def remove_leaf_hooks(self) -> None:
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()


def _is_plain_view(view: torch.Tensor, base: torch.Tensor) -> bool:
    if type(view) is not torch.Tensor or type(base) is not torch.Tensor or view.is_nested or base.is_nested:
        return False
    is_strided = view.layout == base.layout == torch.strided
    return is_strided and base.dtype == view.dtype and base.grad_fn is not None and not internals.is_wrapped(view)
