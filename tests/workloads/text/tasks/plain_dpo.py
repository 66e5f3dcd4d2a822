"""DPO as its paper has it, in plain PyTorch with a frozen copy. It uses nothing of isotrain."""

import copy

import torch
import transformers


def log_probability(model, tokenizer, prompt, answer):
    start = tokenizer(f"User:\n{prompt}\nAssistant:\n")["input_ids"]
    rest = tokenizer(answer + "<end>", add_special_tokens=False)["input_ids"]
    scores = model(torch.tensor([start + rest])).logits[0, len(start) - 1 : -1].log_softmax(-1)
    return scores[range(len(rest)), rest].sum()


def margins(model, frozen, tokenizer, rows, beta):
    def reward(row, side):
        texts = tokenizer, row["prompt"], row[side]
        return beta * (log_probability(model, *texts) - log_probability(frozen, *texts))

    return torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in rows])


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def train(folder, rows, *, steps, rate, beta, frozen_names=()):
    """SGD on all of `rows` at once. Returns the model and each step's loss."""
    model, tokenizer = load(folder)
    frozen, losses = copy.deepcopy(model).requires_grad_(False), []
    trained = [p for name, p in model.named_parameters() if name not in frozen_names]
    optimizer = torch.optim.SGD(trained, lr=rate)
    for _ in range(steps):
        loss = -margins(model, frozen, tokenizer, rows, beta).sigmoid().log().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses
