"""Chooses the step and the precision, and decides: right, wrong, or why neither can be said."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tracer.tools.gradcheck import patterns
from tracer.tools.gradcheck.probes import SHARP, Probe, along, measure, take_probe
from tracer.tools.gradcheck.problem import EPS32, EPS64, Array, Flat, Problem, dot, norm, random_weights
from tracer.tools.gradcheck.report import Finding

KINK = "a kink: the function has no derivative at these inputs, or too near them. Try other inputs."
DOMAIN = "a kink at the edge of the function's domain: beside these inputs it fails, or is not finite."
ROUNDING = "rounding: it hides the change that a small step makes. Try float64, or reference=."
RANDOMNESS = "randomness: two calls on the same inputs differ, even from the same state of the global generators."

_DIRECTIONS, _DOUBTFUL_DIRECTIONS = 3, 6
_MAX_LEFT_OUT = 0.01
_MAX_SINGLE_PARAMETERS = 4
_DOUBLE_STEPS = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-4, 1e-3, 1e-2, 1e-1)
_SINGLE_STEPS = (1e-2, 3e-3, 3e-2, 1e-3, 3e-4, 1e-4, 1e-1, 3e-1)


@dataclass
class _Verdict:
    ok: bool | None
    flat: Flat
    reason: str = ""
    probe: Probe = field(default_factory=lambda: Probe(0))
    rtol: float = 0.0


def check(problem: Problem, only: Sequence[int] | None = None) -> list[Finding]:
    """What is wrong or undecided in one node's backward pass; nothing if it is right."""
    numbers = [n for n, variable in enumerate(problem.variables) if variable.array.size and (only is None or n in only)]
    parameters = [number for number in numbers if problem.variables[number].is_parameter]
    together = parameters if len(parameters) > _MAX_SINGLE_PARAMETERS else []
    groups = [[number] for number in numbers if number not in together] + [together] * bool(together)
    verdicts = [_decide(problem, group) for group in groups]
    largest = max((verdict.probe.slope for verdict in verdicts if verdict.ok), default=0.0)
    findings = []
    for verdict in verdicts:
        # A gradient may be too small to measure beside the node's others, as that of a bias before a batch norm is.
        probe, variables = verdict.probe, verdict.flat.variables
        is_negligible = probe.agrees and not probe.left_out and probe.roughness + probe.slope < 1e-3 * SHARP * largest
        if verdict.ok is False and len(variables) == 1:
            details = patterns.explain_differences(verdict.flat, probe.step, verdict.rtol)
            findings.append(Finding(False, str(variables[0]), details))
        elif verdict.ok is False:
            findings.append(_first_wrong(problem, verdict.flat.numbers))
        elif verdict.ok is None and not is_negligible:
            subject = str(variables[0]) if len(variables) == 1 else "the parameters"
            findings.append(Finding(None, subject, [("because of", verdict.reason)]))
    return findings


def _first_wrong(problem: Problem, numbers: Sequence[int]) -> Finding:
    """A wrong gradient spreads to the layers before it, so the search starts at the last."""
    for number in reversed(numbers):
        if (verdict := _decide(problem, [number])).ok is False:
            details = patterns.explain_differences(verdict.flat, verdict.probe.step, verdict.rtol)
            return Finding(False, str(problem.variables[number]), details)
    return Finding(False, "the parameters", [])


def _decide(problem: Problem, numbers: Sequence[int]) -> _Verdict:
    """Tries the node's own precision, and turns to float64 before it blames or gives up."""
    native = Flat(problem, numbers)
    if not native.output_size:
        return _Verdict(True, native)
    if is_random(native):
        return _Verdict(None, native, RANDOMNESS)
    if native.eps <= EPS64:
        return _judge(native, 1e-5)
    rtol = max(3e-4, 4 * native.eps)
    if native.eps <= EPS32 and (verdict := _judge(native, rtol, is_hasty=True)).ok:
        return verdict
    if not (wide := widened(native)) or (verdict := _judge(wide, 1e-4)).ok is None:
        return own if (own := _judge(native, rtol)).ok is not None or not wide else verdict
    if verdict.ok is False:
        return verdict
    # The formula is right. The node may still take another path in its own precision.
    upstream = random_weights(native.output_size, 0)
    drift = _distance(native.gradient(upstream), wide.gradient(upstream))
    if drift <= 4 * rtol or (own := _judge(native, rtol)).ok:
        return verdict
    if own.ok is False:
        return own
    is_comparable = _distance(native.at(), wide.at()) <= 4 * rtol
    return _Verdict(None, wide, ROUNDING, verdict.probe) if is_comparable and not drift <= 0.1 else verdict


def widened(native: Flat) -> Flat | None:
    """None if the node cannot run in float64."""
    try:
        wide = Flat(native.problem, native.numbers, wide=True)
        if native.numbers:
            wide.gradient(random_weights(native.output_size, 0))
    except Exception:
        return None
    return wide if wide.eps <= EPS64 and wide.output_parts == native.output_parts else None


