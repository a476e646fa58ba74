"""Keeps account of what each step costs, and chooses the steps that a budget can pay for."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable

from tracer.core.calls import Step
from tracer.core.notes import Notes

FIRST_STEPS = 3
"""Of each kind, so many are recorded at any cost: the first names nodes or compiles, and the others give the price."""
_GOLDEN = 0x9E3779B97F4A7C15
"""2**64 over the golden ratio. Its multiples fall evenly on each phase of a loop, whatever the loop's period."""
_REVIEW_EVERY = 8
_LOOK_AHEAD = 100
_MEMORY = 9
_MIN_PAIRS, _ENOUGH_PAIRS = 3, 8
_SENDER_WINDOW_NS = 2e9
_LEAST_PART = 0.1
"""Of the budget, what recording gets even if the rest has taken all."""


def _median(values: Collection[float]) -> int:
    return int(sorted(values)[(len(values) - 1) // 2]) if values else 0


class _Costs:
    """Of the steps of one kind that were recorded, or of those that were not."""

    def __init__(self) -> None:
        self.count = 0
        self.recent_ns: deque[int] = deque(maxlen=_MEMORY)

    def usual_ns(self) -> int:
        """The mean but for the largest, in which the thread may have been off the CPU."""
        kept = sorted(self.recent_ns)[:-1] or self.recent_ns
        return sum(kept) // max(len(kept), 1)


class _Kind:
    """Steps that cost alike: those that train, or those that do not, under the same settings."""

    def __init__(self) -> None:
        self.passed, self.recorded = _Costs(), _Costs()
        self.rate = 0.5
        """The share of these steps to record."""
        self.plain_ns: deque[int] = deque(maxlen=_MEMORY)
        self.last_passed_ns: dict[bool, int] = {}
        """The length of the latest step that was passed over, with an update and without."""
        self.excess_ns: deque[int] = deque(maxlen=31)
        """How much longer recorded steps took than those. Unlike the clocks it misses nothing, but it is noisy."""
        self.sure_excess_ns = 0

    def add_pair(self, excess_ns: int) -> None:
        self.excess_ns.append(excess_ns)
        if (pairs := len(self.excess_ns)) >= _MIN_PAIRS:  # the median, less its standard error
            self.sure_excess_ns = sorted(self.excess_ns)[int((pairs - math.sqrt(pairs)) / 2)]


class Budget:
    """The sampler asks it whether a step may be recorded, and the step counter tells it what each step has cost."""

    def __init__(self, notes: Notes) -> None:
        self._share: float | None = None
        self._owed_steps = 0
        self._notes = notes
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)
        self._kind, self._costs = _Kind(), _Costs()
        self._bar = 2**64
        self._needs_next = False
        self._sender_ns = self._accounted_sender_ns = 0
        self._sender_share = 0.0
        self._window: tuple[int, int] | None = None

    @property
    def rate(self) -> float:
        """About what share of the steps like the current one it records."""
        return self._kind.rate if self._share else 1.0

    def set_share(self, share: float | None) -> None:
        self._share = share

    def record_next(self, steps: int) -> None:
        """So many of the next steps are recorded at any cost."""
        self._owed_steps = steps

    def note_sender_time(self, cpu_ns: int) -> None:
        """The CPU time of the sender's thread so far."""
        self._sender_ns = cpu_ns

    def choose(self, kind: Hashable, count: int, is_due: bool, in_pairs: bool) -> bool:
        """Whether to record the step that begins, the `count`-th, if `every` says that it `is_due`.

        The steps of a lower rate are among those of any higher one, so ranks and runs agree without talking.
        """
        own = self._kind = self._kinds[kind]
        if is_due and self._owed_steps:
            self._owed_steps -= 1
        elif is_due and self._share and own.recorded.count >= FIRST_STEPS:
            self._bar = int(own.rate / (1 + in_pairs) * 2**64)
            is_chosen = count * _GOLDEN % 2**64 < self._bar
            is_due, self._needs_next = is_chosen or self._needs_next, is_chosen and in_pairs
        self._costs = own.recorded if is_due else own.passed
        return is_due

    def count_passed_after(self, count: int) -> int:
        """How many steps like the current one, which was passed over, will be passed over next."""
        ahead = range(_LOOK_AHEAD)
        return next((gap for gap in ahead if (count + gap + 1) * _GOLDEN % 2**64 < self._bar), _LOOK_AHEAD)

    def account(self, step: Step, duration_ns: int, cost_ns: int) -> tuple[int, int]:
        """Takes the time that our hooks have clocked. Returns what the step cost the program, and the sender."""
        kind, costs = self._kind, self._costs
        if costs.count:
            costs.recent_ns.append(cost_ns)
        costs.count += 1
        if costs is kind.passed:
            kind.last_passed_ns[bool(step.optimizers)] = duration_ns
        else:
            if passed_ns := kind.last_passed_ns.pop(bool(step.optimizers), None):
                kind.add_pair(duration_ns - passed_ns)
            if passed_ns or self._share:  # else the pairs are of another time, when recording found the caches colder
                cost_ns = max(cost_ns, kind.sure_excess_ns + kind.passed.usual_ns())
        if step.number:  # the first has the search for its model, which came before it began
            cost_ns = min(cost_ns, duration_ns)
        kind.plain_ns.append(max(duration_ns - cost_ns, 0))
        if self._share and (costs is kind.recorded or costs.count % _REVIEW_EVERY == 0):
            self._review(kind, self._share, step.start_ns + duration_ns)
        before_ns, self._accounted_sender_ns = self._accounted_sender_ns, self._sender_ns
        return cost_ns, self._accounted_sender_ns - before_ns

    def _review(self, kind: _Kind, share: float, now_ns: int) -> None:
        since_ns, sender_ns = self._window = self._window or (now_ns, self._sender_ns)
        if now_ns - since_ns > _SENDER_WINDOW_NS:
            self._sender_share = (self._sender_ns - sender_ns) / (now_ns - since_ns)
            self._window = None
        plain_ns, passed_ns = max(_median(kind.plain_ns), 1), kind.passed.usual_ns()
        price_ns = max(kind.recorded.usual_ns() - passed_ns, kind.sure_excess_ns, 1)
        fixed = passed_ns / plain_ns + self._sender_share
        # Some steps are always passed over, since only they show a cost that the clocks cannot see.
        most = 0.5 if len(kind.excess_ns) < _ENOUGH_PAIRS else 0.95
        kind.rate = min(max(share - fixed, _LEAST_PART * share) * plain_ns / price_ns, most)
        if fixed > 2 * share and kind.passed.count > 4 * _REVIEW_EVERY:
            self._notes.once(
                "over budget",
                f"budget={share:g} cannot be met: the steps that are not recorded already cost {fixed:.1%}. "
                "The tracer still records some steps, which adds at most a tenth of the budget.",
            )
