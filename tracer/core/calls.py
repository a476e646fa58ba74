"""A step, its plan, and the calls that ran in it."""

import itertools
import time
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

from numpy.typing import NDArray

from tracer.core.later import Later
from tracer.core.nodes import Form, Node, Site
from tracer.core.settings import TENSORS

Elements = NDArray[Any] | list[float]
"""A tensor's elements, or the bins of their exponents if a device has counted those and no more is wanted."""
Reading = tuple[Form, bytes | Later[bytes] | None, Elements | Later[Any] | None]
"""A tensor's form, packed statistics and elements, as far as the level asks and the tensor allows."""


@dataclass(frozen=True, slots=True)
class Plan:
    """What to do with the nodes of a step. The sampler makes it, and hooks read it."""

    level: int = 0
    timing: bool = False
    is_observed: bool = False
    """True if an op hook or a debugger is to see the nodes."""
    reads: bool = False
    """True if the level or an observer wants the nodes' tensors."""
    statistics_only: bool = False
    """True if the step records only shapes and statistics: no full tensors, op hooks or padding masks."""
    is_followed: bool = False
    """True if anything at all wants the nodes: the level, timing, costs, an observer or checked mode."""
    histograms: bool = False
    costs: bool = False
    """True if the FLOPs and the saved tensors of this step are counted."""

    @property
    def reading_level(self) -> int:
        """The level at which an adapter reads a tensor. A histogram needs its elements, though they are not stored."""
        return TENSORS if self.histograms else self.level


class DeviceClock(Protocol):
    """Divides a device's time into stretches that each belong to one call."""

    def enter(self, call: "Call", inputs: object) -> None: ...
    def exit(self, call: "Call", result: object) -> None: ...
    def mark(self, owner: "Call | None", phase: int) -> None: ...
    def pause(self, tensor: object = None) -> None: ...
    def resume(self) -> None: ...


class Step:
    """One minibatch. Only the methods here and the step counter, `Steps`, assign its attributes."""

    plan = Plan()
    is_sampled = False
    """False in a step that `every` or the budget passes over."""
    began_unseen = False
    """True if we learned of the step only at its backward pass or its update."""
    began_training = follows_training = False
    has_training_call = has_graph = has_gradless_call = has_backward = is_one_call = False
    is_sure_to_train = False
    """True once a module with parameters has been called in training mode."""
    is_generation = False
    """True if the model is called to continue its own output, as it is for each token of a text."""
    is_abandoned = False
    """True if its forward pass has run out of memory. A program that goes on does so with another batch."""
    is_written = False
    flops: int | None = None
    recorded_level = skipped_tensors = 0
    loss: float | None = None
    loss_scale: float | None = None
    loss_arrival: Later[None] | None = None
    """Set while the loss is on its way from a device."""
    idle_since_ns: int | None = None
    """When the step before ended its training, if it trained."""
    wait_ns: int | None = None
    device_clock: DeviceClock | None = None
    """Set if the step's calls are timed by a device, and not by the host."""
    producers: dict[Hashable, Any] | None = None
    """Which node made which tensor; kept only from the moment that the step shows a new node."""
    captured_values: list[tuple[Node, int, int, int, Reading]] | None = None
    """In a step that is only captured, for replays: each tensor's node, position, phase, index and reading."""

    def __init__(self, number: int, start_ns: int) -> None:
        self.number = number
        self.start_ns = start_ns
        self.clock_offset_ns = time.time_ns() - time.perf_counter_ns()
        self.positions = itertools.count()  # `next` is atomic, and threads may share a step
        self.calls: list[Call] = []
        self.repeats: dict[Site, int] = {}
        """For each site that has run, how often it has run again."""
        self.entries: set[Site] = set()
        """The sites of the outermost calls of models."""
        self.optimizers: set[int] = set()
        self.trains: list[str] = []
        """What the optimizers that have updated in this step train, by name."""

    @property
    def trained(self) -> bool:
        return self.has_backward or bool(self.optimizers)

    @property
    def kind(self) -> str:
        """A step that an error has cut short is of the kind that it began as."""
        if self.trained or self.has_training_call:
            return "training"
        return "generation" if self.is_generation else "evaluation"

    def note_generation(self) -> None:
        self.is_generation = True

    def note_trained(self, name: str) -> None:
        if name not in self.trains:
            self.trains.append(name)

    def set_flops(self, flops: int) -> None:
        self.flops = flops

    def follow(self, plan: Plan, is_sampled: bool) -> None:
        self.plan, self.is_sampled = plan, is_sampled

    def time_with(self, clock: DeviceClock | None) -> None:
        self.device_clock = clock

    def count_repeat(self, site: Site) -> int:
        """How often the site has run before in this step."""
        repeat = self.repeats[site] = self.repeats.get(site, -1) + 1
        return repeat

    def take_back_repeat(self, site: Site) -> None:
        """For a run of the site that was counted in advance, and did not come."""
        self.repeats[site] -= 1
        if self.repeats[site] < 0:
            del self.repeats[site]

    def restore_repeats(self, repeats: dict[Site, int]) -> None:
        self.repeats = repeats

    def take_positions(self, count: int) -> int:
        """Returns the first of so many positions in a row."""
        first = next(self.positions)
        self.positions = itertools.count(first + count)
        return first

    def track_producers(self) -> dict[Hashable, Any]:
        self.producers = self.producers or {}
        return self.producers

    def note_recording(self, most: int | None = None) -> None:
        """Nodes are being recorded at the plan's level, or at `most` if that is lower."""
        self.recorded_level = max(self.recorded_level, min(self.plan.level, most or self.plan.level))

    def note_gradless_call(self) -> None:
        self.has_gradless_call = True

    def note_backward(self) -> None:
        self.has_backward = True

    def forget_graph(self) -> None:
        """For when the hooks are gone, so that the next backward pass must count as the next minibatch's."""
        self.has_graph = False

    def count_skipped_tensor(self) -> None:
        self.skipped_tensors += 1

    def set_loss(self, loss: float | None) -> None:
        self.loss = loss

    def add_loss(self, loss: float | None, scale: float | None = None) -> None:
        """`loss` is already divided by `scale`."""
        self.loss_scale = scale
        if loss is not None:
            self.loss = loss if self.loss is None else self.loss + loss

    def expect_loss(self) -> Later[None]:
        """The step's row waits until the result is set."""
        self.loss_arrival = Later()
        return self.loss_arrival


class Call:
    """One execution of a node.

    What only some calls have is a default of the class, since a hook makes one of these for each module.
    """

    position = backward_position = -1
    sequence = end_sequence = -1
    """The numbers that the framework's next autograd node would have had as the call began and as it ended."""
    began_ns = 0
    """By its thread's program clock; 0 for a call that is not timed."""
    start_ns = children_ns = 0
    facts: dict[str, Any] | None = None
    """The row for `nodes`, if this is the node's first call."""
    inputs: dict[str, Any] | None = None
    """Kept only for a debugger."""
    line: tuple[str | None, int | None] | None = None
    """The file and the line of this very call, where an observer or a compiler has found them."""

    def __init__(
        self, node: Node, step: Step, parent: "Call | None", owner: int = 0, frame: FrameType | None = None
    ) -> None:
        self.node = node
        self.step = step
        self.parent = parent
        self.owner = owner
        """The `id` of what was called."""
        self.frame = frame
        """The frame that makes the call, if it may end without telling us."""
        self.model: Any = parent.model if parent else None
        """The adapter's own record of the model that is running."""
