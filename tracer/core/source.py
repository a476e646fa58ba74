"""Finds the user's line behind an event."""

import os
import sys
from types import FrameType

_libraries: tuple[str, ...] = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")


def add_library(package_file: str) -> None:
    """Lines in this package are not the user's."""
    global _libraries
    _libraries += (os.path.dirname(package_file) + os.sep,)


def user_frame(frame: FrameType | None = None) -> FrameType | None:
    frame = frame or sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_libraries):
        frame = frame.f_back
    return frame


def user_line(frame: FrameType | None = None) -> tuple[str | None, int | None]:
    frame = user_frame(frame or sys._getframe(1))
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
