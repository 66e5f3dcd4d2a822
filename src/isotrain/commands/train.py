"""`isotrain train`: from options to a run folder with a model in it."""

from functools import partial

from isotrain.commands.export import export_run, save_blueprint
from isotrain.commands.run_keeper import has_progress
from isotrain.commands.supervising import Interrupts, Supervisor
from isotrain.config.commands import Bookkeeping, TrainOptions
from isotrain.config.layout import Layout
from isotrain.config.recipe import ModelChoice
from isotrain.data.cache import TokenCache
from isotrain.errors import InputError, counted
from isotrain.events import Listener, Notice
from isotrain.models.building import Loaded, enable_gradient_checkpointing
from isotrain.results import TrainResult
from isotrain.runs.record import RunRecord, read_output_folder
from isotrain.runs.storage import Folder
from isotrain.strategies import strategy_class
from isotrain.system import library_logs
from isotrain.workers.launchers import open_launcher
from isotrain.workers.launchers.base import Launcher
from isotrain.workloads.text.defaults import make_record
from isotrain.workloads.text.inputs import TrainingInputs, open_inputs, tokenize
from isotrain.workloads.text.workload import TextWorkload, adapt

_WORKER_MODULES = (
    "isotrain.commands.train_worker",
    "isotrain.models.fast.packer",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def train(options: TrainOptions, emit: Listener) -> TrainResult:
    if options.output_dir is None:
        raise InputError("--output-dir is required: name a new folder for the run.")
    folder = Folder.at(options.output_dir)
    previous = read_output_folder(folder)
    if previous is not None and not has_progress(folder, previous):
        previous = None
    launcher = open_launcher(options, restartable=options.max_failures > 0)
    strategy_class(options.strategy)
    interrupts = Interrupts(emit)
    with interrupts.handled(), launcher.warming_up(_WORKER_MODULES), library_logs.captured() as log:
        inputs = open_inputs(_on_pinned_revision(options, previous), emit)
        _check_model_options(options, inputs)
        with launcher:
            hardware = launcher.hardware()
            train_cache, eval_cache = tokenize_all(inputs, launcher, options, emit)
            record = make_record(options, inputs, (train_cache, eval_cache), hardware, previous)
            weights = None if options.from_scratch else inputs.model.folder

            def workload() -> TextWorkload:
                emit(Notice(describe_plan(record, train_cache)))
                return TextWorkload(
                    inputs.task,
                    options.only(ModelChoice),
                    launcher.share(weights) if weights else None,
                    launcher.share(train_cache.folder),
                    launcher.share(eval_cache.folder) if eval_cache else None,
                    options.gradient_checkpointing,
                    hardware.device_type,
                )

            layout, bookkeeping = options.only(Layout), options.only(Bookkeeping)
            supervisor = Supervisor(folder, launcher, layout, bookkeeping, interrupts, log, emit)
            return supervisor.train(
                record,
                workload,
                begin=partial(save_blueprint, inputs.task, inputs.model, folder),
                export=partial(export_run, folder, inputs.task, weights),
            )


def tokenize_all(
    inputs: TrainingInputs, launcher: Launcher, options: TrainOptions, emit: Listener
) -> tuple[TokenCache, TokenCache | None]:
    encode = partial(tokenize, inputs.task, launcher=launcher, emit=emit, decimal=options.decimal)
    train_cache = encode(inputs.train_table, training=True)
    return train_cache, encode(inputs.eval_table, training=False) if inputs.eval_table else None


def describe_plan(record: RunRecord, cache: TokenCache) -> str:
    recipe = record.recipe
    return (
        f"{len(cache):,} examples with {cache.summary.tokens:,} tokens; "
        f"{counted(record.total_steps, 'step')} of {recipe['global_batch_size']} at a learning "
        f"rate of {recipe['learning_rate']:g}, in {recipe['precision']} on {recipe['device_type']}."
    )


def _on_pinned_revision(options: TrainOptions, previous: RunRecord | None) -> TrainOptions:
    """A resumed run stays on the commit that it started from, wherever the branch has moved."""
    if previous is None or options.revision or previous.recipe["model"] != options.model:
        return options
    return options.model_copy(update={"revision": previous.recipe["revision"]})


def _check_model_options(options: TrainOptions, inputs: TrainingInputs) -> None:
    """Try the options that name parts of the model on one without weights."""
    if options.freeze or options.lora_targets or options.gradient_checkpointing:
        model = inputs.task.architecture.skeleton()
        if options.gradient_checkpointing:
            enable_gradient_checkpointing(model)
        adapt(Loaded(model), options.only(ModelChoice))
