"""Times and sizes for people."""

from rich.filesize import decimal


def duration(time_ns: float) -> str:
    for unit, scale in (("µs", 1e3), ("ms", 1e6)):
        if abs(time_ns) < 999.5 * scale:
            return f"{time_ns / scale:.3g} {unit}"
    return f"{time_ns / 1e9:,.2f} s"


def size(size_bytes: float) -> str:
    return decimal(int(size_bytes))
