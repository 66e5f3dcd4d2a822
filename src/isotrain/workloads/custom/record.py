"""The recipe of a user's own model, with its defaults filled in."""

from typing import Any

from isotrain.config.own_code import CustomOptions
from isotrain.config.recipe import Batching, Optimization
from isotrain.engine.seeds import NUMERICS_VERSION
from isotrain.events import Listener
from isotrain.runs.record import OWN_MODEL, RunRecord, library_versions
from isotrain.workers.launchers.base import Hardware
from isotrain.workloads.custom.dataset import SeededRows
from isotrain.workloads.custom.fingerprints import content_hash, data_hash
from isotrain.workloads.custom.model import Survey
from isotrain.workloads.text.defaults import MICRO_BATCH_TOKENS, count_steps

_SETTINGS = [*Optimization.model_fields, *Batching.model_fields]
_SETTINGS += ["micro_batch_size", "higher_is_better"]
_GLOBAL_BATCH_SIZE = _MICRO_BATCH_SIZE = 32
_LEARNING_RATES = {"adamw": 1e-3, "sgd": 0.01}


def make_record(
    options: CustomOptions,
    model: Survey,
    data: tuple[SeededRows, SeededRows | None],
    hardware: Hardware,
    previous: RunRecord | None,
    emit: Listener,
) -> RunRecord:
    train, held_out = data
    recipe: dict[str, Any] = {name: getattr(options, name) for name in _SETTINGS}
    defaulted = [name for name in recipe if name not in options.model_fields_set]
    if previous is not None:
        kept = set(defaulted) & set(previous.defaulted) & previous.recipe.keys()
        recipe |= {name: previous.recipe[name] for name in kept}

    def default(name: str, value: object) -> None:
        if recipe[name] is None:
            recipe[name] = value

    optimizer = None
    if template := model.template:
        recipe |= {"optimizer": template.kind.__name__, "learning_rate": template.peak_rate}
        optimizer = content_hash(template.groups)
    else:
        default("learning_rate", _LEARNING_RATES[recipe["optimizer"]])
        default("weight_decay", 0.01 if recipe["optimizer"] == "adamw" else 0.0)
    if options.row_length is None:
        recipe["micro_batch_tokens"] = None
        default("micro_batch_size", _MICRO_BATCH_SIZE)
    else:
        recipe["micro_batch_size"] = None
        default("micro_batch_tokens", MICRO_BATCH_TOKENS[hardware.device_type])
    default("precision", "bf16" if hardware.supports_bf16 else "fp32")
    default("global_batch_size", _GLOBAL_BATCH_SIZE)
    if recipe["max_steps"] is None:
        default("epochs", 1)
    total_steps = count_steps(recipe, -(-len(train) // recipe["global_batch_size"]))

    recipe |= {
        "task": OWN_MODEL,
        "model": getattr(options.model, "__qualname__", type(options.model).__name__),
        "train_data": f"{len(train):,} rows",
        "eval_data": held_out and f"{len(held_out):,} rows",
        # Once evaluations choose the model, when they happen is part of the recipe.
        "eval_steps": options.eval_steps if recipe["best_metric"] else None,
        "device_type": hardware.device_type,
        "numerics_version": NUMERICS_VERSION,
    }
    record = RunRecord(
        recipe=recipe,
        defaulted=defaulted,
        fingerprints={
            "model": model.fingerprint,
            "optimizer": optimizer,
            "train_data": data_hash(train, emit),
            "eval_data": data_hash(held_out, emit) if held_out else None,
        },
        total_steps=total_steps,
        versions=library_versions(),
    )
    record.fingerprint = record.compute_fingerprint()
    return record
