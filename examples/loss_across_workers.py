"""Show that one worker and two log the same losses when the global batch size is the same.

    python examples/loss_across_workers.py

The lines differ in length, so the workers get different numbers of tokens. isotrain's Trainer takes
the mean over all the tokens. For contrast, the stock Trainer with
average_tokens_across_devices=False averages the workers' mean losses, and so logs different ones.
The exit status is 1 if isotrain's losses differ by more than 1e-4.
"""

import sys
import tempfile

import common
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import isotrain
from isotrain.integrations.transformers import Trainer

STEPS, GLOBAL_BATCH, MAX_TOKENS, BOUND = 10, 8, 16, 1e-4


def losses(name_or_config, tokenizer, stock):
    worker = isotrain.current_worker()
    transformers.set_seed(0)
    if isinstance(name_or_config, str):
        model = AutoModelForCausalLM.from_pretrained(name_or_config, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_config(name_or_config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            max_steps=STEPS,
            # This model has no dropout, so the micro-batch size doesn't affect the result.
            per_device_train_batch_size=GLOBAL_BATCH // worker.world_size,
            train_sampling_strategy="sequential",  # Both Trainers must see the same rows.
            average_tokens_across_devices=not stock,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=worker.device.type == "cpu",
        )
        pad = transformers.DataCollatorForSeq2Seq(tokenizer)
        parts = model, arguments, pad, worker.dataset("lines")
        if stock:
            trainer = transformers.Trainer(*parts)
        else:
            trainer = Trainer(*parts, global_batch_size=GLOBAL_BATCH)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def main():
    parser = common.flags(__doc__, workers=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--train-file", help="a text file to use instead of WikiText-2")
    args = parser.parse_args()
    if args.workers < 1 or GLOBAL_BATCH % args.workers:
        parser.error(f"--workers must be a divisor of {GLOBAL_BATCH}, the stock Trainer's batch")

    if args.smoke_test:
        model = common.tiny_config("llama", intermediate_size=32, initializer_range=0.5)
        tokenizer, lines = common.tiny_tokenizer(), common.generated_lines(STEPS * GLOBAL_BATCH)
    else:
        model, tokenizer = args.model, AutoTokenizer.from_pretrained(args.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        lines = common.wikitext("train", args.train_file)[: STEPS * GLOBAL_BATCH]
    encoded = tokenizer(lines, truncation=True, max_length=MAX_TOKENS)["input_ids"]
    datasets = {"lines": [{"input_ids": ids, "labels": ids} for ids in encoded]}

    alone = isotrain.launch(losses, model, tokenizer, False, datasets=datasets, quiet=True).value
    together, stock = isotrain.launch(
        lambda: [losses(model, tokenizer, stock) for stock in (False, True)],
        datasets=datasets,
        workers=args.workers,
        launcher=args.launcher,
        quiet=True,
    ).value

    print(f"step    1 worker  {args.workers:2} workers  stock on {args.workers}")
    for step, row in enumerate(zip(alone, together, stock, strict=True), start=1):
        print(f"{step:4}", *(f"{loss:11.6f}" for loss in row))
    gaps = {
        name: max(abs(one - other) for one, other in zip(alone, run, strict=True))
        for name, run in [("isotrain", together), ("stock", stock)]
    }
    print("Largest difference: isotrain {isotrain:.1e}, stock {stock:.1e}".format(**gaps))
    return gaps


if __name__ == "__main__":
    sys.exit(0 if main()["isotrain"] <= BOUND else 1)
