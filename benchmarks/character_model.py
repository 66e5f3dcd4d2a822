"""Train the character model of examples/shakespeare with isotrain and with a plain PyTorch loop.

    python benchmarks/character_model.py input.txt [--steps 2000] [--repeats 1]

Each side runs on one core and on two, in a process of its own, and evaluates once, on the same
blocks of the held-out text. The plain loop draws its blocks at random offsets, as nanoGPT does, and
saves nothing. The whole command's time includes starting Python, and isotrain's checkpoint, export
and report. Times are medians over the repeats, which alternate between the sides.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, linear, scaled_dot_product_attention

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "shakespeare"
DATA = Path("runs/shakespeare")
LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
PEAK_RATE, LAST_RATE, WARMUP_STEPS = 1e-3, 1e-4, 100


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.up = dense(WIDTH, 3 * WIDTH), dense(WIDTH, 4 * WIDTH)
        scale = (2 * LAYERS) ** -0.5  # GPT-2's start for what is added to the residual stream.
        self.out, self.down = dense(WIDTH, WIDTH, scale), dense(4 * WIDTH, WIDTH, scale)

    def forward(self, states: Tensor) -> Tensor:
        qkv = self.qkv(self.norms[0](states)).unflatten(2, (3, HEADS, -1))
        attended = scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        states = states + self.out(attended.transpose(1, 2).flatten(2))
        return states + self.down(gelu(self.up(self.norms[1](states))))


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = matrix(vocabulary, WIDTH), matrix(CONTEXT, WIDTH)
        layers = [Layer() for _ in range(LAYERS)]
        self.layers = nn.Sequential(*layers, nn.LayerNorm(WIDTH))

    def forward(self, blocks: Tensor) -> Tensor:
        """The summed loss of every character but each block's first."""
        inputs, targets = blocks[:, :-1], blocks[:, 1:]
        states = nn.functional.embedding(inputs, self.tokens) + self.positions[: inputs.shape[1]]
        logits = linear(self.layers(states), self.tokens)
        return cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def matrix(rows: int, columns: int, scale: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) * 0.02 * scale)


def dense(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, device="meta")
    layer.weight, layer.bias = matrix(outputs, inputs, scale), nn.Parameter(torch.zeros(outputs))
    return layer


def learning_rate(done: int, steps: int) -> float:
    if done < WARMUP_STEPS:
        return PEAK_RATE * done / WARMUP_STEPS
    angle = math.pi * (done - WARMUP_STEPS) / (steps - WARMUP_STEPS)
    return LAST_RATE + (PEAK_RATE - LAST_RATE) * (1 + math.cos(angle)) / 2


def plain_loop(steps: int) -> tuple[float, float]:
    """Return the validation loss, and the seconds that the steps took."""
    torch.manual_seed(0)
    train, held_out = (
        torch.from_numpy(np.fromfile(DATA / name, "<u2").astype(np.int64))
        for name in ("train.bin", "val.bin")
    )
    model = Model(json.loads((DATA / "untrained/config.json").read_text())["vocab_size"])
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(2, 0.1), (1, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    windows, started = train.unfold(0, CONTEXT + 1, 1), time.perf_counter()
    for done in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(done, steps)
        (model(windows[torch.randint(len(windows), (BATCH,))]) / (BATCH * CONTEXT)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - started
    blocks = held_out.unfold(0, CONTEXT + 1, CONTEXT + 1)
    with torch.no_grad():
        total = sum(model(batch).item() for batch in blocks.split(BATCH))
    return total / (len(blocks) * CONTEXT), seconds


def run(folder: str, *words: object, threads: int = 1) -> tuple[str, float]:
    """Run Python in `folder`. Return what it printed, and the seconds that it took."""
    variables = os.environ | {"OMP_NUM_THREADS": str(threads), "ISOTRAIN_CACHE": f"{folder}/cache"}
    command, started = [sys.executable, *map(str, words)], time.perf_counter()
    printed = subprocess.check_output(command, cwd=folder, env=variables, text=True)
    return printed, time.perf_counter() - started


def with_isotrain(folder: str, steps: int, cores: int) -> tuple[float, float, float]:
    output = Path(tempfile.mkdtemp(dir=folder))
    words = ["-m", "isotrain", "train", EXAMPLE / "recipe.yaml", "--output-dir", output, "--quiet"]
    words += ["--max-steps", steps, "--eval-steps", steps, "--device", "cpu"]
    _, seconds = run(folder, *words, "--workers", cores, "--threads-per-worker", 1)
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return lines[-1]["eval_loss"], sum(line.get("seconds", 0) for line in lines), seconds


def with_pytorch(folder: str, steps: int, cores: int) -> tuple[float, float, float]:
    script = Path(__file__).resolve()
    printed, seconds = run(folder, script, "-", "--plain", "--steps", steps, threads=cores)
    return *json.loads(printed), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plain:
        print(json.dumps(plain_loop(options.steps)))
        return

    sides = {
        "isotrain, 1 worker": (with_isotrain, 1),
        "Plain PyTorch, 1 thread": (with_pytorch, 1),
        "isotrain, 2 workers": (with_isotrain, 2),
        "Plain PyTorch, 2 threads": (with_pytorch, 2),
    }
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory() as folder:
        run(folder, EXAMPLE / "prepare.py", options.text.resolve())
        for _ in range(options.repeats):
            for name, (train, cores) in sides.items():
                results[name].append(train(folder, options.steps, cores))
                print(name, *results[name][-1], file=sys.stderr)
    print("| Trainer | Validation loss | Steps | Whole command |\n|---|--:|--:|--:|")
    for name, repeats in results.items():
        loss, steps, whole = map(median, zip(*repeats, strict=True))
        print(f"| {name} | {loss:.4f} | {steps:.0f} s | {whole:.0f} s |")


if __name__ == "__main__":
    main()
