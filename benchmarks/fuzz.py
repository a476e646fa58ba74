"""Fuzzes the collector's decoder with atheris:  fuzz.py [libFuzzer options, such as -max_total_time=60]"""

import io
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

SEPARATOR = b"\xfe\xfd\xfe"


def examples():
    """A valid message of each kind, and a batch of each table."""
    from tracer.protocol import messages
    from tracer.protocol.tables import TABLES

    address = dict(run="r-1", stream="0" * 16, rank=0)
    cells = {"string": "text", "float64": 0.5, "list<int64>": [1, 2], "list<string>": ["a==1"], "binary": None}
    cells["bool"] = True
    found = [
        [messages.header("info")],
        [messages.header("ranks")],
        [messages.header("join", **address, join=dict(key="0" * 32, named=True, ranked=False))],
        [messages.header("set", run="r-1", changes=dict(level=1, include=["a"]), steps=3, reset=False)],
        [messages.header("ping", **address, seal={"runs": 1}, echo=dict(epoch=0, sent={}), name="a", taken=[0, 0])],
    ]
    for name, table in TABLES.items():
        header = messages.header("batch", **address, table=name, seq=1, oldest=True)
        if table.packed:
            found.append([header, b'["node"]', np.zeros(1, table.record_dtype()).tobytes()])
        else:
            row = {column: cells.get(kind, 1) for column, kind in table.columns.items()} | dict(state="live")
            found.append([header, messages.encode([row]), b"x" * ("data" in row)])
    return found


def judge(frames):
    """Whether the message is taken. Anything but a refusal, or a table that Parquet takes, raises."""
    import pyarrow.parquet as pq

    from collector import decoding
    from tracer.protocol import messages

    try:
        header = decoding.decode_header(memoryview(frames[0]))
        if header["type"] == "batch":
            table = decoding.decode_batch(header["table"], header["rank"], [memoryview(part) for part in frames[1:]])
            table.validate(full=True)
            assert table.schema == decoding.SCHEMAS[header["table"]]
            pq.write_table(table, io.BytesIO())
    except decoding.Refusal as refusal:
        messages.header("refusal", refusal=str(refusal))
        return False
    if header["type"] not in ("info", "ranks"):
        assert re.fullmatch(r"[a-z0-9-]+", header["run"])  # it becomes part of a path
    return True


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["collector", "tracer"]):
        import collector.decoding  # noqa: F401
    with tempfile.TemporaryDirectory() as corpus:
        for index, frames in enumerate(examples()):
            Path(corpus, str(index)).write_bytes(SEPARATOR.join(frames))
        atheris.Setup([*sys.argv, corpus], lambda data: judge(data.split(SEPARATOR)))
        atheris.Fuzz()
