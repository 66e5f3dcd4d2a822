"""Fill in the defaults that all workloads share, and make the run's record."""

from dataclasses import dataclass
from typing import TypeVar

from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.config.recipe import CustomSettings, Recipe
from isotrain.config.resolved import EXACT_CUT_TOKENS, FIXED_CUT_TOKENS, CustomRecipe, TextRecipe
from isotrain.engine.plan import MIN_MICRO_BATCHES
from isotrain.engine.seeds import EXACT_NUMERICS_VERSION, NUMERICS_VERSION
from isotrain.errors import counted
from isotrain.runs.record import READING_VERSION, RunRecord, library_versions
from isotrain.workers.machine import Hardware

RunOptions = TypeVar("RunOptions", TrainOptions, CustomOptions)

SGD_LEARNING_RATE = 0.01
_WARMUP_SHARE = 0.06
_MOST_DEFAULT_EPOCHS = 20


@dataclass(frozen=True)
class Defaults:
    global_batch_size: int
    epochs: int
    min_steps: int = 0
    """A small dataset gets more epochs, to reach this many steps."""


def with_earlier_defaults(options: RunOptions, previous: RunRecord | None) -> RunOptions:
    """A resumed run keeps the defaults that it started with, even if isotrain's have changed."""
    if previous is None:
        return options
    left_out = type(options).model_fields.keys() - options.model_fields_set
    if not _cut_is_always_fixed(options):
        left_out.discard("micro_batch_tokens")  # It is chosen anew for each device.
    kept = {name: getattr(previous.recipe, name) for name in left_out & set(previous.defaulted)}
    return options.model_construct(_fields_set=options.model_fields_set, **dict(options) | kept)


def _cut_is_always_fixed(options: TrainOptions | CustomOptions) -> bool:
    return options.exact or isinstance(options, CustomOptions)


def make_record(
    options: TrainOptions | CustomOptions,
    hardware: Hardware,
    rows: int,
    defaults: Defaults,
    fingerprints: dict[str, str | None],
    **resolved: object,
) -> RunRecord:
    """Make the record. `resolved` holds the workload's own choices, which override `options`."""
    batch_size, epochs, total_steps = count_steps(options, rows, defaults)

    warmup_steps, weight_decay = options.warmup_steps, options.weight_decay
    if warmup_steps is None:
        warmup_steps = 0 if options.lr_scheduler == "constant" else int(total_steps * _WARMUP_SHARE)
    if weight_decay is None and isinstance(options.optimizer, str):
        weight_decay = 0.01 if options.optimizer == "adamw" else 0.0
    best_metric = options.best_metric or ("loss" if options.early_stopping else None)

    device = hardware.device_type
    built_in = isinstance(options, TrainOptions)
    fixed_tokens: int | None = None if built_in else FIXED_CUT_TOKENS[device]
    fewest: int | None = MIN_MICRO_BATCHES
    if built_in and options.exact:
        fixed_tokens, fewest = EXACT_CUT_TOKENS[device], None
    shared = {
        "precision": options.precision or ("bf16" if hardware.supports_bf16 else "fp32"),
        "micro_batch_tokens": options.micro_batch_tokens or fixed_tokens,
        "min_micro_batches": options.min_micro_batches or fewest,
        "global_batch_size": batch_size,
        "epochs": epochs,
        "warmup_steps": warmup_steps,
        "weight_decay": weight_decay,
        "best_metric": best_metric and best_metric.removeprefix("eval_"),
        "eval_steps": options.eval_steps if best_metric else None,
        "device_type": device,
        "numerics_version": EXACT_NUMERICS_VERSION if options.exact else NUMERICS_VERSION,
    }
    given = dict(options.only(Recipe) if built_in else options.only(CustomSettings))
    recipe = (TextRecipe if built_in else CustomRecipe).model_validate(given | shared | resolved)
    stored = recipe.model_dump()
    record = RunRecord(
        recipe=recipe,
        defaulted=[n for n in given if n in stored and n not in options.model_fields_set],
        fingerprints=fingerprints,
        reading_version=READING_VERSION,
        total_steps=total_steps,
        versions=library_versions(),
    )
    record.fingerprint = record.compute_fingerprint()
    return record


def count_steps(
    options: TrainOptions | CustomOptions, rows: int, defaults: Defaults
) -> tuple[int, int | None, int]:
    """Return the rows in a step, the epochs and the steps, with their defaults filled in."""
    batch_size = options.global_batch_size or defaults.global_batch_size
    steps_per_epoch, epochs = -(-rows // batch_size), options.epochs
    if epochs is None and options.max_steps is None:
        enough = min(-(-defaults.min_steps // steps_per_epoch), _MOST_DEFAULT_EPOCHS)
        epochs = max(defaults.epochs, enough)
    total_steps = min(filter(None, [options.max_steps, epochs and epochs * steps_per_epoch]))
    return batch_size, epochs, total_steps


def describe_plan(data: str, record: RunRecord) -> str:
    recipe = record.recipe
    return (
        f"{data}; {counted(record.total_steps, 'step')} of {recipe.global_batch_size} at a "
        f"learning rate of {recipe.learning_rate:g}, in {recipe.precision} on {recipe.device_type}."
    )
