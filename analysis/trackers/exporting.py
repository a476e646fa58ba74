"""Moves a run's rows to a tracker in batches, each row once."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from analysis import training
from analysis.info import SILENT_FOR_S, RunInfo, read_info
from analysis.source import Source
from analysis.trackers import bookmark as bookmarks
from analysis.trackers.bookmark import Bookmark
from analysis.trackers.choice import Choice, Request, decide
from analysis.trackers.keys import Keys
from analysis.trackers.series import FEEDS, TURNS, Series
from analysis.trackers.tail import Piece, Tail
from analysis.trackers.tracker import Tracker

BATCH_ROWS = 100_000
"""Of each table."""
POLL_S = 2.0
"""Longer than a collector takes to commit, so that one more look after a run's end finds its last rows."""

Say = Callable[[str], None]


class Export:
    """Example:

    with opened(source, load_tracker("tensorboard", Path("logs")), Request(), print) as export:
        export.catch_up()
    """

    def __init__(
        self, source: Source, tracker: Tracker, request: Request, bookmark: Bookmark, path: Path, say: Say
    ) -> None:
        self._source = source
        self._tracker = tracker
        self._bookmark = bookmark
        self._path = path
        self._say = say
        self._said: set[str] = set()
        self._choice = Choice(source, request, bookmark.defaults)
        self._series = Series(source, self._choice, bookmark.defaults, Keys(tracker.key_rules, bookmark.keys))
        self._tails = {
            feed: Tail(source, table, columns, bookmark.positions.setdefault(feed, {}))
            for feed, (table, columns) in FEEDS.items()
        }
        self.written = Counter(points=0, histograms=0, alarms=0)
        self.outcome = "live"
        """The run's outcome, once all of its rows are written."""
        self.address = tracker.open(source.id, read_info(source), bookmark.memo)
        bookmark.save(path)

    def catch_up(self, stop: threading.Event | None = None) -> None:
        """Writes what the store has now."""
        info = read_info(self._source)
        while not (stop and stop.is_set()):
            if not self._write_batch():
                self.outcome = "live" if info.state == "live" else info.outcome
                break
        self._say_what_differs(info)

    def follow(self, stop: threading.Event) -> None:
        """Writes rows as they come, until the run has ended or `stop` is set."""
        was_live = False
        while not stop.is_set():
            self.catch_up(stop)
            if self.outcome != "live" and not was_live:
                return
            was_live = self.outcome == "live"
            stop.wait(POLL_S)

    def close(self) -> None:
        self._tracker.close(self.outcome)
        if not self._bookmark.in_flight:  # or else the file already says that a batch was cut short
            self._bookmark.save(self._path)

    def _say_what_differs(self, info: RunInfo) -> None:
        """What the user may miss in the tracker: what was left out, and what has another name."""
        notes = self._choice.left_out(info)
        names = ((series.partition(":")[2], key) for series, key in self._bookmark.keys.items())
        if renamed := next(((name, key) for name, key in names if name != key), None):
            notes.append(
                "some names are in use already, or the tracker does not allow them. "
                f"For example, {renamed[0]!r} is written as {renamed[1]!r}."
            )
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                self._say(note)

    def _write_batch(self) -> bool:
        """Returns whether there may be more to write."""
        bookmark, is_repeat = self._bookmark, bool(self._bookmark.in_flight)
        pieces, has_more = self._next_rows()
        if not any(pieces.values()):
            return False
        rows = {feed: pa.concat_tables([tail.no_rows, *pieces[feed].values()]) for feed, tail in self._tails.items()}
        batch = self._series.batch(rows, bookmark.batches, is_repeat)
        # If we are killed from here on, the next export makes the same batch, and marks it as a repeat.
        bookmark.in_flight = {feed: {writer: len(own) for writer, own in pieces[feed].items()} for feed in pieces}
        bookmark.save(self._path)
        self._tracker.write(batch)
        for feed, counts in bookmark.in_flight.items():
            for writer, count in counts.items():
                self._tails[feed].advance(writer, count)
        bookmark.in_flight = {}
        bookmark.batches += 1
        bookmark.save(self._path)
        self.written.update(points=len(batch.scalars), histograms=len(batch.histograms), alarms=len(batch.texts))
        return has_more

    def _next_rows(self) -> tuple[dict[str, dict[str, pa.Table]], bool]:
        """The rows for each feed and writer, and whether there may be more."""
        if in_flight := self._bookmark.in_flight:
            again = {feed: self._tails[feed].peek(counts) for feed, counts in in_flight.items()}
            return {feed: {writer: piece.rows for writer, piece in own.items()} for feed, own in again.items()}, True
        pieces = {feed: tail.peek(BATCH_ROWS) for feed, tail in self._tails.items() if feed != TURNS}
        pieces[TURNS] = self._tails[TURNS].peek(BATCH_ROWS) if self._takes_turns(pieces["steps"]) else {}
        # All stop at one step. Otherwise one writer's late steps would precede another's early ones, and TensorBoard
        # takes a step that goes back for a restart, and hides the later ones.
        ends = [
            piece.rows["step"].to_numpy().max() for own in pieces.values() for piece in own.values() if piece.is_cut
        ]
        last_step = min(ends, default=np.inf)
        rows = {
            feed: {writer: _up_to(piece, last_step) for writer, piece in own.items()} for feed, own in pieces.items()
        }
        return {feed: {writer: part for writer, part in own.items() if len(part)} for feed, own in rows.items()}, bool(
            ends
        )

    def _takes_turns(self, steps: dict[str, Piece]) -> bool:
        """True once the run has optimizers that take turns, as a GAN's do."""
        bookmark = self._bookmark
        if steps and not bookmark.takes_turns:
            trained = {name for piece in steps.values() for name in piece.rows["trains"].unique().to_pylist() if name}
            bookmark.trained = sorted({*bookmark.trained, *trained})
            if len(bookmark.trained) > 1:
                bookmark.takes_turns = bool(training.summary(self._source).trains.notna().any())
        return bookmark.takes_turns


