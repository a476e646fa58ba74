"""A node to check, in any framework, and its view as a function of one real vector."""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
EPS64, EPS32 = 2.0**-52, 2.0**-23
_SAMPLE = 4096


@dataclass
class Variable:
    """An input or a parameter whose gradient is checked."""

    name: str
    array: Array
    """Never written to. Half precision comes as float32."""
    dtype: str
    is_parameter: bool = False
    fixed_row: int | None = None
    """A row that gets no gradient by design, and so is never moved: an embedding's `padding_idx`."""

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype}{list(self.array.shape)}"


class Problem(abc.ABC):
    """With `wide`, a method runs the node with all its floating tensors in double precision."""

    variables: list[Variable]
    eps: float
    """Of the coarsest floating type among the inputs and the outputs of the latest run."""

    @abc.abstractmethod
    def outputs(self, moved: dict[int, Array], wide: bool) -> list[Array]:
        """The floating outputs, with the variables of these numbers replaced. It may overwrite `moved`."""

    @abc.abstractmethod
    def gradients(self, upstream: list[Array], wanted: Sequence[int], wide: bool) -> list[Array | None]:
        """The backward pass, from the gradient of each output."""


class Flat:
    """A problem as a function of some of its variables. A complex number counts as two real ones."""

    def __init__(self, problem: Problem, numbers: Sequence[int], wide: bool = False) -> None:
        self.problem, self.numbers, self.wide = problem, numbers, wide
        self.variables = [problem.variables[number] for number in numbers]
        self._inputs = [variable.array for variable in self.variables]
        self.x = joined(self._inputs)
        # Only their shapes and types are kept.
        self.outputs = [np.broadcast_to(y.dtype.type(0), y.shape) for y in problem.outputs({}, wide)]
        self.eps = problem.eps
        self.dtype = np.dtype(np.float64) if wide else self.x.dtype
        self.input_parts, self.output_parts = parts(self._inputs), parts(self.outputs)
        self.output_size: int = self.output_parts[-1].stop if self.outputs else 0

    def at(self, direction: Array | None = None, step: float = 0.0) -> Array:
        """The outputs at `x + step * direction`. The result must not be written to."""
        if direction is None:
            return joined(self.problem.outputs({}, self.wide))
        point = np.multiply(direction, step, dtype=self.dtype)
        point += self.x
        return joined(self.problem.outputs(dict(zip(self.numbers, split(point, self._inputs), strict=True)), self.wide))

    def gradient(self, upstream: Array) -> Array:
        found = self.problem.gradients(split(upstream, self.outputs), self.numbers, self.wide)
        return joined(np.zeros_like(x) if g is None else g for g, x in zip(found, self._inputs, strict=True))

    def direction(self, seed: int) -> Array:
        """Random, and about as large as each element or as a typical one, whichever is larger."""
        direction = random_weights(self.x.size, 2 * seed)
        for part, scale in zip(self.input_parts, self.scales, strict=True):
            direction[part] *= np.clip(np.abs(self.x[part]), scale, 1e30)
        direction[~np.isfinite(self.x)] = 0
        for variable, share in zip(self.variables, split(direction, self._inputs), strict=True):
            if variable.fixed_row is not None:
                share[variable.fixed_row] = 0
        return direction

    @cached_property
    def scales(self) -> list[float]:
        """The size of a typical element of each variable."""
        sizes = [typical(self.x[part], 0.5) for part in self.input_parts]
        return [min(max(size or typical(self.x, 0.5) or 1.0, 1e-30), 1e30) for size in sizes]


def random_weights(size: int, seed: int) -> Array:
    """Of either sign and never near 0, so that each element counts."""
    weights = np.random.default_rng(seed).random(size, np.float32)
    weights -= 0.5
    weights += np.copysign(np.float32(0.5), weights)
    return weights


def typical(values: Array, quantile: float) -> float:
    """A quantile of the magnitudes that are neither 0 nor infinite, from a sample."""
    if values.size > _SAMPLE:
        values = values[np.random.default_rng(0).integers(values.size, size=_SAMPLE)]
    values = np.sort(np.abs(values[np.isfinite(values) & (values != 0)]))
    return float(values[int(quantile * (values.size - 1))]) if values.size else 0.0


def dot(*vectors: Array) -> float:
    """The sum of the products, in double precision, with no copy of the vectors."""
    return float(np.einsum(",".join("i" * len(vectors)) + "->", *vectors, dtype=np.float64))


def norm(*vectors: Array) -> float:
    """Of the product."""
    return float(np.sqrt(dot(*vectors, *vectors)))


def joined(arrays: Iterable[Array]) -> Array:
    vectors = [np.ascontiguousarray(array).reshape(-1).view(array.real.dtype) for array in arrays]
    return vectors[0] if len(vectors) == 1 else np.concatenate([np.zeros(0, np.float32), *vectors])


def parts(arrays: Sequence[Array]) -> list[slice]:
    ends = np.cumsum([0, *(array.size * (1 + np.iscomplexobj(array)) for array in arrays)]).tolist()
    return list(map(slice, ends, ends[1:]))


def split(vector: Array, like: Sequence[Array]) -> list[Array]:
    paired = np.result_type(vector.dtype, np.complex64)
    return [
        (vector[part].view(paired) if np.iscomplexobj(array) else vector[part]).reshape(array.shape)
        for part, array in zip(parts(like), like, strict=True)
    ]


def input_names(args: Sequence[Any], kwargs: dict[str, Any], find: Callable[[Any], Iterable[Any]]) -> dict[int, str]:
    """By `id`, a name such as "input 1" or "input 0[2]" for each tensor that `find` finds in an argument."""
    names: dict[int, str] = {}
    for key, argument in (*enumerate(args), *kwargs.items()):
        for at, tensor in enumerate(find(argument)):
            label = next((k for k, v in argument.items() if v is tensor), at) if isinstance(argument, dict) else at
            names.setdefault(id(tensor), f"input {key}" + f"[{label!r}]" * (tensor is not argument))
    return names
