"""How soon the live page shows a new alarm, and the server's CPU time for a poll, with a real job, daemon and browser.

The job goes on in a run that benchmarks/report.py has lengthened.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from playwright.sync_api import Page, sync_playwright
from processes import scratch
from report import lengthen, trace
from workloads import Block

import tracer

ALARMS = 5
STEP_S = 0.1


def measure(page: Page, store: Path, rows: int, seconds: float) -> None:
    run = trace(store, blocks=10)
    lengthen(run, rows)
    first_step = int(run.steps().step.max()) + 1
    command = [
        sys.executable,
        "-m",
        "collector",
        "serve",
        "--dir",
        store,
        "--listen",
        f"ipc://{store}/socket",
        "--http",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            address = [daemon.stdout.readline() for _ in range(2)][1].split()[-1]
            variables = dict(TRACER_RUN_ID=run.id, RANK="0", TRACER_COLLECTOR=f"ipc://{store}/socket")
            settings = [f"{name}={value}" for name, value in variables.items()]
            job = ["env", *settings, sys.executable, __file__, "--job", str(first_step), str(store / "spoil")]
            with subprocess.Popen(job, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as training:
                try:
                    training.stdout.readline()
                    watch(page, f"{address}runs/{run.id}/", psutil.Process(daemon.pid).children()[0], store, seconds)
                finally:
                    training.terminate()
        finally:
            daemon.terminate()


def watch(page: Page, address: str, server: psutil.Process, store: Path, seconds: float) -> None:
    requests = []
    page.on("request", lambda request: requests.append(request.url.partition("?")[0].rpartition("/")[2]))
    page.goto(address)
    page.wait_for_selector("#detail figure", timeout=120_000)
    page.wait_for_timeout(3000)
    requests.clear()
    cpu_s = -sum(server.cpu_times()[:2])
    page.wait_for_timeout(1000 * seconds)
    cpu_s += sum(server.cpu_times()[:2])
    polls, readings, delays = requests.count("news"), requests.count("data"), []
    for number in range(1, ALARMS + 1):
        page.wait_for_timeout(1370)
        (store / "spoil").touch()
        began = time.monotonic()
        shown = "document.querySelector('#alarms')?.textContent.split('NaN born').length"
        page.wait_for_function(f"() => {shown} > {number}", polling=20)
        delays.append(time.monotonic() - began)
    print(
        f"  {1000 * cpu_s / polls:.0f} ms of CPU for each of {polls} polls, with {readings} readings of the whole run"
    )
    print(f"  an alarm shows after {statistics.median(delays):.1f} s, and at most {max(delays):.1f} s", flush=True)
    page.goto("about:blank")


def train(first_step: int, spoil: Path) -> None:
    torch.set_num_threads(1)
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    tracer.set_checked_mode(True, ignore="stale_gradient")
    model = torch.nn.Sequential(*(Block(16, 2) for _ in range(10)))
    for step in range(first_step, sys.maxsize):
        tracer.step(step)
        loss = model(torch.randn(2, 8, 16)).square().mean()
        if spoil.exists():
            spoil.unlink()
            # From a file of its own, so that it counts as a new cause.
            loss = loss + eval(compile("torch.tensor(-1.0).log()", f"step_{step}.py", "eval"))
        loss.backward()
        if step == first_step:
            print(tracer.flush(), flush=True)
        time.sleep(STEP_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 10_000_000])
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        train(int(args.job[0]), Path(args.job[1]))
    with scratch() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for rows in args.rows:
            print(f"{rows:,} rows", flush=True)
            measure(browser.new_page(), folder / str(rows), rows, args.seconds)


if __name__ == "__main__":
    main()
