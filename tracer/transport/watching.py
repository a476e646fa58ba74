"""What the watcher does: it reports a step that takes too long, and how the job has ended if the job cannot."""

import contextlib
import os
import select
import time
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import psutil

from tracer.core.notes import say
from tracer.protocol import endpoints, paths
from tracer.protocol import place_file as cell
from tracer.protocol.messages import encode
from tracer.protocol.place_file import PlaceFile
from tracer.protocol.places import Place, describe_stall, first_rank
from tracer.protocol.tables import FORMAT_VERSION
from tracer.transport import delivery
from tracer.transport.introduction import Introduction
from tracer.transport.outbox import Outbox
from tracer.transport.spool import Spool

_LOOK_EVERY_MS = 250
_SILENT_AFTER_NS = 1_500_000_000
"""If the job's sender has not run for this long, the program holds the GIL."""
_LONGEST_EXCUSE_NS = 1800 * 10**9
_TIMES_USUAL, _TIMES_LONGEST = 10, 2
_STEPS_TO_KNOW_THE_USUAL = 2
_WITHOUT_A_USUAL_NS = 600 * 10**9
_MOST_STALLS = 5
_MOST_UNCLEAR_ANSWERS = 3
_ASK_FOR_S = 1.0
_PATIENCE_S = 3.0
_SIGNAL_STATUSES = (129, 130, 143)
"""By convention, a program exits with one of these after SIGHUP, SIGINT or SIGTERM."""


