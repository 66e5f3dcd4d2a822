"""--report-to mlflow: log the run to the store that MLFLOW_TRACKING_URI names."""

import fcntl
import getpass
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from isotrain.credentials import public, remember
from isotrain.trackers.base import Ending, Row, TrackedRun, Tracker

_ID_TAG = "isotrain.id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_NAME = 250
_FORCED = {
    "MLFLOW_DISABLE_TELEMETRY": "true",  # Importing mlflow starts its usage reports.
    "MLFLOW_TRUNCATE_LONG_VALUES": "true",
}
_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    # A failed request is not repeated blindly: a new tracker first asks what has arrived.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


class MLflow(Tracker):
    """Finds its run by a tag, and asks the store for the last step of each metric."""

    def __init__(self, run: TrackedRun) -> None:
        os.environ.update({**_DEFAULTS, **os.environ, **_FORCED})
        import mlflow

        remember(uri := mlflow.get_tracking_uri())
        with _one_at_a_time(uri):
            self._client = mlflow.MlflowClient()
            stored = self._find_or_create(run)
        self._id = stored.info.run_id
        self.location = f"the run {stored.info.run_name} ({self._id}) at {public(uri)}"
        self._last_steps = {each.key: each.step for each in stored.data.to_proto().metrics}
        self._was_finished = run.finished and stored.info.status == "FINISHED"
        if not run.finished:
            self._client.update_run(self._id, status="RUNNING")
        # MLflow refuses to change a parameter, and a resume may name a file that has moved.
        parameters = [
            mlflow.entities.Param(name, value if isinstance(value, str) else json.dumps(value))
            for name, value in run.parameters.items()
            if name not in stored.data.params
        ]
        self._client.log_batch(self._id, params=parameters, synchronous=True)

    def log(self, rows: Sequence[Row]) -> None:
        self._log((step, metrics) for step, _, metrics in rows)

    def close(self, ending: Ending) -> None:
        self._log([(ending.step, ending.metrics or {})])
        if not self._was_finished:
            self._client.set_terminated(self._id, _STATUS[ending.state])

    def _log(self, steps: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        new = [
            Metric(key, value, now, step)
            for step, metrics in steps
            for name, value in metrics.items()
            if step > self._last_steps.get(key := _legal(name), -1)
        ]
        self._client.log_batch(self._id, new, synchronous=True)

    def _find_or_create(self, run: TrackedRun) -> Any:
        experiment = self._experiment()
        if found := self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'"):
            return self._client.get_run(found[0].info.run_id)
        tags = {_ID_TAG: run.id, "mlflow.source.name": str(run.folder)}
        with suppress(KeyError, OSError):  # A container's user may have no name.
            tags["mlflow.user"] = getpass.getuser()
        tags = json.loads(os.environ.get("MLFLOW_TAGS") or "{}") | tags
        return self._client.create_run(experiment, tags=tags, run_name=run.folder.name)

    def _experiment(self) -> str:
        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
                return chosen
            with suppress(Exception):  # MLflow adds this one only to a folder that it makes itself.
                return str(self._client.get_experiment("0").experiment_id)
            name = "Default"
        if found := self._client.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return str(self._client.create_experiment(name))
        except Exception:
            if found := self._client.get_experiment_by_name(name):  # Another run was quicker.
                return str(found.experiment_id)
            raise


@contextmanager
def _one_at_a_time(uri: str) -> Iterator[None]:
    """Runs that start together would each create SQLite's tables, or a folder's experiment."""
    parts = urlsplit(uri)
    path = {"sqlite": parts.path[1:], "file": unquote(parts.path), "": uri}.get(parts.scheme)
    with ExitStack() as cleanup:
        if path and not uri.startswith("databricks"):
            with suppress(OSError):  # Some file systems can't lock a folder.
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(os.close, folder := os.open(Path(path).parent, os.O_RDONLY))
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def _legal(name: str) -> str:
    """A source may be called by its URL, and one illegal name makes MLflow refuse a whole batch."""
    group, _, rest = name.partition("/")
    rest = re.sub(r"[^\w.\- :]|^\.*$", "_", rest)
    return f"{group}/{rest}"[:_LONGEST_NAME]