@contextlib.contextmanager
def opened(source: Source, tracker: Tracker, request: Request, say: Say, follows: bool = False) -> Iterator[Export]:
    """Begins an export, or goes on with an earlier one to the same place."""
    if follows:
        _wait_for_rank_0(source)
    info = read_info(source)
    if not (follows and info.state == "live"):  # a live run may yet get what was asked for
        request.check(source)
    path = tracker.bookmark_path(source.id, str(request))
    with bookmarks.locked(path):
        bookmark = bookmarks.load(path)
        if bookmark and not tracker.still_has(bookmark.memo):
            say("the earlier export was deleted, or did not end cleanly, so this one begins again at the first step.")
            bookmark = None
        if not bookmark:
            bookmark = Bookmark(source.id, str(request), decide(source, info, request, takes_every_step=follows))
        if (bookmark.run, bookmark.request) != (source.id, str(request)):
            raise ValueError(
                f"{path.parent} has run {bookmark.run}, exported with {bookmark.request or 'no filter'}, and the "
                "curves would be mixed. Give -o another directory, or delete this one."
            )
        with contextlib.closing(Export(source, tracker, request, bookmark, path, say)) as export:
            yield export


def _wait_for_rank_0(source: Source) -> None:
    """The lowest rank gets the plain names, and in a run's first moments it may not have come yet."""
    give_up_at = time.monotonic() + SILENT_FOR_S
    while (info := read_info(source)).state == "live" and 0 not in info.ranks and time.monotonic() < give_up_at:
        if time.time() - info.start_ns / 1e9 > SILENT_FOR_S:
            return
        time.sleep(0.5)


def _up_to(piece: Piece, last_step: float) -> pa.Table:
    """The rows before the first one of a later step."""
    later = np.flatnonzero(piece.rows["step"].to_numpy() > last_step)
    return piece.rows.slice(0, later[0]) if len(later) else piece.rows
