"""A call of a PyTorch function or module that can be repeated at other inputs and parameters."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tracer.adapters.torch import internals, tensors
from tracer.core.leaves import leaves
from tracer.tools.gradcheck.problem import EPS64, Array, Problem, Variable, input_names
from tracer.tools.stand_ins import standing_in
from tracer.tools.structures import replaced
from tracer.tools.untraced import Rewind


def tensors_in(value: Any) -> list[Tensor]:
    return list(leaves(value, (Tensor,), (torch.distributions.Distribution,)))


def is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def can_vary(tensor: Tensor) -> bool:
    return is_floating(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def to_array(tensor: Tensor) -> Array:
    if tensor.is_meta:
        raise ValueError("gradcheck() needs values, and a tensor on the meta device has none")
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    tensor = tensor.detach().to_dense().cpu()
    if tensor.dtype not in (torch.float64, torch.complex128):
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    # A copy of its own would cost memory, and `.numpy()` would forbid the program to resize the tensor.
    array = tensors.array_of(tensor.resolve_conj().resolve_neg())
    if array is None:
        raise ValueError(f"gradcheck() needs values, and a {tensor.device.type} {type(tensor).__name__} has none")
    return array


@dataclass
class Invocation:
    """What was called, and with what. Its tensors are never written to."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    varied: set[int]
    """The `id` of each tensor among the arguments that needs a gradient."""
    modules: list[Module] = field(default_factory=list)
    """All whose tensors it may use."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    autocast: Callable[[], Any] = contextlib.nullcontext
    unused: set[int] = field(default_factory=set)
    """The numbers of the outputs that no gradient reaches, such as those that only serve the backward pass."""
    dtype: torch.dtype | None = None
    """The type to give its real floating tensors, in place of their own."""

    def type_of(self, tensor: Tensor) -> torch.dtype:
        return self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype


class BackwardFailed(Exception):
    def __init__(self, problem: "TorchProblem") -> None:
        self.problem = problem


class TorchProblem(Problem):
    """An output without a gradient, beside others that have one, counts only with `all_outputs`."""

    def __init__(self, invocation: Invocation, rewind: Rewind, all_outputs: bool = False) -> None:
        self._invocation, self._rewind, self._all_outputs = invocation, rewind, all_outputs
        names = input_names(invocation.args, invocation.kwargs, tensors_in)
        inputs = {id(t): t for t in tensors_in((invocation.args, invocation.kwargs)) if id(t) in invocation.varied}
        named = [(names[key], tensor, False) for key, tensor in inputs.items()]
        trained = {name: p for name, p in invocation.parameters.items() if p.requires_grad}
        named += [(name, p, True) for name, p in trained.items() if id(p) not in inputs]
        named = [entry for entry in named if can_vary(entry[1])]
        self._tensors = [tensor for _, tensor, _ in named]
        embeddings = [m for m in invocation.modules if isinstance(m, torch.nn.Embedding) and m.padding_idx is not None]
        padding = {id(internals.parameters_of(e).get("weight")): e.padding_idx for e in embeddings}
        self.variables = [
            Variable(name, to_array(t), str(t.dtype).removeprefix("torch."), own, padding.get(id(t)))
            for name, t, own in named
        ]

    def outputs(self, moved: dict[int, Array], wide: bool) -> list[Array]:
        with self._run(moved, wide) as (outputs, _):
            return list(map(to_array, outputs))

    def gradients(self, upstream: list[Array], wanted: Sequence[int], wide: bool) -> list[Array | None]:
        with self._run({}, wide) as (outputs, sources):
            pairs = [(y, _like(y, u)) for y, u in zip(outputs, upstream, strict=True) if y.requires_grad]
            if not pairs:
                return [None] * len(wanted)
            roots, seeds = zip(*pairs, strict=True)
            try:
                found = torch.autograd.grad(roots, [sources[number] for number in wanted], seeds, allow_unused=True)
            except Exception as error:
                raise BackwardFailed(self) from error
        return [None if gradient is None else to_array(gradient) for gradient in found]

    @contextlib.contextmanager
    def _run(self, moved: dict[int, Array], wide: bool) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """The stand-ins stay in place for the backward pass, in which a checkpoint runs its modules again."""
        call, sources = self._invocation, []
        twins: dict[int, Tensor] = {}

        def type_of(tensor: Tensor) -> torch.dtype:
            is_widened, own = wide and is_floating(tensor), call.type_of(tensor)
            return (torch.complex128 if tensor.is_complex() else torch.float64) if is_widened else own

        def stand_in(tensor: Tensor) -> Tensor:
            if id(tensor) not in twins:
                twins[id(tensor)] = tensor.detach().to(type_of(tensor), copy=True)
            return twins[id(tensor)]

        for number, tensor in enumerate(self._tensors):
            if number in moved:
                twin = torch.from_numpy(moved[number]).to(tensor.device, type_of(tensor))
                twins[id(tensor)] = twin if tensor.is_contiguous() else stand_in(tensor).copy_(twin)
            twin = stand_in(tensor)
            # Adding a leaf of one element gives a tensor that in-place ops may overwrite, without a second copy.
            sources.append(twin.new_full((), -0.0).expand(twin.shape).requires_grad_())
            twin.add_(sources[-1])
        args, kwargs = replaced((call.args, call.kwargs), (Tensor,), stand_in, in_objects=True)
        self._rewind()
        with standing_in(call.modules, stand_in):
            with call.autocast():
                outputs = tensors_in(call.function(*args, **kwargs))
            outputs = [y for number, y in enumerate(outputs) if is_floating(y) and number not in call.unused]
            if not self._all_outputs:
                outputs = [y for y in outputs if y.requires_grad] or outputs
            types = {*map(type_of, self._tensors), *(output.dtype for output in outputs)}
            self.eps = max([EPS64, *(torch.finfo(dtype).eps for dtype in types)])
            twins.clear()
            del args, kwargs
            yield outputs, sources


def _like(output: Tensor, upstream: Array) -> Tensor:
    seed = torch.tensor(upstream, dtype=output.dtype, device=output.device)
    if output.is_nested:
        parts = output.unbind()
        flat_pieces = seed.split([part.numel() for part in parts])
        pieces = [piece.view_as(part) for piece, part in zip(flat_pieces, parts, strict=True)]
        return torch.nested.as_nested_tensor(pieces, layout=output.layout)
    if output.layout == torch.strided:
        return seed
    return seed.sparse_mask(output.detach().coalesce() if output.is_sparse else output.detach())
