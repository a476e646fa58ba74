"""Adds to the job's place what only its Python stack can tell."""

import itertools
import re
import sys
import threading
import time
import traceback
from time import perf_counter_ns
from typing import Any

from tracer.core import notebook, source
from tracer.core.adapter import Adapters, Stack
from tracer.core.features import Features
from tracer.core.frames import innermost, stack_from
from tracer.core.notes import Notes
from tracer.core.rows import RowBuffer
from tracer.core.steps import Steps
from tracer.core.threads import Threads
from tracer.protocol import place_file as cell
from tracer.protocol.places import Place, describe

_LOOK_AFTER_NS = 200_000_000
_MOST_MEMORY_ERRORS = 3
_EXCUSES = {
    "compiling": re.compile(r"/torch/_(inductor|dynamo/convert_frame)|/triton/compiler/|/jax/_src/compiler|/numba/"),
    "saving or loading": re.compile(r"/torch/serialization|/safetensors/|/distributed/checkpoint/|/orbax/"),
}
_EXCUSED_FUNCTIONS = {
    "saving or loading": re.compile(
        r"_?(save|load|dump|write)(_\w*)?_(checkpoint|ckpt|pretrained|state|model)s?|_?save"
    ),
    "evaluating": re.compile(r"_?(run_)?(evaluate|evaluation_loop|validate|validation|eval_(loop|model|epoch))"),
}
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|MemoryError|out of memory|can't allocate memory|RESOURCE_EXHAUSTED")


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"[:2000]))


