"""Fill in what the user left to isotrain, and put the whole recipe on record."""

import os
from typing import Any

from isotrain.config.commands import TrainOptions
from isotrain.config.recipe import Columns, Recipe
from isotrain.data.cache import TokenCache
from isotrain.engine.seeds import NUMERICS_VERSION
from isotrain.errors import InputError, did_you_mean
from isotrain.runs.checkpoints import digest
from isotrain.runs.record import RunRecord, library_versions
from isotrain.workers.launchers.base import Hardware
from isotrain.workloads.text.inputs import TrainingInputs
from isotrain.workloads.text.tasks.base import Task

MICRO_BATCH_TOKENS = {"cpu": 640, "cuda": 4096}
_WARMUP_SHARE = 0.06
_MOST_DEFAULT_EPOCHS = 20


def make_record(
    options: TrainOptions,
    inputs: TrainingInputs,
    caches: tuple[TokenCache, TokenCache | None],
    hardware: Hardware,
    previous: RunRecord | None,
) -> RunRecord:
    task, (train, held_out) = inputs.task, caches
    recipe = {name: getattr(options, name) for name in Recipe.model_fields}
    defaulted = [name for name in recipe if name not in options.model_fields_set]
    if previous is not None:
        kept = set(defaulted) & set(previous.defaulted)
        recipe |= {name: previous.recipe[name] for name in kept}
    total_steps = _fill_in(recipe, task, len(train), hardware)
    _check_best_metric(recipe["best_metric"], task)

    recipe |= {
        name: task.settings.columns.get(name.removesuffix("_column"))
        for name in Columns.model_fields
    }
    recipe |= {
        "model": inputs.model.name,
        "revision": inputs.model.revision,
        "train_data": _location(options.train_data),
        "eval_data": _location(options.eval_data),
        "task": task.name,
        "max_length": task.settings.max_length,
        "overlong": task.settings.overlong,
        # Once evaluations choose the model, when they happen is part of the recipe.
        "eval_steps": options.eval_steps if recipe["best_metric"] else None,
        "device_type": hardware.device_type,
        "numerics_version": NUMERICS_VERSION,
    }
    labels = list(task.label_counts() and task.config.id2label.values())
    record = RunRecord(
        recipe=recipe,
        defaulted=defaulted,
        fingerprints={
            "model": inputs.model.fingerprint(weights=not options.from_scratch),
            "train_data": digest([train.summary.content_hash, labels]),
            "eval_data": held_out.summary.content_hash if held_out else None,
        },
        total_steps=total_steps,
        versions=library_versions(),
    )
    record.fingerprint = record.compute_fingerprint()
    return record


def _fill_in(recipe: dict[str, Any], task: Task, examples: int, hardware: Hardware) -> int:
    """Returns the number of steps."""

    def default(name: str, value: object) -> Any:
        if recipe[name] is None:
            recipe[name] = value
        return recipe[name]

    default("precision", "bf16" if hardware.supports_bf16 else "fp32")
    default("micro_batch_tokens", MICRO_BATCH_TOKENS[hardware.device_type])
    steps_per_epoch = -(-examples // default("global_batch_size", task.defaults.global_batch_size))
    if recipe["max_steps"] is None:
        enough = min(-(-task.defaults.min_steps // steps_per_epoch), _MOST_DEFAULT_EPOCHS)
        default("epochs", max(task.defaults.epochs, enough))
    total_steps = count_steps(recipe, steps_per_epoch)
    default("learning_rate", _learning_rate(recipe, task))
    default("weight_decay", 0.01 if recipe["optimizer"] == "adamw" else 0.0)
    if recipe["lora_rank"]:
        default("lora_alpha", 2.0 * recipe["lora_rank"])
    return total_steps


def count_steps(recipe: dict[str, Any], steps_per_epoch: int) -> int:
    """The run's length. Also fills in the warm-up, and the metric that early stopping follows."""
    limits = [recipe["max_steps"], recipe["epochs"] and recipe["epochs"] * steps_per_epoch]
    total_steps: int = min(filter(None, limits))
    if recipe["warmup_steps"] is None:
        decays = recipe["lr_scheduler"] != "constant"
        recipe["warmup_steps"] = int(total_steps * _WARMUP_SHARE) if decays else 0
    if recipe["best_metric"]:
        recipe["best_metric"] = recipe["best_metric"].removeprefix("eval_")
    elif recipe["early_stopping"]:
        recipe["best_metric"] = "loss"
    return total_steps


def _learning_rate(recipe: dict[str, Any], task: Task) -> float:
    """The usual rates for a model 768 wide, raised for narrower ones and lowered for wider."""
    if recipe["optimizer"] == "sgd":
        return 0.01
    narrowness = 768 / getattr(task.config.get_text_config(), "hidden_size", 768)
    if recipe["from_scratch"]:
        rate = min(6e-4 * narrowness, 2e-3)
    else:
        rate = min(max(5e-5 * narrowness**2, 1e-5), 1e-3)
    if recipe["lora_rank"]:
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
