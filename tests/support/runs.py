"""Start runs, and read what they leave behind."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import isotrain
from isotrain.cli.main import program
from isotrain.commands import supervising
from isotrain.commands.train_worker import TrainingJob
from isotrain.config.resolved import NO_PLAN
from isotrain.engine.step import Stepper
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.slices import SliceReader
from isotrain.runs.storage import Folder
from isotrain.workloads.text.weights import WeightPlanner

PROGRAM = [sys.executable, "-m", "isotrain"]


class Run:
    def __init__(self, folder, result=None):
        self.folder, self.result = Path(folder), result
        self.model = self.folder / "model"

    def __fspath__(self):
        return str(self.folder)

    @property
    def record(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def lines(self):
        path = self.folder / "metrics.jsonl"
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.splitlines(keepends=True) if line[-1] == "\n"]

    def column(self, name):
        return [line[name] for line in self.lines if name in line]

    @property
    def steps(self):
        return [line["step"] for line in self.lines if "loss" in line]

    @property
    def weights(self):
        return load_file(self.model / "model.safetensors")

    @property
    def model_bytes(self):
        return (self.model / "model.safetensors").read_bytes()

    @property
    def saved_steps(self):
        manifests = self.folder.glob("checkpoints/step-*/manifest.json")
        return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)

    def checkpoint(self, step):
        return self.folder / "checkpoints" / f"step-{step}"

    def state(self, step):
        """Every saved tensor by (name, part), and the optimiser's step counts."""
        reader = SliceReader(Checkpoint.open(Folder.at(self.checkpoint(step))))
        tensors = {
            (name, part): reader.read(name, part, 0, torch.Size(shape).numel())
            for name, shape in reader.shapes.items()
            for part in reader.parts(name)
        }
        return tensors, reader.optimizer_steps


class Trainer:
    def __init__(self, tiny, folder):
        self._tiny, self._folder, self._numbers = tiny, folder, itertools.count()

    def options(self, kind, dropout=0.0, **changes):
        fresh = {"output_dir": self._folder / f"run-{next(self._numbers)}"}
        return self._tiny.recipe(kind, dropout) | fresh | changes

    def __call__(self, kind, dropout=0.0, **changes):
        options = self.options(kind, dropout, **changes)
        return Run(options["output_dir"], isotrain.train(**options))


def flags(options):
    """The command line for options given as keywords."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        words += [] if value is None else [flag] if value is True else [flag, str(value)]
    return words


def invoke(*words):
    """The command, in this process."""
    return CliRunner().invoke(program, [str(word) for word in words], catch_exceptions=False)


def start(*words, **popen):
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | popen
    return subprocess.Popen([*PROGRAM, *map(str, words)], **settings)


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def wait_for_training(driver):
    """Read the driver's errors until it says that training is on. The workers may be ahead."""
    shown = []
    for line in driver.stderr:
        if line.startswith("Training on "):
            return
        shown.append(line)
    raise AssertionError("".join(shown))


def before_the_job(monkeypatch, change):
    """Have each worker enter the context `change(worker)` for the length of its job."""

    def job(*arguments):
        real = TrainingJob(*arguments)

        def run(worker):
            with change(worker):
                return real(worker)

        return run

    monkeypatch.setattr(supervising, "TrainingJob", job)


def rewind(run, step):
    """Leave `run` as a crash would have, some time after the checkpoint of `step`."""
    folder = Folder.at(run.folder)
    folder.remove("model")
    for later in (saved for saved in run.saved_steps if saved > step):
        (folder / "checkpoints").remove(f"step-{later}")
    folder.write_json("run.json", run.record | {"status": "running"})
    return run


def largest_difference(weights, others):
    assert weights.keys() == others.keys()
    return max(float((weights[name] - others[name]).abs().max()) for name in weights)


def assert_same_run(run, other, weights_within=1e-5):
    """The bounds of the promise."""
    assert run.steps == other.steps
    assert run.column("learning_rate") == other.column("learning_rate")
    assert run.column("tokens") == other.column("tokens")
    assert run.column("loss") == pytest.approx(other.column("loss"), abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(other.column("grad_norm"), rel=1e-3)
    assert run.column("eval_loss") == pytest.approx(other.column("eval_loss"), abs=1e-4)
    if weights_within is not None:
        assert largest_difference(run.weights, other.weights) <= weights_within


def interrupted_at(step, interrupt):
    """For `before_the_job`: call `interrupt(worker)` as each worker begins `step`."""

    def change(worker):
        def take(self, number, *rest, real=Stepper.take):
            if number == step:
                interrupt(worker)
            return real(self, number, *rest)

        return mock.patch.object(Stepper, "take", take)

    return change


def killed_once_at(step, marker):
    def kill(worker):
        if worker.rank == worker.world_size - 1 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return interrupted_at(step, kill)


@contextmanager
def as_first_release(folder):
    """Make the run in `folder` as the first release did, which had no plan for the weights."""

    def finish(planner, *_):
        return NO_PLAN

    with mock.patch.object(WeightPlanner, "finish", finish):
        yield
    record = Run(folder).record
    del record["weight_plan"]
    Folder.at(folder).write_json("run.json", record)
