"""Refuse or set aside the TrainingArguments that would make the result depend on the workers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import Trainer, TrainingArguments

from isotrain.errors import InputError
from isotrain.integrations.steps import announce
from isotrain.system.overrides import replaced

_SHARDING = "isotrain's Trainer keeps a whole model on each worker. To shard, use isotrain.train."
# These change only speed and memory, so a script can run without them.
_SET_ASIDE = {
    "auto_find_batch_size": "the model would depend on the device's memory. If that runs out, "
    "lower per_device_train_batch_size",
    "ignore_data_skip": "a resume skips the rows that it has had without reading them",
}


def require_supported(args: TrainingArguments, *, size_is_given: bool) -> None:
    config: Any = args.accelerator_config
    accumulation = config.gradient_accumulation_kwargs or {}
    reasons = {
        "gradient_accumulation_steps": (
            size_is_given
            and (args.gradient_accumulation_steps != 1 or accumulation.get("num_steps", 1) != 1),
            "global_batch_size takes its place: each step accumulates up to that many rows.",
        ),
        "split_batches": (
            config.split_batches and not size_is_given,
            "Give the rows of a whole step to the Trainer, as global_batch_size.",
        ),
        "average_tokens_across_devices=False": (
            not args.average_tokens_across_devices,
            "The average of the workers' own mean losses depends on the number of workers.",
        ),
        "batch_eval_metrics": (
            args.batch_eval_metrics,
            "To save memory, shrink each batch's logits with preprocess_logits_for_metrics.",
        ),
        "optim": (
            "lomo" in str(args.optim).lower() or "layerwise" in str(args.optim).lower(),
            "This optimiser steps during the backward pass, before all gradients are summed.",
        ),
        "deepspeed": (args.deepspeed, _SHARDING),
        "fsdp": (args.fsdp, _SHARDING),
        "parallelism_config": (args.parallelism_config, _SHARDING),
    }
    for name, (is_set, reason) in reasons.items():
        if is_set:
            raise InputError(f"Remove {name} from the TrainingArguments. {reason}")


def require_whole_model(trainer: Trainer) -> None:
    """Sharding can also be asked for outside the TrainingArguments."""
    causes = {
        "FSDP from accelerate's flags or config file": trainer.is_fsdp_enabled,
        "DeepSpeed from accelerate's flags or config file": trainer.is_deepspeed_enabled,
        "distributed_config from from_pretrained": trainer.is_distributed_loading_by_transformers,
        "parallelism_config from accelerate's settings": trainer.accelerator.parallelism_config,
    }
    for name, is_set in causes.items():
        if is_set:
            raise InputError(f"Remove {name}. {_SHARDING}")


@contextmanager
def unneeded_set_aside(args: TrainingArguments) -> Iterator[None]:
    if args.train_sampling_strategy not in ("random", "sequential"):
        announce(
            f"train_sampling_strategy={args.train_sampling_strategy!r} is not applied: the rows "
            "are shuffled whatever their length. isotrain.train avoids padding by itself."
        )
    with ExitStack() as stack:
        for name, reason in _SET_ASIDE.items():
            if getattr(args, name):
                announce(f"{name} is not applied, because {reason}.")
                stack.enter_context(replaced(args, name, False))
        yield
