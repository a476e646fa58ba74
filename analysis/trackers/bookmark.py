"""The file that says how far an export has come, so that the next one goes on from there."""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from analysis.trackers.choice import Defaults
from analysis.trackers.tail import Position
from analysis.trackers.tracker import Memo
from tracer.protocol import files

_VERSION = 1


@dataclass
class Bookmark:
    run: str
    request: str
    defaults: Defaults
    batches: int = 0
    positions: dict[str, dict[str, Position]] = field(default_factory=dict)
    """For each feed and writer."""
    in_flight: dict[str, dict[str, int]] = field(default_factory=dict)
    """While a batch is being written: its number of rows, for each feed and writer."""
    keys: dict[str, str] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)
    """What the run's optimizers train."""
    takes_turns: bool = False
    memo: Memo = field(default_factory=dict)

    def save(self, path: Path) -> None:
        with files.replacing(path) as draft:
            draft.write_text(json.dumps(dict(vars(self), version=_VERSION), default=vars))
            files.sync(draft)


def load(path: Path) -> Bookmark | None:
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("version") == _VERSION:
            return Bookmark(**fields | dict(defaults=Defaults(**fields["defaults"])))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise ValueError(
        f"{path} is damaged, or was written by a newer nodetrace. Delete it to export the run from its start."
    )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Two exports at once would each write every step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another `collector export` is writing to the same place: it holds {lock.name}") from None
        yield
