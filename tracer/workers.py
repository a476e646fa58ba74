"""Makes each process that multiprocessing starts join the run, as a further rank with the same settings."""

from collections.abc import Callable
from typing import Any

from tracer.checks.alarms import Debug
from tracer.core import internals, launch
from tracer.core.settings import Settings
from tracer.guard import guard

WorkerSettings = tuple[Settings, launch.Launch | None, Debug]
Apply = Callable[[Settings, bool, Debug], object]
_KEY = "nodetrace workers"


class WorkerSetup:
    """multiprocessing pickles its configuration for each child that it spawns. Unpickling this arms the child."""

    def __init__(self, next_settings: Callable[[], WorkerSettings], apply: Apply) -> None:
        self._next_settings, self._apply = next_settings, apply
        internals.process_config()[_KEY] = self

    def prepare(self) -> None:
        """In the parent, once for each child."""
        self._worker_settings = self._next_settings()

    def join_after_fork(self) -> None:
        """In a child that was forked."""
        _join_run(self._apply, *self._worker_settings)

    def __reduce__(self) -> tuple[Any, ...]:
        with guard():
            self.prepare()
            return _join_run, (self._apply, *self._worker_settings)
        return tuple, ()  # the child starts, and is not traced


def remove_setup() -> None:
    internals.process_config().pop(_KEY, None)


@guard()
def _join_run(apply: Apply, settings: Settings, place: launch.Launch | None, debug: Debug) -> None:
    launch.inherited[:] = [place] if place else []
    apply(settings, True, debug)
