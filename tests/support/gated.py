"""`python -m tests.support.gated` is isotrain's command, behind a gate that a test opens.

A test can then break something at a known step, however busy the machine is.
"""

import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest

from isotrain.cli.main import main
from isotrain.engine.step import Stepper
from isotrain.system import progress
from tests.support.runs import before_the_job, wait_until


class Gate:
    def __init__(self, folder):
        self.folder = Path(folder) / "gate"
        self.folder.mkdir()
        self.command = ["-m", __name__, self.folder]
        self.open_to(0)

    def open_to(self, step):
        """Let the workers take every step up to this one."""
        (self.folder / "next").write_text(str(step))
        (self.folder / "next").replace(self.folder / "limit")

    def run_to(self, step, workers, program):
        """Wait until `workers` have taken `step`, and wait at the gate, while `program` lives."""
        self.open_to(step)
        arrived = [self.folder / f"{rank}-of-{workers}-after-{step}" for rank in range(workers)]
        wait_until(lambda: all(path.exists() for path in arrived), program, seconds=600)

    def worker_on(self, host):
        """A process on `host` that is waiting at the gate."""
        for process in host.processes():
            try:
                if any("-after-" in Path(file.path).name for file in process.open_files()):
                    return process
            except psutil.NoSuchProcess:
                continue
        raise AssertionError(f"{host.name} has no worker at the gate")


def _behind_gate(folder, worker):
    def closed(step):
        return step > int((folder / "limit").read_text()) and not worker.stop_requested()

    def take(stepper, step, *rest, real=Stepper.take, **options):
        if closed(step):
            with (folder / f"{worker.rank}-of-{worker.world_size}-after-{step - 1}").open("w"):
                while closed(step):
                    progress.advance()  # The worker is busy, not stalled.
                    time.sleep(0.05)
        return real(stepper, step, *rest, **options)

    return mock.patch.object(Stepper, "take", take)


if __name__ == "__main__":
    before_the_job(pytest.MonkeyPatch(), partial(_behind_gate, Path(sys.argv.pop(1))))
    main()
