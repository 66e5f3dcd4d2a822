"""Run Trainer, TRL, sentence-transformers or pipeline, without importing isotrain.

    python peers.py FOLDER

For each trial in FOLDER/request.json, this writes every step's tokens and end time to result.json.
"""

import functools
import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

Steps = list[dict[str, float]]


def plain_prompt(row: dict[str, str]) -> str:
    """The prompt as isotrain writes it for a model that has no chat template."""
    return f"User:\n{row['prompt']}\nAssistant:\n"


def encode(options: dict[str, Any], tokenizer: Any) -> tuple[list[dict[str, Any]], int]:
    """Return the rows tokenised as isotrain tokenises them, and the number of classes."""
    rows = [json.loads(line) for line in Path(options["train_data"]).read_text().splitlines()]
    limit = options["max_length"]
    if options["task"] == "classification":
        names = sorted({row["label"] for row in rows})
        encoded = tokenizer([row["text"] for row in rows], truncation=True, max_length=limit)
        pairs = zip(encoded["input_ids"], rows, strict=True)
        return [{"input_ids": i, "labels": names.index(r["label"])} for i, r in pairs], len(names)
    if options["task"] == "causal-lm":
        documents = tokenizer([row["text"] for row in rows])["input_ids"]
        stream = [token for ids in documents for token in [*ids, tokenizer.eos_token_id]]
        blocks = [stream[end - limit : end] for end in range(limit, len(stream) + 1, limit)]
        return [{"input_ids": block, "labels": block} for block in blocks], 0
    if options["task"] == "dpo":  # DPOTrainer tokenises, and adds the end token.
        return [row | {"prompt": plain_prompt(row)} for row in rows], 0
    examples = []
    for row in rows:
        prompt = plain_prompt(row)
        ids = tokenizer(f"{prompt}{row['completion']}{tokenizer.eos_token}")["input_ids"]
        hidden = len(tokenizer(prompt)["input_ids"])
        examples.append({"input_ids": ids, "labels": [-100] * hidden + ids[hidden:]})
    return examples, 0


def timed(trainer_class: type, steps: Steps, window: tuple[int, int], marker: Path) -> Any:
    """Subclass `trainer_class` to append each step's real tokens and end time to `steps`.

    Timing starts and ends after the two steps in `window`. Only then does it wait for the GPU.
    """

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            steps.append({"tokens": 0})

        def on_step_end(self, *_: object, **__: object) -> None:
            if torch.cuda.is_initialized() and len(steps) in window:
                torch.cuda.synchronize()
            steps[-1]["ended"] = time.time()
            if len(steps) == window[0]:
                marker.touch()
            if len(steps) == window[1]:
                marker.unlink(missing_ok=True)

    class Timed(trainer_class):
        def training_step(self, model: Any, inputs: Any, *rest: Any, **more: Any) -> Any:
            masks = [mask.sum() for name, mask in inputs.items() if name.endswith("attention_mask")]
            steps[-1]["tokens"] += sum(masks) if masks else inputs["input_ids"].numel()
            return super().training_step(model, inputs, *rest, **more)

    return functools.partial(Timed, callbacks=[Clock()])


def dpo_trainer(
    model: Any,
    settings: dict[str, Any],
    rows: list[Any],
    tokenizer: Any,
    steps: Steps,
    marker: Path,
) -> Any:
    """An empty step takes the place of the warm-up, and ends before any work on the reference."""
    import datasets
    import trl

    def start_clock() -> None:
        if not steps:
            steps.append({"tokens": 0, "ended": time.time()})
            marker.touch()

    class Trainer(trl.DPOTrainer):
        # The name is private. It runs inside the constructor, which also loads and tokenises.
        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            start_clock()
            return super()._precompute_ref_logps(*arguments)

        def train(self) -> Any:
            start_clock()
            return super().train()

    # TRL stores the references beside the dataset, where every process must find them.
    dataset = datasets.Dataset.from_generator(lambda: rows, cache_dir=marker.with_name("rows"))
    return timed(Trainer, steps, (1, settings["max_steps"] + 1), marker)(
        model,
        args=trl.DPOConfig(**settings),
        train_dataset=dataset,
        processing_class=tokenizer,
    )


def train_embeddings(request: dict[str, Any], trial: dict[str, Any], folder: Path) -> Steps:
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    options, steps = request["options"], []
    torch.backends.cuda.enable_cudnn_sdp(trial["cudnn_attention"])
    model = st.SentenceTransformer(options["model"], device=options["device"])
    model.max_seq_length = options["max_length"]
    arguments = st.SentenceTransformerTrainingArguments(
        str(folder / "run"),
        per_device_train_batch_size=options["global_batch_size"],
        max_steps=options["max_steps"],
        use_cpu=options["device"] == "cpu",
        bf16=options["precision"] == "bf16",
        save_strategy="no",
    )
    rows = [json.loads(line) for line in Path(options["train_data"]).read_text().splitlines()]
    window = request["warm_up"], options["max_steps"]
    timed(st.SentenceTransformerTrainer, steps, window, folder / "timed")(
        model,
        arguments,
        datasets.Dataset.from_list(rows),
        loss=CachedMultipleNegativesRankingLoss(model, mini_batch_size=trial["mini_batch_size"]),
    ).train()
    return [step | {"tokens": int(step["tokens"])} for step in steps]


