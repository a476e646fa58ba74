"""`collector serve --http`."""

import http.client
import json
import shutil
import socket
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from pages import HOSTILE, drawn, row
from playwright.sync_api import expect
from support import ROOT, collector, plain, wait_until

import tracer
from tracer.protocol import paths


def ask(daemon, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(daemon.address).netloc, timeout=60)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.mark.slow
def test_rows_arrive_in_an_open_page(page, daemon):
    page.goto(daemon.address)
    expect(page.locator("main")).to_contain_text("There are no runs yet")

    tracer.configure(run=HOSTILE[1])
    tracer.set_trace_level(1000)
    tracer.set_checked_mode(True)
    first, second = (tracer.node(name=name)(np.array) for name in (HOSTILE[6], HOSTILE[9]))
    for step in range(3):
        tracer.step()
        first([float(step)])
    assert tracer.flush()
    page.reload()
    page.get_by_role("link", name=HOSTILE[1]).click()
    expect(page.locator("h1")).to_have_text(f"{HOSTILE[1]} live")
    expect(page.locator("#detail h3")).to_have_text(HOSTILE[6])
    assert drawn(page, "Output", "rms") == {0: 0, 1: 1, 2: 2}

    tracer.step()
    first([30.0])
    second([np.nan, 5.0])
    assert tracer.finish()
    expect(page.locator("h1")).to_have_text(f"{HOSTILE[1]} finished")
    expect(page.locator("#alarms")).to_contain_text(HOSTILE[9])
    wait_until(lambda: drawn(page, "Output", "rms") == {0: 0, 1: 1, 2: 2, 3: 30})
    row(page, HOSTILE[9]).click()
    expect(page.locator("#detail h3")).to_have_text(HOSTILE[9])
    assert drawn(page, "Output", "rms") == {3: 5}
    assert page.locator("img").count() == 0 and page.errors == []
    assert all(url.startswith(daemon.address) for url in page.requested)

    assert daemon.stop() == ""
    row(page, HOSTILE[6]).click()
    expect(page.get_by_role("alert")).to_have_text("This page is out of date: the collector does not answer")
    page.close()
    page.errors.clear()


def test_it_only_reads_and_only_for_this_machine(daemon):
    shutil.copytree(stored := ROOT / "tests/stored/format-1", daemon.store, dirs_exist_ok=True)
    (run,) = paths.run_ids(stored)
    files = {path: path.stat().st_mtime_ns for path in daemon.store.rglob("*")}
    listening = [found.laddr.ip for found in daemon.pages.net_connections() if found.status == "LISTEN"]
    assert listening == ["127.0.0.1"] and daemon.pages.nice() == 10

    for path in ["/", f"/runs/{run}/", f"/runs/{run}/data"]:
        status, text = ask(daemon, path, Host="localhost:9")
        assert status == 200 and run in text
        for host in ["other.test", "localhost.other.test", "127.0.0.1.other.test:80", ""]:
            status, text = ask(daemon, path, Host=host)
            assert status == 403 and run not in text
    for method in ["POST", "PUT", "DELETE"]:
        assert ask(daemon, f"/runs/{run}/", method)[0] == 501
    for path in ["/runs/r-none/", "/runs/../runs/", f"/runs/{run}/../../_live", "/<script>"]:
        status, text = ask(daemon, path)
        assert status == 404 and "there is no" in text and "<script>" not in text
    assert json.loads(ask(daemon, f"/runs/{run}/history?node=%27%20OR%20true--")[1]) == []
    assert {path: path.stat().st_mtime_ns for path in daemon.store.rglob("*")} == files

    paths.table_files(daemon.store, "values", run)[0].path.write_text("damaged")
    status, text = ask(daemon, f"/runs/{run}/history?node=x")
    assert status == 500 and "cannot read the store" in text
    paths.table_files(daemon.store, "steps", run)[0].path.write_text("damaged")
    status, text = ask(daemon, "/")
    assert status == 200 and f"Run {run} cannot be read" in text


def test_writing_goes_on_while_the_page_hangs_and_after_it_dies(daemon):
    tracer.set_trace_level(1000)
    layer = tracer.node(name="layer")(np.ones)
    for count, mishap in enumerate([daemon.pages.suspend, daemon.pages.kill], 1):
        with socket.create_connection(("127.0.0.1", urlsplit(daemon.address).port)) as reader:
            reader.sendall(b"GET / HT")
            mishap()
            layer(2)
            assert tracer.flush()
        assert len(plain("values", daemon.store)) == count
    assert "the pages' server ended with status -9" in daemon.process.stderr.readline()
    assert tracer.finish() and daemon.stop() == "" and daemon.process.returncode == 0


def test_the_page_ends_with_a_killed_collector(daemon):
    assert ask(daemon, "/")[0] == 200
    daemon.kill()
    wait_until(lambda: not daemon.pages.is_running() or daemon.pages.status() == psutil.STATUS_ZOMBIE)


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = collector("serve", "--http", port := taken.getsockname()[1], status=2)
    assert f"cannot serve the page on port {port}: Address already in use" in done.stderr and not done.stdout
