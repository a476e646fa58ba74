"""The programs in cases/silent/: each bug with its kind and module, nothing in the others, and equal results."""

import json
import runpy
import sys

import pytest
from support import plain, python_with_torch
from torch_support import CASES

import tracer

TRUTH = json.loads((CASES / "silent" / "cases.json").read_text())
IN_OTHER_PROCESSES = ["ddp_bypassed"]


def result_of(name, flags, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *flags])
    runpy.run_path(str(CASES / "silent" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("name", [name for name in TRUTH if name not in IN_OTHER_PROCESSES])
def test_sample_program(finished, name, capsys, monkeypatch):
    truth = TRUTH[name]
    checked = result_of(name, [], capsys, monkeypatch)
    alarms = finished().alarms()
    assert set(alarms.kind) == {truth["kind"]} - {"healthy"}, list(alarms.message)
    assert result_of(name, [], capsys, monkeypatch) == checked
    if truth["kind"] != "healthy":
        first = alarms.iloc[0]
        assert first.file.endswith(f"{name}.py") and ("module" not in truth or first.module == truth["module"])
        tracer.set_checked_mode(True)
        result_of(name, ["--fixed"], capsys, monkeypatch)
        assert list(finished().alarms().message) == []


def test_two_private_collectors_find_the_bypassed_wrapper(monkeypatch):
    monkeypatch.delenv("TRACER_COLLECTOR")
    python_with_torch("-m", "tracer", "--checked", CASES / "silent" / "ddp_bypassed.py")
    alarm = plain("alarms").iloc[0]
    assert (alarm.kind, alarm["rank"], alarm.module) == ("replica_drift", 1, "")
    assert "optimizer.step()" in alarm.message and "not averaged" in alarm.message
