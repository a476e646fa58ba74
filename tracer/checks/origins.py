"""Decides, op by op, where a NaN or an Inf was born. Whether it matters is decided later, by what it reaches."""

import enum
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tracer.checks import describing
from tracer.checks.alarms import Alarm
from tracer.core.twin import NAN

MAX_DESCRIBED_INPUTS = 6
_births = itertools.count()


class Status(enum.Enum):
    FOREIGN = "no op that we saw made it"
    ON_PURPOSE = "written from a literal, or in a gap"
    FAULT = "computed"


class Tag(NamedTuple):
    """What is known of the non-finite values in one piece of memory."""

    status: Status
    origin: Alarm | None = None
    """For values on purpose, the op to blame if they do harm after all: the first that computed with them."""
    birth: int = 0


FOREIGN, ON_PURPOSE = Tag(Status.FOREIGN), Tag(Status.ON_PURPOSE)


def fault(origin: Alarm) -> Tag:
    return Tag(Status.FAULT, origin, next(_births))


class OpTraits(NamedTuple):
    """How an op treats values, and where it runs."""

    moves: bool
    """It only copies or selects values."""
    keeps_masks: bool
    """It leaves -inf where it is, as adding a mask or scaling does."""
    has_literal: bool
    in_model: bool
    builds_graph: bool
    in_backward: bool
    narrows: bool = False
    """It moves values to another type, where finite ones may overflow."""


def judge(worst: int, inputs: list[tuple[int, Tag]], op: OpTraits, accuse: Callable[[str | None], Tag]) -> Tag:
    """The tag of an op's output that is not finite.

    `inputs` has the worst value and the tag of each input that is not finite. `accuse` makes the op an origin,
    in the phase given or its own.
    """
    if worst == NAN:  # where a NaN came in, the Infs beside it are not to blame
        inputs = [entry for entry in inputs if entry[0] == NAN] or inputs
    tags, moves = [tag for _, tag in inputs], op.moves and (bool(inputs) or not op.narrows)
    if faults := [tag for tag in tags if tag.status is Status.FAULT]:
        return min(faults, key=lambda tag: tag.birth)
    if not tags and not op.has_literal:
        return FOREIGN if moves else accuse(None)
    if FOREIGN in tags and not op.in_model:  # data on its way to a model or a loss
        return accuse("input") if op.builds_graph else FOREIGN
    suspect = next((tag for tag in tags if tag.origin), None)
    if moves:
        return suspect or (tags[0] if tags and not op.has_literal else ON_PURPOSE)
    if worst == NAN:
        return suspect._replace(status=Status.FAULT) if suspect and not op.in_backward else accuse(None)
    if suspect or (op.keeps_masks and not op.has_literal):
        return suspect or ON_PURPOSE
    accused = accuse(None)
    return accused if op.in_backward else accused._replace(status=Status.ON_PURPOSE)


def describe_input(alarm: Alarm, array: NDArray[Any]) -> str:
    """Its range, and its element at the alarm's index if it has the shape of the op's output."""
    return describing.ranges(array, alarm.index if array.shape == alarm.output_shape else None)


def attach_inputs(alarm: Alarm, arrays: dict[int, NDArray[Any]]) -> None:
    """Keeps an op's inputs as evidence, and describes the first few. The keys are their places among its arguments."""
    for count, (at, array) in enumerate(arrays.items()):
        alarm.attach(f"input {at}", array)
        if count < MAX_DESCRIBED_INPUTS:
            alarm.details.append((f"input {at}", describe_input(alarm, array)))
