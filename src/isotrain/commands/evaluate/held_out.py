"""Find the run that a model is from, and read the rows that it held out of training again."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from isotrain.config.commands import EvaluateOptions, MovedData, TrainOptions
from isotrain.config.loading import as_paths, load_options
from isotrain.config.options import flag
from isotrain.config.reading import Reading
from isotrain.config.recipe import Columns, TrainingData
from isotrain.config.resolved import TextRecipe
from isotrain.credentials import lacks_credential, openable
from isotrain.data.joined import joined
from isotrain.data.table import Table
from isotrain.data.tokens import Tokens
from isotrain.errors import InputError, RunError
from isotrain.events import Activity, Event, Listener
from isotrain.models.source import Source
from isotrain.runs.branching import from_python
from isotrain.runs.command import places_of, recorded_options, with_places
from isotrain.runs.record import ADAPTER, MODEL, READING_VERSION, RunRecord, read_record
from isotrain.runs.storage import Folder
from isotrain.workloads.text.data_reader import DataReader
from isotrain.workloads.text.finding import location, refuse_own_model
from isotrain.workloads.text.inputs import Sources
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import task_of_model

_DECIDE_THE_ROWS = {
    *TrainingData.model_fields,
    *Columns.model_fields,
    *Reading.model_fields,
    "seed",
}
_SOURCES = ("train_data", "eval_data", "mix")


@dataclass(frozen=True)
class TrainedRun:
    folder: Folder
    record: RunRecord
    step: int
    """The step whose weights are scored."""

    def data_options(self) -> dict[str, Any]:
        """The options that chose the run's rows, with its paths as they are seen from here."""
        given = recorded_options(self.record)
        options = {name: given[name] for name in given.keys() & _DECIDE_THE_ROWS}
        return with_places(options, lambda _, place: self._located(place))

    def _located(self, place: str) -> str:
        """A wrong guess at a relative path is refused when the rows are compared."""
        if "://" in place:
            return openable(place)
        if (found := self.record.locate(place)) != place:
            return place if Path(found) == Path(place).absolute() else found
        if place.startswith(("/", "~")) or (run := self.folder.local_path) is None:
            return place
        # An older run has no record of its directory, and any may have been moved with its data.
        for folder in (Path(), *run.parents):
            with suppress(OSError, ValueError):
                if (folder / place).exists() or any(folder.glob(re.sub(r"\*+", "*", place))):
                    return place if folder == Path() else str(folder / place)
        return place


def find_run(model: str) -> TrainedRun | None:
    """The run that `model` names, or that it is the model, the adapter or a checkpoint of."""
    if (folder := location(model)) is None:
        return None
    saved = (
        re.fullmatch(r"step-(\d+)", folder.name) if folder.parent.name == "checkpoints" else None
    )
    runs = [folder.parent.parent] if saved else [folder]
    runs += [folder.parent] if folder.name in (MODEL, ADAPTER) else []
    for run in runs:
        with suppress(InputError):  # Finding the model reports a damaged run.
            if record := read_record(run):
                return TrainedRun(
                    run, record, int(saved[1]) if saved else record.exported_step or 0
                )
    return None


