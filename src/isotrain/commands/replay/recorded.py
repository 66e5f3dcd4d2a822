"""Read a run that is to be replayed, and rebuild the options that it was trained with."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from isotrain.config.commands import MovedInputs, ReplayOptions, TrainOptions
from isotrain.config.layout import Layout
from isotrain.config.loading import load_options
from isotrain.config.options import flag
from isotrain.config.reading import Reading
from isotrain.config.recipe import Recipe
from isotrain.config.resolved import TextRecipe
from isotrain.errors import InputError, counted
from isotrain.runs.liveness import advice
from isotrain.runs.metrics import METRICS, read_metrics
from isotrain.runs.record import READING_VERSION, RECORD, LayoutUse, RunRecord, read_record
from isotrain.runs.storage import Folder

# Evaluating changes no step. --eval-fraction is not here, because it takes rows out of training.
_EVALUATION = {"eval_data", "eval_split", "best_metric", "early_stopping"}


@dataclass(frozen=True)
class RecordedRun:
    folder: Folder
    record: RunRecord
    log: dict[int, dict[str, Any]]
    """The lines of metrics.jsonl by step, up to the step that is replayed."""

    @classmethod
    def open(cls, location: str, step: int) -> Self:
        folder = Folder.at(location)
        record = read_record(folder)
        if record is None:
            raise _not_a_run(folder)
        if not isinstance(record.recipe, TextRecipe):
            raise InputError(
                f"{folder} trained a model from your own code, which a run doesn't store, so it "
                "can't be replayed. To check it, train it again into another folder, and run "
                "`isotrain compare` on the two."
            )
        if step > (steps := record.final_step or record.total_steps):
            raise InputError(f"--step is {step:,}, and the run has {counted(steps, 'step')}.")
        if step < record.first_step:
            raise InputError(
                f"{folder} is a branch, whose first step is {record.first_step:,}. Replay step "
                f"{step:,} of the run that it starts from."
            )
        lines = (line for line in read_metrics(folder) if "loss" in line)
        log = {line["step"]: line for line in lines if line["step"] <= step}
        # The step at which a run diverged is not logged.
        if step not in log and record.status != "failed":
            raise _not_logged(folder, record, step, max(log, default=0))
        return cls(folder, record, log)

    def training_options(self, options: ReplayOptions) -> TrainOptions:
        """The options that would resume the run, on the replay's layout and without evaluation."""
        recipe, layout = self.record.recipe, layout_at(self.record, options.step)
        if options.micro_batch_tokens and (self.record.fixed_cut or recipe.exact):
            raise InputError(
                "This run's micro-batch sizes are part of its recipe, because "
                f"{self.record.fixed_cut or 'it is exact'}. Drop --micro-batch-tokens."
            )
        if options.train_data is None and (recipe.train_data or "").endswith(" from Python"):
            raise InputError(
                f"The run trained on {recipe.train_data}, which it doesn't store. Give the same "
                "rows as train_data."
            )
        # What isotrain chose is left out, so that it is chosen in the same way again.
        chosen = Recipe.model_fields.keys() - self.record.defaulted - _EVALUATION
        given = self.record.reading | {name: getattr(recipe, name) for name in chosen}
        if recipe.device_type == "cpu":
            given["device"] = "cpu"
            if layout and recipe.exact:
                given["threads_per_worker"] = layout.threads_per_worker
        passed_on = Layout.model_fields | Reading.model_fields | MovedInputs.model_fields
        given |= {name: getattr(options, name) for name in options.model_fields_set & {*passed_on}}
        given["trust_remote_code"] = options.trust_remote_code
        return load_options(TrainOptions, None, given)

    def require_same_inputs(self, now: RunRecord) -> None:
        data = "mix" if "mix" in now.fingerprints else "train_data"
        for name, verb in (("model", "is not the model"), (data, "doesn't give the rows")):
            if now.fingerprints[name] != self.record.fingerprints.get(name):
                raise InputError(
                    f"{flag(name)} {getattr(now.recipe, name)} {verb} that the run had, so its "
                    "steps can't be taken again."
                )

    @contextmanager
    def refusals_explained(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            recipe, older = self.record.recipe, self.record.reading_version < READING_VERSION
            mix = getattr(recipe, "mix", None)
            data, option = (", ".join(mix), "--mix") if mix else (recipe.train_data, "--train-data")
            raise InputError(
                f"{error}\nThe run trained {recipe.model} on {data}. Name the "
                f"originals with --model and {option} if they have moved, or if a URL needs its "
                "credentials. Repeat any option that the data was read with, such as --encoding."
                + " An earlier version of isotrain made the run, and may read the data differently."
                * older
            ) from None


def layout_at(record: RunRecord, step: int) -> LayoutUse | None:
    """The layout that took `step` last. A resume takes the steps after its checkpoint again."""
    return next((use for use in reversed(record.layouts) if use.first_step <= step), None)


def _not_a_run(folder: Folder) -> InputError:
    for outer in (folder.parent, folder.parent.parent):
        with suppress(InputError):
            if folder.names() and read_record(outer):
                return InputError(f"{folder} is only a part of a run. Name the run: {outer}")
    return InputError(
        f"{folder} has no {RECORD}. Name the --output-dir of `isotrain train`. A model or an "
        "adapter holds no steps, and those of Accelerate, Trainer, Lightning or isotrain.launch "
        "can't be replayed."
    )


def _not_logged(folder: Folder, record: RunRecord, step: int, before: int) -> InputError:
    if record.status == "finished":
        return InputError(f"{folder / METRICS} has no line for step {step:,}. Restore the file.")
    lag = "" if folder.local_path else " At a URL, the log is written with each checkpoint."
    choose = f", or choose a step up to {before:,}" if before else ""
    return InputError(
        f"The run has not logged step {step:,} yet.{lag} {advice(folder, record)}{choose}."
    )