class Watch:
    def __init__(self, job_pid: int, place_file: int, job_end: "select.poll") -> None:
        self._file = PlaceFile(place_file)
        self._cells = self._file.cells
        self._job_end = job_end
        self._job: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._job = psutil.Process(job_pid)
        self._rss_bytes: int | None = None
        self._stalls = self._unclear_answers = self._excused_ns = self._asked_ns = self._alive_ns = 0

    def run(self, gone_at_ns: int | None) -> None:
        while self._cells[cell.ENDING] <= cell.RUNNING and self._is_running():
            if self._cells[cell.ENDING] == cell.RUNNING:
                self._look()
            gone_at_ns = None
            if self._job_end.poll(_LOOK_EVERY_MS):
                gone_at_ns = perf_counter_ns()
                time.sleep(0.05)  # the pipe closes a moment before the process has ended
        self._file.read_new_lines()
        if self._cells[cell.ENDING] == cell.RUNNING:
            self._report_kill(gone_at_ns or perf_counter_ns())
        elif self._cells[cell.ENDING] > 0:
            self._report_status(self._cells[cell.ENDING])

    def _is_running(self) -> bool:
        try:
            if not (self._job and self._job.is_running() and self._job.status() != psutil.STATUS_ZOMBIE):
                return False
            if self._job.status() == psutil.STATUS_STOPPED:  # by Ctrl-Z, a scheduler or a debugger
                self._excused_ns = perf_counter_ns()
            if rss_bytes := self._job.memory_info().rss:
                self._rss_bytes, self._alive_ns = rss_bytes, perf_counter_ns()
        except psutil.Error:
            return False
        return True

    def _look(self) -> None:
        cells, now_ns = self._cells, perf_counter_ns()
        began_ns, limit_ns = cells[cell.STEP_BEGAN_NS], self._limit_ns()
        # A long validation at level 0 is one step, so an excuse runs out only if nothing else happens.
        excused_ns = max(cells[cell.EXCUSED_NS], self._excused_ns)
        is_overdue = now_ns - cells[cell.SINCE_NS] > _LONGEST_EXCUSE_NS and cells[cell.PHASE] != cell.IDLE
        is_late = 0 < limit_ns < now_ns - max(began_ns, 0 if is_overdue else excused_ns)
        is_news = is_late and cells[cell.STALLED_STEP] != began_ns and self._stalls < _MOST_STALLS
        is_silent = now_ns - cells[cell.HEARTBEAT_NS] > _SILENT_AFTER_NS
        if (is_news or is_silent) and now_ns - self._asked_ns > _ASK_FOR_S * 1e9:
            self._asked_ns = now_ns
            self._file.read_new_lines()
            place = self._file.place()
            places = self._exchange(place, wants_all=is_news)
            if is_news:
                self._judge_stall(place, places, began_ns, is_overdue)

    def _limit_ns(self) -> int:
        """How long the current step may take; 0 for no limit."""
        cells = self._cells
        least_ns = cells[cell.STALL_AFTER_S] * 10**9
        if cells[cell.TIMED_STEPS] < _STEPS_TO_KNOW_THE_USUAL:
            return least_ns and max(least_ns, _WITHOUT_A_USUAL_NS)
        usual_ns, longest_ns = cells[cell.USUAL_STEP_NS], cells[cell.LONGEST_STEP_NS]
        return least_ns and max(least_ns, _TIMES_USUAL * usual_ns, _TIMES_LONGEST * longest_ns)

    def _exchange(self, place: Place, wants_all: bool) -> list[Place]:
        """Tells the collector where the job is. It answers with the places of all ranks."""
        label = self._file.label
        if label["join"]:
            return []
        if not label.get("has_first_row"):  # without it, no reader finds the run
            facts = dict(run=label["run"], rank=label["rank"], stream=os.urandom(8).hex(), collector=label["endpoint"])
            outbox = _outbox(Path(label["spool"]).with_name(facts["stream"]), facts, dict(runs=[label["first_row"]]))
            with contextlib.suppress(OSError, ValueError):
                delivery.deliver(outbox, None, None, force=True, patience_s=_ASK_FOR_S)
                label["has_first_row"] = True
        address = {name: label[name] for name in ("run", "stream", "rank")}
        answer = endpoints.ask(label["endpoint"], "place", _ASK_FOR_S, **address, place=place, wants_all=wants_all)
        return list(answer.get("places", [])) if answer else []

    def _judge_stall(self, place: Place, places: list[Place], began_ns: int, is_overdue: bool) -> None:
        """Of many ranks that stand still, one speaks: the one that the others wait for, or else the lowest."""
        label, now_ns = self._file.label, perf_counter_ns()
        if not is_overdue and any(other["excuse"] for other in places if other["rank"] != label["rank"]):
            self._excused_ns = now_ns
            return
        first = first_rank(places)
        if first is None and len(places) > 1 and self._unclear_answers < _MOST_UNCLEAR_ANSWERS:
            self._unclear_answers += 1  # the others may not have waited for long enough to tell
            return
        self._cells[cell.STALLED_STEP], self._unclear_answers = began_ns, 0
        self._stalls += 1
        if first is None and places:
            first = min(other["rank"] for other in places)
        if first in (None, label["rank"]):
            seconds = (now_ns - began_ns) / 1e9, self._cells[cell.USUAL_STEP_NS] / 1e9
            is_guess = len(places) > 1 and all(other["in_collective"] for other in places)
            text = describe_stall(place | dict(rank=label["rank"]), *seconds)
            text += " If training is over, call tracer.finish() there." * (place["phase"] == "outside")
            text += " Each rank waits in a collective, so the cause may be another rank." * is_guess
            say(f"{text}\n  next           collector where {label['run']}{label['dir_flag']}")

    def _report_kill(self, gone_at_ns: int) -> None:
        place: Place = self._file.place(gone_at_ns) | dict(event="end", rss_bytes=self._rss_bytes)
        # Its last sign of life, since the other ranks may fail sooner than we notice that it is gone.
        alive_ns = max(self._alive_ns, self._cells[cell.SINCE_NS], self._cells[cell.HEARTBEAT_NS])
        time_ns = max(place["time_ns"] - (gone_at_ns - alive_ns), self._file.label["first_row"]["time_ns"] + 1000)
        last_row = _last_row("crashed", "killed", "killed") | dict(time_ns=time_ns)
        first_rows = [] if self._file.label.get("has_first_row") else [self._file.label["first_row"]]
        self._deliver(dict(places=[place], runs=[*first_rows, last_row]))

    def _report_status(self, status: int) -> None:
        row = _last_row("finished", f"exit status {status}", "stopped" if status in _SIGNAL_STATUSES else "failed")
        try:
            spool = Spool.load(Path(self._file.label["spool"]))
        except FileNotFoundError:
            self._deliver(dict(runs=[row]))
            return
        with contextlib.closing(spool):  # the collector is away, and the job has left its last rows there
            last = spool.label["last"] | dict(runs=spool.label["last"]["runs"] + 1)
            spool.write("runs", last["runs"], encode([row]), b"")
            spool.relabel(last=last, ending=row)

    def _deliver(self, tables: dict[str, list[dict[str, Any]]]) -> None:
        """As a stream of its own, unless the job's has never joined its run, and so has sent nothing."""
        label, own = self._file.label, Path(self._file.label["spool"])
        directory = own.with_name(paths.watcher_stream(own.name))
        facts = {name: label.get(name) for name in ("run", "rank", "join", "collector", "store")}
        facts |= dict(stream=label["stream"] if label["join"] else directory.name, ending=tables["runs"][-1])
        outbox = _outbox(directory, facts | dict(place=tables.get("places", [None])[0]), tables)
        if not (label["collector"] or own.parents[1].is_dir()):
            return  # the store has been deleted
        try:
            delivery.deliver(outbox, None, None, force=True, patience_s=_PATIENCE_S if label["collector"] else None)
        except (OSError, ValueError):
            delivery.leave_spool(outbox, Introduction(), label["run"])


def _outbox(directory: Path, label: dict[str, Any], tables: dict[str, list[dict[str, Any]]]) -> Outbox:
    outbox = Outbox(Spool(directory, label), memory_limit=1 << 24, spool_limit=1 << 24)
    for table, rows in tables.items():
        outbox.put(table, encode(rows), b"", force=True)
    return outbox


def _last_row(state: str, reason: str, outcome: str) -> dict[str, Any]:
    return dict(state=state, reason=reason, outcome=outcome, time_ns=time.time_ns(), format_version=FORMAT_VERSION)
