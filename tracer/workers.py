"""Makes each process that multiprocessing starts join the run, as a further rank with the same settings."""

import multiprocessing
from collections.abc import Callable
from typing import Any

from tracer.checks.alarms import Debug
from tracer.core import launch
from tracer.core.settings import Settings
from tracer.guard import guard

Legacy = tuple[Settings, launch.Launch | None, Debug]
Apply = Callable[[Settings, bool, Debug], object]
_KEY = "nodetrace workers"


class Heir:
    """multiprocessing pickles its configuration for each child that it spawns. Unpickling this arms the child."""

    def __init__(self, legacy: Callable[[], Legacy], apply: Apply) -> None:
        self._new_legacy, self._apply = legacy, apply
        _process_config()[_KEY] = self

    def prepare(self) -> None:
        """In the parent, once for each child."""
        self._legacy = self._new_legacy()

    def arrive(self) -> None:
        """In a child that was forked."""
        _inherit(self._apply, *self._legacy)

    def __reduce__(self) -> tuple[Any, ...]:
        with guard():
            self.prepare()
            return _inherit, (self._apply, *self._legacy)
        return tuple, ()  # the child starts, and is not traced


def disinherit() -> None:
    _process_config().pop(_KEY, None)


@guard()
def _inherit(apply: Apply, settings: Settings, place: launch.Launch | None, debug: Debug) -> None:
    launch.inherited[:] = [place] if place else []
    apply(settings, True, debug)


def _process_config() -> dict[str, Any]:
    process: Any = multiprocessing.current_process()
    return process._config  # type: ignore[no-any-return]
