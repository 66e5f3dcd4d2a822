"""Refuse the TrainingArguments that would make the result depend on the number of workers."""

from transformers import TrainingArguments

from isotrain.errors import InputError

_SHARDING = "isotrain's Trainer keeps a whole model on each worker. To shard, use isotrain.train."


def require_supported(args: TrainingArguments) -> None:
    accumulation = args.accelerator_config.gradient_accumulation_kwargs or {}  # type: ignore[union-attr]
    reasons = {
        "gradient_accumulation_steps": (
            args.gradient_accumulation_steps != 1 or accumulation.get("num_steps", 1) != 1,
            "Multiply it into global_batch_size: each step accumulates up to that many rows.",
        ),
        "average_tokens_across_devices=False": (
            not args.average_tokens_across_devices,
            "The average of the workers' own mean losses depends on the number of workers.",
        ),
        "auto_find_batch_size": (
            args.auto_find_batch_size,
            "The batch size affects dropout masks, so set per_device_train_batch_size yourself.",
        ),
        "dataloader_drop_last": (
            args.dataloader_drop_last,
            "Every row is used: the last step is short, and its loss is weighted to match.",
        ),
        "train_sampling_strategy": (
            args.train_sampling_strategy not in ("random", "sequential"),
            "Only random and sequential are supported. To group by length, use isotrain.train.",
        ),
        "ignore_data_skip": (
            args.ignore_data_skip,
            "It would repeat rows, and resuming already skips rows without reading them.",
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
    if args.n_gpu > 1:
        raise InputError(
            f"Trainer would spread this one process over {args.n_gpu} GPUs, changing dropout "
            "masks. Start a worker for each GPU with isotrain.launch, or set CUDA_VISIBLE_DEVICES."
        )
