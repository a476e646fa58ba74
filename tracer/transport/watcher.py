"""A rank's watcher, which the tracer starts as: python -P -S watcher.py JOB_PID PLACE_FILE PIPE

It reads the job's place from outside, and speaks for the job when that cannot: while it holds the GIL, and once it is
gone. The job holds the other end of PIPE. Many runs are over in a moment, so this imports nothing until it is needed.
"""

import os
import select
import sys
import time

_ENDING_AT, _ENDED = 16, (-1).to_bytes(8, sys.byteorder, signed=True)  # as in place_file.py


def main(job_pid: int, place_file: int, pipe: int) -> None:
    poller = select.poll()
    poller.register(pipe, 0)
    gone_at_ns = time.perf_counter_ns() if poller.poll(1000) else None
    if gone_at_ns and os.pread(place_file, 8, _ENDING_AT) == _ENDED:
        return
    import site

    site.main()
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    from tracer.transport.watching import Watch

    Watch(job_pid, place_file, poller).run(gone_at_ns)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
