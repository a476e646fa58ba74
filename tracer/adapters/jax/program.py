"""One trace of a function, and what it is for: which values are parameters and losses, and whether it trains."""

import sys
from typing import Any

import jax

from tracer.adapters.jax import internals, marks, naming, scopes
from tracer.adapters.jax.graph import Graph, Task, Value, origin_of, reach
from tracer.adapters.jax.marks import Label, Marking
from tracer.adapters.jax.models import Models
from tracer.core import source

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "chex", "equinox", "haiku", "einops")


@jax.tree_util.register_static
class Program:
    def __init__(self, traced: Any, arguments: Any) -> None:
        self._dynamic = [at for at, x in enumerate(jax.tree.leaves(arguments)) if isinstance(x, jax.core.Tracer)]
        self.graph = graph = Graph(traced.jaxpr)
        self.output_tree = traced.out_tree
        self.input_names = list(traced.jaxpr.jaxpr.debug_info.safe_arg_names(len(graph.top.inputs)))
        paths = jax.tree.leaves_with_path(self.output_tree.unflatten(range(len(graph.top.outputs))))
        self.output_names = ["result" + jax.tree_util.keystr(path) for path, _ in paths]
        self.variants: dict[Any, Any] = {}
        """The layout and its executable, for each choice of settings so far."""
        self._read_marks()
        self.twins = naming.name_all(graph, self.input_names)
        """For each model that shares its class with another, the argument that has its first parameter."""
        self.unclear_scopes = scopes.find_outputs(graph)
        found = [region for region in graph.regions if region.outputs]
        parameters = [region for region in found if region.label.kind == "parameter" and region.label.is_trainable]
        after_gradients = reach(region.outputs[0] for region in parameters if region.is_backward)
        self.update = {task for task in graph.tasks if _is_plain(task) and not after_gradients.isdisjoint(task.inputs)}
        """The optimizer's tasks, and whatever else is computed from a gradient."""
        self.trains = bool(after_gradients)
        stored = {origin_of(region.outputs[0]) for region in parameters if not region.is_backward}
        self.updates = any(origin_of(value) in stored for task in self.update for value in task.inputs)
        self.losses = [r for r in found if r.label.kind == "loss" and not r.is_backward and not r.outputs[0].aval.shape]
        self._state_shapes = {value.aval.shape for value in stored} | {r.outputs[0].aval.shape for r in parameters}

    def inputs(self, arguments: Any) -> list[Any]:
        """The leaves of a call's arguments that are not static."""
        leaves = jax.tree.leaves(arguments)
        return [leaves[at] for at in self._dynamic]

    def is_state(self, output: Value) -> bool:
        """Whether an output may be a parameter, its gradient, or the optimizer's state for it."""
        return output.aval.shape in self._state_shapes

    def serves_only_gradients(self, task: Task) -> bool:
        """JAX computes a part of each derivative during the forward pass, as 0.5 / sqrt(x) for sqrt(x)."""
        context = task.context
        if context.is_backward and not context.is_recomputed:
            return True
        if not (context.derivatives or context.is_recomputed):
            return False
        twins = [task]
        if context.is_recomputed:
            alike = (other for other in self.graph.tasks if other.op == task.op and not other.context.is_backward)
            twins = [other for other in alike if internals.have_one_source(task.equation, other.equation)]
        later = reach((value for twin in twins for value in twin.outputs), lambda user: not user.context.is_backward)
        results = [value for r in self.graph.regions if r.label.kind == "loss" for value in r.outputs.values()]
        return bool(results) and later.isdisjoint(results + self.graph.top.outputs)

    def returned_loss(self) -> int | None:
        outputs, losses = self.graph.top.outputs, [region.outputs[0] for region in self.losses]
        return outputs.index(losses[0]) if len(losses) == 1 and losses[0] in outputs else None

    def _read_marks(self) -> None:
        accepted: set[Label] = set()
        for task in (task for task in self.graph.tasks if task.is_mark):
            label, role, context = task.params["label"], task.params["role"], task.context
            region = next(region for region in context.regions() if region.label is label)
            if role == marks.GRADIENT:
                is_wanted = label in accepted and not context.is_recomputed
            else:  # what an inner `grad` differentiates, as in a gradient penalty, is neither parameter nor loss
                is_inner = context.derivatives > 1 and (label.kind == "loss" or label.is_trainable)
                is_wanted = role != marks.TANGENT and not (context.is_backward or is_inner)
            if is_wanted:
                accepted.add(label)
                region.outputs[task.params["index"]] = task.outputs[0]
                region.is_differentiated |= role == marks.DIFFERENTIATED


def capture(plain: Any, args: Any, kwargs: Any, marking: Marking) -> Program:
    for name in _LIBRARIES:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and not source.is_library(file):
            source.add_library(file)
    with marking.installed() as stack:
        Models(marking).install(stack)
        traced = plain.trace(*args, **kwargs)
    return Program(traced, (args, kwargs))


def _is_plain(task: Task) -> bool:
    context = task.context
    in_model = any(region.label.kind == "module" for region in context.regions())
    return not (context.derivatives or context.is_backward or in_model or task.blocks)
