"""`collector export --to`."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from analysis import catalog
from analysis.trackers import exporting, load_tracker
from analysis.trackers.choice import Request
from collector.commands.terminal import complain, print_json, say
from tracer.protocol import paths


def export_to_tracker(
    name: str, output: Path | None, dir: Path | None, run: str | None, request: Request, follow: bool, json: bool
) -> None:
    directory = None if output is None else _directory(output)
    source = catalog.choose(dir, run)
    with contextlib.redirect_stdout(sys.stderr):  # the trackers' libraries print, and --json must stay JSON
        tracker = load_tracker(name, directory)
        with exporting.opened(source, tracker, request, complain, follow) as export, _stop_on_signal() as stop:
            if follow:
                complain(f"following run {source.id} until it ends, or until Ctrl-C. See: {export.address}")
                export.follow(stop)
            else:
                export.catch_up(stop)
    if export.outcome == "live":
        complain("the export has not reached the run's end. The same command goes on from here.")
    if json:
        print_json(dict(run=source.id, to=name, address=export.address, outcome=export.outcome, **export.written))
    else:
        counts = ", ".join(
            f"{count:,} {kind.removesuffix('s' * (count == 1))}" for kind, count in export.written.items()
        )
        say(f"wrote {counts if export.written.total() else 'nothing new'}. See: {export.address}")
    if stop.is_set() and not follow:
        raise KeyboardInterrupt


def _directory(output: Path) -> Path:
    try:
        directory = paths.local_directory(output)
    except ValueError:
        raise ValueError(
            "-o takes a directory on this machine. "
            "To choose a server, set the tracker's own environment variable, such as MLFLOW_TRACKING_URI."
        ) from None
    if str(output) == "-" or (directory.exists() and not directory.is_dir()):
        raise ValueError(f"with --to, -o takes a directory, and {output} is not one")
    return directory


@contextlib.contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first signal lets the batch at hand be written. A second one acts at once."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    earlier = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def on_signal(number: int, frame: object) -> None:
        restore()
        threading.Thread(target=stop.set).start()  # this thread may hold the event's lock

    for number in earlier:
        signal.signal(number, on_signal)
    try:
        yield stop
    finally:
        restore()
