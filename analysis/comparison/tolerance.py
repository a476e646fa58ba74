"""How large a difference rounding explains, for `rtol="auto"`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis.comparison.gaps import Floats

JUMP = 5
"""A tensor may differ by this many times the largest difference before it."""
LARGEST = 0.5
"""No rounding excuses more."""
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
    difference, floor = step.difference.to_numpy(), rounding(step.precision.to_numpy())
    is_forward = (step.phase == "forward").to_numpy()
    is_weight = is_forward & step.is_parameter.to_numpy()
    # An optimizer such as Adam turns a gradient's rounding into a whole step for the elements that are near 0.
    of_update = np.where(step.is_vector, 5, min(for_gradients(noise.backward) * 4 + 0.02, 2))
    allowed = np.where(is_weight, floor + of_update * step.moved.to_numpy(), floor)
    allowed = np.where(is_forward, allowed, for_gradients(floor) + step.kink.to_numpy())
    # What comes after a fault is no rounding, and must not raise the tolerance.
    counted = np.where(step.eps.to_numpy() > 0, difference, 0)
    for _ in range(2):
        forward = _largest_before(np.where(is_forward, counted, 0), noise.forward)
        backward = _largest_before(np.where(is_forward, 0, counted), 0)
        grown = np.where(is_forward, JUMP * forward, np.maximum(JUMP * backward, for_gradients(forward)))
        tolerance = np.where(is_weight, allowed, np.minimum(np.maximum(allowed, grown), LARGEST))
        tolerance = np.where(is_forward & ~is_weight, _if_rescaled(step, tolerance, floor, forward), tolerance)
        counted = np.where(np.logical_or.accumulate(difference > tolerance), 0, counted)
    noise.forward = max(noise.forward, counted[is_forward].max(initial=0))
    noise.backward = max(noise.backward, counted[~is_forward].max(initial=0))
    return tolerance


def _if_rescaled(step: pd.DataFrame, tolerance: Floats, floor: Floats, before: Floats) -> Floats:
    """Rounding averages out of a large tensor's rms, so a change there counts sooner, as that of a wrong epsilon."""
    change = step.rms_change.to_numpy()
    limit = np.maximum(floor / 4 + 4 * floor / np.sqrt(np.maximum(step.numel.to_numpy(), 1)), 3 * before)
    is_rescaled = (change > limit) & (step.difference.to_numpy() <= tolerance) & (step.precision.to_numpy() <= _EPS[1])
    return np.where(is_rescaled, np.minimum(limit, tolerance), tolerance)


def _largest_before(values: Floats, start: float) -> Floats:
    return np.maximum.accumulate(np.concatenate([[start], values[:-1]]))
