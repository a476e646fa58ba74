"""The daemon runs this, gives it a line of JSON on its standard input, and closes that when it is time to end."""

import contextlib
import json
import signal
import sys
import threading
import time
from pathlib import Path

from analysis.notices.watching import StoreWatch
from analysis.notices.webhook import Webhook
from tracer.protocol.text import printable

_LOOK_EVERY_S = 1.0
_REST_FOR_EACH_CPU_S = 10
"""A store of very many runs is looked at less often."""


def log(text: str) -> None:
    with contextlib.suppress(OSError):  # notices go on after the daemon's terminal has closed
        print(f"collector: {printable(text)}", file=sys.stderr, flush=True)


def main() -> None:
    if not (line := sys.stdin.readline()):
        return
    setup = json.loads(line)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals us too, but we end after the daemon
    until_the_end = threading.Thread(target=sys.stdin.read, daemon=True)
    until_the_end.start()
    watch = StoreWatch(Path(setup["store"]), setup["began_ns"], setup["stalls"], log)
    webhook = Webhook(setup["url"], setup["shown"], log)
    webhook.add(watch.look())
    rest_s = _LOOK_EVERY_S
    is_last = False
    while not is_last:
        until_the_end.join(rest_s)
        is_last = not until_the_end.is_alive()
        began_s = time.process_time()
        webhook.add(watch.look())
        rest_s = max(_LOOK_EVERY_S, _REST_FOR_EACH_CPU_S * (time.process_time() - began_s))
    webhook.close()


main()
