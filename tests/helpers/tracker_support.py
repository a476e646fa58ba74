"""Reads an export back with each tracker's own reader, into one form. Nothing here reaches a network."""

import json
import math
import os
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
from support import run_command
from typer.testing import CliRunner

from collector.commands import app

OFFLINE = dict(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    MLFLOW_ALLOW_FILE_STORE="true",
)


class Found(NamedTuple):
    """For each key, a list in the tracker's order: of (step, value), (step, {exponent: count}) and (step, text)."""

    scalars: dict
    histograms: dict
    texts: dict


def nothing():
    return Found(defaultdict(list), defaultdict(list), defaultdict(list))


def isolate(monkeypatch, directory):
    """Keeps the trackers on this machine, and in this directory."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    places = {f"WANDB_{name}_DIR": directory / "home" for name in ("CACHE", "CONFIG", "DATA")}
    places |= dict(XDG_STATE_HOME=directory / "state", MLFLOW_TRACKING_URI=(directory / "mlruns").as_uri())
    for name, value in (OFFLINE | places).items():
        monkeypatch.setenv(name, str(value))


def flags(tracker):
    """MLflow gets the file store that `isolate` names, since making a SQLite store takes seconds."""
    return ["--to", tracker, *([] if tracker == "mlflow" else ["-o", "out"])]


def export(*arguments):
    """In this process, so that each tracker is imported once."""
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def read(tracker):
    return dict(tensorboard=read_tensorboard, wandb=read_wandb, mlflow=read_mlflow)[tracker]()


def read_tensorboard(directory="out"):
    from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

    events, found = EventAccumulator(str(directory), STORE_EVERYTHING_SIZE_GUIDANCE).Reload(), nothing()
    for tag in events.Tags()["scalars"]:
        found.scalars[tag] = [(event.step, event.value) for event in events.Scalars(tag)]
    for tag in events.Tags()["histograms"]:
        for _, step, own in (vars(event).values() for event in events.Histograms(tag)):
            found.histograms[tag].append((step, bins([own.min, *own.bucket_limit], own.bucket)))
    for tag in events.Tags()["tensors"]:
        assert events.SummaryMetadata(tag).plugin_data.plugin_name == "text"
        found.texts[tag] = [(event.step, event.tensor_proto.string_val[0].decode()) for event in events.Tensors(tag)]
    return found


def wandb_records(kind):
    """Of the latest run. Offline, it has a directory for each time that the export went on."""
    paths = sorted(Path("out").glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    for path in [path for path in paths if path.name == paths[-1].name]:
        lines = run_command(sys.executable, "-m", "wandb", "leet", "inspect", "--json", path).stdout.splitlines()
        yield from (record[kind] for record in map(json.loads, lines) if record["type"] == kind)


def read_wandb():
    found, rows = nothing(), [record["item"] for record in wandb_records("history")]
    assert all(earlier["_step"] < later["_step"] for earlier, later in pairwise(rows))  # or the server drops a row
    for row in rows:
        for key, value in row.items():
            if key.endswith(".bins"):
                name = key.removesuffix(".bins")
                found.histograms[name].append((row["step"], bins(value, row[f"{name}.values"])))
            elif key.startswith("alarms/") and ".html" not in key:
                found.texts[key].append((row["step"], value))
            elif not (key == "step" or key.startswith(("_", "alarms/")) or key.endswith(("._type", ".values"))):
                found.scalars[key].append((row["step"], float(value)))
    return found


def mlflow_run(uri=None):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("nodetrace").experiment_id])
    return client, run


def read_mlflow(uri=None):
    (client, run), found = mlflow_run(uri), nothing()
    for key in run.data.metrics:
        found.scalars[key] = [(metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key)]
    artifacts = Path(client.download_artifacts(run.info.run_id, ""))
    for path in sorted(artifacts.glob("histograms/*.json")):
        for own in json.loads(path.read_text())["histograms"]:
            found.histograms[own["key"]].append((own["step"], bins(own["edges"], own["counts"])))
    for path in sorted(artifacts.glob("alarms/*/*.txt")):
        found.texts[f"alarms/{path.parent.name}"].append((int(path.name.split("_")[1]), path.read_text()))
    return found


def bins(edges, counts):
    assert [high - low for low, high in pairwise(edges)] == [1] * len(counts)
    return {int(edge): int(count) for edge, count in zip(edges, counts, strict=False) if count}


def assert_series(found, steps, values):
    """TensorBoard keeps float32."""
    assert [step for step, _ in found] == list(steps) and len(found)
    assert [value for _, value in found] == pytest.approx(list(values), rel=1e-6, nan_ok=True)


def exponents(tensor):
    counts = defaultdict(int)
    for value in tensor.flatten().tolist():
        if value:
            counts[math.frexp(value)[1] - 1] += 1
    return dict(counts)
