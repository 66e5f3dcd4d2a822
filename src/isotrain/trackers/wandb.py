"""--report-to wandb: log the run to Weights & Biases, or to a folder for `wandb sync`."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.trackers.base import Ending, Row, TrackedRun, Tracker

# The first six join the user's own run, service or sweep. With the last, W&B asks Kubernetes
# about the pod, even offline.
_UNSET = (
    *("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID"),
    *("WANDB_SWEEP_PARAM_PATH", "WANDB_LAUNCH", "KUBERNETES_SERVICE_HOST"),
)
_SETTINGS: dict[str, Any] = {
    # The command line, a git remote and a package's URL can each hold a credential.
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "console": "off",
    # The monitor of the machine also asks a cloud's metadata service.
    "x_disable_stats": True,
    "sagemaker_disable": True,  # It would replace the run's id.
    "silent": True,
    "reinit": "create_new",
}
_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # W&B shows 255 as "killed".


class WeightsAndBiases(Tracker):
    """Online, it goes on after the server's last step. Offline, it replaces the earlier folder.

    W&B takes one row for each step, so a row is held back until its evaluation can't follow.
    """

    def __init__(self, run: TrackedRun) -> None:
        for name in _UNSET:
            os.environ.pop(name, None)
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # Its service process reads this too.
        os.environ.setdefault("WANDB_INIT_TIMEOUT", "30")
        import wandb

        wandb.teardown(exit_code=1)  # A tracker that failed in this process still has the id.
        settings = wandb.setup(wandb.Settings(**_SETTINGS)).settings
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            name=settings.run_name or run.folder.name,
            project=settings.project or "isotrain",
            dir=os.environ.get("WANDB_DIR") or run.folder.local_path,
            config=run.parameters,
            settings=wandb.Settings(**_SETTINGS),
        )
        self._held: Row | None = None
        self._first_step = self._run.step
        if self._run.disabled:
            self.location = "nowhere, because W&B is disabled"
        elif self._run.offline:
            own = Path(self._run.settings.sync_dir)
            self.location = f"{own}, for `wandb sync`"
            for folder in set(own.parent.glob(f"offline-run-*-{run.id}*")) - {own}:
                shutil.rmtree(folder, ignore_errors=True)
        else:
            self.location = str(self._run.url)

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if self._held and self._held.step == row.step:
                row = row._replace(metrics=self._held.metrics | row.metrics)
            else:
                self._commit()
            self._held = row
            if row.is_evaluation:
                self._commit()

    def close(self, ending: Ending) -> None:
        if self._run.offline or not ending.evaluation_may_follow:
            self._commit()
        if ending.state == "finished":
            self._run.summary.update({"final/step": ending.step, **(ending.metrics or {})})
        self._run.finish(_EXIT_CODES[ending.state])

    def _commit(self) -> None:
        if self._held and self._held.step >= self._first_step:
            self._run.log(self._held.metrics, step=self._held.step, commit=True)
        self._held = None
