"""Whatever was dropped or could not be seen is said once, and stored in the run."""

import contextlib
import sys
import time
from collections.abc import Callable

from tracer.core.rows import RowBuffer
from tracer.protocol.text import printable


def say(message: str) -> None:
    # Not `warnings`, which a program may have turned into errors.
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed or None
        sys.stderr.write("tracer: " + "\n".join(map(printable, message.split("\n"))) + "\n")
        sys.stderr.flush()


class Notes:
    """Prints each topic's message once, and adds it to the `notes` table."""

    def __init__(self, rows: RowBuffer, current_step: Callable[[], int]) -> None:
        self._rows = rows
        self._current_step = current_step
        self._topics: set[str] = set()

    def has_said(self, topic: str) -> bool:
        return topic in self._topics

    def once(self, topic: str, message: str, is_said: bool = True) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            if is_said:
                say(message)
            self._rows.add(
                "notes", dict(step=self._current_step(), time_ns=time.time_ns(), topic=topic, message=message)
            )
