"""Logs to a run of MLflow. It has no type for histograms or text, so those are artifacts of the run."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from analysis.info import RunInfo
from analysis.trackers.keys import KeyRules
from analysis.trackers.tracker import Batch, Memo, bookmark_name, describe_run

_METRICS_IN_A_REQUEST = 1000
_STATUSES = dict(completed="FINISHED", failed="FAILED", killed="KILLED", stopped="KILLED")


class MLflow:
    key_rules = KeyRules(refused=r"[^/\w.\- :]", ignores_case=True, is_path=True, max_bytes=240)

    def __init__(self, directory: Path | None) -> None:
        """With a `directory`, the store is a SQLite file in it. Without one, MLflow's own settings say where it is."""
        self._directory = directory
        self._uri = f"sqlite:///{directory / 'mlflow.db'}" if directory else mlflow.get_tracking_uri()
        self._run_id = ""

    def bookmark_path(self, run: str, request: str) -> Path:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "nodetrace"
        experiment = [os.environ.get(f"MLFLOW_EXPERIMENT_{name}") for name in ("NAME", "ID")]
        return (self._directory or state) / bookmark_name(run, request, self._directory or self._uri, experiment)

    def still_has(self, memo: Memo) -> bool:
        with self._client() as client:
            try:
                return bool(client.get_run(memo["id"]).info.lifecycle_stage == "active")
            except MlflowException as error:
                if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                    return False
                raise

    def open(self, run: str, info: RunInfo, memo: Memo) -> str:
        with self._client() as client:
            if "id" in memo:
                client.update_run(memo["id"], status="RUNNING")
            else:
                experiment, start_ms = self._experiment(client), info.start_ns // 10**6
                created = client.create_run(experiment, start_ms, describe_run(run, info), (info.name or run)[:250])
                memo["id"] = created.info.run_id
        self._run_id = memo["id"]
        return f"MLflow's run {self._run_id}" + f" in {self._uri}" * bool(self._directory)  # a URI can have a password

    def write(self, batch: Batch) -> None:
        rows = batch.scalars.itertuples(index=False, name=None)
        metrics = [Metric(key, value, time_ns // 10**6, step) for key, step, time_ns, value in rows]
        with self._client() as client:
            if batch.is_repeat:
                metrics = self._not_yet_logged(client, metrics)
            for start in range(0, len(metrics), _METRICS_IN_A_REQUEST):
                client.log_batch(self._run_id, metrics[start : start + _METRICS_IN_A_REQUEST], synchronous=True)
            # A repeated batch writes the same files again.
            if batch.histograms:
                path = f"histograms/step_{batch.histograms[0].step:08d}_part_{batch.number}.json"
                client.log_dict(self._run_id, dict(histograms=[own._asdict() for own in batch.histograms]), path)
            for at, text in enumerate(batch.texts):
                path = f"{text.key}/step_{text.step:08d}_part_{batch.number}.{at}.txt"
                client.log_text(self._run_id, text.text, path)

    def close(self, outcome: str) -> None:
        if outcome in _STATUSES:
            with self._client() as client:
                client.set_terminated(self._run_id, _STATUSES[outcome])

    def _experiment(self, client: MlflowClient) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "nodetrace"
        if found := client.get_experiment_by_name(name):
            return str(found.experiment_id)
        return str(client.create_experiment(name, self._directory and (self._directory / "artifacts").as_uri()))

    def _not_yet_logged(self, client: MlflowClient, metrics: list[Metric]) -> list[Metric]:
        def identity(metric: Metric) -> tuple[str, int, str]:
            return metric.key, metric.step, repr(min(max(metric.value, -1e308), 1e308))  # SQL stores have no Inf

        steps, logged = {metric.step for metric in metrics}, set[tuple[str, int, str]]()
        for key in {metric.key for metric in metrics}:
            logged.update(identity(old) for old in client.get_metric_history(self._run_id, key) if old.step in steps)
        return [metric for metric in metrics if identity(metric) not in logged]

    @contextlib.contextmanager
    def _client(self) -> Iterator[MlflowClient]:
        try:
            yield MlflowClient(self._uri)
        except MlflowException as error:
            raise OSError(f"MLflow says: {error}") from None


def make_tracker(directory: Path | None) -> MLflow:
    return MLflow(directory)
