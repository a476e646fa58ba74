"""Sends one tensor of 3 GB with the default settings, and reads it back."""

import argparse
import time

import numpy as np
from processes import end, peak_bytes, scratch, start_daemon

import analysis
import tracer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=3)
    sent = np.arange(int(parser.parse_args().gib * 2**30) // 4, dtype=np.int32)
    with scratch() as folder:
        daemon, endpoint = start_daemon(folder / "store")
        try:
            tracer.configure(collector=endpoint, dir=folder / "job")
            tracer.set_trace_level(1_000_000)
            began_at = time.monotonic()
            tracer.node(lambda: sent, name="large")()
            assert tracer.finish(300)
            stored_at, memory_bytes = time.monotonic(), peak_bytes(daemon.pid)
        finally:
            end(daemon)
        found = analysis.open_run(folder / "store").tensor("large", 0)
        read_at = time.monotonic()
    assert found.dtype == sent.dtype and np.array_equal(found, sent)
    print(
        f"{sent.nbytes / 1e9:.2f} GB, equal: stored in {stored_at - began_at:.1f} s, "
        f"read in {read_at - stored_at:.1f} s; the collector peaked at {memory_bytes / 1e6:,.0f} MB"
    )
