"""Single numbers with a name: those that the program logs, and those that the tracer finds, such as `lr`."""

import numbers
import time
from collections.abc import Mapping
from functools import partial

from tracer.core.adapter import Adapters
from tracer.core.later import Later
from tracer.core.notes import Notes
from tracer.core.rows import Row, RowBuffer
from tracer.core.steps import Steps

MAX_NAMES = 10_000
MAX_NAME_CHARACTERS = 200
_MAX_REFUSALS = 20
_RECORDED_BY_US = ("lr", "grad_norm")

Number = float | Later[float | None]
"""A number that is known, or that is on its way from a device. It becomes None if the device never delivers it."""


class Scalars:
    """Writes the `scalars` table."""

    def __init__(self, rows: RowBuffer, steps: Steps, adapters: Adapters, notes: Notes) -> None:
        self._rows = rows
        self._steps = steps
        self._adapters = adapters
        self._notes = notes
        self._names: set[str] = set()
        self._refused: set[str] = set()
        self._logged_early: dict[str, int] = {}
        """For each name, the last step in which it was logged before the backward pass."""

    def add(self, name: str, number: Number | None, step: int | None = None) -> None:
        """Without a `step`, the number belongs to the current one."""
        row = dict(step=self._steps.number() if step is None else step, time_ns=time.time_ns(), name=name)
        if isinstance(number, Later):
            number.then(partial(self._write, row))
        else:
            self._write(row, number)

    def log(self, given: object) -> None:
        """Takes the argument of `tracer.log`. What cannot be stored gets a note, since logging must not end a job."""
        if not isinstance(given, Mapping):
            self.refuse("its argument", f"it takes a dict such as {{'val/loss': x}}, not a {type(given).__name__}")
            return
        for name, value in given.items():
            try:
                self._check_name(name)
                self.add(self._stored_name(name), self._number(value), self._step_for(name))
                self._names.add(name)
            except (ValueError, OverflowError) as problem:
                self.refuse(f"{name!r:.60}", str(problem))

    def _stored_name(self, name: str) -> str:
        if name not in _RECORDED_BY_US:
            return name
        self._notes.once(f"log {name}", f"your {name!r} is stored as 'logged/{name}', apart from the tracer's own.")
        return f"logged/{name}"

    def _step_for(self, name: str) -> int:
        """A name that came before the last backward pass, and comes again after it, is early for the next one."""
        number, step = self._steps.number(), self._steps.current
        if self._steps.may_be_in_next_step and self._logged_early.get(name) == number:
            number += 1
        elif step and step.trained:
            return number
        self._logged_early[name] = number
        return number

    def refuse(self, what: str, reason: str) -> None:
        if len(self._refused) < _MAX_REFUSALS:
            self._refused.add(what)
            self._notes.once(f"log {what}", f"tracer.log did not store {what}: {reason}.")
        elif what not in self._refused:
            self._notes.once("log", f"tracer.log has refused over {_MAX_REFUSALS} names, and lists no more of them.")

    def _write(self, row: Row, number: float | None) -> None:
        if number is not None:
            row["value"] = number
            self._rows.add("scalars", row)

    def _check_name(self, name: object) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS):
            raise ValueError(f"a name must be a string of 1 to {MAX_NAME_CHARACTERS} characters")
        if len(self._names) >= MAX_NAMES and name not in self._names:
            raise ValueError(f"a run can have {MAX_NAMES:,} names. Do not put the step or a sample's id in a name")

    def _number(self, value: object) -> Number:
        if isinstance(value, numbers.Real):
            return float(value)
        adapter = self._adapters.owner_of(value)
        if adapter is None:
            raise ValueError(f"it is a {type(value).__name__}, and not a number or a tensor of one element")
        shape, dtype, _ = adapter.form(value)
        if any(size != 1 for size in shape):
            raise ValueError(f"it has the shape {list(shape)}. Give one number, such as its mean")
        number = None if "complex" in dtype else adapter.number(value)
        if number is None:
            raise ValueError(
                f"its {dtype} value cannot be read as a real number here. If a compiled or transformed function makes "
                "it, return it, and log it outside"
            )
        return number
