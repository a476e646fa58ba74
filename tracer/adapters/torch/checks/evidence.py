"""Makes an alarm out of an op's call: its inputs in words, copies of them, and a recipe to run it again."""

from collections.abc import Callable
from typing import Any

import torch

from tracer.adapters.torch import tensors
from tracer.adapters.torch.operators import Operator
from tracer.checks import describing, origins
from tracer.checks.alarms import Alarm

_CONTAINERS = tuple, list
_SCALARS = {int, float, bool, type(None)}
Saved = dict[int, Any]
"""By `id`, the inputs that the op overwrites: a copy of the earlier elements, or None."""


class NotReplayable(Exception):
    pass


def tensors_of(value: object) -> list[torch.Tensor]:
    """The tensors among an op's arguments or results."""
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[torch.Tensor] = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _CONTAINERS) else ():
        if type(item) is torch.Tensor:
            found.append(item)
        elif type(item) not in _SCALARS:
            found += tensors_of(item)
    return found


def arguments_by_output(operator: Operator, args: Any) -> Callable[[torch.Tensor, int], Any]:
    """Given an output and its index, the result gives the arguments behind it: of a list op, one from each list."""
    if not operator.is_list_op:
        return lambda output, index: args
    lists = [arg for arg in args if isinstance(arg, _CONTAINERS)]
    places = {id(item): at for items in reversed(lists) for at, item in enumerate(items)}

    def arguments_of(output: torch.Tensor, index: int) -> list[Any]:
        at = places.get(id(output), index)
        return [[arg[at]] if isinstance(arg, _CONTAINERS) and at < len(arg) else arg for arg in args]

    return arguments_of


def attach(alarm: Alarm, operator: Operator, args: Any, kwargs: Any, saved: Saved | None, words: Any = None) -> Alarm:
    """`words` describes a tensor; by default, by its range and its element at the alarm's index."""
    names: dict[int, str] = {}
    output_shape = alarm.output_shape
    for tensor in tensors_of((args, kwargs)):
        if id(tensor) in names:
            continue
        name = names[id(tensor)] = f"input {len(names)}"
        array = saved[id(tensor)] if saved and id(tensor) in saved else tensors.array_of(tensor)
        if array is None:
            text = f"{describing.form(*tensors.form_of(tensor)[1::-1])}, {'overwritten' if saved else 'not readable'}"
        else:
            text = words(tensor) if words else origins.describe_input(alarm, array)
            alarm.attach(name, array)
        if len(names) <= origins.MAX_DESCRIBED_INPUTS:
            alarm.details.append((name, text))

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if names[id(value)] not in alarm.evidence or value.layout != torch.strided or value.is_nested:
                raise NotReplayable
            return {"tensor": names[id(value)], "strides": value.stride()}
        if isinstance(value, list | tuple):
            return list(map(encode, value))
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"constant": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device | torch.Generator):
            return None
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise NotReplayable

    try:
        if names and operator.func.namespace == "aten":
            encoded = {name: encode(value) for name, value in kwargs.items()}
            alarm.replay = dict(op=str(operator.func), args=encode(args), kwargs=encoded, output_shape=output_shape)
    except NotReplayable:
        pass
    return alarm
