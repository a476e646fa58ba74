"""Tells faults apart in one piece of memory that an op has filled from several bad tensors."""

from typing import Any

import torch

from tracer.adapters.torch import internals
from tracer.adapters.torch.operators import Operator
from tracer.checks.origins import Status, Tag


class Mixture:
    OPS = ("where", "cat", "stack")

    def __init__(
        self, operator: Operator, args: Any, kwargs: Any, output: torch.Tensor, parts: list[Any], tags: list[Tag]
    ) -> None:
        """Runs the op again on each part's number, which gives the part that each element came from."""
        self._tags = tags
        numbers = {id(part): number for number, part in enumerate(parts)}

        def numbered(tensor: torch.Tensor) -> torch.Tensor:
            return torch.full_like(tensor, numbers[id(tensor)], dtype=torch.int32) if id(tensor) in numbers else tensor

        with internals.unseen():
            sources = operator.run(*internals.tree_map_only(torch.Tensor, numbered, args), **kwargs)
            self._sources = torch.empty_like(output, dtype=torch.int32).copy_(sources)

    def fault_in(self, view: torch.Tensor) -> Tag | None:
        with internals.unseen():
            sources = self._sources.as_strided(view.shape, view.stride(), view.storage_offset())[~view.isfinite()]
            tags = [self._tags[number] for number in sources.unique().tolist() if 0 <= number < len(self._tags)]
        return min((tag for tag in tags if tag.status is Status.FAULT), key=lambda tag: tag.birth, default=None)
