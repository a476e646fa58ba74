"""What keeps the collector from writing. Each cause is logged once, and so is its end."""

import os
import time
from collections.abc import Callable
from pathlib import Path

RECOVERED_AFTER_S = 5.0


class Troubles:
    def __init__(self, directory: Path, log: Callable[[str], None]) -> None:
        self._directory = directory
        self._log = log
        self._logged: set[str] = set()
        self._failed_at = 0.0
        self._latest: str | None = None
        self._has_written_since = False

    @property
    def current(self) -> str | None:
        """The latest trouble, unless it lies a while back and a write has succeeded since."""
        is_over = self._has_written_since and time.monotonic() - self._failed_at > RECOVERED_AFTER_S
        return None if is_over else self._latest

    def failed(self, error: OSError) -> str:
        """Returns what to tell the senders."""
        self._failed_at = time.monotonic()
        cause = os.strerror(error.errno) if error.errno else error
        trouble = f"cannot write to {self._directory}: {cause}. Jobs keep their rows until writing works again."
        self._latest, self._has_written_since = trouble, False
        if trouble not in self._logged:
            self._logged.add(trouble)
            self._log(trouble)
        return trouble

    def wrote(self) -> None:
        self._has_written_since = True
        if self._logged and time.monotonic() - self._failed_at > RECOVERED_AFTER_S:
            self._logged.clear()
            self._log(f"can write to {self._directory} again")
