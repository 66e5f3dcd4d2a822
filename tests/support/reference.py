"""Training in plain one-process PyTorch, on whole batches and with the models' own losses.

It takes from isotrain only which rows make up each step.
"""

import json
from collections import Counter

import torch
import transformers

from isotrain.engine.order import RowOrder

AUTO_CLASSES = {
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "token-classification": transformers.AutoModelForTokenClassification,
    "causal-lm": transformers.AutoModelForCausalLM,
    "sft": transformers.AutoModelForCausalLM,
}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def examples(task, rows, tokenizer, config, block=None):
    if task == "causal-lm":
        stream = [t for row in rows for t in tokenizer(row["text"] + "<end>")["input_ids"]]
        blocks = [stream[start : start + block] for start in range(0, len(stream), block)]
        return [{"input_ids": ids, "labels": ids} for ids in blocks if len(ids) > 1]
    return [_example(task, row, tokenizer, config) for row in rows]


def _example(task, row, tokenizer, config):
    if task == "classification":
        return dict(tokenizer(row["text"]), labels=config.label2id[row["label"]])
    if task == "regression":
        return dict(tokenizer(row["text"], row["text_pair"]), labels=row["label"])
    if task == "token-classification":
        encoded = tokenizer(row["tokens"], is_split_into_words=True)
        words = encoded.word_ids()
        labels = [
            -100 if word in (None, before) else config.label2id[row["tags"][word]]
            for before, word in zip([None, *words], words, strict=False)
        ]
        return dict(encoded, labels=labels)
    prompt = tokenizer(f"User:\n{row['prompt']}\nAssistant:\n")["input_ids"]
    answer = tokenizer(row["completion"] + "<end>", add_special_tokens=False)["input_ids"]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def collate(batch):
    def padded(name, filler):
        rows = [torch.tensor(example[name]) for example in batch]
        if not rows[0].ndim:
            return torch.stack(rows)
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)

    batch = [e | {"attention_mask": [1] * len(e["input_ids"])} for e in batch]
    return {name: padded(name, -100 if name == "labels" else 0) for name in batch[0]}


def load(task, folder):
    model = AUTO_CLASSES[task].from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def train(task, initial, options, steps):
    """From the model in `initial`. Returns the model, the losses and the gradient norms."""
    model, tokenizer = load(task, initial)
    rows = read_rows(options["train_data"])
    data = examples(task, rows, tokenizer, model.config, options.get("max_length"))
    order = RowOrder(len(data), options["global_batch_size"], seed=0)
    decay = options.get("weight_decay", 0)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0},
    ]
    kind = torch.optim.SGD if options["optimizer"] == "sgd" else torch.optim.AdamW
    optimizer = kind(groups, lr=options["learning_rate"])
    schedule = transformers.get_scheduler("linear", optimizer, options["warmup_steps"], steps)
    losses, norms = [], []
    for step in range(1, steps + 1):
        batch = collate([data[row] for row in order.rows_of(step)])
        output = model(**batch)
        loss = output.loss
        if options.get("class_weights"):
            counts = Counter(example["labels"] for example in data)
            weights = torch.tensor([1 / counts[label] for label in range(len(counts))])
            loss = torch.nn.functional.cross_entropy(output.logits, batch["labels"], weights)
        loss.backward()
        limit = options["max_grad_norm"] or float("inf")
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), limit)))
        losses.append(loss.item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model, losses, norms
