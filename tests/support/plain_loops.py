"""Plain PyTorch loops that take a whole dataset as one batch. They import nothing from isotrain."""

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize


def train(model, loss_of, steps, rate):
    """SGD at a constant rate. `loss_of` gets the model and the epoch. Returns the losses."""
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=rate), []
    for epoch in range(steps):
        loss = loss_of(model, epoch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def embed(model, tokenizer, texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    mask = batch["attention_mask"][:, :, None]
    return normalize((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))


def embedding_loss(model, tokenizer, rows, scale=20):
    texts = [row["positive"] for row in rows] + [t for row in rows for t in row.get("negative", [])]
    scores = (
        embed(model, tokenizer, [row["query"] for row in rows]) @ embed(model, tokenizer, texts).T
    )
    copies = [
        [t == row["positive"] and j != i for j, t in enumerate(texts)] for i, row in enumerate(rows)
    ]
    scores = (scale * scores).masked_fill(torch.tensor(copies), -torch.inf)
    return cross_entropy(scores, torch.arange(len(rows)))


def seq2seq_loss(model, tokenizer, rows):
    batch = tokenizer([row["source"] for row in rows], padding=True, return_tensors="pt")
    target = tokenizer(
        text_target=[row["target"] for row in rows], padding=True, return_tensors="pt"
    )
    labels = target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)
    return model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss


def masked_lm_loss(model, tokenizer, rows, seed_of_row):
    """BERT's corruption. `seed_of_row` gives the seed of each row's draws."""
    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for row, ids in enumerate(batch["input_ids"]):
        generator = np.random.default_rng(seed_of_row(row))
        words = [
            n for n, token in enumerate(ids.tolist()) if token not in tokenizer.all_special_ids
        ]
        chosen = sorted(generator.permutation(words)[: max(1, round(0.15 * len(words)))])
        luck = generator.random(len(chosen))
        others = generator.integers(len(tokenizer), size=len(chosen))
        for position, draw, other in zip(chosen, luck, others, strict=True):
            labels[row, position] = ids[position]
            if draw < 0.9:
                ids[position] = tokenizer.mask_token_id if draw < 0.8 else other
    return model(**batch, labels=labels).loss


def experts_loss(model, tokenizer, rows):
    """The stock model's own loss, with its balance term, on prompts and their completions."""
    prompts = [tokenizer(f"User:\n{row['prompt']}\nAssistant:\n")["input_ids"] for row in rows]
    answers = [
        tokenizer(r["completion"] + "<end>", add_special_tokens=False)["input_ids"] for r in rows
    ]

    def padded(lists, filler):
        tensors = [torch.tensor(each) for each in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    ids = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    labels = [[-100] * len(p) + answer for p, answer in zip(prompts, answers, strict=True)]
    mask = padded([[1] * len(each) for each in ids], 0)
    return model(padded(ids, 0), attention_mask=mask, labels=padded(labels, -100)).loss