def train(request: dict[str, Any], trial: dict[str, Any], folder: Path) -> Steps:
    options = request["options"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    examples, classes = encode(options, tokenizer)
    if classes:
        auto_class = transformers.AutoModelForSequenceClassification
        model = auto_class.from_pretrained(options["model"], num_labels=classes, dtype="float32")
        collator = transformers.DataCollatorWithPadding(tokenizer)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype="float32")
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    processes = int(os.environ.get("WORLD_SIZE", 1))
    accumulation = trial.get("passes", processes) // processes
    settings = {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": options["global_batch_size"] // accumulation // processes,
        "gradient_accumulation_steps": accumulation,
        "train_sampling_strategy": trial.get("sampling", "random"),
        "max_steps": options["max_steps"],
        "use_cpu": options["device"] == "cpu",
        "bf16": options["precision"] == "bf16",
    } | trial.get("arguments", {})
    torch.backends.cuda.enable_cudnn_sdp(trial.get("cudnn_attention", True))
    if processes > 1:
        settings |= {"ddp_find_unused_parameters": False}
        settings |= {"ddp_backend": "gloo" if options["device"] == "cpu" else "nccl"}
    if not request["saves"]:
        settings["save_strategy"] = "no"
    steps: Steps = []
    window = request["warm_up"], options["max_steps"]
    if options["task"] == "dpo":
        settings |= {"max_length": options["max_length"]} | trial["trl"]
        trainer = dpo_trainer(model, settings, examples, tokenizer, steps, folder / "timed")
    elif "trl" in trial:
        import datasets
        import trl

        rows = datasets.Dataset.from_list(examples)
        trainer = timed(trl.SFTTrainer, steps, window, folder / "timed")(
            model,
            trl.SFTConfig(**settings | trial["trl"]),
            train_dataset=rows,
            processing_class=tokenizer,
        )
    else:
        arguments = transformers.TrainingArguments(**settings)
        trainer = timed(transformers.Trainer, steps, window, folder / "timed")(
            model, arguments, collator, examples
        )
    trainer.train()
    if request["saves"]:
        trainer.save_model()
    tokens = torch.tensor([int(step["tokens"]) for step in steps], device=trainer.args.device)
    totals = trainer.accelerator.reduce(tokens, "sum").tolist()
    return [step | {"tokens": total} for step, total in zip(steps, totals, strict=True)]


def predict(request: dict[str, Any], trial: dict[str, Any], folder: Path) -> Steps:
    options = request["options"]
    dtype = torch.bfloat16 if options["precision"] == "bf16" else torch.float32
    torch.backends.cuda.enable_cudnn_sdp(False)  # It is slow on each new shape.
    texts = [json.loads(line)["text"] for line in Path(options["data"]).read_text().splitlines()]
    classify = transformers.pipeline(
        "text-classification", options["model"], device=options["device"], dtype=dtype
    )
    (folder / "timed").touch()
    started = time.time()
    if size := trial.get("batch_size"):
        lengths = list(map(len, classify.tokenizer(texts)["input_ids"]))
        classify([text for _, text in sorted(zip(lengths, texts, strict=True))], batch_size=size)
    else:
        classify(texts)
    (folder / "timed").unlink()
    return [{"tokens": 0, "ended": started}, {"tokens": request["tokens"], "ended": time.time()}]


def main() -> None:
    folder = Path(sys.argv[1])
    request = json.loads((folder / "request.json").read_text())
    # On a full-sized dataset, group_by_length sorts 50 batches at a time. Force that here too, or
    # the small sample would put Trainer at a disadvantage.
    samplers = transformers.trainer_pt_utils
    samplers.get_length_grouped_indices = functools.partial(
        samplers.get_length_grouped_indices, mega_batch_mult=50
    )
    run = train if "train_data" in request["options"] else predict
    run = train_embeddings if request["options"].get("task") == "embedding" else run
    results = []
    for trial in request["trials"]:
        try:
            results.append({"steps": run(request, trial, folder)})
        except torch.OutOfMemoryError:
            results.append({"steps": []})
        gc.collect()  # Or the last trial's model would stay in memory.
    if request["options"]["device"] == "cuda":
        results[-1]["gpu_bytes"] = torch.cuda.max_memory_allocated()
    if os.environ.get("RANK", "0") == "0":
        (folder / "result.json").write_text(json.dumps(results))


if __name__ == "__main__":
    # Where DeepSpeed is installed, Trainer takes seconds to import it, and then doesn't use it.
    sys.modules.setdefault("deepspeed", None)
    import transformers.trainer_pt_utils

    main()
