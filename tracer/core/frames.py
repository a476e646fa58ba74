"""Reads the frames of a thread that is running, from another thread.

Python 3.11 may collect garbage whenever it allocates the object for a frame. A finalizer can then let the other thread
run and leave that frame, and the new object points to freed memory. So each read here runs with the collector off. It
is made of C calls alone, so no other thread runs meanwhile, and the program never finds the collector off.
"""

import gc
import operator
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate, repeat, takewhile
from types import FrameType
from typing import Any

from tracer.core.adapter import Stack


def innermost() -> dict[int, FrameType]:
    """For each thread's id."""
    return dict(_without_collecting(sys._current_frames))


def stack_from(frame: FrameType | None) -> Stack:
    if frame is None:  # to `accumulate`, that would mean that there is no first item
        return []
    outwards = takewhile(bool, accumulate(repeat("f_back"), getattr, initial=frame))
    return [(found, found.f_lineno) for found in _without_collecting(partial(list, outwards))]


def self_in(frame: FrameType) -> Any:
    return _without_collecting(partial(getattr, frame, "f_locals")).get("self")


def _without_collecting(read: Callable[[], Any]) -> Any:
    if not gc.isenabled():
        return read()
    try:
        return list(map(operator.call, (gc.disable, read, gc.enable)))[1]
    except BaseException:
        gc.enable()
        raise
