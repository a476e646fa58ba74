"""Compares a function's outputs and gradients with those of a trusted version."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tracer.tools.gradcheck import patterns
from tracer.tools.gradcheck.problem import EPS64, Array, Flat, Problem, Variable, dot, norm, random_weights
from tracer.tools.gradcheck.report import Finding
from tracer.tools.gradcheck.verdicts import RANDOMNESS, is_random, widened


def compare_outputs(problem: Problem, reference: Problem) -> list[Finding]:
    flat, pair = Flat(problem, []), _Pair(reference, [])
    shapes, wanted_shapes = ([list(output.shape) for output in side.outputs] for side in (flat, pair.best))
    if shapes != wanted_shapes or flat.output_parts != pair.best.output_parts:
        return [Finding(False, "", [("shapes", f"{shapes}, and the reference's are {wanted_shapes}")], "output")]
    if is_random(flat) or is_random(pair.best):
        return [Finding(None, "", [("because of", RANDOMNESS)])]
    found, (wanted, rough), findings = flat.at().copy(), pair.read(Flat.at), []
    for number, (part, output) in enumerate(zip(flat.output_parts, flat.outputs, strict=True)):
        if (at := _worst(found[part], wanted[part], rough[part], flat.eps)) is not None:
            values = f"is {found[part][at]:.6g}, and the reference gives {wanted[part][at]:.6g}"
            details = [("worst element", patterns.element(output, at) + values)]
            findings.append(Finding(False, "", [("output", f"{number}, {list(output.shape)}"), *details], "output"))
    return findings


def compare_gradients(problem: Problem, reference: Problem) -> tuple[list[Finding], list[int]]:
    """Also returns the variables that the reference lacks. Parameters are paired by their paths."""
    theirs = {_path(variable): number for number, variable in enumerate(reference.variables)}
    twins = [theirs.get(_path(variable)) for variable in problem.variables]
    paired = {number: twin for number, twin in enumerate(twins) if twin is not None}
    findings = []
    if paired:
        flat, pair = Flat(problem, list(paired)), _Pair(reference, list(paired.values()))
        # Multiples of 1/64, which half precision holds exactly.
        upstream = np.round(random_weights(flat.output_size, 1) * 64) / 64
        upstream[np.isinf(flat.at())] = 0  # no loss can use a masked output, so right versions may differ on it
        found, (wanted, rough) = flat.gradient(upstream).copy(), pair.read(lambda side: side.gradient(upstream))
        # A gradient that is 0 on paper is only rounding error, on the scale of the others.
        floor = flat.eps * norm(np.nan_to_num(wanted, posinf=0, neginf=0)) / np.sqrt(wanted.size or 1)
        for number, part in zip(paired, flat.input_parts, strict=True):
            if (at := _worst(found[part], wanted[part], rough[part], flat.eps, floor)) is not None:
                truth, expected = partial(dot, wanted[part]), f"the reference gives {wanted[part][at]:.6g}"
                details = patterns.explain(Flat(problem, [number]), upstream, found[part], truth, at, expected)
                findings.append(Finding(False, str(problem.variables[number]), details))
    return findings, [number for number, twin in enumerate(twins) if twin is None]


def _path(variable: Variable) -> tuple[str, tuple[int, ...]]:
    return variable.name.partition(".")[2] if variable.is_parameter else variable.name, variable.array.shape


class _Pair:
    """The reference in float64 if it can run so, and in the inputs' own precision if it can run so."""

    def __init__(self, reference: Problem, numbers: list[int]) -> None:
        try:
            self._own = Flat(reference, numbers)
        except Exception:  # it may have been written for float64 alone
            self._own = Flat(reference, numbers, wide=True)
        wide = widened(self._own) if self._own.eps > EPS64 else None
        self.best = wide or self._own

    def read(self, what: Callable[[Flat], Array]) -> tuple[Array, Array]:
        best = what(self.best).copy()
        return best, best if self._own is self.best else what(self._own)


def _worst(found: Array, wanted: Array, rough: Array, eps: float, floor: float = 0.0) -> int | None:
    """The place of the largest error, unless rounding explains it: this type's, or what it does to the reference."""
    special = ~(np.isfinite(found) & np.isfinite(wanted))
    alike = [(found == other) | (np.isnan(found) & np.isnan(other)) for other in (wanted, rough)]
    if (odd := special & ~alike[0] & ~alike[1]).any():
        return int(np.argmax(odd))
    if special.all():
        return None
    wanted = np.where(special, 0, wanted)
    error = np.abs(np.where(special, 0, found) - wanted)
    loss = np.nan_to_num(np.abs(np.where(special, 0, rough) - wanted), posinf=0)
    rtol, root = 1e-6 if eps <= EPS64 else max(1e-4, 2 * eps), np.sqrt(wanted.size)
    excess = error - 8 * (rtol * (np.abs(wanted) + norm(wanted) / root) + floor) - 4 * loss.max()
    if excess.max() > 0:
        return int(np.argmax(excess))
    return int(np.argmax(error)) if norm(error) > rtol * norm(wanted) + 3 * norm(loss) + 4 * floor * root else None
