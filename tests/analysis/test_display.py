"""A run in a notebook, and the progress of long work."""

import io
import sys
import time
from html.parser import HTMLParser

import pytest
import torch
from torch_support import Apply, Net, train

import tracer
from analysis import progress

NAME = "<script>[bold]$x$'; DROP"


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(run._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_run_shows_its_alarms_findings_and_slowest_nodes_as_text(finished):
    tracer.configure(run=NAME)
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    tracer.set_checked_mode(True)
    model = tracer.watch(Net(), NAME)
    model.act = Apply(torch.sqrt)
    train(model, 2)
    page = Page(finished())
    assert "script" not in page.tags and f"Run {NAME}: finished, outcome: completed, 2 steps" in page.text
    for part in (f"NaN born in the forward pass of {NAME}.act/sqrt", f"first at {NAME}.act.", f"{NAME}.head"):
        assert part in page.text


def test_runs_with_little_to_show(finished):
    tracer.set_trace_level(1)
    train(Net(), 3)
    page = Page(finished())
    assert "3 steps" in page.text and "table" not in page.tags and "set_trace_level(1000)" in page.text
    tracer.set_trace_level(1000)
    tracer.step()
    assert "No findings." in Page(finished()).text


@pytest.mark.parametrize(
    "stream, delay_s, is_shown", [(Terminal, 0, True), (Terminal, 600, False), (io.StringIO, 0, False)]
)
def test_only_long_work_shows_progress_and_only_to_a_person(finished, monkeypatch, stream, delay_s, is_shown):
    tracer.set_trace_level(1000)
    train(Net())
    run, stderr = finished(), stream()
    monkeypatch.setattr(progress, "DELAY_S", delay_s)
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    run.findings()
    assert ("looking for faults" in stderr.getvalue()) == bool(stderr.getvalue()) == is_shown


def test_one_long_call_is_asked_how_far_it_is(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_S", 0)
    monkeypatch.setattr(sys, "stderr", stderr := Terminal())
    with progress.polling(lambda: 40.0, "reading"):
        for _ in range(600):
            if "40%" in stderr.getvalue():
                break
            time.sleep(0.05)
    assert "reading  40%" in stderr.getvalue()
