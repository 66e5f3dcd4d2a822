"""`isotrain verify`: train a few steps on several layouts and with a resume, and compare them."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

from isotrain.checks.compare import Comparison, compare
from isotrain.config.commands import VerifyOptions
from isotrain.errors import InputError, IsotrainError, RunError, StoppedError, counted
from isotrain.events import Activity, Event, Listener, Notice, StepFinished, TrainingStarted
from isotrain.runs.checkpoints import MANIFEST
from isotrain.runs.metrics import read_metrics
from isotrain.runs.record import require_record
from isotrain.runs.storage import Folder
from isotrain.system.scratch import scratch_folder
from isotrain.workers.launchers import under_torchrun

_LONGEST_SAVE_SECONDS = 1800
_UNSET_OPTIONS = ["eval_data", "eval_fraction", "eval_split", "eval_steps", "best_metric"]
_UNSET_OPTIONS += ["early_stopping", "epochs", "warmup_steps", "report_to"]
_UNSET_OPTIONS += ["max_tokens", "warmup_ratio", "decay_steps", "branch_from"]


@dataclass(frozen=True)
class _Layout:
    workers: int
    strategy: str
    smaller_passes: int | None = None

    def __str__(self) -> str:
        passes = f", passes of {self.smaller_passes:,} tokens" if self.smaller_passes else ""
        return f"{counted(self.workers, 'worker')}, {self.strategy}{passes}"


@dataclass(frozen=True)
class Trial:
    layout: str
    comparison: Comparison | None = None
    error: str | None = None
    """Why the trial failed or could not start."""
    tried: bool = True
    """False if the layout was refused before training began, for example for lack of GPUs."""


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
    given = _Layout(options.worker_range[0], options.strategy)
    others = list(_other_layouts(given, exact=options.exact))
    with ExitStack() as cleanup:
        trainer = _Trainer(options, _workspace(options, cleanup), emit)
        reference = trainer.run("reference", given, notices=True)
        if not require_record(reference).fixed_cut:
            others[1] = replace(others[1], smaller_passes=_smaller_passes(reference, others[1]))
        trials = []
        for layout in [*others, None]:
            name = str(layout or f"interrupted, then {others[0]}")
            try:
                run = trainer.run("trial", layout) if layout else trainer.resume(given, others[0])
                trials.append(Trial(name, compare(reference, run)))
            except StoppedError:
                raise
            except IsotrainError as error:
                began = bool((trainer.workspace / "trial").names())
                trials.append(Trial(name, error=str(error), tried=began))
            trainer.workspace.remove("trial")
    return Verification(str(given), options.steps, options.exact, trials)


def _other_layouts(given: _Layout, *, exact: bool) -> Iterator[_Layout]:
    """Yield another worker count, then another strategy."""
    # A sharded model may not fit on one worker.
    fewer = 1 if given.strategy == "ddp" else given.workers - 1
    yield replace(given, workers=fewer if given.workers > 1 else 2)
    if given.strategy == "fsdp":
        has_zero = not exact and find_spec("deepspeed")
        yield _Layout(max(given.workers, 2), "zero3" if has_zero else "ddp")
    else:
        yield _Layout(max(given.workers, 2), "fsdp")


def _smaller_passes(reference: Folder, layout: _Layout) -> int:
    """A size that gives each worker several passes in a step."""
    tokens = max(line.get("tokens", 0) for line in read_metrics(reference)) // layout.workers
    used = require_record(reference).layouts[-1].micro_batch_tokens or tokens
    return max(1, int(min(tokens, used)) // 2)


def _workspace(options: VerifyOptions, cleanup: ExitStack) -> Folder:
    """A folder for the trials. It is next to --output-dir, if given, where every node can write."""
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

    def run(
        self, name: str, layout: _Layout, *, notices: bool = False, stop: bool = False
    ) -> Folder:
        from isotrain.commands.train import train

        folder, halfway = self.workspace / name, self.options.steps // 2
        changes: dict[str, object] = dict.fromkeys(_UNSET_OPTIONS) | {"output_dir": str(folder)}
        changes |= {"workers": layout.workers, "strategy": layout.strategy}
        changes["micro_batch_tokens"] = layout.smaller_passes or self.options.micro_batch_tokens
        changes |= {"max_steps": self.options.steps, "save_steps": halfway if stop else None}
        changes |= {"keep_checkpoints": 3, "max_failures": 0}

        def listen(event: Event) -> None:
            if isinstance(event, Activity) or (notices and isinstance(event, Notice)):
                self.emit(event)
            elif isinstance(event, TrainingStarted):
                self.emit(Notice(f"Trying {layout}, from step {event.completed_steps + 1}."))
            elif stop and isinstance(event, StepFinished) and event.record["step"] > halfway:
                _wait_for(folder / "checkpoints" / f"step-{halfway}")
                raise _InterruptedError("The workers are ended without a chance to save.")

        train(self.options.model_copy(update=changes), listen)
        return folder

    def resume(self, before: _Layout, after: _Layout) -> Folder:
        with suppress(_InterruptedError):
            self.run("trial", before, stop=True)
        # Fast workers may have saved a later checkpoint before they were stopped.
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