class Stacks:
    """The sender's thread calls `look` a few times a second, unless the program holds the GIL."""

    def __init__(
        self, threads: Threads, steps: Steps, adapters: Adapters, features: Features, rows: RowBuffer, notes: Notes
    ) -> None:
        self._place = threads.place
        self._steps = steps
        self._adapters = adapters
        self._features = features
        self._rows = rows
        self._notes = notes
        self._failure: tuple[object, Place] | None = None
        self._memory_errors = 0
        features.subscribe(self._apply)
        self._apply()

    def _apply(self) -> None:
        """At Python's prompt, nothing tells a step that hangs from a user who thinks."""
        self._place.cells[cell.STALL_AFTER_S] = (
            0 if hasattr(sys, "ps1") and not notebook.shell() else self._features.settings.stall_after
        )

    def look(self) -> None:
        place, now_ns = self._place, perf_counter_ns()
        cells = place.cells
        cells[cell.HEARTBEAT_NS], since_ns = now_ns, cells[cell.SINCE_NS]
        look: dict[str, Any] = dict(since=since_ns, lasting=self._lasting())
        if now_ns - min(since_ns, cells[cell.STEP_BEGAN_NS] + 5 * _LOOK_AFTER_NS) > _LOOK_AFTER_NS:
            look |= self._read(self._running_stack())
        place.file.set_look(look)
        if look.get("excuse") or cells[cell.PHASE] == cell.IDLE:
            cells[cell.EXCUSED_NS] = now_ns
        cells[cell.USUAL_STEP_NS] = place.usual_step_ns()
        self._store_stall()

    def note_failure(self, error: BaseException, node_index: int | None = None) -> None:
        """Keeps the place at which an exception has left the innermost node, in case it ends the run."""
        if self._has_noted(error):
            return
        cells = self._place.cells
        running = cells[cell.NODE]
        cells[cell.NODE] = running if node_index is None else node_index
        self._failure = _identity(error), self._place_of(error)
        cells[cell.NODE] = running
        if not is_out_of_memory(error):
            return
        self._steps.abandon()
        if self._memory_errors < _MOST_MEMORY_ERRORS:
            self._memory_errors += 1
            self._rows.add("places", self._failure[1] | dict(event="out of memory"))

    def write_last_place(self, error: BaseException | None) -> None:
        """`error` is the exception that ends the run."""
        self._place.cells[cell.STALL_AFTER_S] = 0  # the wait for the collector is no part of the last step
        self._store_stall()
        causes: list[BaseException] = []
        while error is not None and all(error is not cause for cause in causes):
            causes.append(error)
            error = error.__cause__ or (error.__context__ if isinstance(error, SystemExit) else None)
        if causes and not any(map(self._has_noted, causes)):
            self.note_failure(causes[-1])
        if causes and self._failure:
            place = self._failure[1]
        else:
            place = self._place.file.place() | self._lasting() | self._read(self._running_stack())
        self._rows.add("places", place | dict(event="end", time_ns=time.time_ns()))

    def _has_noted(self, error: BaseException) -> bool:
        return self._failure is not None and self._failure[0] == _identity(error)

    def _place_of(self, error: BaseException) -> Place:
        entries = list(traceback.walk_tb(error.__traceback__))
        stack = entries[::-1] + (stack_from(entries[0][0].f_back) if entries else [])
        text = f"{type(error).__name__}: {error}"[: cell.MAX_TEXT_CHARACTERS].removesuffix(": ")
        return self._place.file.place() | self._lasting() | self._read(stack) | dict(error=text)

    def _lasting(self) -> dict[str, Any]:
        is_ahead = any(adapter.runs_ahead_of_a_device() for adapter in self._adapters)
        return dict(usual_batch_shape=self._place.usual_batch_shape(), is_host_ahead=is_ahead)

    def _store_stall(self) -> None:
        """The watcher has said it already."""
        cells = self._place.cells
        if cells[cell.STALLED_STEP] >= 0 and not self._notes.has_said(topic := f"stall {cells[cell.STALLED_STEP]}"):
            place = self._place.file.place()
            where = f"at {describe(place)}" if place["is_stalled"] else f"before step {place['step']}"
            self._notes.once(topic, f"a step took far longer than usual, {where}.", is_said=False)

    def _running_stack(self) -> Stack:
        """The training thread's, from its innermost frame. A GPU's backward pass runs on a thread of autograd's own."""
        frames = innermost()
        stack = stack_from(frames.get(self._place.thread_id) or frames.get(threading.main_thread().ident or 0))
        if self._place.cells[cell.PHASE] == cell.BACKWARD:
            others = (stack_from(frame) for thread, frame in frames.items() if thread != self._place.thread_id)
            helpers = [other for other in others if "/torch/" in other[-1][0].f_code.co_filename]
            stack = next(iter(helpers), []) + stack
        return stack

    def _read(self, stack: Stack) -> dict[str, Any]:
        """The columns of a place that the stack gives."""
        is_importing = _is_importing_a_library(stack)
        stack = [entry for entry in stack if not source.is_ours(entry[0].f_code.co_filename)]
        found: dict[str, Any] = {}
        if best := source.best_line(stack):
            found |= dict(file=best[0][: cell.MAX_TEXT_CHARACTERS], line=best[1])
        for adapter in self._adapters:
            found |= adapter.read_stack(stack)
        codes = [frame.f_code for frame, _ in stack]
        excuses = [name for name, files in _EXCUSES.items() if any(files.search(code.co_filename) for code in codes)]
        if self._place.cells[cell.PHASE] != cell.DATA:
            names = {code.co_name for code in codes}
            excuses += [name for name, functions in _EXCUSED_FUNCTIONS.items() if any(map(functions.fullmatch, names))]
        excuses += ["importing"] * is_importing
        return found | (dict(excuse=excuses[0]) if excuses else {})


def _is_importing_a_library(stack: Stack) -> bool:
    """The program's own modules do not count, since one of them may train as it is imported."""
    files = [frame.f_code.co_filename for frame, _ in stack]
    return any(
        caller.startswith("<frozen importlib") and not file.startswith("<") and source.is_installed(file)
        for file, caller in itertools.pairwise(files)
    )


def _identity(error: BaseException) -> object:
    """Keeping the exception would keep its frames and their tensors, and a later one may get its `id`."""
    innermost = [(id(frame), line) for frame, line in traceback.walk_tb(error.__traceback__)][-1:]
    return id(error), type(error), innermost, f"{error}"[:200]
