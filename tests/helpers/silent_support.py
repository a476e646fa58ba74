"""For the tests of silent bugs: small programs, and what they must and must not raise."""

import linecache

import torch
from torch import nn
from torch.nn import functional as F


def mlp(*middle, classes=3):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, classes))


def labelled(size=12):
    x = torch.randn(size, 6)
    return x, x[:, :3].argmax(1)


def class_loss(model, size=12):
    x, y = labelled(size)
    return F.cross_entropy(model(x), y)


def fit(model, loss=class_loss, steps=5, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return optimizer


def assert_found(finished, kind, words, code=None, module=...):
    """There is one alarm, whose line has `code`."""
    alarms = finished().alarms().drop_duplicates("alarm_id")
    assert list(alarms.kind) == [kind], list(alarms.message)
    alarm = alarms.iloc[0]
    assert words in alarm.message and "fix" in alarm.message
    assert code is None or code in linecache.getline(alarm.file, alarm.line)
    assert module is ... or alarm.module == module


def assert_healthy(finished):
    run = finished()
    assert run.alarms().empty, list(run.alarms().message)
    assert len(run.steps())
    return run
