"""Keeps the job's place up to date: its step, its phase and its node."""

import statistics
import threading
from collections import Counter, deque
from collections.abc import Sequence
from time import perf_counter_ns

from tracer.protocol import place_file as cell
from tracer.protocol.place_file import NO_NODE, NODE, SINCE_NS, PlaceFile

_MOST_SHAPES = 1000


class CurrentPlace:
    """The hooks write here, with one or two stores for each event. The kernel writes to `cells` by itself."""

    def __init__(self) -> None:
        self._use(PlaceFile())
        self.cells[NODE], self.cells[cell.BATCH_STEP], self.cells[cell.STALLED_STEP] = NO_NODE, -1, -1
        self.cells[SINCE_NS] = self.cells[cell.STEP_BEGAN_NS] = perf_counter_ns()
        self.thread_id = threading.get_ident()
        """Of the thread that began the latest step."""
        self._steps = 0
        self._recent_steps_ns: deque[int] = deque(maxlen=50)
        self._shapes: dict[bool, Counter[tuple[int, ...]]] = {True: Counter(), False: Counter()}
        self._is_training = True

    def share(self, descriptor: int) -> None:
        """From now on the place is in this file."""
        self._use(self.file.copy_to(descriptor))

    def unshare(self) -> None:
        """For when the run has ended, or in a forked child."""
        cells = self.cells.tolist()
        self._use(PlaceFile())
        for at, value in enumerate(cells):
            self.cells[at] = value

    def begin_step(self, number: int) -> None:
        cells, now_ns = self.cells, perf_counter_ns()
        # The first step starts workers and fills caches, so it says nothing of the others.
        if self._steps > 1 and cells[cell.EXCUSED_NS] < cells[cell.STEP_BEGAN_NS]:
            took_ns = now_ns - cells[cell.STEP_BEGAN_NS]
            self._recent_steps_ns.append(took_ns)
            cells[cell.TIMED_STEPS] += 1
            if took_ns > cells[cell.LONGEST_STEP_NS]:
                cells[cell.LONGEST_STEP_NS], cells[cell.USUAL_STEP_NS] = took_ns, self.usual_step_ns()
        self._steps += 1
        cells[cell.PHASE_CHANGES] = 0
        cells[cell.STEP], cells[cell.STEP_BEGAN_NS], cells[SINCE_NS] = number, now_ns, now_ns
        self.thread_id = threading.get_ident()

    def expect_step(self, number: int) -> None:
        """The program is fetching the batch of a step that has not begun."""
        self.cells[cell.STEP] = number

    def set_followed(self, is_followed: bool) -> None:
        """Says whether the modules of this step are hooked. If not, a place without a node may be inside a model."""
        self.cells[cell.IS_FOLLOWED] = is_followed

    def enter(self, node_index: int) -> None:
        self.cells[NODE], self.cells[SINCE_NS] = node_index, perf_counter_ns()

    def set_phase(self, phase: int, node_index: int = NO_NODE) -> tuple[int, int]:
        """Returns the arguments with which to go back."""
        cells = self.cells
        before = cells[cell.PHASE], cells[NODE]
        cells[cell.PHASE], cells[NODE], cells[SINCE_NS] = phase, node_index, perf_counter_ns()
        cells[cell.PHASE_CHANGES] += 1
        return before

    def note_batch(self, shape: Sequence[int], is_training: bool) -> None:
        """The shape of a model's first input. Only a step's first call counts."""
        cells, sizes, counts = self.cells, tuple(shape[: cell.MAX_BATCH_AXES]), self._shapes[is_training]
        if cells[cell.BATCH_STEP] != cells[cell.STEP]:
            cells[cell.BATCH_STEP], cells[cell.BATCH_AXES], self._is_training = (
                cells[cell.STEP],
                len(sizes),
                is_training,
            )
            for axis, size in enumerate(sizes):
                cells[cell.BATCH_SIZES + axis] = size
            if len(counts) < _MOST_SHAPES or sizes in counts:
                counts[sizes] += 1

    def usual_batch_shape(self) -> list[int] | None:
        """The commonest in the current mode, and of equally common ones the first."""
        counts = Counter(dict(self._shapes[self._is_training]))
        return list(counts.most_common(1)[0][0]) if counts.total() > 1 else None

    def usual_step_ns(self) -> int:
        return int(statistics.median(self._recent_steps_ns.copy() or [0]))

    def _use(self, file: PlaceFile) -> None:
        self.file, self.cells = file, file.cells
