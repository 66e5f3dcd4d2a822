"""Trainer's evaluation loop, with each row counted once and the loss weighted by targets."""

from typing import Any

import torch
from transformers import EvalPrediction, Trainer
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from isotrain.integrations.rows import RowReader, measure_all, weighted_mean
from isotrain.integrations.targets import Counter


def evaluation_loop(
    trainer: Trainer,
    loader: Any,
    count: Counter,
    loss_only: bool,
    ignore_keys: list[str] | None,
    prefix: str,
) -> EvalLoopOutput:
    args = trainer.args
    model: Any = trainer.model
    if not trainer.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
        model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
    model.eval()
    if callable(optimizer_eval := getattr(trainer.optimizer, "eval", None)):
        optimizer_eval()
    trainer.callback_handler.eval_dataloader = loader

    def measure(batch: Any, rows: int) -> dict[str, Any]:
        with trainer.accelerator.autocast():
            loss, logits, labels = trainer.prediction_step(model, batch, loss_only, ignore_keys)
        if logits is not None and trainer.preprocess_logits_for_metrics:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)  # type: ignore[arg-type]
        trainer.control = trainer.callback_handler.on_prediction_step(
            args, trainer.state, trainer.control
        )
        values: dict[str, Any] = {"predictions": logits, "label_ids": labels}
        if "inputs" in args.include_for_metrics:
            values["inputs"] = batch[getattr(model, "main_input_name", "input_ids")]
        if loss is not None:
            values |= {"losses": loss.repeat(rows), "targets": count(batch, rows)}
        return values

    reader = RowReader(loader, args.seed)
    batches = measure_all(reader, measure)

    def joined(name: str) -> Any:
        container = EvalLoopContainer(args.eval_do_concat_batches)
        for values in batches:
            if values.get(name) is not None:
                container.add(values[name])
        return container.get_arrays()

    predictions, labels = joined("predictions"), joined("label_ids")
    metrics: dict[str, Any] = {}
    if trainer.compute_metrics and predictions is not None and labels is not None:
        losses = joined("losses") if "loss" in args.include_for_metrics else None
        seen = EvalPrediction(predictions, labels, inputs=joined("inputs"), losses=losses)
        metrics = denumpify_detensorize(trainer.compute_metrics(seen))
    if weighted := [(v["losses"][0], v["targets"]) for v in batches if "losses" in v]:
        metrics[f"{prefix}_loss"] = weighted_mean(weighted)
    named = {k if k.startswith(f"{prefix}_") else f"{prefix}_{k}": v for k, v in metrics.items()}
    return EvalLoopOutput(predictions, labels, named, reader.rows)
