"""How large a difference rounding explains, for `rtol="auto"`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis.comparison.gaps import Floats

JUMP = 5
"""A tensor may differ by this many times the largest difference before it."""
_SMALLER_JUMP = 3
LARGEST = 0.5
"""No rounding excuses more in the forward pass. A gradient may differ by three times that, if it got there slowly."""
_EPS = [2.0**-52, 2.0**-23, 2.0**-10, 2.0**-7, 2.0**-3]
_ROUNDING = [1e-11, 1e-5, 5e-3, 3e-2, 0.3]
"""For float64, float32, float16, bfloat16 and float8. Half precision needs fewer `eps`, as its sums are in float32."""


def rounding(precision: Any) -> Floats:
    """The tolerance of a node whose inputs agree, by the `eps` of the coarsest dtype so far."""
    return np.asarray(np.interp(precision, _EPS, _ROUNDING))


def for_gradients(forward: Any) -> Floats:
    """Rounding moves a share of about `forward` of the inputs across a kink, as ReLU's, and changes their gradients."""
    return np.asarray(np.minimum(2 * np.sqrt(forward), 0.4))


@dataclass
class Noise:
    """The largest differences that have passed for rounding on one rank, which the next step inherits."""

    forward: float = 0.0
    backward: float = 0.0


def auto(step: pd.DataFrame, noise: Noise) -> Floats:
    """The tolerance of each tensor of one step, given in order. Updates `noise`."""
    difference, is_forward = step.difference.to_numpy(), (step.phase == "forward").to_numpy()
    tolerance, counted = _with_jump(step, noise, JUMP)
    if len(over := np.flatnonzero(difference > tolerance)):
        # The runs do differ. If it shows only narrowly, or only in a gradient, it may have begun at a smaller jump.
        is_clear = is_forward[over[0]] and difference[over[0]] > JUMP * tolerance[over[0]]
        if not is_clear:
            tolerance, counted = _with_jump(step, noise, _SMALLER_JUMP)
    noise.forward = max(noise.forward, counted[is_forward].max(initial=0))
    noise.backward = max(noise.backward, counted[~is_forward].max(initial=0))
    return tolerance


def _with_jump(step: pd.DataFrame, noise: Noise, jump: float) -> tuple[Floats, Floats]:
    """The tolerances, and the differences that count as rounding."""
    difference, floor = step.difference.to_numpy(), rounding(step.precision.to_numpy())
    is_forward = (step.phase == "forward").to_numpy()
    is_weight = is_forward & step.is_parameter.to_numpy()
    # An optimizer such as Adam turns a gradient's rounding into a whole step for the elements that are near 0.
    of_update = np.where(step.is_vector.to_numpy(bool), 5, 0.02 + 4 * for_gradients(noise.backward))
    allowed = np.where(is_weight, floor + of_update * step.moved.to_numpy(), floor)
    allowed = np.where(is_forward, allowed, for_gradients(floor) + step.kink.to_numpy())
    counted = np.where(step.eps.to_numpy() > 0, difference, 0)
    # What comes after a fault is no rounding. The first round finds the fault, and the second leaves that out.
    for _ in range(2):
        forward = _largest_before(np.where(is_forward, counted, 0), noise.forward)
        backward = _largest_before(np.where(is_forward, 0, counted), 0)
        grown = np.where(is_forward, jump * forward, np.maximum(JUMP * backward, for_gradients(forward)))
        most = np.where(is_forward, LARGEST, np.clip(3 * np.maximum(backward, noise.backward), LARGEST, 3 * LARGEST))
        tolerance = np.where(is_weight, allowed, np.minimum(np.maximum(allowed, grown), most))
        tolerance = np.where(is_forward & ~is_weight, _if_rescaled(step, tolerance, floor, forward), tolerance)
        counted = np.where(np.logical_or.accumulate(difference > tolerance), 0, counted)
    return tolerance, counted


def _if_rescaled(step: pd.DataFrame, tolerance: Floats, floor: Floats, before: Floats) -> Floats:
    """Rounding averages out of a large tensor's rms, so a change there counts sooner, as that of a wrong epsilon."""
    change, difference = step.rms_change.to_numpy(), step.difference.to_numpy()
    averaged = 1 / np.sqrt(np.maximum(step.numel.to_numpy(), 1))
    limit = np.maximum(floor * (0.25 + 4 * averaged), 3 * before)
    # A layer norm sets its output's rms itself, so very little of the rounding before it gets into that.
    of_norm = floor * (0.03 + averaged / 2) + before * (0.1 + 12 * averaged)
    limit = np.where(step.is_norm.to_numpy(bool) & (5 * change > difference), np.minimum(limit, of_norm), limit)
    is_rescaled = (change > limit) & (difference <= tolerance) & (step.precision.to_numpy() <= _EPS[1])
    return np.where(is_rescaled, np.minimum(limit, tolerance), tolerance)


def _largest_before(values: Floats, start: float) -> Floats:
    return np.maximum.accumulate(np.concatenate([[start], values[:-1]]))
