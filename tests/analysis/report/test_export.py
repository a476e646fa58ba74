"""`collector export`, held to the rules of the Trace Event Format."""

import gzip
import io
import json
import runpy
from collections import defaultdict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pages import HOSTILE
from support import NUMPY_PROGRAM, ROOT, collector, start_python, write_script

import analysis
import tracer
from analysis import export, spans

Slice = namedtuple("Slice", "process track name start end args inside")
Timing = namedtuple("Timing", "step phase node start_ns total_ns")


def read(text):
    """The slices and markers of a trace that keeps the format's rules."""
    events = json.loads(text, parse_constant=pytest.fail)["traceEvents"]
    names = {
        (event["pid"], event.get("tid")): event["args"].get("name") for event in reversed(events) if event["ph"] == "M"
    }
    stacks, clocks, owners, found = defaultdict(list), defaultdict(float), {}, []
    for event in (event for event in events if event["ph"] != "M"):
        kind, pid, tid, time = (event[key] for key in ("ph", "pid", "tid", "ts"))
        assert kind in "BEiC" and pid > 0 and owners.setdefault(tid, pid) == pid and time >= 0
        if kind == "C":
            assert event["name"] and all(isinstance(value, int | float) for value in event["args"].values())
            continue
        assert time >= clocks[tid]
        clocks[tid], stack = time, stacks[tid]
        if kind != "E":
            stack.append(event)
        if kind != "B":
            began = stack.pop()
            inside = stack[-1]["name"] if stack else None
            found.append(
                Slice(names[pid, None], names[pid, tid], began["name"], began["ts"], time, began["args"], inside)
            )
    assert not any(stacks.values())
    return found


def exported(run, **filters):
    export.Trace(run, filters).write(file := io.StringIO())
    return read(file.getvalue())


def test_nodes_nest_and_alarms_mark(finished):
    tracer.configure(nodes="op")
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    tracer.set_checked_mode(True)
    runpy.run_path(str(ROOT / "tests/cases/sqrt_zero_distance.py"))
    run = finished()
    collector("export", run.id, "--dir", run.dir, "-o", "trace.json.gz")
    slices = read(gzip.decompress(Path("trace.json.gz").read_bytes()))

    nodes = {(found.args["step"], found.name): found for found in slices if found.track == "nodes"}
    parents, timings = dict(run.nodes().fillna({"parent": ""})[["node", "parent"]].to_numpy()), run.timings()
    assert len(nodes) == len(timings) > 100
    offsets_ns = set()
    for row in timings.itertuples():
        suffix = " (backward)" * (row.phase == "backward")
        found = nodes[row.step, row.node + suffix]
        assert found.inside == (parents[row.node] + suffix if parents[row.node] else None)
        assert (found.args["total_ns"], found.args["self_ns"]) == (row.total_ns, row.self_ns)
        offsets_ns.add(row.start_ns - round(found.start * 1000))
        assert round((found.end - found.start) * 1000) >= row.total_ns
    assert len(offsets_ns) == 1

    steps = {found.name: found for found in slices if found.track == "steps"}
    alarm = next(found for found in slices if found.track == "alarms")
    assert alarm.name == "inf in Twin.distance/sqrt" and "return squared.sqrt()" in alarm.args["message"]
    assert len(steps) == 6 and steps["step 3"].start < nodes[3, "Twin"].start < alarm.start < steps["step 3"].end
    assert steps["step 5"].args["loss"] is None


def test_each_rank_has_its_tracks(finished, shared_daemon):
    script = write_script(".", NUMPY_PROGRAM, "tracer.set_node_timing(True)\nfor _ in range(4): layer(np.ones(2))")
    jobs = [start_python(script, env=dict(TRACER_RUN_ID="export", RANK=rank)) for rank in "01"]
    assert [job.communicate(timeout=120) and job.returncode for job in jobs] == [0, 0]
    run = analysis.open_run(shared_daemon.store, "export")
    nodes = [(found.process, found.args["step"]) for found in exported(run) if found.track == "nodes"]
    assert nodes == [(f"rank {rank}", step) for rank in range(2) for step in range(4)]

    arguments = ["export", run.id, "--dir", run.dir, "-o", "part.json"]
    assert json.loads(collector(*arguments, "--rank", 1, "--steps", "1:3", "--json").stdout)["spans"] == 2
    chosen = {(found.process, found.args["step"]) for found in read(Path("part.json").read_text())}
    assert chosen == {("rank 1", 1), ("rank 1", 2)}
    assert "--steps takes a step or a range" in collector(*arguments, "--steps", "1-3", status=2).stderr
    with pytest.raises(analysis.NotFound, match="has no step with rank=7"):
        exported(run, rank=7)


def test_a_long_run_keeps_its_last_nodes_and_names_stay_text(finished, monkeypatch):
    tracer.set_node_timing(True)
    for _ in range(10):
        tracer.step()
        for name in HOSTILE:
            tracer.node(name=name)(np.ones)(2)
    run = finished()
    monkeypatch.setattr(export, "MAX_SPANS", 3 * len(HOSTILE))
    monkeypatch.setattr(export, "_CHUNK_ROWS", 15)
    assert export.Trace(run, {}).first_step == 7
    slices = exported(run)
    assert [found.name for found in slices] == [f"step {step}" for step in range(10)] + 3 * HOSTILE
    assert len(exported(run, steps=slice(None))) == 10 + 10 * len(HOSTILE)
    assert {found.name for found in exported(run, nodes=HOSTILE[6]) if found.track == "nodes"} == {HOSTILE[6]}


def test_a_run_without_times_says_so(finished):
    tracer.set_trace_level(1)
    torch.nn.Linear(2, 2)(torch.ones(2))
    run = finished()
    assert "tracer.set_node_timing(True)" in collector("export", run.id, "--dir", run.dir, "-o", "trace.json").stderr
    assert [found.name for found in read(Path("trace.json").read_text())] == ["step 0"]


PARENTS = {"a.b": "a", "a.c": "a", "a.b.d": "a.b", "loop": "loop"}
TIMINGS = st.builds(
    Timing,
    st.integers(0, 1),
    st.sampled_from(["forward", "backward"]),
    st.sampled_from(["a", *PARENTS]),
    st.integers(0, 30),
    st.integers(0, 12),
)


@given(st.lists(st.lists(TIMINGS, max_size=10), max_size=3))
def test_any_overlap_is_laid_out_whole(chunks):
    """As threads and repeated backward passes make them."""
    ancestors, tracks = spans.ancestry(PARENTS), spans.Tracks()
    edges = [edge for rows in chunks for span in spans.spans(rows, ancestors) for edge in tracks.add(span)]
    stacks, clocks, seen = defaultdict(list), defaultdict(int), []
    for track, time_ns, span in [*edges, *tracks.close()]:
        assert time_ns >= clocks[track]
        clocks[track], stack = time_ns, stacks[track]
        if span:
            assert time_ns == span.row.start_ns and (not stack or stack[-1].node in ancestors[span.row.node])
            stack.append(span.row)
        else:
            seen.append(stack.pop())
            assert time_ns >= seen[-1].start_ns + seen[-1].total_ns
    assert sorted(seen) == sorted(row for rows in chunks for row in rows)


@pytest.mark.parametrize("command", ["export", "report"])
def test_a_bad_output_is_refused_before_the_run_is_read(command):
    for output, cause in {"-": "standard output", ".": "is a directory", "no/file": "no directory no"}.items():
        assert cause in collector(command, "-o", output, status=2).stderr
    assert not Path("-").exists()
