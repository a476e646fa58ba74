"""What an export needs of a tracker, and what it hands to one."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pandas as pd

from analysis.info import RunInfo
from analysis.trackers.keys import KeyRules

Memo = dict[str, Any]
"""What a tracker wants to know when an export goes on, such as the id of its own run. It is stored as JSON."""


class Histogram(NamedTuple):
    """`counts[i]` values have a log2 of their magnitude from `edges[i]` up to `edges[i + 1]`."""

    key: str
    step: int
    time_ns: int
    edges: list[int]
    counts: list[int]


class Text(NamedTuple):
    key: str
    step: int
    time_ns: int
    text: str


@dataclass(frozen=True)
class Batch:
    number: int
    scalars: pd.DataFrame
    """The columns `key`, `step`, `time_ns` and `value`, in the order of the steps."""
    histograms: list[Histogram]
    texts: list[Text]
    is_repeat: bool
    """True if an export was killed while it wrote this batch, so that the tracker may have some of it."""


class Tracker(Protocol):
    key_rules: KeyRules

    def bookmark_path(self, run: str, request: str) -> Path:
        """Where to record how far the export has come. `request` spells the options that narrow it."""

    def still_has(self, memo: Memo) -> bool:
        """False if the tracker may lack something that the earlier export wrote. The export then begins again."""

    def open(self, run: str, info: RunInfo, memo: Memo) -> str:
        """Begins, or goes on from `memo`, which it keeps up to date. Returns where the user finds the numbers."""

    def write(self, batch: Batch) -> None:
        """A tracker that can lose a batch after this has returned must say so in `still_has`."""

    def close(self, outcome: str) -> None:
        """`outcome` is the run's, and `live` if the tracker does not have all of the run."""


def bookmark_name(run: str, *settings: object) -> str:
    """A file name that differs for each destination and each request."""
    return f"nodetrace-{run}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:12]}.json"


def describe_run(run: str, info: RunInfo) -> dict[str, str]:
    """The facts that a tracker shows beside the numbers. The command line is left out, as it may hold a secret."""
    facts = dict(nodetrace_run=run, host=info.host, git_commit=info.git_commit)
    return {name: value for name, value in facts.items() if value}
