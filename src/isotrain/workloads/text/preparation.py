"""Prepare a built-in task on the driver: fetch the model, tokenise, choose the defaults."""

import os
from collections.abc import Callable, Collection
from contextlib import ExitStack

from isotrain.config.commands import TrainOptions
from isotrain.config.recipe import Columns
from isotrain.config.resolved import TextRecipe
from isotrain.config.sources import named_sources
from isotrain.credentials import public
from isotrain.data.joined import joined
from isotrain.data.tokens import Tokens
from isotrain.errors import InputError, did_you_mean
from isotrain.events import Listener, Notice
from isotrain.models import MODELING_MODULES
from isotrain.models.configs import narrowness
from isotrain.models.heads import HeadChange, trains_any
from isotrain.models.needed_files import needed_files
from isotrain.models.source import Source, load_config
from isotrain.runs.checkpoints import Checkpoint, digest
from isotrain.runs.record import ADAPTER, MODEL, RunRecord
from isotrain.runs.saved import SavedStep
from isotrain.runs.storage import Folder
from isotrain.system.imports import import_all
from isotrain.system.scratch import scratch_folder
from isotrain.workers.base import Launcher
from isotrain.workloads.base import Split
from isotrain.workloads.branching import not_a_branch
from isotrain.workloads.ordering import describe_repeats, shares_of
from isotrain.workloads.recipe import SGD_LEARNING_RATE, make_record, with_earlier_defaults
from isotrain.workloads.text import code_in_use
from isotrain.workloads.text.data_reader import DataReader
from isotrain.workloads.text.export import Outputs, open_blueprint, save_blueprint, write_model
from isotrain.workloads.text.finding import (
    ModelFinder,
    location,
    names_a_checkpoint,
    refuse_as_output,
)
from isotrain.workloads.text.starting_model import save_starting_model
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tokenized import Tokenized, shared, training_sources
from isotrain.workloads.text.weights import WeightPlanner
from isotrain.workloads.text.workload import TextWorkload, metrics_of


class TextPreparation:
    data: Tokenized

    def __init__(
        self,
        options: TrainOptions,
        previous: RunRecord | None,
        emit: Listener,
        cleanup: ExitStack,
        *,
        downloads: bool = True,
        vet: Callable[[Source], None] | None = None,
        with_rows: bool = False,
    ) -> None:
        """Without `with_rows`, the inputs have no tables if an earlier run read the same files."""
        self._options, self._previous, self._emit = options, previous, emit
        if options.output_dir is not None:
            refuse_as_output(options.model, options.output_dir)
        trusted, commits = options.trust_remote_code, code_in_use.earlier_revisions(previous)
        code_in_use.require_permission(previous, trusted=trusted)
        find = ModelFinder(cleanup, emit, downloads, vet, trusted, commits)
        pinned = _on_pinned_revision(options, previous)
        self._reader = DataReader(pinned, emit, find, recalls=not with_rows)
        self._set_up_task()

    def _set_up_task(self) -> None:
        options, previous, emit = self._options, self._previous, self._reader.emit
        self.inputs = self._reader.open()
        import_all(MODELING_MODULES)  # After the quick checks of the data and the options.
        task, model = self.inputs.task, self.inputs.model
        self._weights = None if options.from_scratch else model.folder
        if previous is None and self._weights and (notice := _reliance_on(model, options)):
            emit(Notice(notice))
        if notice := code_in_use.describe(task, model):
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
        hardware = launcher.hardware()
        while (data := self._reader.tokenize(launcher)) is None:
            self._set_up_task()
        task, model, self.data = self.inputs.task, self.inputs.model, data
        sources, held_out = training_sources(task, data, options), [*data.held_out.values()]
        fingerprints = {
            "model": model.fingerprint(weights=not options.from_scratch),
            "train_data": None if options.mix else sources[0].use.content,
            "eval_data": joined(held_out).summary.content_hash if held_out else None,
        }
        fingerprints |= code_in_use.fingerprints(task)
        code_in_use.require_unchanged(self._previous, fingerprints, task)
        if options.mix:
            fingerprints["mix"] = digest(shares_of([source.use for source in sources]))
        columns, rate = task.settings.columns, options.learning_rate
        self._record = make_record(
            options,
            self._previous,
            hardware,
            sources,
            task.defaults,
            fingerprints,
            model=model.name,
            revision=model.revision,
            train_data=_location(options.train_data),
            eval_data=_location(options.eval_data),
            task=task.name,
            code_revisions=code_in_use.revisions(task),
            head_ids=task.head_change.head_ids,
            **task.recorded_settings,
            max_length=task.settings.max_length if task.reads_text else None,
            overlong=task.settings.overlong if task.reads_text else None,
            learning_rate=_learning_rate(options, task) if rate is None else rate,
            lora_alpha=options.lora_rank and (options.lora_alpha or 2.0 * options.lora_rank),
            **{name: columns.get(name.removesuffix("_column")) for name in Columns.model_fields},
        )
        self._record.coupled = task.coupling is not None
        _check_metrics(self._record.recipe.best_metric, task, data.held_out)
        self._record.weight_plan = self._planner.finish(data, self._emit)
        if task.needs_reference:
            save_starting_model(task, self._record)
        for line in describe_repeats(self._record) if options.mix else ():
            self._emit(Notice(line))
        return self._record

    def check_branch(self, parent: SavedStep) -> None:
        task = self.inputs.task
        with scratch_folder() as folder:
            before = open_blueprint(parent.run, folder, trusted=self._options.trust_remote_code)
            labels = load_config(before).id2label if task.label_counts() else None
            vocabulary = task.load_processor(before).get_vocab() if task.reads_text else None
        if labels and labels != task.config.id2label:
            raise not_a_branch(parent, "this data has other labels than its head has.")
        if vocabulary and vocabulary != task.tokenizer.get_vocab():
            raise not_a_branch(parent, "this tokenizer has other tokens than its embeddings have.")

    def describe_data(self) -> str:
        train = joined([*self.data.train.values()])
        tokens = f" with {train.summary.tokens:,} tokens" * self.inputs.task.reads_text
        return f"{len(train):,} examples{tokens}"

    def workload(self, launcher: Launcher) -> TextWorkload:
        assert isinstance(self._record.recipe, TextRecipe)
        calibration = self.data.calibration
        splits: dict[Split, dict[str, Tokens]] = {
            "train_data": self.data.train,
            "eval_data": self.data.held_out,
            "calibration_data": {} if calibration is None else {"": calibration},
        }
        return TextWorkload(
            self.inputs.task,
            self._record.recipe,
            self._record.weight_plan,
            launcher.share(self._weights, needed_files) if self._weights else None,
            {
                split: {name: shared(tokens, launcher) for name, tokens in sources.items()}
                for split, sources in splits.items()
            },
            self._options.gradient_checkpointing,
        )

    def write_files(self, run: Folder) -> None:
        save_blueprint(self.inputs.task, self.inputs.model, run)

    def export(self, run: Folder, record: RunRecord, checkpoint: Checkpoint) -> None:
        task, base = self.inputs.task, self.inputs.model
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


def _check_metrics(best: str | None, task: Task, sources: Collection[str]) -> None:
    known = metrics_of(task, sources)
    if len(known) != len(task.higher_is_better) * len({"", *sources}):
        raise InputError(
            f"With the evaluation sources {', '.join(sources)}, two metrics would have one name. "
            "Rename a source, with --eval-data NAME=PATH."
        )
    if best is not None and best not in known:
        raise InputError(
            f"--best-metric can't be {best!r}: {task.name} has "
            f"{', '.join(known)}.{did_you_mean(best, known)}"
        )


def _location(source: object) -> str | dict[str, object] | None:
    if source is None:
        return None
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if named := named_sources(source):
        return {name: _location(each) for name, each in named.items()}
    return f"a {type(source).__name__} from Python"
