"""The budget's arithmetic on steps of known cost, and its ways in: flag, variable and NumPy programs."""

import random
from collections import Counter

import numpy as np
import pytest
from support import NUMPY_PROGRAM, python, write_script

import analysis
import tracer
from tracer.core.budget import FIRST_STEPS, Budget
from tracer.core.calls import Step
from tracer.core.notes import Notes
from tracer.core.rows import RowBuffer

PLAIN_NS = 10_000_000


def simulate(share, clocked=0.0, unseen=0.0, fixed=0.0, sender=0.0, noise=0.0, first=0.0, steps=20_000):
    """Costs are shares of a plain step. Returns the recorded steps, the true overhead after the first, and notes."""
    rows, chance = RowBuffer(), random.Random(0)
    budget = Budget(Notes(rows, lambda: 0))
    budget.set_share(share)
    recorded, now_ns, cost = [], 0, 0.0
    for number in range(steps):
        is_recorded = budget.choose("kind", number, True, in_pairs=False)
        recorded += [number] * is_recorded
        seen = fixed + clocked * is_recorded + first * (number == 0)
        budget.note_sender_time((number + 1) * int(sender * PLAIN_NS))
        duration_ns = int(PLAIN_NS * (chance.lognormvariate(0, noise) + seen + unseen * is_recorded))
        budget.account(Step(number, now_ns), duration_ns, int(seen * PLAIN_NS))
        now_ns += duration_ns
        cost += (seen + unseen * is_recorded + sender) * (number > 0)
    return recorded, cost / steps, [note["topic"] for note in rows.take("notes")]


@pytest.mark.parametrize(
    "costs",
    [
        dict(clocked=0.05),
        dict(clocked=1.5, fixed=0.004, sender=0.002),
        dict(clocked=0.05, first=10_000),  # compiling is not paid back
        dict(unseen=0.06),  # as inside a compiled model
        dict(clocked=0.3, unseen=1, noise=0.2),
        dict(clocked=0.05, noise=0.1),
    ],
    ids=str,
)
def test_it_spends_its_share_and_no_more(costs):
    recorded, cost, notes = simulate(0.01, **costs)
    assert 0.007 < cost < 0.0115 and notes == []
    assert recorded[:FIRST_STEPS] == list(range(FIRST_STEPS))


def test_what_costs_little_is_recorded_in_nearly_every_step():
    assert len(simulate(0.01, clocked=0.001)[0]) > 0.9 * 20_000


def test_a_budget_that_cannot_be_kept_says_so_and_still_records():
    recorded, cost, notes = simulate(0.01, clocked=0.1, fixed=0.05)
    assert notes == ["over budget"] and cost == pytest.approx(0.051, abs=0.0002) and recorded[-1] > 19_800


def test_a_slower_rank_records_only_steps_that_the_others_do():
    assert set(simulate(0.01, clocked=0.11)[0]) < set(simulate(0.01, clocked=0.1)[0])


@pytest.mark.parametrize("period", [2, 3, 4, 8, 10])
def test_each_phase_of_a_loop_gets_its_share(period):
    phases = Counter(step % period for step in simulate(0.01, clocked=0.16)[0])
    assert len(phases) == period and max(phases.values()) < 1.2 * min(phases.values())


@pytest.mark.parametrize(("flags", "variables"), [(["--budget", "1e-12"], {}), ([], dict(TRACER_BUDGET="1e-12"))])
def test_flag_and_variable(tmp_path, flags, variables):
    script = write_script(
        tmp_path, NUMPY_PROGRAM, "for _ in range(50):\n    tracer.node(layer, name='net')(np.ones(2))"
    )
    python("-m", "tracer", *flags, script, env=variables)
    run = analysis.open_run("traces")
    assert list(run.steps().step) == list(range(50)) and run.steps().overhead_ns.gt(0).all()
    assert list(run.values(nodes="layer").step) == list(range(FIRST_STEPS))


@pytest.mark.parametrize(("text", "message"), [("1%", "such as 0.01 for 1%, not '1%'"), ("5", "between 0 and 1")])
def test_a_bad_flag(tmp_path, text, message):
    assert message in python("-m", "tracer", "--budget", text, write_script(tmp_path, ""), status=2).stderr


def test_a_new_level_is_recorded_at_once_and_none_ends_the_budget(finished):
    layer = tracer.node(np.negative)
    tracer.configure(budget=1e-12)
    tracer.set_trace_level(1000)
    for number in range(30):
        layer(np.ones(2))
        if number == 9:
            tracer.set_trace_level(1)
        if number == 26:
            tracer.configure(budget=None)
    assert list(finished().steps().query("level > 0").step) == [0, 1, 2, 10, 11, 12, 27, 28, 29]
