"""Reads a run's alarms."""

import linecache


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
