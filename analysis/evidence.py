"""The tensors that an alarm kept."""

from typing import Any

import pyarrow.dataset as ds
from numpy.typing import NDArray

from analysis.errors import NotFound
from analysis.source import Source
from analysis.tensors import assemble


def read_evidence(source: Source, alarm_id: int, rank: int) -> dict[str, NDArray[Any]]:
    where = (ds.field("alarm_id") == alarm_id) & (ds.field("rank") == rank)
    if not source.read("alarms", where, ["alarm_id"]):
        raise NotFound(f"run {source.id} has no alarm {alarm_id} on rank {rank}: run.alarms() lists them")
    names = dict.fromkeys(source.read("evidence", where, ["name"])["name"].to_pylist())
    arrays = {name: assemble(source, "evidence", where & (ds.field("name") == name), name) for name in names}
    return {name: array for name, array in arrays.items() if array is not None}
