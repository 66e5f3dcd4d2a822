"""What the two scripts for transformers' own Trainer have in common."""

import torch
from parts import BATCH, RANK
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainerCallback, TrainingArguments

SIZES = {
    "vocab_size": 30,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


class OwnDropout(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        torch.manual_seed(args.seed + RANK)


def collate(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = torch.tensor([row["label"] for row in rows]) if "label" in rows[0] else None
    labels = tokens.masked_fill(tokens == 0, -100) if labels is None else labels
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def trainer_for(model, rows, **options):
    arguments = TrainingArguments(
        "run",
        per_device_train_batch_size=BATCH,
        eval_strategy="epoch",
        save_strategy="epoch",
        use_cpu=True,
        **options,
    )
    return Trainer(model, arguments, collate, rows[23:], rows[:23], callbacks=[OwnDropout])
