"""Fine-tune BERT on five-class reviews with a custom Accelerate training loop.

    python examples/accelerate_classifier.py --output-dir runs/reviews

Each epoch reports its metrics and saves a checkpoint that `from_pretrained` can load. Run the same
command again to resume from the last checkpoint, on any number of workers.
"""

import tempfile
from pathlib import Path

import common
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
    set_seed,
)

import isotrain
from isotrain.integrations.accelerate import Steps, evaluate

EPOCHS, ROWS, CLASSES = 3, 100, 5
GLOBAL_BATCH, MICRO_BATCH = 16, 4


def train(name_or_config, tokenizer):
    worker, accelerator = isotrain.current_worker(), Accelerator()
    set_seed(0)  # The classification head starts from random weights.
    if isinstance(name_or_config, str):
        model = AutoModelForSequenceClassification.from_pretrained(
            name_or_config, num_labels=CLASSES
        )
    else:
        model = AutoModelForSequenceClassification.from_config(name_or_config)

    # Don't pass the loaders to `prepare`: Steps and evaluate divide their rows among the workers.
    pad = DataCollatorWithPadding(tokenizer)
    train_loader = DataLoader(worker.dataset("train"), MICRO_BATCH, shuffle=True, collate_fn=pad)
    eval_loader = DataLoader(worker.dataset("test"), MICRO_BATCH, collate_fn=pad)
    steps = Steps(accelerator, train_loader, global_batch_size=GLOBAL_BATCH)

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, EPOCHS * len(steps))
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if checkpoint := worker.latest_checkpoint():
        accelerator.load_state(checkpoint / "state")

    def measure(batch):
        return {"correct": model(**batch).logits.argmax(-1) == batch["labels"]}

    model.train()
    for epoch in range(steps.epochs_done, EPOCHS):
        summed_loss = 0.0
        for step in steps:
            for batch in step:
                step.backward(model(**batch).loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            summed_loss += step.loss * step.targets

        metrics = {
            "epoch": epoch,
            "train_loss": summed_loss / len(train_loader.dataset),
            "eval_accuracy": evaluate(accelerator, eval_loader, measure)["correct"].float().mean(),
        }
        with tempfile.TemporaryDirectory() as folder:
            accelerator.save_state(Path(folder, "state"))
            if accelerator.is_main_process:
                accelerator.unwrap_model(model).save_pretrained(folder)
                tokenizer.save_pretrained(folder)
            worker.report(metrics, checkpoint=folder)


def reviews(args, split):
    if args.smoke_test:
        # Remove duplicates, which real reviews wouldn't have.
        lines = list(dict.fromkeys(common.generated_lines(10 * ROWS, seed=split)))[:ROWS]
        return [{"text": line, "label": int(line.split()[0][1:]) % CLASSES} for line in lines]
    from datasets import load_dataset

    return load_dataset(args.data, split=split).shuffle(seed=0).take(ROWS)


def main():
    parser = common.flags(__doc__, workers=4, launcher="ray")
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument(
        "--data",
        default="Yelp/yelp_review_full",
        help="a hub dataset, or a folder with train.csv and test.csv. The columns must be text and "
        "label, with labels from 0 to 4",
    )
    parser.add_argument("--output-dir", help="give the same folder again to resume")
    args = parser.parse_args()

    if args.smoke_test:
        model = common.tiny_config("bert", intermediate_size=32, num_labels=CLASSES)
        tokenizer = common.tiny_tokenizer()
    else:
        model, tokenizer = args.model, AutoTokenizer.from_pretrained(args.model)

    def encode(row):
        return {**tokenizer(row["text"], truncation=True, max_length=128), "label": row["label"]}

    result = isotrain.launch(
        train,
        model,
        tokenizer,
        datasets={split: map(encode, reviews(args, split)) for split in ("train", "test")},
        workers=args.workers,
        launcher=args.launcher,
        output_dir=args.output_dir,
        keep_checkpoints=1,
    )
    for report in result.history:
        print("epoch {epoch}  loss {train_loss:.6f}  accuracy {eval_accuracy:.2f}".format(**report))
    print(f"Checkpoint: {result.checkpoint}")
    return result


if __name__ == "__main__":
    main()
