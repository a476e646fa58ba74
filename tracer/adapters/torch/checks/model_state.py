"""Finds a tensor among the parameters and buffers of the known models."""

from collections.abc import Iterator

from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.models import Models


class ModelState:
    """Gives alarms the names of parameters and buffers. Each call walks through all models, so it is slow."""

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

    def holds(self, tensor: Tensor) -> bool:
        return any(found is tensor for _, _, found in self)

    def describe(self, view: Tensor) -> str | None:
        """Such as "the buffer Net.norm.running_var", for the one whose memory `view` shares."""
        storage = tensors.storage_of(view)
        return next(
            (f"the {kind} {name}" for kind, name, tensor in self if tensors.storage_of(tensor) is storage), None
        )
