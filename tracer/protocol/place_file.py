"""The file in which a job keeps its place, so that its watcher can read it while the job hangs, and after it has died.

It has no name. It begins with cells of 64 bits, which the job maps into memory and writes with plain stores. A region
for the latest look at the job's stack follows, and then lines of JSON that the job appends.
"""

import contextlib
import json
import mmap
import os
import time
from typing import Any

from tracer.protocol.places import Place

NODE, SINCE_NS, ENDING, PHASE, STEP, IS_FOLLOWED, STEP_BEGAN_NS, HEARTBEAT_NS = range(8)
"""kernel.h and watcher.py know the first three. Times are those of `time.perf_counter_ns`."""
STALL_AFTER_S, TIMED_STEPS, USUAL_STEP_NS, LONGEST_STEP_NS, EXCUSED_NS, STALLED_STEP = range(8, 14)
"""EXCUSED_NS is when the job was last seen at work that may take long, such as compiling. Only the watcher writes
STALLED_STEP, which holds the STEP_BEGAN_NS of the step that it last reported."""
PHASE_CHANGES, BATCH_STEP, BATCH_AXES, BATCH_SIZES = range(14, 18)
MAX_BATCH_AXES = 8
CELLS = BATCH_SIZES + MAX_BATCH_AXES
NO_NODE = -1
RUNNING, ENDED = 0, -1
"""Values of the cell ENDING. One above 0 is the status with which the process exits after its run has ended."""
LOOP, BACKWARD, REDUCING, UPDATE, DATA, IDLE = range(6)
"""Values of the cell PHASE. REDUCING is the end of a backward pass, where DDP waits for its gradients."""

_PHASES = {BACKWARD: "backward", REDUCING: "backward", UPDATE: "update", DATA: "data", IDLE: "idle"}
_LOOK_AT, _LINES_AT = 8 * CELLS, 16384
MAX_TEXT_CHARACTERS = 1000


class PlaceFile:
    """Without a descriptor, it is only memory."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = descriptor
        self._memory = bytearray(_LINES_AT) if descriptor is None else mmap.mmap(descriptor, _LINES_AT)
        self.cells = memoryview(self._memory)[:_LOOK_AT].cast("q")
        self.nodes: dict[int, list[Any]] = {}
        """By its index, each node's name, and the file and the line that call it."""
        self.label: dict[str, Any] = {}
        """Whose file this is, and where its rows go."""
        self._end = _LINES_AT
        """How far the watcher has read."""

    def copy_to(self, descriptor: int) -> "PlaceFile":
        # Written out, since a store into a page that a full disk cannot provide would end the job with SIGBUS.
        if os.write(descriptor, self._memory) < _LINES_AT:
            raise OSError("there is no room for a temporary file")
        copy = PlaceFile(descriptor)
        for index, facts in self.nodes.items():
            copy.add_node(index, *facts)
        return copy

    def add_node(self, index: int, name: str, file: str | None, line: int | None) -> None:
        self.nodes[index] = [name[:MAX_TEXT_CHARACTERS], file and file[:MAX_TEXT_CHARACTERS], line]
        self._append([index, self.nodes[index]])

    def relabel(self, **facts: Any) -> None:
        self.label |= facts
        self._append(facts)

    def set_look(self, look: dict[str, Any]) -> None:
        """`look` has columns of a place, and under `since` the value of SINCE_NS for which they hold."""
        text = json.dumps(look).encode() + b"\n"
        if len(text) <= _LINES_AT - _LOOK_AT:
            self._memory[_LOOK_AT : _LOOK_AT + len(text)] = text

    def read_new_lines(self) -> None:
        """For the watcher."""
        assert self.descriptor is not None
        text = os.pread(self.descriptor, max(os.fstat(self.descriptor).st_size - self._end, 0), self._end)
        *lines, unfinished = text.split(b"\n")
        self._end += len(text) - len(unfinished)
        for line in lines:
            try:
                entry = json.loads(line)
            except ValueError:  # the disk was full, and took only a part of it
                continue
            if isinstance(entry, dict):
                self.label |= entry
            else:
                self.nodes[entry[0]] = entry[1]

    def place(self, now_ns: int | None = None) -> Place:
        """As of `now_ns` by the clock of the cells."""
        cells, clock_ns = self.cells.tolist(), time.perf_counter_ns()
        now_ns, offset_ns = now_ns or clock_ns, time.time_ns() - clock_ns
        node, file, line = self.nodes.get(cells[NODE], [None, None, None])
        phase = _PHASES.get(cells[PHASE], "outside" if cells[IS_FOLLOWED] else "untraced")
        shape = cells[BATCH_SIZES : BATCH_SIZES + cells[BATCH_AXES]] if cells[BATCH_STEP] == cells[STEP] else None
        place = dict(step=cells[STEP], phase="forward" if node and cells[PHASE] in (LOOP, UPDATE) else phase, node=node)
        place |= dict(file=file, line=line, in_collective=cells[PHASE] == REDUCING, excuse=None, batch_shape=shape)
        place |= dict(time_ns=now_ns + offset_ns, since_ns=cells[SINCE_NS] + offset_ns)
        place["phase_changes"] = -1 if cells[PHASE] == DATA else cells[PHASE_CHANGES]
        place["is_stalled"] = cells[STALLED_STEP] == cells[STEP_BEGAN_NS]
        with contextlib.suppress(ValueError):  # there is no look yet, or it is being written
            # Given zero bytes, json would import a codec. A fork during that import leaves its lock held in the child.
            look = json.loads(self._memory[_LOOK_AT:_LINES_AT].partition(b"\n")[0].decode())
            lasting = look.pop("lasting")
            place |= lasting | (look if look.pop("since") == cells[SINCE_NS] else {})
        return place

    def _append(self, entry: object) -> None:
        """Two threads call this. The kernel moves the file's offset for each write, so their lines do not overlap."""
        if self.descriptor is not None:
            with contextlib.suppress(OSError):  # the disk is full, so the watcher will lack a name
                os.write(self.descriptor, json.dumps(entry, default=str).encode() + b"\n")
