"""The three ways to compile a model, and a comparison of a compiled run with an eager one."""

import pandas as pd
import pytest
import torch
from torch_support import CASES

import tracer


def compile_module(model, **options):
    return torch.compile(model, **options)


def compile_in_place(model, **options):
    model.compile(**options)
    return model


def compile_function(model, **options):
    return torch.compile(lambda *args: model(*args), **options)


WAYS = [compile_module, compile_in_place, compile_function]
KEY = ["step", "phase", "node", "output"]


def assert_same_values(found, expected, rtol=1e-5):
    tables = [run.values().drop(columns=["position"]).set_index(KEY).sort_index() for run in (found, expected)]
    pd.testing.assert_frame_equal(*tables, rtol=rtol, atol=1e-6, check_categorical=False)
    assert len(tables[0])


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def run_compiled_case(name, finished, truth, how, **options):
    """Runs a program from cases/ with each call of its model compiled, and checks its alarm."""
    if name == "adam_half_precision" and torch.__version__ < "2.12":
        pytest.skip("this release does not recompile for a parameter that is unfrozen, so no NaN is born")
    path, compiled = CASES / f"{name}.py", {}

    def compiled_once(model):
        if model not in compiled:
            compiled[model] = how(model, **options)
        return compiled[model]

    source = path.read_text().replace(" model(", " compiled_once(model)(").replace("(model(", "(compiled_once(model)(")
    source = source.replace("-model(", "-compiled_once(model)(")
    tracer.set_checked_mode(True)
    try:
        exec(compile(source, str(path), "exec"), dict(compiled_once=compiled_once, __name__="__main__"))
    finally:
        torch.use_deterministic_algorithms(False)
    alarms = finished().alarms()
    assert compiled
    if "step" not in truth:
        assert list(alarms.message) == []
        return
    first = alarms.iloc[0]
    found = dict(kind="shape" if first.kind == "shape" else "nonfinite", step=first.step, phase=first.phase)
    assert found | {key: None if pd.isna(first[key]) else first[key] for key in ("module", "op")} == truth
    assert first.file == str(path) and "# culprit" in source.splitlines()[first.line - 1]
    assert set(alarms.alarm_id) == {0}
