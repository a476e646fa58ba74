"""The programs in cases/: each fault at its step, phase, module and line, and no alarm in the others."""

import json

import pandas as pd
import pytest
from torch_support import CASES, run_case

import tracer

TRUTH = json.loads((CASES / "cases.json").read_text())


@pytest.mark.parametrize("nodes", ["module", "op"])
@pytest.mark.parametrize("name", TRUTH)
def test_sample_program(finished, name, nodes):
    truth = TRUTH[name]
    tracer.set_trace_level((nodes == "op" and 1000) or 0)
    tracer.configure(nodes=nodes)
    run_case(name)
    run = finished()
    alarms = run.alarms()
    if "step" not in truth:
        assert list(alarms.message) == [] and len(run.steps()) > 3
        return
    first, lines = alarms.iloc[0], (CASES / f"{name}.py").read_text().splitlines()
    module, op = (None if pd.isna(first[column]) else first[column] for column in ("module", "op"))
    assert (
        dict(
            kind="shape" if first.kind == "shape" else "nonfinite",
            step=first.step,
            phase=first.phase,
            module=module,
            op=op,
        )
        == truth
    )
    assert first.file.endswith(f"{name}.py") and "# culprit" in lines[first.line - 1]
    assert set(alarms.alarm_id) == {0}
    if nodes == "op" and first.phase in ("forward", "backward"):
        assert run.nodes(nodes=first.node).line.item() == first.line
