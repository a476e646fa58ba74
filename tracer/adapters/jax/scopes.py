"""A named scope returns nothing, so its outputs and their gradients are found from the graph's edges."""

from collections import defaultdict
from typing import Any

from tracer.adapters.jax import marks
from tracer.adapters.jax.graph import Graph, Region, Task, Value, reach
from tracer.adapters.jax.marks import Label


def find_outputs(graph: Graph) -> list[Label]:
    """Returns the scopes whose gradients cannot be told apart."""
    regions = [region for region in graph.regions if region.label.kind == "scope"]
    results, forward = set(graph.top.outputs), dict[Label, Region]()
    for region in (region for region in regions if not region.is_backward):
        inside = set(region.tasks)
        made = (value for task in region.tasks for value in task.outputs if marks.is_numeric(value.aval))
        region.outputs = dict(enumerate(value for value in made if _leaves(value, inside, results)))
        region.is_differentiated = any(task.context.derivatives for task in region.tasks)
        if region.outputs and region.is_differentiated:
            forward[region.label] = region
    seeds = (task.outputs[0] for task in graph.tasks if task.is_mark and task.params["role"] == marks.GRADIENT)
    gradients = reach(seeds, lambda task: task.context.is_backward) if forward else set()
    backward = (region for region in regions if region.is_backward and region.label in forward)
    return [region.label for region in backward if not _find_gradients(region, forward[region.label], gradients)]


def _leaves(value: Value, inside: set[Task], results: set[Value]) -> bool:
    """Whether the forward pass uses it outside. What only the backward pass uses is a residual, and no output."""
    if value in results or any(task not in inside and not task.context.is_backward for task in value.users):
        return True
    is_passed_in = bool(value.users) and any(task.blocks for task in value.users)
    exits = [later for later in value.becomes if later.maker or not is_passed_in]
    return any(later.maker is None or (not later.maker.copy and _leaves(later, inside, results)) for later in exits)


def _find_gradients(region: Region, forward: Region, gradients: set[Value]) -> bool:
    """They are the gradients that come in from outside, but for those that are only added to."""
    inside, first_users = set(region.tasks), dict[Value, Task]()
    for task in (task for task in region.tasks if task.op != "add_any"):
        for value in task.inputs:
            if value in gradients and value.maker not in inside:
                first_users.setdefault(value, task)
    alike: dict[Any, tuple[list[int], list[Value]]] = defaultdict(lambda: ([], []))
    for index, output in forward.outputs.items():
        alike[output.aval.shape, output.aval.dtype][0].append(index)
    order = {task: number for number, task in enumerate(region.tasks)}
    for value in sorted(first_users, key=lambda value: -order[first_users[value]]):
        alike[value.aval.shape, value.aval.dtype][1].append(value)
    for indices, values in alike.values():
        makers = [forward.outputs[index].maker for index in indices]
        lines = [maker and maker.context.line for maker in makers]
        if len(indices) == len(values) == 1 or lines == [first_users[value].context.line for value in values]:
            region.outputs.update(zip(indices, values, strict=True))
    return len(region.outputs) == len(first_users)
