"""`isotrain verify`: a few steps of a recipe on several layouts, and through an interruption."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

from isotrain.checks.compare import Comparison, compare
from isotrain.config.commands import VerifyOptions
from isotrain.errors import InputError, IsotrainError, RunError, StoppedError
from isotrain.events import Activity, Event, Listener, Notice, StepFinished, TrainingStarted
from isotrain.runs.checkpoints import MANIFEST
from isotrain.runs.record import require_record
from isotrain.runs.storage import Folder
from isotrain.system.scratch import scratch_folder
from isotrain.workers.launchers import under_torchrun

_LONGEST_SAVE_SECONDS = 1800
_NOT_TRIED = ["eval_data", "eval_fraction", "eval_split", "eval_steps", "best_metric"]
_NOT_TRIED += ["early_stopping", "epochs", "warmup_steps", "report_to"]


@dataclass(frozen=True)
class Shape:
    workers: int
    strategy: str

    def __str__(self) -> str:
        return f"{self.workers} worker{'s' * (self.workers > 1)}, {self.strategy}"


@dataclass(frozen=True)
class Trial:
    layout: str
    comparison: Comparison | None = None
    error: str | None = None
    """Why it could not be run."""
    tried: bool = True
    """False if it was refused before it began, as for want of GPUs."""


@dataclass(frozen=True)
class Verification:
    reference: str
    steps: int
    exact: bool
    trials: list[Trial]

    @property
    def passed(self) -> bool:
        accepted = ["identical"] if self.exact else ["identical", "equal within rounding"]
        found = [trial.comparison for trial in self.trials if trial.tried]
        return bool(found) and all(each and each.verdict in accepted for each in found)


class _InterruptedError(StoppedError):
    pass


def verify(options: VerifyOptions, emit: Listener) -> Verification:
    if under_torchrun():
        raise InputError("verify starts its own workers. Run it without torchrun.")
    own = Shape(options.worker_range[0], options.strategy)
    others = list(_other_shapes(own, exact=options.exact))
    with ExitStack() as cleanup:
        trainer = _Trainer(options, _workspace(options, cleanup), emit)
        reference = trainer.run("reference", own, notices=True)
        trials = []
        for shape in [*others, None]:
            name = str(shape or f"interrupted, then {others[0]}")
            try:
                run = trainer.run("trial", shape) if shape else trainer.resume(own, others[0])
                trials.append(Trial(name, compare(reference, run)))
            except StoppedError:
                raise
            except IsotrainError as error:
                began = bool((trainer.workspace / "trial").names())
                trials.append(Trial(name, error=str(error), tried=began))
            trainer.workspace.remove("trial")
    return Verification(str(own), options.steps, options.exact, trials)


def _other_shapes(own: Shape, *, exact: bool) -> Iterator[Shape]:
    """Another worker count, then another strategy. A sharded model may not fit on one worker."""
    fewer = 1 if own.strategy == "ddp" else own.workers - 1
    yield replace(own, workers=fewer if own.workers > 1 else 2)
    if exact:
        yield replace(own, workers=3 if own.workers < 3 else own.workers - 1)
    elif own.strategy == "fsdp":
        yield Shape(max(own.workers, 2), "zero3" if find_spec("deepspeed") else "ddp")
    else:
        yield Shape(max(own.workers, 2), "fsdp")


def _workspace(options: VerifyOptions, cleanup: ExitStack) -> Folder:
    """Beside --output-dir if there is one, as that is where a cluster's nodes can all write."""
    if options.output_dir is None:
        return Folder.at(cleanup.enter_context(scratch_folder()))
    output = Folder.at(options.output_dir)
    name = f"{output.name}-verify-{uuid.uuid4().hex[:8]}"
    cleanup.callback(output.parent.remove, name)
    return output.parent / name


@dataclass(frozen=True)
class _Trainer:
    options: VerifyOptions
    workspace: Folder
    emit: Listener

    def run(self, name: str, shape: Shape, *, notices: bool = False, stop: bool = False) -> Folder:
        from isotrain.commands.train import train

        folder, halfway = self.workspace / name, self.options.steps // 2
        changes = {"output_dir": str(folder), "workers": shape.workers, "strategy": shape.strategy}
        changes |= {"max_steps": self.options.steps, "save_steps": halfway if stop else None}
        changes |= {"keep_checkpoints": 3, "max_failures": 0} | dict.fromkeys(_NOT_TRIED)

        def listen(event: Event) -> None:
            if isinstance(event, Activity) or (notices and isinstance(event, Notice)):
                self.emit(event)
            elif isinstance(event, TrainingStarted):
                self.emit(Notice(f"Trying {shape}, from step {event.completed_steps + 1}."))
            elif stop and isinstance(event, StepFinished) and event.record["step"] > halfway:
                _wait_for(folder / "checkpoints" / f"step-{halfway}")
                raise _InterruptedError("The workers are ended without a chance to save.")

        train(self.options.model_copy(update=changes), listen)
        return folder

    def resume(self, before: Shape, after: Shape) -> Folder:
        with suppress(_InterruptedError):
            self.run("trial", before, stop=True)
        # Quick workers may have saved the last step before they were ended.
        (self.workspace / "trial" / "checkpoints").remove(f"step-{self.options.steps // 2 * 2}")
        (self.workspace / "trial" / "checkpoints").remove(f"step-{self.options.steps}")
        folder = self.run("trial", after)
        if require_record(folder).layouts[-1].first_step != self.options.steps // 2 + 1:
            raise RunError("The run did not resume from its checkpoint.")
        return folder


def _wait_for(checkpoint: Folder) -> None:
    deadline = time.monotonic() + _LONGEST_SAVE_SECONDS
    while not checkpoint.has(MANIFEST):
        if time.monotonic() > deadline:
            raise RunError(f"{checkpoint} was never finished. Check that its storage has room.")
        time.sleep(0.05)
