"""Recognises the loss of a step that does not train, and tells generation from evaluation."""

import re
from collections.abc import Mapping
from types import FrameType

import torch
from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.parts import Parts
from tracer.core.calls import Call, Step
from tracer.core.leaves import leaves
from tracer.core.nodes import Site
from tracer.core.scalars import Number

_GENERATES = re.compile(r"_?((generate|sample)(_(text|tokens|samples|images))?|beam_search|greedy_(decode|search))")
_KEEPS_A_LOSS = ("MulBackward", "DivBackward", "MeanBackward", "SumBackward", "ToCopyBackward")
_MOST_TOKENS = 1 << 16
_LEARNING_STEPS = 5


class Evaluation:
    """The hooks tell it of each outermost call."""

    def __init__(self, parts: Parts) -> None:
        self._core = parts.core
        self._values = parts.values
        self._losses: dict[str, Number | None] = {}
        self._loss_outputs: dict[Site, int] = {}
        """For a model that returns its loss among other things, which of its single numbers that is."""
        self._candidates: dict[int, tuple[Site, int]] = {}
        """The single numbers that models have returned in this step, by the numbers of their autograd nodes."""
        self._last_tokens: Tensor | None = None

    @property
    def is_learning(self) -> bool:
        """True if `before_backward` could learn which of a model's outputs is the loss."""
        return bool(self._candidates)

    def continues_last_call(self, inputs: list[Tensor]) -> bool:
        """True if a call that does not train gets the tokens of the last one and one more, or a window of those."""
        last, self._last_tokens = self._last_tokens, None
        tokens = next((tensor for tensor in inputs if tensor.dtype == torch.int64), None)
        if tokens is None or tensors.on_device(tokens) is not None or tensors.readable(tokens) is not tokens:
            return False
        if not (tokens.is_cpu and 0 < tokens.dim() <= 2 and tokens.numel() <= _MOST_TOKENS):
            return False
        with internals.unseen():
            self._last_tokens = tokens.clone()
            if last is None or tokens.shape[-1] < 2 or tokens.shape[-1] - last.shape[-1] not in (0, 1):
                return False
            is_repeated = torch.equal(tokens, last)
            return not is_repeated and torch.equal(tokens[..., :-1], last[..., 1 - tokens.shape[-1] :])

    def after_call(self, call: Call, result: object) -> None:
        site, step = call.node.site, call.step
        if step.has_training_call and self._core.steps.train_steps > _LEARNING_STEPS:
            return
        numbers = [x for x in leaves(result, (Tensor,)) if not x.is_nested and x.dim() == 0 and x.is_floating_point()]
        if step.has_training_call:
            nodes = enumerate(map(tensors.graph_node_of, numbers))
            self._candidates |= {internals.sequence_of(node): (site, at) for at, node in nodes if node is not None}
            return
        named = result.get("loss") if isinstance(result, Mapping) else None
        at = (
            0
            if (site.op or "").endswith("Loss") and isinstance(result, Tensor)
            else self._loss_outputs.get(site, len(numbers))
        )
        loss = named if isinstance(named, Tensor) else next(iter(numbers[at:]), None)
        if loss is not None and not step.trained:
            self._losses[f"eval_loss/{call.node.name}" if self._losses else "eval_loss"] = self._values.number(loss)

    def before_backward(self, graph_nodes: list[internals.GraphNode]) -> None:
        """Learns which output is the loss, also if the program has scaled it."""
        for node in graph_nodes if self.is_learning else ():
            while node is not None and internals.sequence_of(node) not in self._candidates:
                node = node.next_functions[0][0] if node.name().startswith(_KEEPS_A_LOSS) else None
            if node is not None:
                site, at = self._candidates[internals.sequence_of(node)]
                self._loss_outputs[site] = at

    def end_step(self, step: Step) -> None:
        if self._losses or self._candidates:
            losses, self._losses, self._candidates = self._losses, {}, {}
            for name, loss in losses.items() if step.kind == "evaluation" else ():
                self._core.scalars.add(name, loss, step.number)


def is_called_to_generate(frame: FrameType | None) -> bool:
    """True if a function with a name such as `generate` is running."""
    while frame and not _GENERATES.fullmatch(frame.f_code.co_name):
        frame = frame.f_back
    return frame is not None