@dataclass(frozen=True)
class HeldOut:
    run: TrainedRun
    options: EvaluateOptions
    """Those that were given, with the run's own for encoding the rows."""
    training: dict[str, Any]

    @classmethod
    def of(cls, run: TrainedRun | None, options: EvaluateOptions) -> Self:
        if run is None:
            if folder := location(options.model):
                read_record(folder)  # It says so if the run is damaged.
            raise InputError(
                f"--data is required: {options.model} is not a run or a part of one, so it has no "
                "held-out rows. Name the rows to evaluate on."
            )
        refuse_own_model(run.folder)
        recipe = run.record.recipe
        assert isinstance(recipe, TextRecipe)
        if not recipe.evaluates:
            raise InputError(
                f"{run.folder} held no rows out of training. Name the rows to evaluate on with "
                "--data. To hold some out, train with --eval-fraction or --eval-data."
            )
        training, given = _with_path_lists(run.data_options()), options.model_fields_set
        if given & MovedData.model_fields.keys():
            training = {name: training[name] for name in training.keys() - MovedData.model_fields}
        passed_on = given & {*Reading.model_fields, *MovedData.model_fields}
        training |= {name: getattr(options, name) for name in passed_on}
        settings = {
            "overlong": recipe.overlong,
            "unseen_labels": recipe.unseen_labels,
            "decimal": training.get("decimal"),
            "precision": options.precision or (None if recipe.precision == "bf16" else "fp32"),
        }
        held_out = cls(run, options.model_copy(update=settings), training)
        for name, lost in from_python(run.data_options()).items():
            if name not in passed_on:
                raise InputError(
                    f"The run's {flag(name)} was {lost}, which it doesn't store. "
                    f"{held_out._remedy()}"
                )
        return held_out

    def open(self, emit: Listener, model: Source) -> tuple[Task, Sources]:
        """Read the data as a run that starts from `model` would. The first model isn't needed."""

        def show_activity(event: Event) -> None:
            if isinstance(event, Activity):  # Training has given the notices about the inputs.
                emit(event)

        task = task_of_model(model, self.options)
        given = self.training | {"model": self.options.model, "task": task.name}
        given |= {"max_length": task.settings.max_length} if task.reads_text else {}
        given["trust_remote_code"] = self.options.trust_remote_code
        with self.refusals_explained():
            training = load_options(TrainOptions, None, given)
            reader = DataReader(training, show_activity, lambda *_, **__: model, recalls=False)
            found = reader.open().held_out
        # A run that started from a trained classifier took its class ids for labels too.
        task.trained_elsewhere = True
        if self.options.unseen_labels == "wrong":
            task.admit_unseen_labels(rows for rows in found.values() if isinstance(rows, Table))
        recipe = self.run.record.recipe
        assert isinstance(recipe, TextRecipe)
        # A source's name may be made from its path, and must stay as it is in the run's log.
        names = recipe.training_sources if recipe.eval_fraction else recipe.evaluation_sources
        named = dict(zip(names, found.values(), strict=True)) if len(names) == len(found) else found
        return task, named

    def require_same(self, sources: list[Tokens]) -> None:
        if joined(sources).summary.content_hash != self.run.record.fingerprints.get("eval_data"):
            raise InputError(
                "The data has changed since the run read it, so these are not the rows that it "
                "held out."
            )

    @contextmanager
    def refusals_explained(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            record = self.run.record
            stored = [p for name, p in places_of(recorded_options(record)) if name in _SOURCES]
            lines = [f"The run's held-out rows are found by reading {' and '.join(stored)}."]
            if any(map(lacks_credential, stored)):
                lines.append("A run doesn't store the credentials in a URL.")
            if record.reading_version < READING_VERSION:
                lines.append(
                    "An earlier version of isotrain made the run. Repeat any option that the data "
                    "was read with, such as --encoding."
                )
            raise type(error)(f"{error}\n{' '.join(lines)} {self._remedy()}") from None

    def _remedy(self) -> str:
        recipe = self.run.record.recipe
        if recipe.eval_data is not None:
            return "Name the rows to evaluate on with --data."
        option = "--mix" if getattr(recipe, "mix", None) else "--train-data"
        return f"Give the original data with {option}, or other rows to evaluate on with --data."


def _with_path_lists(options: dict[str, Any]) -> dict[str, Any]:
    """A plain list would be read as rows of text."""
    marked = {name: as_paths(options[name]) for name in options.keys() & _SOURCES}
    if isinstance(named := options.get("eval_data"), dict):
        marked["eval_data"] = {name: as_paths(source) for name, source in named.items()}
    return options | marked
