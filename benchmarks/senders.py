"""Senders that make rows far faster than training does. They use the tracer's own outbox and link."""

import json
import multiprocessing
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tracer.core import provenance
from tracer.protocol.messages import CHUNK_BYTES, covers, encode
from tracer.protocol.tables import TABLES
from tracer.transport.link import Link, Stream
from tracer.transport.outbox import Outbox
from tracer.transport.spool import Spool

NAMES = [f"Net.encoder.layers.{index // 10}.block.part{index % 10}" for index in range(250)]
STEP_ROWS = 2 * len(NAMES)


@dataclass
class Load:
    """What each sender sends."""

    table: str
    batches: int
    batch_rows: int = 5000
    every_s: float = 0
    shares_a_run: bool = True


def send(endpoint, load, senders):
    """Returns the seconds until all is sealed, and the longest that any sender went without an answer."""
    processes = min(senders, 8)
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(processes + 1), context.Queue()
    shares = [range(first, senders, processes) for first in range(processes)]
    jobs = [context.Process(target=_send_all, args=(endpoint, load, ranks, start, results)) for ranks in shares]
    for job in jobs:
        job.start()
    start.wait(60)
    began_at = time.monotonic()
    silences_s = [results.get(timeout=900) for _ in range(senders)]
    took_s = time.monotonic() - began_at
    for job in jobs:
        job.join()
    return took_s, max(silences_s)


def _send_all(endpoint, load, ranks, start, results):
    first_row = encode([provenance.first_row("benchmark", "numpy")])
    threads = [threading.Thread(target=_send, args=(endpoint, load, rank, first_row, results)) for rank in ranks]
    start.wait(60)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _send(endpoint, load, rank, first_row, results):
    outbox = Outbox(Spool(Path("unused"), {}), 128 << 20, 0)
    stream = Stream(f"r-benchmark-{0 if load.shares_a_run else rank}", os.urandom(8).hex(), rank)
    link, silence_s = Link(endpoint, stream, outbox, lambda status: None), 0.0

    def exchange(timeout_s):
        nonlocal silence_s
        link.exchange(timeout_s)
        silence_s = max(silence_s, time.monotonic() - link.heard_at)

    outbox.put("runs", first_row, b"")
    outbox.put("nodes", encode([dict(step=0, position=index, node=name) for index, name in enumerate(NAMES)]), b"")
    began_at = time.monotonic()
    for index, frames in enumerate(_batches(load, rank)):
        while (early_s := began_at + index * load.every_s - time.monotonic()) > 0:
            exchange(min(early_s, 0.25))
        while not outbox.put(load.table, *frames):
            exchange(0.25)
        if load.every_s:  # as a job does
            outbox.put("steps", encode([dict(step=index, loss=1.0)]), b"")
            if index % 4 == 0:
                outbox.put("system", encode([dict(step=index, time_ns=time.time_ns())]), b"")
        exchange(0)
    outbox.put("runs", encode([provenance.last_row(provenance.Ending())]), b"")
    link.seal = dict(outbox.last)
    while not covers(link.sealed, link.seal):
        exchange(0.25)
    link.close()
    results.put(silence_s)


def _batches(load, rank):
    random = np.random.default_rng(rank)
    if load.table == "tensors":
        data = random.standard_normal(CHUNK_BYTES // 4, np.float32).tobytes()
        row = dict(node=NAMES[0], phase="forward", output=0, shape=[len(data) // 4], dtype="float32", offset_bytes=0)
        for step in range(load.batches):
            yield encode([dict(row, step=step, size_bytes=len(data))]), data
        return
    records = np.zeros(load.batch_rows, TABLES[load.table].record_dtype())
    for batch in range(load.batches):
        index = batch * load.batch_rows + np.arange(load.batch_rows)
        records["step"], records["position"] = divmod(index, STEP_ROWS)
        records["phase"], node = divmod(records["position"], len(NAMES))
        used, records["node"] = np.unique(node, return_inverse=True)
        for name in records.dtype.names:  # fresh noise, so that compression has no easy time
            if records.dtype[name].kind == "f":
                records[name] = random.random(load.batch_rows)
            elif name in ("total_ns", "self_ns", "zero_count"):
                records[name] = random.integers(1000, 100_000, load.batch_rows) * (1 + node % 7)
        if load.table == "timings":
            records["start_ns"] = 1_800_000_000 * 10**9 + index * 200_000 + random.integers(0, 100_000, len(index))
        else:
            records["numel"] = 1024 * (1 + node)
        yield json.dumps([NAMES[at] for at in used]).encode(), records.tobytes()
