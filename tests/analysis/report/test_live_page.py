"""What an open page does as a job goes on, and as the server fails; the list of runs; and who may read them."""

import json
import os
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from pages import drawn, row
from place_support import launched
from playwright.sync_api import expect
from support import wait_until, write_script

import tracer

JOB = """
import os, time, torch, tracer
tracer.set_trace_level(1000)
tracer.set_checked_mode(True)
tracer.configure(stall_after=2)
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(20)))
while not os.path.exists("hang"):
    model.zero_grad()
    model(torch.randn(2, 4)).square().sum().sub(1e9 * os.path.exists("spoil")).sqrt().backward()
    time.sleep(0.05)
time.sleep(1000)
"""


def open_run(page, daemon):
    assert tracer.flush()
    page.goto(f"{daemon.address}runs/{tracer.current_run().id}")  # without the last slash
    page.wait_for_selector("main[aria-busy=false]")


def two_nodes(steps):
    first, second = (tracer.node(name=name)(np.array) for name in "ab")
    tracer.set_trace_level(1000)
    for step in steps:
        tracer.step(step)
        first([step + 1.0]), second([-100.0])


def get(address, **asked):
    with urllib.request.urlopen(f"{address}?{urllib.parse.urlencode(asked)}") as response:
        return json.load(response)


def test_a_real_job_s_nan_and_hang_show_without_a_reload(page, daemon, tmp_path):
    with launched(write_script(tmp_path, JOB), with_torch=True):
        page.goto(daemon.address)
        page.locator("#runs a").click()
        expect(page.locator("#detail h3")).to_have_text("Sequential")
        expect(page.locator("#age")).to_contain_text(" s old")
        expect(page.locator("#where")).to_contain_text("rank 0: live at step")
        page.locator("#about").scroll_into_view_if_needed()
        navigations = [url for url in page.requested if url.endswith("/")]

        Path("spoil").touch()
        expect(page.locator("#banner")).to_contain_text("1 new alarm: NaN born in the forward pass of /sqrt")
        expect(page.locator("#banner")).to_be_in_viewport()
        assert page.title().startswith("⚠ 1 new alarm")
        page.locator("#banner").click()
        expect(page.locator("#alarms")).to_be_in_viewport()
        expect(page.locator("#banner")).to_be_hidden()

        Path("hang").touch()
        expect(page.locator("#where")).to_contain_text("stalled at step")
        assert page.title().startswith("⚠ Stalled") and navigations == [
            url for url in page.requested if url.endswith("/")
        ]
    expect(page.locator("#outcome")).to_have_text("killed")


def test_the_news_have_only_what_is_new(daemon):
    two_nodes(range(50))
    assert tracer.flush()
    address = f"{daemon.address}runs/{tracer.current_run().id}/news"
    marks = json.dumps((first := get(address))["marks"])
    assert first["rows"] == {} and first["alarms"] == []
    assert "alarms" not in (again := get(address, marks=marks, node="a")) and "values" not in again["rows"]
    two_nodes(range(50, 53))
    assert tracer.flush()
    rows = get(address, marks=marks, node="a", step=45)["rows"]
    assert [row["rms"] for row in rows["values"]] == [51, 52, 53] and len(rows["steps"]) == 3


def test_new_rows_are_drawn_without_reading_the_run_again(page, daemon):
    two_nodes(range(50))
    open_run(page, daemon)
    wait_until(lambda: "Output" in page.locator("#detail").inner_text())
    page.route("**/data", lambda route: None)  # it never answers
    two_nodes(range(50, 53))
    assert tracer.flush()
    wait_until(lambda: drawn(page, "Output", "rms") == {step: step + 1 for step in range(53)})
    wait_until(lambda: max(drawn(page, "Step time", "median")) == 52)


@pytest.mark.slow
def test_an_update_does_not_swallow_a_click(page, daemon):
    two_nodes(range(2))
    open_run(page, daemon)
    row(page, "b").hover()
    page.mouse.down()
    tracer.node(name="c")(np.ones)(1)
    assert tracer.flush()
    page.wait_for_timeout(3000)
    page.mouse.up()
    expect(page.locator("#detail h3")).to_have_text("b")
    expect(row(page, "c")).to_be_visible()


@pytest.mark.slow
def test_a_server_that_hangs_and_comes_back(page, daemon):
    two_nodes(range(3))
    open_run(page, daemon)
    wait_until(lambda: "Output" in page.locator("#detail").inner_text())
    daemon.pages.suspend()
    try:
        row(page, "b").click()
        expect(page.locator("#detail h3")).to_have_text("b")
        assert page.locator("#detail figure").count() == 0
        expect(page.get_by_role("alert")).to_have_text("This page is out of date: the collector does not answer")
    finally:
        daemon.pages.resume()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert set(drawn(page, "Output", "rms").values()) == {100}


def test_the_list_of_runs(page, daemon):
    for name, steps in [("long", 12), (" \u200b", 2), ("spoiled", 3)]:
        tracer.configure(run=name)
        tracer.set_checked_mode(True)
        two_nodes(range(steps))
        if name == "spoiled":
            tracer.node(name="c")(lambda: np.full(1, np.nan))()
        else:
            assert tracer.finish()
    assert tracer.flush()
    page.goto(daemon.address)
    rows = page.locator("#runs tr:visible")
    expect(rows.first.locator(".alarm")).to_have_text("1")
    page.get_by_role("button", name="Steps").click()
    assert [text.strip() for text in rows.locator("td:nth-child(7)").all_inner_texts()] == ["12", "3", "2"]
    page.get_by_role("searchbox").fill("completed")
    expect(rows).to_have_count(2)
    rows.first.get_by_role("checkbox").check()
    assert tracer.finish()
    expect(rows).to_have_count(3)  # with no reload, as the filter and the tick are still there
    rows.last.get_by_role("checkbox").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("h1")).to_have_text("2 runs compared")
    page.goto(daemon.address)
    rows.nth(1).get_by_role("link").click()
    expect(page.locator("h1")).to_contain_text("r-20")


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("curl"), reason="only root can be another user")
def test_another_user_needs_the_token(daemon):
    def status_as(user, address, *flags):
        command = ["curl", "--noproxy", "*", "-s", "-i", *flags, address]
        head = subprocess.run(command, user=user, cwd="/", capture_output=True, text=True, check=True).stdout
        return int(head.split()[1]), head

    two_nodes(range(1))
    assert tracer.flush()
    run, token = tracer.current_run().id, daemon.address_with_token.partition("token=")[2]
    for path in [
        "",
        "rows",
        "?token=",
        "?token=wrong",
        *(f"runs/{run}/{page}" for page in ("", "data", "news", "history")),
    ]:
        status, text = status_as(65534, daemon.address + path)
        assert status == 403 and run not in text and token not in text and status_as(0, daemon.address + path)[0] == 200
    status, text = status_as(65534, daemon.address_with_token)
    cookie = text.partition("Set-Cookie: ")[2].partition(";")[0]
    assert status == 200 and run in text and token not in " ".join(daemon.pages.cmdline())
    for header in (f"Cookie: {cookie}", f"Authorization: token {token}"):
        assert status_as(65534, f"{daemon.address}runs/{run}/news", "-H", header)[0] == 200
