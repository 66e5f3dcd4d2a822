import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.trackers import in_mlflow, in_tensorboard, in_wandb


@dataclass
class Stores:
    database: Path
    experiment: str

    def mlflow(self):
        return in_mlflow(self.database, self.experiment)

    def assert_each_has(self, run):
        """Each tracker has one run, with every line of metrics.jsonl exactly once."""
        [mlflow], [wandb] = self.mlflow(), in_wandb(run.folder)
        for stored in (mlflow, wandb, in_tensorboard(run)):
            stored.assert_matches(run)
        return mlflow, wandb


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    """One store for all tests, since MLflow takes seconds to create it."""
    return tmp_path_factory.mktemp("mlflow") / "mlflow.db"


@pytest.fixture(autouse=True)
def stores(database, tmp_path, monkeypatch):
    """A local MLflow store, and W&B offline."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-home"))
    return Stores(database, tmp_path.name)
