"""Finds a tensor among the parameters and buffers of the known models."""

from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.models import Models
from tracer.core.nodes import Site


def parameters_in(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ModelState:
    """Gives the names of parameters and buffers. Each call walks through all models, so it is slow."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def __iter__(self) -> Iterator[tuple[str, str, Tensor]]:
        """The kind, the name and the tensor of each parameter and buffer."""
        for model in self._models.alive():
            for member in model.members.values():
                module = member.ref()
                if module is None:
                    continue
                tables = dict(parameter=internals.parameters_of(module), buffer=internals.buffers_of(module))
                for kind, table in tables.items():
                    yield from ((kind, f"{member.site.name}.{name}", t) for name, t in table.items() if t is not None)

    def names(self) -> dict[int, str]:
        """By `id`. A tensor that modules share has the first of its names."""
        return {id(tensor): name for _, name, tensor in reversed(list(self))}

    def name_of(self, parameter: Tensor) -> str:
        return self.names().get(id(parameter)) or f"a parameter of shape {list(parameter.shape)}"

    def owner_of(self, parameters: Iterable[Tensor]) -> Site | None:
        """The innermost module that has all of them."""
        wanted = set(map(id, parameters))
        members = (member for model in self._models.alive() for member in model.members.values()) if wanted else ()
        sites = [member.site for member in members if wanted.issubset(member.site.parameter_ids)]
        return min(sites, key=lambda site: (len(site.parameter_ids), -len(site.name)), default=None)

    def owners_of(self, parameters: Iterable[Tensor]) -> list[Site]:
        """For each model that has some of them, the innermost module that has all of those."""
        wanted, owners = set(map(id, parameters)), []
        for model in self._models.alive():
            sites = [member.site for member in model.members.values()]
            own = wanted.intersection(sites[0].parameter_ids)
            holders = [site for site in sites if own and own.issubset(site.parameter_ids)]
            owners += sorted(holders, key=lambda site: (len(site.parameter_ids), len(site.name)))[:1]
        return owners

    def parameters(self) -> list[Tensor]:
        return [tensor for kind, _, tensor in self if kind == "parameter"]

    def training_parameters(self) -> list[Tensor]:
        """Those that take gradients, of the modules that are in train mode."""
        modules = (member.ref() for model in self._models.alive() for member in model.members.values())
        tables = (internals.parameters_of(module) for module in modules if module is not None and module.training)
        found = (tensor for table in tables for _, tensor in table.items())
        return list({id(tensor): tensor for tensor in found if tensor is not None and tensor.requires_grad}.values())

    def holds(self, tensor: Tensor) -> bool:
        return any(found is tensor for _, _, found in self)

    def describe(self, view: Tensor) -> str | None:
        """Such as "the buffer Net.norm.running_var", for the one whose memory `view` shares."""
        storage = tensors.storage_of(view)
        return next(
            (f"the {kind} {name}" for kind, name, tensor in self if tensors.storage_of(tensor) is storage), None
        )
