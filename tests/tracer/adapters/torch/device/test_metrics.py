"""On a device, the scalars, updates, histograms and costs are those of the CPU, and the host does not wait for them."""

import numpy as np
import pandas as pd
import pytest
import torch
from device_support import training
from torch import nn
from torch.nn import functional as F

import tracer


def switch_on():
    tracer.configure(histograms=2, keep_batches=True)
    tracer.set_trace_level(1000)
    tracer.set_node_costs(True)


def test_the_same_rows_and_no_wait(finished, switch_on_device):
    switch_on()
    training("cpu")(4)
    expected, place = finished(), switch_on_device()
    go_on, number = training(place.name), torch.full((), 3.0, device=place.name)
    switch_on()
    with place.never_waiting():
        go_on(4)
        tracer.log({"mine": number})
        number += 1
    run = finished()
    scalars = [rows.scalars().set_index(["step", "name"]).value.to_dict() for rows in (run, expected)]
    assert scalars[0] == pytest.approx(scalars[1] | {(3, "mine"): 3}, rel=1e-4)
    pd.testing.assert_frame_equal(run.updates(), expected.updates(), rtol=1e-3)
    pd.testing.assert_frame_equal(run.costs(), expected.costs())
    pd.testing.assert_frame_equal(run.histograms(), expected.histograms())


def test_the_batch_of_a_spike_is_kept_though_the_loss_comes_late(finished, switch_on_device):
    place = switch_on_device()
    place.lag = 3
    tracer.configure(keep_batches=True)
    tracer.set_trace_level(0)
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 1).to(place.name), *(torch.empty(64, size, device=place.name) for size in (4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(30):
        x.normal_(), y.normal_()  # the program uses the same memory again
        if step == 20:
            y[9] = 1000
            spoiled = x.clone()
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    run = finished()
    assert [(row.step, row.signal, row.worst_samples[0]) for row in run.spikes().itertuples()] == [
        (20, "loss", 9),
        (20, "grad_norm", 9),
    ]
    assert np.array_equal(run.batch(20)["batch 0"], spoiled.cpu()) and run.batch(20)["target"][9] == 1000
