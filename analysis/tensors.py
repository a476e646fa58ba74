"""Puts a full tensor, or those that an alarm or a spike kept, together from its chunks."""

from numbers import Integral
from typing import Any

import numpy as np
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from numpy.typing import NDArray

from analysis.errors import NotFound, near
from analysis.selection import node_names, select
from analysis.source import Source, dataset
from tracer.protocol.dtypes import numpy_dtype


def read_tensor(source: Source, node: str, step: int, phase: str, output: int, rank: int) -> NDArray[Any]:
    _check_integers(step=step, output=output, rank=rank)
    if node not in (known := node_names(source)):
        raise NotFound(f"run {source.id} has no node {node!r}. {near(str(node), known)}")
    where = select(source, "tensors", dict(steps=step, phase=phase, rank=rank)).for_arrow()
    where &= (ds.field("node") == node) & (ds.field("output") == output)
    what = f"{phase} tensor {output} of {node} in step {step}, rank {rank}"
    array = _assemble(source, "tensors", where, what)
    if array is None:
        raise NotFound(f"run {source.id} has no {what}. {_what_there_is(source, node)}")
    return array


def read_evidence(source: Source, alarm_id: int, rank: int) -> dict[str, NDArray[Any]]:
    _check_integers(alarm_id=alarm_id, rank=rank)
    where = (ds.field("alarm_id") == alarm_id) & (ds.field("rank") == rank)
    if not source.read("alarms", where, ["alarm_id"]):
        raise NotFound(f"run {source.id} has no alarm {alarm_id} on rank {rank}: run.alarms() lists them")
    return _named_arrays(source, "evidence", where)


def read_batch(source: Source, step: int, rank: int) -> dict[str, NDArray[Any]]:
    _check_integers(step=step, rank=rank)
    arrays = _named_arrays(source, "batches", (ds.field("step") == step) & (ds.field("rank") == rank))
    if arrays:
        return arrays
    kept = source.sql("SELECT DISTINCT step, rank FROM batches ORDER BY ALL").itertuples(index=False)
    places = ", ".join(f"step {step} on rank {rank}" for step, rank in kept)
    advice = "The tracer saw no spike, or neither checked mode nor tracer.configure(keep_batches=True) was on."
    raise NotFound(
        f"run {source.id} has no batch of step {step} on rank {rank}. {(places and f'It has {places}.') or advice}"
    )


def _named_arrays(source: Source, table: str, where: Any) -> dict[str, NDArray[Any]]:
    names = dict.fromkeys(source.read(table, where, ["name"])["name"].to_pylist())
    arrays = {name: _assemble(source, table, where & (ds.field("name") == name), name) for name in names}
    return {name: array for name, array in arrays.items() if array is not None}


def _check_integers(**given: Any) -> None:
    """As a filter, None or a range would stand for several tensors."""
    for name, value in given.items():
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, not {value!r:.100}")
        if abs(int(value)) >= 1 << 63:
            raise ValueError(f"{name} is too large: {value}")


def _assemble(source: Source, table: str, where: Any, what: str) -> NDArray[Any] | None:
    """Reads a row group at a time, and only those that hold a chunk. Of several such tensors, gives the last."""
    array, filled_bytes = None, 0
    for file in dataset([file.path for file in source.files(table)], table).get_fragments(where):
        with pq.ParquetFile(file.path) as parquet:
            keys = [name for name in parquet.schema_arrow.names if name != "data"]
            for group in file.subset(where).row_groups:
                if not parquet.read_row_group(group.id, keys).filter(where):
                    continue
                for chunk in parquet.read_row_group(group.id).filter(where).to_pylist():
                    if array is None or chunk["offset_bytes"] == 0:
                        array, filled_bytes = np.empty(chunk["shape"], numpy_dtype(chunk["dtype"])), 0
                    start, data = chunk["offset_bytes"], np.frombuffer(chunk["data"], np.uint8)
                    array.reshape(-1).view(np.uint8)[start : start + data.size] = data
                    filled_bytes += data.size
    if array is not None and filled_bytes != array.nbytes:
        raise NotFound(f"only {filled_bytes:,} of the {array.nbytes:,} bytes of the {what} have reached the store")
    return array


def _what_there_is(source: Source, node: str) -> str:
    rows = source.read("tensors", ds.field("node") == node, ["step", "phase", "output"]).to_pydict()
    if not rows["step"]:
        return "Full tensors are stored at level 1000000."
    phases, outputs = (", ".join(map(str, sorted(set(rows[name])))) for name in ("phase", "output"))
    return (
        f"This node has tensors between steps {min(rows['step'])} and {max(rows['step'])}: {phases}; output {outputs}."
    )