def _judge(flat: Flat, rtol: float, is_hasty: bool = False) -> _Verdict:
    """If `is_hasty`, it only looks for a clear pass at the likeliest steps."""
    steps = list(_DOUBLE_STEPS if flat.eps <= EPS64 else _SINGLE_STEPS)
    if (scale := max(flat.scales)) < 0.1:  # small inputs may be added to large numbers
        steps += [steps[0] / scale, 0.1 / scale]
    ladder: list[Probe] = []
    for step in steps[:3] if is_hasty else steps:
        ladder.append(best := take_probe(flat, step, 0, rtol))
        if best.agrees and not best.left_out and (best.blur <= rtol or _is_zero(best)):
            break
    else:
        if is_hasty:
            return _Verdict(None, flat)
        best = _best_of(ladder, flat)
    if not math.isfinite(best.error):
        return _Verdict(None, flat, DOMAIN, best)
    probes = [best, *(take_probe(flat, best.step, seed, rtol) for seed in range(1, _DIRECTIONS))]
    if not all(probe.agrees for probe in probes):
        if is_hasty:
            return _Verdict(None, flat)
        probes += [take_probe(flat, best.step, seed, rtol) for seed in range(_DIRECTIONS, _DOUBTFUL_DIRECTIONS)]
    # Where there is no derivative, the gradient may well be NaN.
    accusers = [p for p in probes if p.gap > p.tolerance or (math.isnan(p.gap) and _is_sharp(p) and not p.left_out)]
    if 2 * len(accusers) >= len(probes):
        excuse = RANDOMNESS if is_random(flat, in_backward=True) else "" if _is_linear(flat, best, rtol) else KINK
        return _Verdict(None if excuse else False, flat, excuse, best, rtol)
    witnesses = [p for p in probes if p.agrees and _is_sharp(p) and _is_whole(p, flat)]
    if len(accusers) <= 1 and 2 * len(witnesses) > len(probes):
        return _Verdict(True, flat, probe=best)
    return _Verdict(None, flat, _obstacle(best, ladder, flat), best)


def _best_of(ladder: list[Probe], flat: Flat) -> Probe:
    """A small step may be blind to a term that is computed in a coarser type, and so be exact and yet false."""
    seeing = [probe for probe in ladder if probe.agrees and not probe.left_out and probe.blur < 0.5]

    def is_refuted(probe: Probe) -> bool:
        return not probe.agrees and any(
            other.step > probe.step and probe.gap > other.gap + 0.6 * other.error for other in seeing
        )

    def rank(probe: Probe) -> tuple[bool, bool, bool, bool, float]:
        is_good = _is_sharp(probe)
        return (
            is_refuted(probe) or not math.isfinite(probe.error),
            not is_good,
            not (is_good and _is_whole(probe, flat)),
            not is_good or bool(probe.left_out),
            probe.blur,
        )

    return min(ladder, key=rank)


def _obstacle(best: Probe, ladder: list[Probe], flat: Flat) -> str:
    if best.not_finite:
        return DOMAIN
    if best.roughness <= 30 * best.rounding:
        return ROUNDING
    # Noise grows as the step shrinks. So does a jump, but that is as large as the outputs.
    finer = max((probe for probe in ladder if probe.step < best.step), key=lambda probe: probe.step, default=best)
    is_noise = finer.roughness > 2 * best.roughness or (finer.is_flat and not best.is_flat)
    return ROUNDING if is_noise and best.roughness * flat.eps < 0.02 * best.rounding else KINK


def _is_zero(probe: Probe) -> bool:
    """Both ways give 0, and not because the slopes on the two sides of a kink cancel."""
    is_smooth = bool(probe.left_out) or probe.roughness <= 30 * probe.rounding + probe.step
    return probe.is_flat and probe.analytic == 0 and is_smooth


def _is_sharp(probe: Probe) -> bool:
    return probe.blur <= SHARP or _is_zero(probe)


def _is_whole(probe: Probe, flat: Flat) -> bool:
    return bool(probe.left_out <= _MAX_LEFT_OUT * flat.output_size)


def _is_linear(flat: Flat, probe: Probe, rtol: float) -> bool:
    """The median of equal values is smooth along each line, but the slopes along two lines do not add up."""
    step = probe.step / 2

    def lines(seed: int) -> Iterator[Array]:
        """Made anew each time, to hold one at a time."""
        for half in range(2):
            direction = flat.direction(seed + 4 * half)
            direction[half::2] *= 1 - seed % 2
            yield direction

    def adds_up(seed: int, skipped: Array | bool) -> bool:
        direction = np.add(*lines(seed))
        both, upstream = measure(flat, direction, step, seed, rtol, skipped)
        gap = abs(both.numeric - dot(flat.gradient(upstream), direction))
        del direction
        apart = sum(along(flat, upstream, line, step) for line in lines(seed))
        is_bent = abs(apart - both.numeric) > 0.2 * gap + 10 * both.error + rtol * both.signal  # not if gap is NaN
        return not is_bent and bool(both.signal or gap or skipped is False)

    def kinked(seed: int) -> Array:
        """An output may be smooth along the sum, and yet have a plain kink on one of the two lines."""
        found: Array = np.logical_or(*(measure(flat, line, step, seed, rtol)[1] == 0 for line in lines(seed)))
        return found

    return all(adds_up(seed, False) or adds_up(seed, kinked(seed)) for seed in range(4))


def is_random(flat: Flat, in_backward: bool = False) -> bool:
    upstream = random_weights(flat.output_size * in_backward, 0)
    first = (flat.gradient(upstream) if in_backward else flat.at()).copy()
    second = flat.gradient(upstream) if in_backward else flat.at()
    return first.shape != second.shape or _distance(first, second) > 30 * flat.eps


def _distance(found: Array, wanted: Array) -> float:
    """Relative, over the elements that are finite in both."""
    difference = found - wanted
    finite = np.isfinite(difference)
    if not finite.all():
        difference, wanted = difference[finite], wanted[finite]
    return norm(difference) / (norm(wanted) or 1e-300)
