"""The TrainingArguments that would tie a run to its layout."""

from transformers import TrainingArguments

from isotrain.errors import InputError

_SHARDING = "isotrain's Trainer keeps a whole model on each worker. To shard, use isotrain.train."


def require_supported(args: TrainingArguments) -> None:
    accumulation = args.accelerator_config.gradient_accumulation_kwargs or {}  # type: ignore[union-attr]
    reasons = {
        "gradient_accumulation_steps": (
            args.gradient_accumulation_steps != 1 or accumulation.get("num_steps", 1) != 1,
            "Multiply it into global_batch_size: a step accumulates as much as that takes.",
        ),
        "average_tokens_across_devices=False": (
            not args.average_tokens_across_devices,
            "A mean of each worker's mean depends on the number of workers.",
        ),
        "auto_find_batch_size": (
            args.auto_find_batch_size,
            "The micro-batch decides dropout, so choose per_device_train_batch_size yourself.",
        ),
        "dataloader_drop_last": (
            args.dataloader_drop_last,
            "Every row is used: the last step is short, and its loss is weighted to match.",
        ),
        "train_sampling_strategy": (
            args.train_sampling_strategy not in ("random", "sequential"),
            "Only random and sequential can be had. isotrain.train sorts rows by length.",
        ),
        "ignore_data_skip": (
            args.ignore_data_skip,
            "It would replay rows, and resuming reads none of the skipped ones anyway.",
        ),
        "batch_eval_metrics": (
            args.batch_eval_metrics,
            "Shrink what is kept of each batch with preprocess_logits_for_metrics instead.",
        ),
        "optim": (
            "lomo" in str(args.optim).lower() or "layerwise" in str(args.optim).lower(),
            "This optimiser steps during the backward pass, before the step's gradient is whole.",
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
            f"Trainer would spread this one process over {args.n_gpu} GPUs, with other dropout "
            "masks. Start a worker for each GPU with isotrain.launch, or set CUDA_VISIBLE_DEVICES."
        )
