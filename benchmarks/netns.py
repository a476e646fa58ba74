"""A trainer and a collector in two network namespaces, with the link between them cut and restored."""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import time

import pandas as pd
from processes import end, scratch

COLLECTOR_ADDRESS, TRAINER_ADDRESS = "10.231.0.1", "10.231.0.2"

TRAINER = """
import select, sys
import numpy as np, tracer
tracer.set_trace_level(1000000)
layer = tracer.node(lambda x: x + 1, name="layer")
step = 0
while True:
    layer(np.full(1000, float(step)))
    step += 1
    if select.select([sys.stdin], [], [], 0.01)[0]:
        if not sys.stdin.readline():
            break
        print(tracer.flush(60), flush=True)
print(step)
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@contextlib.contextmanager
def two_hosts():
    """Joined by a switch, so that neither notices when it stops forwarding."""
    collector, trainer, switch = names = [f"nodetrace-{os.getpid()}-{part}" for part in "cts"]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add name wire up type bridge")
        for host, port, address in ((collector, "c0", COLLECTOR_ADDRESS), (trainer, "t0", TRAINER_ADDRESS)):
            ip(f"-n {host} link add eth0 type veth peer name {port} netns {switch}")
            ip(f"-n {switch} link set {port} master wire up")
            ip(f"-n {host} address add {address}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
        yield names


def cut_and_restore(folder, hosts, cuts):
    """Each cut is its seconds, and whether the collector is replaced meanwhile. Returns the steps, and the seconds
    from each restoration until all rows so far were readable."""
    collector, trainer, switch = hosts
    store, waits_s = folder / "store", []

    def start(host, *args, **variables):
        command = ["ip", "netns", "exec", host, sys.executable, "-P", *map(str, args)]
        return subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=os.environ | variables)

    def serve():
        daemon = start(collector, "-m", "collector", "serve", "--dir", store, "--listen", "tcp://0.0.0.0:7000")
        assert "listening" in daemon.stdout.readline()
        return daemon, dict(word.split("=", 1) for word in shlex.split(daemon.stdout.readline())[1:])

    def flush():
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "True\n"

    daemon, variables = serve()
    variables |= dict(TRACER_COLLECTOR=f"tcp://{COLLECTOR_ADDRESS}:7000")  # these hosts have no names
    job = start(trainer, "-c", TRAINER, **variables, TRACER_DIR=str(folder / "job"), XDG_CONFIG_HOME=str(folder))
    try:
        flush()
        for cut_s, is_replaced in cuts:
            time.sleep(0.6)
            ip(f"-n {switch} link set c0 nomaster")
            if is_replaced:
                end(daemon)
                daemon, _ = serve()
            time.sleep(cut_s)
            ip(f"-n {switch} link set c0 master wire")
            restored_at = time.monotonic()
            flush()
            waits_s.append(time.monotonic() - restored_at)
        steps = int(job.communicate(timeout=60)[0])
    finally:
        end(job, daemon)
    for table in ("values", "tensors", "steps"):
        assert sorted(pd.read_parquet(store / table).step) == list(range(steps)), table
    return steps, waits_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, nargs="*", default=[2, 15, 60])
    cuts = [(seconds, is_replaced) for seconds in parser.parse_args().seconds for is_replaced in (False, True)]
    with scratch() as folder, two_hosts() as hosts:
        steps, waits_s = cut_and_restore(folder, hosts, cuts)
    for (seconds, is_replaced), wait_s in zip(cuts, waits_s, strict=True):
        print(f"cut for {seconds:g} s{', collector killed' * is_replaced}: caught up after {wait_s:.1f} s")
    print(f"{steps:,} steps, none lost or doubled")
