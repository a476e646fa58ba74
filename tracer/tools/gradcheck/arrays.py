"""A NumPy function, with a gradient that is written by hand."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer.core.leaves import leaves
from tracer.tools.gradcheck.problem import EPS64, Array, Problem, Variable, input_names
from tracer.tools.structures import replaced
from tracer.tools.untraced import Rewind

_NUMBERS = (np.ndarray, np.inexact, float, complex)
ONE_OUTPUT = "To check only the first, pass lambda *inputs: fn(*inputs)[0]."


def _floats(value: Any) -> list[Any]:
    found: list[Any] = []
    replaced(value, _NUMBERS, found.append)
    return [item for item in found if np.asarray(item).dtype.kind in "fc"]


def _computable(array: Any) -> Array:
    return np.asarray(array, np.promote_types(np.asarray(array).dtype, np.float32))


class ArrayProblem(Problem):
    """`grad(*inputs)` is the gradient of the sum of the outputs, and `grad(*inputs, upstream)` a backward pass."""

    def __init__(self, fn: Callable[..., Any], grad: Any, inputs: Sequence[Any], rewind: Rewind) -> None:
        self._fn, self._grad, self._rewind = fn, grad, rewind
        # Each place gets an object of its own, so that f(x, x) has two gradients.
        self._inputs = replaced(tuple(inputs), _NUMBERS, lambda number: np.asarray(number).view())
        self._scalars = {
            id(ours) for ours, given in zip(_floats(self._inputs), _floats(inputs), strict=True) if np.isscalar(given)
        }
        self._sums = grad is not None and not _takes_upstream(grad, len(inputs))
        self._arrays = _floats(self._inputs)
        self._result: Any = None
        names = input_names(self._inputs, {}, _floats)
        self.skipped: list[str] = []
        """The floating inputs for which `grad` gives nothing."""
        self.summed = 0
        """How many arrays `fn` returns, if `grad` is the gradient of their sum."""
        if grad is not None:
            given = self._call_grad([np.ones_like(output) for output in self.outputs({}, False)], False)
            self.skipped = [names[id(array)] for array in self._arrays if id(array) not in given]
            self.summed = len(_floats(self._result)) * self._sums
            self._arrays = [array for array in self._arrays if id(array) in given]
        self.variables = [Variable(names[id(array)], _computable(array), array.dtype.name) for array in self._arrays]

    def outputs(self, moved: dict[int, Array], wide: bool) -> list[Array]:
        arguments = self._arguments(moved, wide)
        result = self._fn(*arguments)
        outputs = list(map(np.asarray, _floats(result)))
        if not outputs and not self._arrays:
            raise ValueError("gradcheck() has nothing to check: no input is a float. Use .astype(float) on integers.")
        if not outputs:
            raise ValueError(f"gradcheck() needs a function that returns floats, and it got {type(result).__name__}")
        self._result = replaced(result, _NUMBERS, lambda output: np.zeros(0, np.asarray(output).dtype))
        self.eps = max(EPS64, *(float(np.finfo(array.dtype).eps) for array in (*outputs, *_floats(arguments))))
        if self._sums:
            return [np.asarray(sum(output.real.sum(dtype=np.float64) for output in outputs))]
        return list(map(_computable, outputs))

    def gradients(self, upstream: list[Array], wanted: Sequence[int], wide: bool) -> list[Array | None]:
        found = self._call_grad(upstream, wide)
        return [found.get(id(self._arrays[number])) for number in wanted]

    def _arguments(self, moved: dict[int, Array], wide: bool) -> Any:
        self._rewind()
        given = {id(self._arrays[number]): array for number, array in moved.items()}

        def fresh(array: Array) -> Any:
            dtype = np.promote_types(array.dtype, np.float64) if wide and array.dtype.kind in "fc" else array.dtype
            twin = np.asarray(given[id(array)], dtype) if id(array) in given else np.array(array, dtype)
            return twin[()] if id(array) in self._scalars else twin

        return replaced(self._inputs, (np.ndarray,), fresh)

    def _call_grad(self, upstream: list[Array], wide: bool) -> dict[int, Array]:
        """The gradients, by the `id` of their inputs."""
        if self._grad is None:
            return {}
        pending = iter(upstream)

        def shaped(output: Array) -> Any:
            if output.dtype.kind not in "fc":
                return None
            return next(pending).astype(np.promote_types(output.dtype, np.float64) if wide else output.dtype)

        last = [] if self._sums else [replaced(self._result, (np.ndarray,), shaped)]
        try:
            gradients = self._grad(*self._arguments({}, wide), *last)
        except Exception as error:
            if last and isinstance(last[0], tuple):  # as from a layer that returns its output and a cache
                error.add_note(f"fn returns a tuple, so grad's last argument is a tuple of gradients. {ONE_OUTPUT}")
            raise
        found = {}
        for array, given in _paired(self._inputs, gradients):
            gradient = np.asarray(given)
            if gradient.dtype.kind not in "fciub":
                raise TypeError(f"grad must return arrays of numbers, not {type(given).__name__}")
            if gradient.shape != array.shape:
                raise ShapeMismatch(input_names(self._inputs, {}, _floats)[id(array)], array.shape, gradient.shape)
            gradient = gradient if array.dtype.kind == "c" else gradient.real
            gradient = gradient.astype(np.result_type(gradient, array, np.float32), copy=False)
            found[id(array)] = gradient * float(upstream[0]) if self._sums else gradient
        return found


class ShapeMismatch(Exception):
    """A gradient does not have its input's shape. The arguments are the input's name, and the two shapes."""


def _paired(inputs: Any, gradients: Any) -> list[tuple[Array, Any]]:
    """`gradients` has the structure of `inputs`, or of those that hold floats. None stands for no gradient."""
    if gradients is None or not _floats(inputs):
        return []
    if isinstance(inputs, np.ndarray):
        is_wrapped = isinstance(gradients, tuple) and len(gradients) == 1
        return [(inputs, gradients[0] if is_wrapped else gradients)]
    if dataclasses.is_dataclass(inputs) and (type(gradients) is type(inputs) or isinstance(gradients, dict)):
        inputs, gradients = _fields(inputs), gradients if isinstance(gradients, dict) else _fields(gradients)
    if isinstance(inputs, dict) and isinstance(gradients, dict):
        missing = [key for key in inputs if key not in gradients and _floats(inputs[key])]
        if missing and (unknown := [key for key in gradients if key not in inputs]):
            raise ValueError(f"grad returned the keys {unknown}, which the input lacks, and nothing for {missing}")
        return [pair for key in inputs for pair in _paired(inputs[key], gradients.get(key))]
    if not isinstance(inputs, tuple | list):
        ours, theirs = _floats(inputs), list(leaves(gradients, _NUMBERS))
    else:
        ours = [item for item in inputs if _floats(item)]
        if isinstance(gradients, np.ndarray) and _is_stack_of(ours, gradients):
            gradients = tuple(gradients) if len(ours) > 1 or isinstance(inputs, list) else gradients
        is_sequence = isinstance(gradients, tuple | list)
        if not is_sequence or (len(ours) == 1 and isinstance(gradients, list) and len(gradients) != 1):
            return _paired(ours[0], gradients)  # only the first input has a gradient, as with `f(w, data)`
        theirs = list(gradients)
        if len(theirs) == len(inputs):
            ours = list(inputs)
        elif isinstance(ours[0], tuple | list) and len(theirs) == len(ours[0]) != len(ours):
            return _paired(ours[0], gradients)
    if len(theirs) > len(ours):
        raise ValueError(f"grad returned {len(theirs)} gradients for {len(ours)} floating inputs")
    return [pair for item, gradient in zip(ours, theirs, strict=False) for pair in _paired(item, gradient)]


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}


def _is_stack_of(inputs: list[Any], gradient: Array) -> bool:
    """Whether it has a row for each input, as `np.array([dx, dy])` has for the point `[x, y]`."""
    return all(isinstance(item, np.ndarray) and gradient.shape == (len(inputs), *item.shape) for item in inputs)


def _takes_upstream(grad: Callable[..., Any], count: int) -> bool:
    if isinstance(grad, np.ufunc):
        return grad.nin > count
    try:
        signature = inspect.signature(grad)
    except ValueError:
        return False
    for extra in (False, True):
        try:
            signature.bind(*range(count + extra))
        except TypeError:
            continue
        return extra
    raise TypeError(
        f"grad{signature} must take the {count} input{'s' * (count != 1)}, and then perhaps the gradient of the output"
        " (one tuple, for several outputs)"
    )
