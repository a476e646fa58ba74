"""How much one collector takes: rows, tensors and senders. Its CPU time includes sealing."""

import argparse
import os
import time

import pyarrow.parquet as pq
from processes import cpu_seconds, end, peak_bytes, scratch, start_daemon
from senders import Load, send

from tracer.protocol.messages import CHUNK_BYTES

CASES = {
    "rows": (8, Load("values", 500)),
    "paced": (8, Load("values", 80, every_s=0.25)),
    "small": (8, Load("values", 2500, batch_rows=100)),
    "tensors": (8, Load("tensors", 250, batch_rows=1)),
    "tensors-tcp": (8, Load("tensors", 60, batch_rows=1)),
    "ranks": (256, Load("values", 80, batch_rows=500, every_s=0.25)),
    "jobs": (256, Load("values", 80, batch_rows=500, every_s=0.25, shares_a_run=False)),
    "ranks-tensors": (256, Load("tensors", 4, batch_rows=1)),
}


def disk_rate(folder, size_bytes):
    """Bytes a second, in synced files of the size that the collector writes."""
    data, began_at = os.urandom(32 << 20), time.monotonic()
    for index in range(size_bytes // len(data)):
        with open(folder / f"plain{index}", "wb") as file:
            file.write(data)
            os.fsync(file.fileno())
    return size_bytes / (time.monotonic() - began_at)


def measure(case, parent):
    senders, load = CASES[case]
    with scratch(parent) as folder:
        daemon, endpoint = start_daemon(folder / "store", *(["--listen", "tcp://127.0.0.1:0"] * case.endswith("tcp")))
        try:
            before_s = cpu_seconds(daemon)
            took_s, silence_s = send(endpoint, load, senders)
            cpu_s, memory_bytes = cpu_seconds(daemon) - before_s, peak_bytes(daemon.pid)
        finally:
            end(daemon)
        files = list((folder / "store" / load.table).glob("*/*.parquet"))
        rows = senders * load.batches * load.batch_rows
        assert sum(pq.read_metadata(file).num_rows for file in files) == rows
        stored_bytes = sum(file.stat().st_size for file in files)
        if load.table == "tensors":
            for file in files:
                file.unlink()
            rate = f"{rows * CHUNK_BYTES / 1e9:.1f} GB at {rows * CHUNK_BYTES / took_s / 1e6:,.0f} MB/s"
            rate += f" (the disk alone: {disk_rate(folder, rows * CHUNK_BYTES) / 1e6:,.0f} MB/s)"
        else:
            rate = f"{rows:,} rows, {rows / cpu_s / 1e6:.2f}M per CPU-s, {stored_bytes / rows:.0f} bytes each"
    print(
        f"{case}: {senders} senders, {rate}; {took_s:.1f} s, {cpu_s / took_s:.0%} of a core, "
        f"{memory_bytes / 1e6:,.0f} MB at the peak; longest silence {silence_s:.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--dir", help="a directory on the disk to measure")
    options = parser.parse_args()
    for case in options.cases:
        measure(case, options.dir)
