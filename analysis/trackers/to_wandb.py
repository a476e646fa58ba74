"""Logs to a run of Weights & Biases. W&B's own variables and settings choose the mode, the project and the login."""

import contextlib
import html
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb
from wandb import Histogram, Html, Settings  # by name, since a directory of W&B's runs can be imported as `wandb` too

from analysis.info import RunInfo
from analysis.trackers.keys import KeyRules
from analysis.trackers.tracker import Batch, Memo, bookmark_name, describe_run

_AXIS = "step"
"""W&B drops a row whose own `_step` goes back. With an axis of our own, it takes the rows that reach the store late."""


class WandB:
    key_rules = KeyRules(
        refused=r"[^\w./-]", reserved=(_AXIS, "_step", "_timestamp", "_runtime", "_wandb"), ignores_case=True
    )

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._memo: Memo = {}
        self._run: Any = None

    def bookmark_path(self, run: str, request: str) -> Path:
        destination = [os.environ.get(f"WANDB_{name}") for name in ("BASE_URL", "ENTITY", "PROJECT", "MODE")]
        return self._directory / "wandb" / bookmark_name(run, request, destination)

    def still_has(self, memo: Memo) -> bool:
        """W&B holds its latest rows in memory, and does not say which of them an export that was killed has lost."""
        return bool(memo["is_finished"])

    def open(self, run: str, info: RunInfo, memo: Memo) -> str:
        self._memo = memo
        memo.setdefault("id", f"{run[:50]}-{os.urandom(3).hex()}")
        memo.setdefault("next_row", 0)
        memo["is_finished"] = False
        # W&B would take this process's output, machine and code for those of the training.
        settings = Settings(
            console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True, save_code=False, quiet=True
        )
        with _explaining():
            self._run = wandb.init(
                dir=self._directory,
                id=memo["id"],
                name=os.environ.get("WANDB_NAME") or info.name or run,
                config=describe_run(run, info),
                resume="allow",
                settings=settings,
            )
            self._run.define_metric(_AXIS, hidden=True)
            self._run.define_metric("*", step_metric=_AXIS, step_sync=False)
        return str(Path(self._run.dir).parent if self._run.offline else self._run.url)

    def write(self, batch: Batch) -> None:
        number = self._memo["next_row"]
        with _explaining():
            for row in _rows(batch):
                number = max(number, row[_AXIS])  # the same as the step, until a step needs a second row
                self._run.log(row, step=number, commit=True)
                number += 1
        self._memo["next_row"] = number

    def close(self, outcome: str) -> None:
        with _explaining():
            self._run.finish(exit_code=int(outcome in ("failed", "killed")))
        self._memo["is_finished"] = True


def _rows(batch: Batch) -> list[dict[str, Any]]:
    """One for each step, and another if a step has two values of one series."""
    entries: list[tuple[str, int, int, Any]] = list(batch.scalars.itertuples(index=False, name=None))
    for key, step, time_ns, edges, counts in batch.histograms:
        entries.append((key, step, time_ns, Histogram(np_histogram=(counts, edges))))
    for key, step, time_ns, text in batch.texts:  # a string is in the run's summary, but only HTML gets a panel
        panel = Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
        entries += [(key, step, time_ns, text), (f"{key}.html", step, time_ns, panel)]
    rows = defaultdict[int, list[dict[str, Any]]](list)
    for key, step, time_ns, value in entries:
        row = next((row for row in rows[step] if key not in row), None)
        if row is None:
            rows[step].append(row := {_AXIS: step, "_timestamp": time_ns / 1e9})
        row[key] = value
    return [row for step in sorted(rows) for row in rows[step]]


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except wandb.Error as error:
        raise OSError(f"W&B says: {error}") from None


def make_tracker(directory: Path | None) -> WandB:
    return WandB(directory or Path(os.environ.get("WANDB_DIR") or ".").absolute())
