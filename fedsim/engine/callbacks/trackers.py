"""Settings and metrics for TensorBoard and MLflow."""

import os
import re
import time
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from fedsim.engine.callbacks.callback import Callback, numbers_in, require_extra
from fedsim.scenario.document import dotted


class TensorBoard(Callback):
    """Writes to the run folder, so `tensorboard --logdir runs` shows every run."""

    def __init__(self) -> None:
        require_extra("tensorboard")

    def started(self, path: Path, settings: dict[str, Any], rounds_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A killed run may have logged rounds that its checkpoint lacks, and that are now done again.
        self._writer = SummaryWriter(str(path / "tensorboard"), purge_step=rounds_done + 1)

    def round_ended(self, record: dict[str, Any]) -> None:
        for name, value in numbers_in(record).items():
            self._writer.add_scalar(name, value, record["round"])

    def ended(self, status: str, metrics: dict[str, Any]) -> None:
        self._writer.close()


_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_SECONDS_BETWEEN_REQUESTS = 5


class MLflow(Callback):
    """One MLflow run for each run folder, which a resumed run goes on with. The defaults are MLflow's own."""

    def __init__(self, experiment: str | None = None, tracking_uri: str | None = None) -> None:
        require_extra("mlflow")
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "fedsim")
        self._tracking_uri = tracking_uri

    def started(self, path: Path, settings: dict[str, Any], rounds_done: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        # The runs of a comparison start together, and only one of them can create the store and the experiment.
        with FileLock(user_cache_path("fedsim", ensure_exists=True) / "mlflow.lock"):
            self._client = client = MlflowClient(self._tracking_uri)
            known = client.get_experiment_by_name(self._experiment)
            experiment = known.experiment_id if known else client.create_experiment(self._experiment)
        self._pending: list[Any] = []
        self._round, self._sent_at = rounds_done, time.monotonic()
        marker = path / "mlflow-run-id"
        if rounds_done and marker.is_file():
            self._run = marker.read_text("utf-8")
            client.update_run(self._run, "RUNNING")
            return
        self._run = client.create_run(experiment, tags={"folder": str(path.absolute())}, run_name=path.name).info.run_id
        marker.write_text(self._run, "utf-8")
        client.log_batch(self._run, params=[Param(_key(key), str(value)) for key, value in dotted(settings).items()])

    def round_ended(self, record: dict[str, Any]) -> None:
        self._round = record["round"]
        self._add(record, "")
        if time.monotonic() - self._sent_at > _SECONDS_BETWEEN_REQUESTS:
            self._send()

    def ended(self, status: str, metrics: dict[str, Any]) -> None:
        self._add(metrics, "final/")
        self._send()
        self._client.set_terminated(self._run, _STATUSES[status])

    def _add(self, metrics: dict[str, Any], prefix: str) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._pending += [Metric(prefix + _key(name), v, now, self._round) for name, v in numbers_in(metrics).items()]

    def _send(self) -> None:
        self._client.log_batch(self._run, metrics=self._pending)
        self._pending, self._sent_at = [], time.monotonic()


def _key(name: str) -> str:
    """MLflow's keys must be safe as file names."""
    return re.sub(r"[^\w. -]|\.(?=\.)|^\.", "_", name)
