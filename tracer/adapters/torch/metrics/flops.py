"""The FLOPs of one op, by PyTorch's own formulas. Importing those imports Triton, so this is loaded only when asked."""

import re
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from tracer.adapters.torch import internals
from tracer.adapters.torch.operators import Operator

_HAS_MANY = re.compile(r"attention|rnn|lstm|gru|transformer_encoder|grouped_mm")


def flops_of(func: Any, args: Any, kwargs: Any, result: Any) -> int | None:
    """None if PyTorch has no formula for the op."""
    formula = flop_registry.get(func.overloadpacket)
    if formula:
        with internals.unseen():
            return int(formula(*args, **kwargs, out_val=result))
    return _of_parts(func, args, kwargs) if internals.is_composite(func) else None


def is_worth_a_note(operator: Operator) -> bool:
    """Whether a count that leaves this op out is far too low."""
    return bool(_HAS_MANY.search(operator.name))


class _Parts(internals.TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.total += flops_of(func, args, kwargs or {}, result) or 0
        return result


def _of_parts(func: Any, args: Any, kwargs: Any) -> int | None:
    """Under `inference_mode`, an op such as `linear` arrives whole. Its parts run again, on tensors without data."""
    try:
        with internals.unseen():
            args, kwargs = internals.tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        with internals.only_mode(_Parts()) as parts:
            func.decompose(*args, **kwargs)
    except (RuntimeError, NotImplementedError, TypeError):  # it needs the values, as `item` does
        return None
    return int(parts.total)
