"""Names each optimizer after what it trains, and records the learning rates that it uses."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch.model_state import ModelState, parameters_in
from tracer.adapters.torch.values import Values
from tracer.core.assembly import Core
from tracer.core.calls import Step
from tracer.core.nodes import suffixed


@dataclass
class _Known:
    trains: str
    suffix: str
    """For the names of its scalars: empty for the first optimizer, then `@2` and so on."""
    has_several_rates: bool = False


class Optimizers:
    """The optimizers that have updated so far. One that has been freed gives up its name."""

    def __init__(self, core: Core, state: ModelState, values: Values) -> None:
        self._scalars = core.scalars
        self._state = state
        self._values = values
        self._known: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()

    def all(self) -> list[Optimizer]:
        return list(self._known)

    def suffix_of(self, optimizer: Optimizer) -> str:
        return (self._known.get(optimizer) or self._add(optimizer)).suffix

    def after_update(self, step: Step, optimizer: Optimizer) -> None:
        known = self._known.get(optimizer) or self._add(optimizer)
        step.note_trained(known.trains)
        groups = optimizer.param_groups
        if len(groups) > 1 and not known.has_several_rates:
            # Groups often differ only in their weight decay. In a warm-up from 0, only `initial_lr` tells them apart.
            known.has_several_rates = (
                len({(_key(group.get("lr")), _key(group.get("initial_lr"))) for group in groups}) > 1
            )
        for name, group in _named(groups) if known.has_several_rates else [("", groups[0])]:
            rate = group.get("lr")
            number = self._values.number(rate) if isinstance(rate, Tensor) else rate and float(rate)
            self._scalars.add(f"lr{known.suffix}{name}", 0.0 if number == 0 else number)

    def _add(self, optimizer: Optimizer) -> _Known:
        others = list(self._known.values())
        owners = self._state.owners_of(parameters_in(optimizer))
        base = " + ".join(site.name for site in owners) or type(optimizer).__name__
        trains = next(name for name in suffixed(base) if all(name != other.trains for other in others))
        suffix = next(suffix for suffix in suffixed("") if all(suffix != other.suffix for other in others))
        known = self._known[optimizer] = _Known(trains, suffix)
        return known


def _key(rate: object) -> object:
    """Comparing tensors could make the host wait."""
    return id(rate) if isinstance(rate, Tensor) else rate


def _named(groups: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """By their key `name`, as Lightning reads it, if each group has one of its own. Otherwise by their numbers."""
    names: list[object] = [f"{group['name']!s:.100}" for group in groups if "name" in group]
    if len(set(names)) < len(groups):
        names = list(range(len(groups)))
    return [(f"/{name}", group) for name, group in zip(names, groups, strict=True)]
