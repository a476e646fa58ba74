"""Times and sizes for people."""

import math

from rich.filesize import decimal


def duration(time_ns: float) -> str:
    for unit, scale in (("µs", 1e3), ("ms", 1e6)):
        if abs(time_ns) < 999.5 * scale:
            return f"{time_ns / scale:.3g} {unit}"
    return f"{time_ns / 1e9:,.2f} s"


def flops(count: float) -> str:
    """Such as "1.2 GFLOP"."""
    power = min(int(math.log10(max(count, 1) * 1.0005) // 3), 6)
    return f"{count / 1000**power:.3g} {' kMGTPE'[power].strip()}FLOP"


def size(size_bytes: float) -> str:
    return decimal(int(size_bytes))
