"""Compares the ranks' rows of `replicas`, and words the alarm for parameters that have drifted apart."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from collector.store import parquet
from tracer.protocol import paths
from tracer.protocol.alarms import alarm_text, short_line

ALARM_ID = 1000
"""Above those that a rank gives to its own alarms."""
_TOLERANCE = 1e-6
"""Of the norm. Ranks on unlike hardware may round differently."""
_MOST_CHARACTERS = 4096
Row = dict[str, Any]


class _Pair(NamedTuple):
    """One parameter at one update, on a rank and on the lowest rank of its group."""

    reference: Row
    own: Row

    @property
    def gap(self) -> float:
        return float(abs(self.own["fingerprint"] - self.reference["fingerprint"]))

    @property
    def differs(self) -> bool:
        return bool(self.gap > _TOLERANCE * self.reference["norm"])

    @property
    def shares_gradient(self) -> bool:
        return bool(self.own["gradient_fingerprint"]) and (
            self.own["gradient_fingerprint"] == self.reference["gradient_fingerprint"]
        )


def find_drift(root: Path, run: str) -> Row | None:
    """The row of `alarms` for the earliest drift. It reads the store, as other collectors may have the other ranks."""
    by_look: dict[tuple[int, int], list[_Pair]] = defaultdict(list)
    for pair in _pairs(read_rows(root, run, "replicas")):
        by_look[pair.own["update"], pair.own["rank"]].append(pair)
    for (_, rank), pairs in sorted(by_look.items()):
        at_start = {pair.own["node"]: pair for pair in by_look.get((0, rank), ())}
        found = _judge(pairs, at_start)
        if found:
            return _alarm(pairs, *found)
    return None


def read_rows(root: Path, run: str, table: str) -> list[Row]:
    while True:
        with contextlib.suppress(FileNotFoundError):  # a live file has been sealed meanwhile
            return [row for file in paths.table_files(root, table, run) for row in parquet.read(file.path).to_pylist()]


def _pairs(rows: list[Row]) -> Iterator[_Pair]:
    by_parameter: dict[tuple[Any, ...], dict[int, Row]] = defaultdict(dict)
    for row in rows:
        if None not in (row["update"], row["node"], row["fingerprint"], row["norm"]):
            by_parameter[row["update"], row["node"], row["ddp_group"]].setdefault(row["rank"], row)
    for by_rank in by_parameter.values():
        reference, *others = (by_rank[rank] for rank in sorted(by_rank))
        yield from (_Pair(reference, row) for row in others)


def _judge(pairs: list[_Pair], at_start: dict[str, _Pair]) -> tuple[list[_Pair], str] | None:
    """The parameters that differ although they should not, and what to change. Shards, and the separate models of an
    ensemble, differ too. But DDP does not hold them, and their gradients are not averaged."""
    differing = [pair for pair in pairs if pair.differs]
    in_ddp = [pair for pair in differing if pair.own["ddp_group"] is not None]
    if any(not pair.shares_gradient for pair in in_ddp):
        return (
            in_ddp,
            "Their gradients are not averaged. Call the DDP wrapper and not its .module, and run the last "
            "backward() of each update outside no_sync().",
        )
    averaged = [pair for pair in differing if pair.shares_gradient]
    if in_ddp or (averaged and 2 * sum(pair.shares_gradient for pair in pairs) > len(pairs)):
        fix = (
            "Their gradients are equal. Start all ranks from the same weights, and give them the same rate and updates."
        )
        return in_ddp or averaged, fix
    if at_start and any(pair.shares_gradient for pair in pairs) and not any(pair.differs for pair in at_start.values()):
        starts = ((pair, at_start.get(pair.own["node"])) for pair in differing)
        left_out = [pair for pair, start in starts if start and not start.own["is_constant"]]
        if left_out:
            return (
                left_out,
                "They began equal. Average their gradients over the ranks, as you do for the other parameters.",
            )
    return None


def _alarm(pairs: list[_Pair], drifted: list[_Pair], fix: str) -> Row:
    worst = max(drifted, key=lambda pair: pair.gap / (pair.reference["norm"] or 1))
    row: Row = {
        name: value[:_MOST_CHARACTERS] if isinstance(value, str) else value for name, value in worst.own.items()
    }
    other = worst.reference["rank"]
    owners = [pair.own["node"][:_MOST_CHARACTERS].split(".")[:-1] for pair in drifted]
    modules = [(pair.own["module"] or "")[:_MOST_CHARACTERS].split(".") for pair in drifted]
    details = [
        (short_line(row["file"], row["line"]), row["code"] or ""),
        ("parameters", f"{len(drifted)} of the {len(pairs)} compared, after {row['update']} updates"),
        ("most of all", f"{row['node']}, by about {worst.gap / (worst.reference['norm'] or 1):.2g} of its norm"),
        ("fix", fix),
    ]
    message = alarm_text(
        f"parameters that should be equal differ between ranks {other} and {row['rank']}", row["step"], details
    )
    place = dict(node=_common_path(owners) or "/step", module=_common_path(modules), phase="update")
    facts = dict(alarm_id=ALARM_ID, count=1, kind="replica_drift", op="step", position=0, message=message)
    return place | facts | {name: row[name] for name in ("step", "rank", "file", "line")}


def _common_path(paths_in_parts: list[list[str]]) -> str:
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths_in_parts, strict=False))
    return ".".join(parts[0] for parts in shared)
