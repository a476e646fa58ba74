"""`collector serve --notify`, against a local webhook that is slow, fails and recovers."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest
from place_support import wait_for_place
from support import collector, free_port, plain, wait_until

from analysis.notices import webhook as posting
from analysis.notices.message import Notice, payload
from analysis.notices.webhook import Pace, Webhook

SECRET = "T0K3N-of-the-webhook"
QUICK = Pace(gap_s=0.05, timeout_s=0.3, closing_s=0.3)
NAN = (
    "tracer.step(), "
    """eval(compile("tracer.node(lambda x: x * np.nan, name='{0}')(np.ones(1)) is None", "{0}.py", "eval"))"""
)
"""Each name gets a file of its own, since the tracer tells causes apart by their lines."""


@pytest.fixture
def hook(monkeypatch):
    """It answers with each of `answers` in turn, and then with 200. While `is_awake` is clear, it does not answer."""
    hook = SimpleNamespace(answers=[], attempts=[], taken=[], is_awake=threading.Event())
    hook.is_awake.set()
    hook.notices = lambda: [notice for body in hook.taken for notice in body["notices"]]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == (f"/{SECRET}", "application/json")
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            hook.attempts.append((time.monotonic(), body))
            hook.is_awake.wait()
            status = hook.answers.pop(0) if hook.answers else 200
            if status in ("slow", "cut"):
                time.sleep(2 * QUICK.timeout_s * (status == "slow"))
                return
            if status == 200:
                hook.taken.append(body)
            self.send_response(status)
            self.send_header(*(("Retry-After", "1") if status == 429 else ("Location", "/elsewhere")))
            self.end_headers()

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        hook.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        yield hook
        hook.is_awake.set()
        server.shutdown()


def alarm(step=0, message="NaN"):
    return Notice("alarm", "r-1", None, 0, step, message)


def test_a_notice_outlasts_a_webhook_that_is_slow_and_fails(hook):
    hook.answers, log = ["slow", 500, "cut", 429], []
    Webhook(hook.url, "the hook", log.append, QUICK).add([notice := alarm()])
    wait_until(lambda: len(log) == 2)
    assert [own["id"] for own in hook.notices()] == [notice.id]
    assert [body for _, body in hook.attempts] == hook.taken * 5
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(hook.attempts)]
    assert all(gap >= least for gap, least in zip(gaps, [0.3, 0.1, 0.2, 1], strict=True))
    assert "cannot post to the hook: timed out" in log[0] and log[1] == "can post to the hook again"


def test_a_flood_shares_few_posts_and_loses_nothing(hook):
    webhook = Webhook(hook.url, "the hook", pytest.fail, Pace(gap_s=0.05, posts_in_window=3, window_s=0.5))
    for step in range(80):
        webhook.add([alarm(step)])
        time.sleep(0.01)
    wait_until(lambda: len(hook.notices()) == 80)
    assert [notice["step"] for notice in hook.notices()] == list(range(80))
    times = [at for at, _ in hook.attempts]
    assert min(b - a for a, b in pairwise(times)) >= 0.05
    assert min(b - a for a, b in zip(times, times[3:], strict=False)) >= 0.5


@pytest.mark.parametrize("status", [404, 302])
def test_a_refused_notice_is_logged_and_the_next_is_posted(hook, status):
    hook.answers, log = [status], []
    webhook = Webhook(hook.url, "the hook", log.append, QUICK)
    webhook.add([alarm(message="the first")])
    wait_until(lambda: log)
    webhook.add([alarm(message="the second")])
    webhook.close()
    assert [notice["message"] for notice in hook.notices()] == ["the second"]
    assert len(log) == 1 and f"HTTP {status}" in log[0] and "the first" in log[0]


def test_what_cannot_be_kept_or_posted_is_logged(monkeypatch):
    monkeypatch.setattr(posting, "MAX_WAITING", 2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    log = []
    webhook = Webhook(f"http://127.0.0.1:{free_port()}/{SECRET}", "the hook", log.append, QUICK)
    webhook.add([*(alarm(message=f"alarm {n}") for n in range(3)), Notice("killed", "r-1", None, 0, 0, "end 3")])
    webhook.close()
    assert "2 others are waiting" in log[0] and "Connection refused" in log[1]
    assert [line[-1] for line in log if "not posted" in line] == list("2013") and SECRET not in str(log)


def test_users_text_stays_text():
    name, message = "<!channel> & @here", "<@U123> <https://example.invalid|click> *lr@2*\x1b[2J" + "x" * 5000
    body = payload([Notice("alarm", "r-1", name, 0, 0, message)])
    assert "&lt;!channel&gt; &amp; @\u200bhere" in body["text"] and "*lr@2*\\x1b" in body["text"]
    assert not set("<>\x1b") & set(body["text"]) and len(body["text"]) < 1000 and body["mrkdwn"] is False
    assert (body["notices"][0]["name"], body["notices"][0]["message"]) == (name, message)


def test_many_alarms_do_not_hide_an_end():
    body = payload([*map(alarm, range(150)), Notice("failed", "r-2", None, 0, 0, "KeyError")])
    assert body["text"].startswith("Run r-2 has failed") and "And 143 more" in body["text"]
    assert (len(body["notices"]), body["unlisted"]) == (100, 51)


@pytest.mark.parametrize(
    "url",
    ["host.invalid/{}", "file:///{}", "https:///{}", "http://host.invalid:x/{}", "http://a/ {}", "http://a:{}@a/"],
)
def test_a_bad_url_is_refused_at_the_start_and_not_quoted(url, tmp_path):
    errors = collector("serve", "--notify", url.format(SECRET), status=2).stderr
    assert "--notify" in errors and SECRET not in errors and not (tmp_path / "traces").exists()


def events(hook):
    return [(notice["name"], notice["event"]) for notice in hook.notices()]


def test_a_daemon_stores_rows_while_its_webhook_is_slow_fails_and_recovers(hook, start_daemon, start_job):
    hook.is_awake.clear()
    hook.answers = [503]
    daemon = start_daemon(env=dict(TRACER_NOTIFY=hook.url))
    job = start_job(TRACER_RUN="<!channel>", TRACER_CHECKED=1, TRACER_STALL_AFTER=1)
    for _ in range(4):
        job(NAN.format("first"))
    wait_until(lambda: hook.attempts)

    assert job("train(20), tracer.flush()")[1]
    assert len(plain("steps", daemon.store)) >= 23 and len(hook.attempts) == 1 and not hook.taken
    hook.is_awake.set()
    wait_until(lambda: any(own["step"] == 23 for own in hook.notices()))  # the job waits for us within this step
    (child,) = psutil.Process(daemon.process.pid).children()
    assert SECRET not in str(child.cmdline())
    job.process.kill()
    wait_until(lambda: ("<!channel>", "killed") in events(hook))

    daemon.process.terminate()
    printed, errors = daemon.process.communicate(timeout=30)
    kinds = [event for _, event in events(hook)]
    assert sorted(set(kinds)) == ["alarm", "hang", "killed"] and len(plain("alarms", daemon.store)) > 1
    assert kinds.count("alarm") == kinds.count("killed") == 1
    hangs = [notice["step"] for notice in hook.notices() if notice["event"] == "hang"]
    assert len(hangs) == len(set(hangs))
    text = "\n".join(body["text"] for body in hook.taken)
    assert "NaN born in the forward pass of first, step 0" in text and "stalled at step 23" in text and "<" not in text
    assert "HTTP 503" in errors and "again" in errors and "notices go to http://127.0.0.1" in printed
    stored = b"".join(path.read_bytes() for path in daemon.store.rglob("*") if path.is_file())
    assert SECRET not in printed + errors and SECRET.encode() not in stored and not child.is_running()


def fail(job):
    job.process.communicate("1 / 0\n", timeout=60)


@pytest.mark.slow
def test_only_what_is_new_gets_a_notice_and_ranks_share_one(hook, start_daemon, start_job):
    daemon = start_daemon()
    old, going = (start_job(TRACER_RUN=name, TRACER_CHECKED=1, TRACER_STALL_AFTER=0) for name in ("old", "going"))
    for job in (old, going):
        job(NAN.format("early") + ", tracer.flush()")
    fail(old)
    daemon.stop()

    daemon = start_daemon(options=["--notify", hook.url])
    going(NAN.format("early") + "," + NAN.format("late"))
    going.end()
    ranks = [start_job(TRACER_RUN_ID="pair", TRACER_CHECKED=1, RANK=rank, TRACER_STALL_AFTER=0) for rank in (0, 1)]
    for job in ranks:
        job(NAN.format("shared") + ", tracer.flush()")
    fail(ranks[1])
    wait_until(lambda: ("pair", "failed") in events(hook))
    fail(ranks[0])
    assert daemon.stop() == ""
    assert sorted(events(hook)) == [("going", "alarm"), ("pair", "alarm"), ("pair", "failed")]
    by_event = {(notice["name"], notice["event"]): notice for notice in hook.notices()}
    assert "of late" in by_event["going", "alarm"]["message"]
    assert by_event["pair", "failed"]["rank"] == 1 and "ZeroDivisionError" in by_event["pair", "failed"]["message"]


@pytest.mark.slow
def test_a_hang_gets_no_second_notice_after_a_restart_and_a_spooled_failure_gets_one(hook, start_daemon, start_job):
    daemon = start_daemon(options=["--notify", hook.url])
    hanging = start_job(TRACER_RUN="hanging", TRACER_STALL_AFTER=1)
    hanging("train(5)")
    wait_for_place(daemon.store, is_stalled=True)
    failing = start_job(TRACER_RUN="failing", TRACER_STALL_AFTER=0)
    failing("train(), tracer.flush()")
    time.sleep(3)
    daemon.stop()
    fail(failing)
    daemon.start()
    time.sleep(4)
    assert events(hook) == [("hanging", "hang")]
    collector("deliver", "traces")
    daemon.stop()
    assert events(hook) == [("hanging", "hang"), ("failing", "failed")]


@pytest.mark.slow
def test_the_daemon_goes_on_without_the_process_that_posts(hook, start_daemon, start_job):
    daemon = start_daemon(options=["--notify", hook.url])
    assert "notices go to" in daemon.process.stdout.readline()
    psutil.Process(daemon.process.pid).children()[0].kill()
    assert "the process that posts notices ended" in daemon.process.stderr.readline()
    assert start_job()("train(), tracer.flush()")[1]
