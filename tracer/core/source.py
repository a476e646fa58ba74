"""Finds the user's line behind an event."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from types import CodeType, FrameType

_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python3\.\d+/|^<")
_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ", contextlib.__file__)
_libraries: tuple[str, ...] = _OURS


def add_library(package_file: str) -> None:
    """Lines in this package are not the user's."""
    global _libraries
    _libraries += (os.path.dirname(package_file) + os.sep,)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_library(file: str) -> bool:
    return file.startswith(_libraries)


def user_frame(frame: FrameType | None, boundary: CodeType | None = None) -> FrameType | None:
    """The innermost frame of the user's, unless a frame of `boundary` comes before it."""
    while frame and frame.f_code.co_filename.startswith(_libraries):
        frame = None if frame.f_code is boundary else frame.f_back
    return frame


def is_installed(file: str | None) -> bool:
    return bool(_INSTALLED.search(file or ""))


def own_line() -> tuple[str | None, int | None]:
    """Like `user_line`, but it passes over installed packages, such as a trainer, if other code called them."""
    first = frame = user_frame(sys._getframe(1))
    while frame and is_installed(frame.f_code.co_filename):
        frame = user_frame(frame.f_back)
    return user_line(frame or first)


def best_line(stack: Iterable[tuple[FrameType, int]]) -> tuple[str, int] | None:
    """The innermost line of the program's own files, or else of any package that is no framework. `stack` has frames
    with their lines, the innermost first."""
    lines = [(frame.f_code.co_filename, line) for frame, line in stack if not is_library(frame.f_code.co_filename)]
    return min(lines, key=lambda found: is_installed(found[0]), default=None)


def user_line(frame: FrameType | None = None) -> tuple[str | None, int | None]:
    frame = user_frame(frame or sys._getframe(1))
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
