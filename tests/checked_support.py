"""Runs small programs under checked mode, and reads their alarms."""

import linecache

from torch import nn


class Around(nn.Module):
    """A model that applies `function` between two layers."""

    def __init__(self, function, width=4):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.middle = Middle(function)
        self.last = nn.Linear(width, 1)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def from_step(step, faulty, healthy=lambda x: x):
    """A function that turns `faulty` at its call number `step`."""
    calls = iter(range(1 << 30))
    return lambda *args: (faulty if next(calls) >= step else healthy)(*args)


def causes(run):
    return run.alarms().drop_duplicates("alarm_id")


def only_alarm(run):
    alarms = causes(run)
    assert len(alarms) == 1, "\n".join(alarms.message)
    alarm = alarms.iloc[0].copy()
    alarm["code"] = linecache.getline(alarm.file, int(alarm.line)).strip()
    return alarm


def assert_quiet(run):
    assert "\n".join(run.alarms().message) == ""
    assert not [topic for topic in run.notes().topic if topic.startswith("fault")]
    assert len(run.steps()) > 0
