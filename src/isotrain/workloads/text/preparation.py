"""Prepare a built-in task on the driver: fetch the model, tokenise, choose the defaults."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from isotrain.config.commands import TrainOptions
from isotrain.config.recipe import Columns
from isotrain.config.resolved import TextRecipe
from isotrain.credentials import public
from isotrain.data.cache import TokenCache
from isotrain.errors import InputError, did_you_mean
from isotrain.events import Listener, Notice
from isotrain.models import MODELING_MODULES
from isotrain.models.configs import narrowness
from isotrain.models.heads import HeadChange, trains_any
from isotrain.models.needed_files import needed_files
from isotrain.models.source import Source
from isotrain.runs.checkpoints import Checkpoint, digest
from isotrain.runs.record import ADAPTER, MODEL, RunRecord
from isotrain.runs.storage import Folder
from isotrain.system.imports import import_all
from isotrain.workers.base import Launcher
from isotrain.workloads.base import Split
from isotrain.workloads.recipe import SGD_LEARNING_RATE, make_record, with_earlier_defaults
from isotrain.workloads.text.export import Outputs, save_blueprint, write_model
from isotrain.workloads.text.finding import (
    ModelFinder,
    location,
    names_a_checkpoint,
    refuse_as_output,
)
from isotrain.workloads.text.inputs import open_inputs, tokenize, tokenize_all
from isotrain.workloads.text.saved import SavedStep
from isotrain.workloads.text.starting_model import save_starting_model
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.weights import WeightPlanner
from isotrain.workloads.text.workload import TextWorkload


class TextPreparation:
    train_cache: TokenCache
    eval_cache: TokenCache | None
    calibration_cache: TokenCache | None = None

    def __init__(
        self,
        options: TrainOptions,
        previous: RunRecord | None,
        emit: Listener,
        cleanup: ExitStack,
        *,
        downloads: bool = True,
        vet: Callable[[Source], None] | None = None,
    ) -> None:
        self._options, self._previous, self._emit = options, previous, emit
        if options.output_dir is not None:
            refuse_as_output(options.model, options.output_dir)
        find = ModelFinder(cleanup, emit, downloads, vet)
        self.inputs = open_inputs(_on_pinned_revision(options, previous), emit, find)
        import_all(MODELING_MODULES)  # After the quick checks of the data and the options.
        task, model = self.inputs.task, self.inputs.model
        self._weights = None if options.from_scratch else model.folder
        if previous is None and self._weights and (notice := _reliance_on(model, options)):
            emit(Notice(notice))
        task.head_change = _head_change(task, options, previous)
        if task.head_change.notice:
            emit(Notice(task.head_change.notice))
        if options.lora_rank and task.head_change.head_ids is not None:
            emit(Notice("The adapter's labels differ from its base model's. To load it with peft, "
                        "give the base model the adapter's config.json."))  # fmt: skip
        self._planner = WeightPlanner(task, model, options, previous)
        trial, adds_labels = self._planner.try_options(), task.head_change.adds_labels
        if trial and adds_labels and not trains_any(trial, task.architecture.output_layers()):
            emit(Notice("--freeze holds the head still, so the model can't learn the added "
                        "labels. To learn them, leave the head out of --freeze."))  # fmt: skip

    def read_data(self, launcher: Launcher, cleanup: ExitStack) -> RunRecord:
        options = with_earlier_defaults(self._options, self._previous)
        task, model, hardware = self.inputs.task, self.inputs.model, launcher.hardware()
        train, held_out = tokenize_all(self.inputs, launcher, options, self._emit)
        self.train_cache, self.eval_cache = train, held_out
        calibration = []
        if (table := self.inputs.calibration_table) is not None:
            self.calibration_cache = tokenize(
                task,
                table,
                launcher,
                self._emit,
                training=False,
                decimal=options.decimal,
                title="Rows held out for thresholds",
            )
            calibration = [self.calibration_cache.summary.content_hash]
        labels = list(task.label_counts() and task.config.id2label.values())
        fingerprints = {
            "model": model.fingerprint(weights=not options.from_scratch),
            "train_data": digest([train.summary.content_hash, labels, *calibration]),
            "eval_data": held_out.summary.content_hash if held_out else None,
        }
        columns, rate = task.settings.columns, options.learning_rate
        self._record = make_record(
            options,
            hardware,
            len(train),
            task.defaults,
            fingerprints,
            model=model.name,
            revision=model.revision,
            train_data=_location(options.train_data),
            eval_data=_location(options.eval_data),
            task=task.name,
            head_ids=task.head_change.head_ids,
            **task.recorded_settings,
            max_length=task.settings.max_length if task.reads_text else None,
            overlong=task.settings.overlong if task.reads_text else None,
            learning_rate=_learning_rate(options, task) if rate is None else rate,
            lora_alpha=options.lora_rank and (options.lora_alpha or 2.0 * options.lora_rank),
            **{name: columns.get(name.removesuffix("_column")) for name in Columns.model_fields},
        )
        self._record.coupled = task.coupling is not None
        _check_best_metric(self._record.recipe.best_metric, task)
        caches = [each for each in (train, held_out, self.calibration_cache) if each is not None]
        self._record.weight_plan = self._planner.finish(caches, self._emit)
        if task.needs_reference:
            save_starting_model(task, self._record)
        return self._record

    def describe_data(self) -> str:
        tokens = f" with {self.train_cache.summary.tokens:,} tokens" * self.inputs.task.reads_text
        return f"{len(self.train_cache):,} examples{tokens}"

    def workload(self, launcher: Launcher) -> TextWorkload:
        assert isinstance(self._record.recipe, TextRecipe)
        caches: dict[Split, TokenCache | None] = {
            "train_data": self.train_cache,
            "eval_data": self.eval_cache,
            "calibration_data": self.calibration_cache,
        }
        return TextWorkload(
            self.inputs.task,
            self._record.recipe,
            self._record.weight_plan,
            launcher.share(self._weights, needed_files) if self._weights else None,
            {split: launcher.share(cache.folder) for split, cache in caches.items() if cache},
            self._options.gradient_checkpointing,
        )

    def write_files(self, run: Folder) -> None:
        save_blueprint(self.inputs.task, self.inputs.model, run)

    def export(self, run: Folder, record: RunRecord, checkpoint: Checkpoint) -> None:
        task, base = self.inputs.task, self.inputs.model.folder
        saved = SavedStep(run, record, checkpoint)
        write_model(task, self._weights, saved, Outputs(run / MODEL, run / ADAPTER), base)


def _on_pinned_revision(options: TrainOptions, previous: RunRecord | None) -> TrainOptions:
    """Keep a resumed run on the Hub commit that it started from, even if the branch moved."""
    recipe = previous and previous.recipe
    if not isinstance(recipe, TextRecipe) or options.revision:
        return options
    if recipe.model != public(options.model):
        return options
    return options.model_copy(update={"revision": recipe.revision})


def _head_change(task: Task, options: TrainOptions, previous: RunRecord | None) -> HeadChange:
    """A resumed run builds its head as it did at first, because a frozen head is not saved."""
    recipe = previous and previous.recipe
    if isinstance(recipe, TextRecipe) and recipe.head_ids != task.head_change.head_ids:
        return HeadChange(recipe.head_ids)
    return HeadChange() if options.from_scratch else task.head_change


def _reliance_on(model: Source, options: TrainOptions) -> str | None:
    """Warn of what follows from starting at a checkpoint or an adapter, not at a plain model."""
    if model.made_from is None:
        return None
    found = []
    if (folder := location(model.name)) and names_a_checkpoint(folder):
        use = "to resume or to export" if options.lora_rank or options.freeze else "to resume"
        found.append(f"This run needs {model.name} {use}, and a run removes its older checkpoints.")
    if options.lora_rank:
        found.append(f"peft can't load this run's adapter onto {model.name}, as isotrain can.")
    remedy = "To avoid that, write it out with `isotrain export`, and give the export as --model."
    return " ".join([*found, remedy]) if found else None


def _learning_rate(options: TrainOptions, task: Task) -> float:
    if options.optimizer == "sgd":
        return SGD_LEARNING_RATE
    if options.from_scratch:
        rate = min(6e-4 * narrowness(task.config), 2e-3)
    else:
        rate = task.usual_learning_rate()
    if options.lora_rank:
        rate = min(10 * rate, 1e-3)
    return float(f"{rate:.1e}")


def _check_best_metric(metric: str | None, task: Task) -> None:
    if metric is not None and metric not in task.higher_is_better:
        raise InputError(
            f"--best-metric can't be {metric!r}: {task.name} has "
            f"{', '.join(task.higher_is_better)}.{did_you_mean(metric, task.higher_is_better)}"
        )


def _location(source: object) -> str | None:
    if source is None:
        return None
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    return f"a {type(source).__name__} from Python"
