"""Run by torchrun on two hosts. Each tries commands on its own files, and writes their outcomes."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch

import isotrain
from isotrain.errors import IsotrainError


class Numbers:
    """A dataset that reads its host's own file."""

    def __init__(self, path):
        self.path = Path(path)

    def __len__(self):
        return 8

    def __getitem__(self, row):
        return torch.tensor([float(self.path.read_text()) + row])


def model_starting_at(path):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.bias, float(Path(path).read_text()))
    return model


def squared(model, batch):
    return model(batch).square().sum(), len(batch)


def absolute(model, batch):
    return model(batch).abs().sum(), len(batch)


def total_of_ranks():
    total = torch.tensor(torch.distributed.get_rank() + 1)
    torch.distributed.all_reduce(total)
    return int(total)


def with_other_library(action):
    sys.path.insert(0, "packages")
    try:
        return action()
    finally:
        sys.path.remove("packages")


def main():
    recipe, runs = json.loads(Path("recipe.json").read_text()), Path(sys.argv[1])
    second = Path("number").read_text() == "2"

    def train(name, **changes):
        return isotrain.train(**recipe | changes, output_dir=runs / name).steps

    def custom(name, **changes):
        parts = {"model": partial(model_starting_at, "one"), "train_data": Numbers("one")}
        parts |= {"loss": squared, "device": "cpu", "output_dir": runs / name}
        return isotrain.train(**parts | changes).steps

    def predict(model):
        return isotrain.predict(model, data=[{"text": f"w{n}"} for n in range(9)], device="cpu")

    evaluate = partial(isotrain.evaluate, device="cpu")
    launch = partial(isotrain.launch, total_of_ranks, device="cpu")
    cases = {
        "data": partial(train, "data", train_data="relabelled.jsonl"),
        "evaluation data": partial(train, "evaluation data", eval_data="relabelled.jsonl"),
        "weights": partial(train, "weights", model="reweighted", lora_rank=2),
        "tokenizer": partial(train, "tokenizer", model="retokenised"),
        "config": partial(train, "config", model="reconfigured"),
        "recipe": partial(train, "recipe", seed=int(second)),
        "layout": partial(train, "layout", save_steps=1 + second),
        "missing file": partial(train, "missing file", train_data="first-only.jsonl"),
        "library": partial(with_other_library, partial(train, "library")),
        "own data": partial(custom, "own data", train_data=Numbers("number")),
        "own model": partial(custom, "own model", model=partial(model_starting_at, "number")),
        "own loss": partial(custom, "own loss", loss=absolute if second else squared),
        "launch, library": partial(with_other_library, launch),
        "predict, weights": partial(predict, "trained-reweighted"),
        "predict, missing model": partial(predict, "./trained-first-only"),
        "evaluate, data": partial(evaluate, "trained", data="relabelled.jsonl"),
        "train": partial(train, "train", model=f"same-{1 + second}", train_data="same.jsonl"),
        "own": partial(custom, "own"),
        "launch": lambda: launch().value,
        "predict": partial(predict, "trained"),
        "evaluate": partial(evaluate, "trained", data="rows.jsonl"),
    }
    outcomes = {"rank": int(os.environ["RANK"])}
    for name, action in cases.items():
        try:
            outcomes[name] = action()
        except IsotrainError as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    Path("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
