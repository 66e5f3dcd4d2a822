"""Train a plain PyTorch model on digits that are augmented at random, in loader processes.

    python examples/random_augmentation.py --workers 2 --output-dir runs/digits
    torchrun --nproc-per-node 2 examples/random_augmentation.py --output-dir runs/digits-torchrun

The dataset takes random numbers from Python, NumPy and torch, and leaves the seeding to isotrain.
The summary at the end shows that no number was drawn twice, by one worker or by two. Its `digest`
is a hash of all the numbers, and is the same for any number of workers.
"""

import argparse
import hashlib
import json
import os
import random
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import isotrain


class AugmentedDigits(torch.utils.data.Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        draws = [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]
        contrast, brightness, noise = draws
        image = self.images[row] * (0.7 + 0.6 * contrast) + 0.2 * (brightness - 0.5)
        image += 0.2 * noise * torch.randn_like(image)
        return image, self.labels[row], json.dumps(draws)


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * 4 * 4, 10),
    )


def loss(output_dir, model, batch):
    images, labels, *draws = batch
    if draws:  # Record each worker's random numbers for the summary. Training doesn't need this.
        with (output_dir / f"draws-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
            file.writelines(line + "\n" for line in draws[0])
    logits = model(images)
    total = F.cross_entropy(logits, labels, reduction="sum")
    return total, len(labels), {"accuracy": (logits.argmax(1) == labels).sum()}


def summarise_draws(output_dir):
    ranks = [
        # Use a set, because a resumed run repeats the steps after its last checkpoint.
        {draw for line in file.read_text().splitlines() for draw in json.loads(line)}
        for file in sorted(output_dir.glob("draws-*.jsonl"))
    ]
    distinct = sorted(set().union(*ranks))
    return {
        "draws_by_rank": [len(draws) for draws in ranks],
        "distinct_draws": len(distinct),
        "digest": hashlib.sha256(repr(distinct).encode()).hexdigest()[:12],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--smoke-test", action="store_true", help="train briefly on a few rows")
    parser.add_argument("--workers", type=int, help="default: 1, or torchrun's count")
    parser.add_argument("--launcher", choices=["local", "ray"])
    parser.add_argument("--output-dir", type=Path, help="give the same folder again to resume")
    options = parser.parse_args()
    default_dir = "runs/random-augmentation" + "-smoke" * options.smoke_test
    output_dir = Path(options.output_dir or default_dir).resolve()
    rows, epochs = (70, 2) if options.smoke_test else (1500, 10)

    digits = load_digits()  # Comes with scikit-learn.
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    result = isotrain.train(
        model=build_model,
        train_data=AugmentedDigits(images[:rows], labels[:rows]),
        eval_data=torch.utils.data.TensorDataset(images[1500:], labels[1500:]),
        loss=partial(loss, output_dir),
        epochs=epochs,
        learning_rate=5e-3,
        dataloader_workers=2,
        workers=options.workers,
        launcher=options.launcher,
        output_dir=output_dir,
    )
    if not result.trained:
        raise SystemExit(f"{output_dir} holds a finished run. Give --output-dir a new folder.")
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, every process gets here.
        print(json.dumps(result.metrics | summarise_draws(output_dir)))


if __name__ == "__main__":
    main()
