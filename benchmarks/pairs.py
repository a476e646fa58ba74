"""Ratios of two step times, from interleaved pairs, so that a machine's drift cancels."""

import gc
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

Mode = Callable[[], AbstractContextManager[object]]


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.3f} [{self.low:.3f}, {self.high:.3f}]"


def median_with_interval(ratios: list[float]) -> Ratio:
    """With a 95% bootstrap interval."""
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    return Ratio(float(np.median(ratios)), *np.quantile(medians, [0.025, 0.975]))


def weighted_medians(groups: list[list[float]]) -> Ratio:
    """The mean of the groups' medians, by their sizes: a median of all would leave out a cost that comes rarely."""
    random, count = np.random.default_rng(0), sum(map(len, groups))
    draws = sum(len(group) / count * np.median(random.choice(group, (2000, len(group))), axis=1) for group in groups)
    middle = sum(len(group) / count * float(np.median(group)) for group in groups)
    return Ratio(middle, *np.quantile(draws, [0.025, 0.975]))


def time_block(step: Callable[[], object], mode: Mode, steps: int) -> float:
    """Seconds a step. The first step after a switch is not timed: it installs hooks and names nodes."""
    with mode():
        step()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - began) / steps


def compare(step: Callable[[], object], mode: Mode, pairs: int, steps: int, base: Mode = nullcontext) -> Ratio:
    ratios = []
    for pair in range(pairs):
        order = [base, mode][:: 1 if pair % 2 else -1]
        times = [time_block(step, which, steps) for which in order][:: 1 if pair % 2 else -1]
        ratios.append(times[1] / times[0])
    gc.collect()
    return median_with_interval(ratios)
