"""One comparison: `u . (J v)` by finite differences against `(u J) . v` by the backward pass, for random u and v."""

import math
from dataclasses import dataclass

import numpy as np

from tracer.tools.gradcheck.problem import Array, Flat, dot, norm, random_weights, typical

SIGMAS = 5
"""A gap counts only past this many times the estimated error."""
SHARP = 1e-3
"""A probe can vouch for a gradient only if its own relative error is below this."""


@dataclass
class Probe:
    step: float
    numeric: float = math.nan
    analytic: float = math.nan
    signal: float = 0.0
    """How large `numeric` is in a typical direction."""
    error: float = math.inf
    """A bound on the error of `numeric`."""
    tolerance: float = math.inf
    left_out: int = 0
    """How many outputs had no usable derivative at this step."""
    not_finite: int = 0
    is_flat: bool = False
    """No output that was kept moved."""
    # Norms over all finite outputs, without weights:
    slope: float = 0.0
    roughness: float = math.inf
    rounding: float = 0.0
    """The part of `roughness` that the outputs' own precision explains."""

    @property
    def gap(self) -> float:
        return abs(self.numeric - self.analytic)

    @property
    def agrees(self) -> bool:
        return self.gap <= self.tolerance

    @property
    def blur(self) -> float:
        """The relative error."""
        return self.error / self.signal if self.signal and math.isfinite(self.error) else math.inf


def along(flat: Flat, upstream: Array, direction: Array, step: float) -> float:
    """`u . (J v)` from two points."""
    change = flat.at(direction, step).copy()
    change -= flat.at(direction, -step)
    change[~np.isfinite(change)] = 0
    return dot(change, upstream) / (2 * step)


def derivative(flat: Flat, direction: Array, step: float) -> tuple[Array, Array, float]:
    """`J v` from five points, each element's error, and the norm of the share that rounding the outputs has in it.

    The third difference measures curvature and noise. The fourth sees a kink at the point itself, which every
    central difference passes over. The arithmetic is in place, to hold few arrays at a time.
    """
    slope = flat.at(direction, step).copy()
    y = flat.at(direction, -step)
    fourth = slope + y
    slope -= y
    del y
    third = flat.at(direction, 2 * step).copy()
    y = flat.at(direction, -2 * step)
    fourth *= 4
    fourth -= third
    fourth -= y
    np.subtract(y, third, out=third)
    del y
    third += slope
    third += slope
    slope *= 6
    slope += third
    slope /= 12 * step
    error = np.abs(third, out=third)
    error /= 12 * step
    y = flat.at()
    fourth -= 6 * y
    np.abs(fourth, out=fourth)
    fourth /= 4 * step
    error += fourth
    rounding = np.abs(y, out=fourth)
    rounding *= flat.eps / (2 * step)
    error += rounding
    masked = np.isinf(y)  # as attention scores are: they have no gradient to check
    slope[masked] = error[masked] = 0
    rounding[~np.isfinite(rounding)] = 0
    return slope, error, norm(rounding)


def measure(
    flat: Flat, direction: Array, step: float, seed: int, rtol: float, skipped: Array | bool = False
) -> tuple[Probe, Array]:
    """The numeric half of a probe, and its `u`, which is 0 at the outputs that it leaves out or that are `skipped`."""
    slope, error, rounding = derivative(flat, direction, step)
    unusable = ~(np.isfinite(slope) & np.isfinite(error))
    slope[unusable] = error[unusable] = 0
    probe = Probe(step, slope=norm(slope), roughness=norm(error), rounding=rounding, not_finite=int(unusable.sum()))
    is_constant = not probe.slope and probe.roughness <= 30 * rounding
    if SIGMAS * probe.roughness > rtol * probe.slope and not is_constant:
        # A few outputs near a kink must not hide what the others say. Far above the usual error, so that an estimate
        # that is small by chance does not pick the outputs.
        unusable |= error > max(30 * typical(error, 0.25), rtol * probe.slope / math.sqrt(slope.size) / 2)
        slope[unusable] = error[unusable] = 0
    unusable |= skipped
    upstream = random_weights(slope.size, 2 * seed + 1)
    upstream[unusable] = 0
    if len(flat.output_parts) > 1:  # a small output counts as much as a large one, unless it is only noise
        sizes = [norm(slope[part]) + norm(error[part]) * SIGMAS / rtol for part in flat.output_parts]
        least = max(min(filter(None, sizes), default=0.0), 1e-12 * max(sizes))
        for part, size in zip(flat.output_parts, sizes, strict=True):
            upstream[part] *= least / size if size > least else 1
    probe.numeric, probe.signal, probe.error = dot(upstream, slope), norm(upstream, slope), norm(upstream, error)
    probe.left_out, probe.is_flat = int(unusable.sum()), not probe.signal
    return probe, upstream


def take_probe(flat: Flat, step: float, seed: int, rtol: float) -> Probe:
    direction = flat.direction(seed)
    try:
        probe, upstream = measure(flat, direction, step, seed, rtol)
    except Exception:  # the step left the function's domain, or changed the shape of its output
        return Probe(step)
    gradient = flat.gradient(upstream)
    if not direction.all():
        gradient = np.where(direction == 0, 0, gradient)
    probe.analytic = dot(gradient, direction)
    size = max(probe.signal, norm(gradient, direction)) if math.isfinite(probe.analytic) else probe.signal
    if flat.output_size < direction.size:  # few outputs may all be small by chance
        probe.signal = size
    rounded_inputs = size * flat.eps / step / 4
    probe.error = SIGMAS * (probe.error + rounded_inputs)
    probe.tolerance = probe.error + rtol * size
    if probe.is_flat and size <= 100 * flat.eps * norm(upstream) * max(flat.scales):
        probe.analytic *= 0  # a gradient that is 0 on paper comes out as rounding error
    if probe.gap > probe.tolerance:
        # Five points on a staircase of rounded values may lie on a line by chance. Two more will not.
        doubt = 3 * abs(along(flat, upstream, direction, 0.618 * step) - probe.numeric)
        probe.error += doubt
        probe.tolerance += doubt
    return probe
