"""Train GPT-2 from scratch on WikiText-2 with transformers' Trainer, then generate text with it.

    python examples/trainer_language_model.py --output-dir runs/gpt2 --max-blocks 64

The training data and the prompts are Ray Datasets, or plain lists with --launcher local.
"""

import tempfile

import common
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

import isotrain
from isotrain.integrations.transformers import Trainer

BLOCK_TOKENS, GLOBAL_BATCH, MICRO_BATCH = 128, 8, 2
PROMPTS = ["The history of", "In the first year ,", "Lobsters are"]


def train(config, tokenizer, epochs):
    worker = isotrain.current_worker()
    set_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as folder:  # Each checkpoint is copied to --output-dir.
        arguments = TrainingArguments(
            output_dir=folder,
            num_train_epochs=epochs,
            learning_rate=3e-4,
            per_device_train_batch_size=MICRO_BATCH,
            per_device_eval_batch_size=MICRO_BATCH,
            logging_strategy="epoch",
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            disable_tqdm=True,
            use_cpu=worker.device.type == "cpu",
        )
        trainer = Trainer(
            model,
            arguments,
            default_data_collator,
            train_dataset=worker.dataset("train"),
            eval_dataset=worker.dataset("validation"),
            processing_class=tokenizer,
            global_batch_size=GLOBAL_BATCH,
        )
        trainer.train(resume_from_checkpoint=worker.latest_checkpoint())


def blocks(lines, tokenizer):
    """Join the lines' tokens and cut them into equal blocks, dropping the remainder."""
    tokens = [token for line in tokenizer(lines)["input_ids"] for token in line]
    ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    return [
        dict.fromkeys(["input_ids", "labels"], tokens[end - BLOCK_TOKENS : end]) for end in ends
    ]


def main():
    parser = common.flags(__doc__, workers=2, launcher="ray")
    parser.add_argument("--train-file", help="a text file to train on instead of WikiText-2")
    parser.add_argument("--eval-file", help="a text file to evaluate on instead of WikiText-2")
    parser.add_argument("--max-blocks", type=int, help="most blocks per split; default: all")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--output-dir", help="give the same folder again to resume")
    args = parser.parse_args()

    files = {"train": args.train_file, "validation": args.eval_file}
    if args.smoke_test:
        config, tokenizer = common.tiny_config("gpt2"), common.tiny_tokenizer()
        texts = {split: common.generated_lines(250, seed=split) for split in files}
        prompts = common.generated_lines(3)
    else:
        config = AutoConfig.from_pretrained("openai-community/gpt2")
        tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        texts = {split: common.wikitext(split, file) for split, file in files.items()}
        prompts = PROMPTS

    on_ray = args.launcher == "ray"
    placement = {"workers": args.workers, "launcher": args.launcher}
    with common.ray_if(on_ray, args.workers):
        if on_ray:
            from ray.data import from_items as dataset
        else:
            dataset = list
        result = isotrain.launch(
            train,
            config,
            tokenizer,
            args.epochs,
            datasets={
                split: dataset(blocks(lines, tokenizer)[: args.max_blocks])
                for split, lines in texts.items()
            },
            output_dir=args.output_dir,
            keep_checkpoints=1,
            **placement,
        )
        rows = dataset([{"text": prompt} for prompt in prompts])
        answers = isotrain.predict(result.checkpoint, rows, max_new_tokens=16, **placement)
        answers = answers.take_all() if on_ray else answers

    print(f"Checkpoint: {result.checkpoint}")
    for answer in answers or ():  # Under torchrun, only rank 0 gets the answers.
        print(f"{answer['text']!r} -> {answer['prediction']!r}")
    return result, answers


if __name__ == "__main__":
    main()
