"""One small job that every adapter runs, and plain PyTorch's answer to it.

Eleven rows make steps of 5, 5 and 1 in micro-batches of 2, so two workers get unequal shares, and
in the last step one gets nothing. The language model's first micro-batch has no targets.
"""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import isotrain

GLOBAL_BATCH, MICRO_BATCH, EPOCHS, STEPS, RATE = 5, 2, 2, 6, 0.05
TRAIN_LENGTHS = [3, 4, 30, 2, 9, 17, 2, 3, 25, 5, 7]
EVAL_LENGTHS = [2, 28, 3, 11, 5]


@dataclass(frozen=True)
class Job:
    kind: str = "lm"
    noisy: bool = False
    """With dropout, shuffling and rows that draw random numbers."""

    def model(self):
        torch.manual_seed(0)
        rate = 0.3 * self.noisy
        size = {"vocab_size": 31, "hidden_size": 8, "num_hidden_layers": 2}
        size |= {"num_attention_heads": 2, "max_position_embeddings": 32, "initializer_range": 0.2}
        if self.kind == "lm":
            rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], rate)
            config = transformers.GPT2Config(**size, **rates, bos_token_id=0, eos_token_id=0)
            return transformers.GPT2LMHeadModel(config)
        rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], rate)
        config = transformers.BertConfig(**size, **rates, intermediate_size=12, num_labels=3)
        return transformers.BertForSequenceClassification(config)

    @property
    def train_rows(self):
        return Rows(self.kind, TRAIN_LENGTHS, masked={0, 1}, augmented=self.noisy)

    @property
    def eval_rows(self):
        return Rows(self.kind, EVAL_LENGTHS, masked={4})

    def train_loader(self, **options):
        return DataLoader(self.train_rows, MICRO_BATCH, self.noisy, collate_fn=collate, **options)

    def eval_loader(self):
        return DataLoader(self.eval_rows, MICRO_BATCH, collate_fn=collate)


class Rows:
    def __init__(self, kind, lengths, masked, augmented=False):
        self._kind, self._lengths, self._masked, self._augmented = kind, lengths, masked, augmented

    def __len__(self):
        return len(self._lengths)

    def __getitem__(self, row):
        ids = torch.tensor(random.Random(row).choices(range(1, 31), k=self._lengths[row]))
        if self._augmented:
            ids[0] = random.randrange(10) + np.random.randint(10) + torch.randint(10, ())
        if self._kind != "lm":
            return {"input_ids": ids, "labels": torch.tensor(row % 3)}
        return {"input_ids": ids, "labels": ids * 0 - 100 if row in self._masked else ids}


def collate(rows):
    ids, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels),
    }


def optimizer_and_schedule(model):
    """SGD without clipping, since Adam and clipping both hide a gradient's scale."""
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 8)


def flat_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def plain_pytorch(job, max_grad_norm=0):
    """Whole batches in one process, with no code of isotrain's."""
    model, rows, losses = job.model(), job.train_rows, []
    optimizer, schedule = optimizer_and_schedule(model)

    def loss_of(dataset, indices):
        batch = collate([dataset[index] for index in indices])
        labels = batch.pop("labels")
        logits = model(**batch).logits
        if job.kind == "lm":
            return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits
        return cross_entropy(logits, labels), logits

    for start in [*range(0, len(rows), GLOBAL_BATCH)] * EPOCHS:
        loss, _ = loss_of(rows, range(len(rows))[start : start + GLOBAL_BATCH])
        optimizer.zero_grad()
        loss.backward()
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        loss, logits = loss_of(job.eval_rows, range(len(EVAL_LENGTHS)))
    outcome = {"losses": losses, "weights": flat_weights(model), "eval_loss": loss.item()}
    return outcome | {"logits": logits}


def first_mean_of_means(job):
    """The first step's loss if each micro-batch counts as one target."""
    model, rows = job.model(), job.train_rows
    batches = [collate([rows[row] for row in part]) for part in ([0, 1], [2, 3], [4])]
    return np.mean([model(**batch).loss.item() for batch in batches])


def launch(function, *arguments, workers=1, **options):
    return isotrain.launch(
        function,
        *arguments,
        workers=workers,
        device="cpu",
        threads_per_worker=1,
        quiet=True,
        **options,
    )


def assert_same(outcome, expected, last_steps=STEPS):
    assert outcome["losses"] == pytest.approx(expected["losses"][-last_steps:], abs=1e-4)
    assert len(outcome["losses"]) == last_steps
    assert outcome["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)
    torch.testing.assert_close(outcome["weights"], expected["weights"], rtol=0, atol=1e-5)
