"""Keeps our own faults from the program, and holds the errors that are meant for it."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from tracer.core.features import Features
from tracer.core.notes import Notes

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Faults:
    """The guard around our code: an exception in it switches one feature off, and training goes on.

    Wrap a hook with `guard` where it is installed. Use `call` for a part of a hook that is a feature of its own.
    """

    def __init__(self, features: Features, notes: Notes) -> None:
        self._features = features
        self._notes = notes

    def call(self, feature: str, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        """Returns None if the feature is off, or if this call is what switches it off."""
        try:
            return function(*args, **kwargs) if self._features.works(feature) else None
        except Exception as error:
            self.report(feature, error)
            return None

    def guard(self, feature: str, function: Callable[_P, _T]) -> Callable[_P, _T | None]:
        return partial(self.call, feature, function)

    def report(self, feature: str, error: Exception, message: str | None = None) -> None:
        """Switches the feature off and says why, once. In strict mode it raises the error instead."""
        if self._features.settings.strict:
            raise error
        self._features.switch_off(feature)
        place = "".join(f" at {f.filename}:{f.lineno}" for f in traceback.extract_tb(error.__traceback__)[-1:])
        usual_message = (
            f"{feature} switched off by a fault in the tracer{place}: {type(error).__name__}: {error}. "
            "This does not stop your program. TRACER_STRICT=1 shows the traceback."
        )
        self._notes.once(f"fault in {feature}", message or usual_message)


class DeferredError:
    """Holds an error that the program is meant to get: an alarm under `on_alarm="raise"`, or that of its own op hook.

    Raised on the spot, it would look like a fault of ours. So each hook calls `raise_now` when its guard has ended.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def defer(self, error: BaseException) -> None:
        self.error = self.error or error

    def raise_now(self) -> None:
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None
