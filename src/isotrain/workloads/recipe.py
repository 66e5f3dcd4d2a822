"""Fill in the defaults that all workloads share, and make the run's record."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.config.reading import Reading
from isotrain.config.recipe import CustomSettings, Recipe
from isotrain.config.resolved import EXACT_CUT_TOKENS, FIXED_CUT_TOKENS, CustomRecipe, TextRecipe
from isotrain.engine.plan import MIN_MICRO_BATCHES
from isotrain.engine.seeds import EXACT_NUMERICS_VERSION, NUMERICS_VERSION
from isotrain.errors import InputError, counted
from isotrain.runs.record import READING_VERSION, RunRecord, library_versions
from isotrain.workers.machine import Hardware
from isotrain.workloads.ordering import DataOrder, TrainingSource, arrange

RunOptions = TypeVar("RunOptions", TrainOptions, CustomOptions)

SGD_LEARNING_RATE = 0.01
_WARMUP_SHARE = 0.06
_STEPS_PER_DECAY_STEP = 10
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
    previous: RunRecord | None,
    hardware: Hardware,
    sources: Sequence[TrainingSource],
    defaults: Defaults,
    fingerprints: dict[str, str | None],
    **resolved: object,
) -> RunRecord:
    """Make the record. `resolved` holds the workload's own choices, which override `options`."""
    order, epochs, total_steps = count_steps(options, sources, defaults, previous)
    origin = previous.origin if previous else None
    warmup_steps, decay_steps = _phases(options, total_steps, previous)
    weight_decay = options.weight_decay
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
        "global_batch_size": order.batch_size,
        "epochs": epochs,
        "warmup_steps": warmup_steps,
        "decay_steps": decay_steps,
        "weight_decay": weight_decay,
        "best_metric": best_metric and best_metric.removeprefix("eval_"),
        "eval_steps": options.eval_steps if best_metric else None,
        "device_type": device,
        "numerics_version": EXACT_NUMERICS_VERSION if options.exact else NUMERICS_VERSION,
    }
    given = dict(options.only(Recipe) if built_in else options.only(CustomSettings))
    recipe = (TextRecipe if built_in else CustomRecipe).model_validate(given | shared | resolved)
    if recipe.min_learning_rate > recipe.learning_rate:
        raise InputError(
            f"--min-learning-rate is {recipe.min_learning_rate:g}, which is above the peak rate "
            f"of {recipe.learning_rate:g}. Lower it, or raise --learning-rate."
        )
    stored = recipe.model_dump()
    record = RunRecord(
        recipe=recipe,
        defaulted=[n for n in given if n in stored and n not in options.model_fields_set],
        fingerprints=fingerprints,
        reading_version=READING_VERSION,
        reading=options.only(Reading).model_dump(exclude_none=True) if built_in else {},
        sources=order.sources,
        mixed_after=order.mixed_after,
        origin=origin,
        total_steps=total_steps,
        versions=library_versions(),
    )
    record.fingerprint = record.compute_fingerprint()
    return record


def count_steps(
    options: TrainOptions | CustomOptions,
    sources: Sequence[TrainingSource],
    defaults: Defaults,
    previous: RunRecord | None = None,
) -> tuple[DataOrder, int | None, int]:
    """Return the order of the rows, the epochs and the steps, with their defaults filled in."""
    order = arrange(
        [source.use for source in sources],
        options.global_batch_size or defaults.global_batch_size,
        options.seed,
        mixed=isinstance(options, TrainOptions) and options.mix is not None,
        previous=previous,
    )
    origin, epochs = previous.origin if previous else None, options.epochs
    if not (epochs or options.max_steps or options.max_tokens):
        enough = min(-(-defaults.min_steps // order.stream.steps_per_epoch), _MOST_DEFAULT_EPOCHS)
        epochs = max(defaults.epochs, enough)
    ends = [end for end in (options.max_steps, epochs and order.last_step_of(epochs)) if end]
    if options.max_tokens:
        done, seen = (origin.step, origin.tokens) if origin else (0, 0)
        ends.append(order.step_reaching(options.max_tokens - seen, done, sources))
    if origin and min(ends) <= origin.step:
        more = (origin.step - (order.mixed_after or 0)) // order.stream.steps_per_epoch + 1
        raise InputError(
            f"The branch starts after step {origin.step:,}, with {origin.tokens:,} tokens seen, "
            "and would have no step left. Its length includes the steps so far, so give a higher "
            f"--max-steps or --max-tokens, or --epochs {more}."
        )
    return order, epochs, min(ends)


def _phases(
    options: TrainOptions | CustomOptions, total_steps: int, previous: RunRecord | None
) -> tuple[int, int | None]:
    """The steps of the warm-up and, for wsd, of the decay."""
    warmup, decay = options.warmup_steps, options.decay_steps
    if options.warmup_ratio is not None:
        warmup = math.ceil(Fraction(repr(options.warmup_ratio)) * total_steps)
    if warmup is None:
        usual = 0 if options.lr_scheduler == "constant" else int(total_steps * _WARMUP_SHARE)
        warmup = max(0, min(usual, total_steps - (decay or 0)))
    if options.lr_scheduler != "wsd":
        return warmup, None
    if decay is None and previous and previous.total_steps == total_steps:
        decay = previous.recipe.decay_steps  # A branch of the same length goes on with its decay.
    if decay is None:
        steps_done = previous.origin.step if previous and previous.origin else 0
        left = total_steps - max(warmup, steps_done)
        return warmup, max(0, min(math.ceil(total_steps / _STEPS_PER_DECAY_STEP), left))
    if warmup + decay > total_steps:
        raise InputError(
            f"The run has {counted(total_steps, 'step')}, which is too few for {warmup:,} of "
            f"warm-up and {decay:,} of decay. Lower --decay-steps, or make the run longer."
        )
    return warmup, decay


def describe_plan(data: str, record: RunRecord) -> str:
    recipe = record.recipe
    return (
        f"{data}; {counted(record.total_steps, 'step')} of {recipe.global_batch_size} at a "
        f"learning rate of {recipe.learning_rate:g}, in {recipe.precision} on {recipe.device_type}."
    )
