"""Settles the names that depend on where parameters come from, which only the whole graph shows."""

from collections import defaultdict

from tracer.adapters.jax.graph import Graph, Region, Value, origin_of
from tracer.adapters.jax.marks import Label, Model
from tracer.core.nodes import suffixed

_MAX_SEARCHED = 1000


def name_all(graph: Graph, input_names: list[str]) -> dict[str, str]:
    """Returns the models that share a class, each with the argument that has its first parameter."""
    parameters = [region for region in graph.regions if region.label.kind == "parameter" and region.outputs]
    inputs = {value: number for number, value in enumerate(graph.top.inputs)}
    sources = {r.label: _source(r.outputs[0], inputs) for r in parameters if not r.is_backward}
    labels = list(dict.fromkeys(region.label for region in graph.regions))
    twins = _tell_models_apart(labels, sources)
    _name_parameters(parameters, sources)
    for region in graph.regions:
        if (model := region.label.model) and model.paths and region.label.name == model.name:
            _name_copy(region, model, graph, sources, inputs)
    scopes = {_scope_name(region) for region in graph.regions if region.label.kind == "scope"}
    for label in (label for label in sources if label.name in scopes):
        label.name += ".parameter"
    return {name: input_names[at] if at < len(inputs) else "a constant" for name, at in twins.items()}


def _source(value: Value, inputs: dict[Value, int]) -> int | None:
    """The nearest input of its shape, which it is a cast or an update of."""
    shape, values = value.aval.shape, [value]
    for later in values:
        if (found := origin_of(later)) in inputs and (later is value or found.aval.shape == shape):
            return inputs[found]
        if found.maker and len(values) < _MAX_SEARCHED:
            values += found.maker.inputs
    return None


def _tell_models_apart(labels: list[Label], sources: dict[Label, int | None]) -> dict[str, int]:
    """By the order of their parameters among the arguments, which two functions mostly have in common."""
    by_name: dict[str, dict[Model, int]] = defaultdict(dict)
    for model in dict.fromkeys(label.model for label in labels if label.model):
        if (place := sources.get(model.first) if isinstance(model.first, Label) else model.first) is not None:
            by_name[model.name][model] = place
    twins: dict[str, int] = {}
    for base, places in by_name.items():
        constants = [place for model, place in places.items() if not isinstance(model.first, Label)]
        order = list(dict.fromkeys(sorted(set(places.values()) - set(constants)) + constants))
        names = dict(zip(order, suffixed(base), strict=False))
        for model, place in places.items():
            _rename(labels, model, names[place])
        if len(names) > 1:
            twins |= {name: place for place, name in names.items()}
    return twins


def _rename(labels: list[Label], model: Model, name: str) -> None:
    for label in (label for label in labels if label.model is model):
        label.name = name + label.name.removeprefix(model.name)
    model.name = name


def _name_parameters(regions: list[Region], sources: dict[Label, int | None]) -> None:
    """A model may get a cast or a copy of what was differentiated. It then has the same keys."""
    seen: dict[tuple[str, ...], list[Label]] = defaultdict(list)
    for label in (region.label for region in regions if not region.label.is_trainable):
        seen[label.path].append(label)
    trainable = [region.label for region in regions if region.label.is_trainable]
    for label in (label for label in trainable if label.module is None):
        alike = [twin for start in range(len(label.path)) for twin in seen.get(label.path[start:], ())]
        if twin := min(alike, key=lambda twin: sources.get(twin) != sources.get(label), default=None):
            label.name, label.module = twin.name, twin.module
    names = {label.name for label in trainable}
    for region in (region for region in regions if not region.label.is_trainable):
        if region.label.name in names:
            region.outputs.clear()
        names.add(region.label.name)


def _name_copy(
    call: Region, model: Model, graph: Graph, sources: dict[Label, int | None], inputs: dict[Value, int]
) -> None:
    """nnx.scan and nnx.remat call a copy of a module, which reads that module's parameters. One trace of the copy may
    serve several modules, so the name is the region's and not the label's."""
    read = {inputs.get(origin_of(value)) for task in call.tasks for value in task.inputs} - {None}
    ends = ["".join(f".{key}" for key in path) for path in model.paths]
    owned = (label for label, source in sources.items() if source in read and label.module is not None)
    if found := next(((label, end) for label in owned for end in ends if label.name.endswith(end)), None):
        parameter, end = found
        root = parameter.name.removesuffix(f"{parameter.module}.{end.rpartition('.')[2]}")
        for region in (r for r in graph.regions if r.label.model is model and call in r.chain()):
            name = parameter.name.removesuffix(end) + region.label.name.removeprefix(model.name)
            region.original = name, name.removeprefix(root)


def _scope_name(region: Region) -> str:
    return "".join(around.label.name for around in reversed(list(region.chain())))
