"""Measure the memory and the reads of one save and one resume. Linux only.

    python -m benchmarks.checkpoint_size FOLDER [--gib 1.5] [--workers 2] [--strategy fsdp]

FOLDER is a new folder or a URL. It counts anonymous memory, which the kernel cannot reclaim.
"""

import argparse
import time
from contextlib import closing
from functools import partial

import torch
from torch import nn

import isotrain
from benchmarks.export_memory import anonymous_memory
from isotrain.config.recipe import Optimization
from isotrain.engine import resuming
from isotrain.engine.saving import Saver
from isotrain.runs.checkpoints import Checkpoints, EvaluationState
from isotrain.runs.storage import Folder
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.objective import LossOutput, Objective, PassInfo
from isotrain.strategies.optimizer import UpdateRule
from isotrain.system.overrides import replaced
from isotrain.workers import group

WIDTH = 2048
CPU = torch.device("cpu")


def open_strategy(name, gib):
    def build():
        torch.manual_seed(0)
        layers = (nn.Linear(WIDTH, WIDTH) for _ in range(round(gib * 2**30 / 12 / WIDTH**2)))
        return Objective(
            nn.Sequential(*layers), lambda m, x, _: LossOutput(m(x).sum()), None, False
        )

    rule = UpdateRule(Optimization(optimizer="adamw", weight_decay=0.0))
    return closing(strategy_class(name)(Setup(build, rule, CPU)))


def save(checkpoints, name, gib):
    """A final save makes no copy of the state, so this shows what the writing itself takes."""
    with open_strategy(name, gib) as strategy, Saver(strategy, checkpoints, None, 1) as saver:
        strategy.backward(strategy.forward(torch.ones(1, WIDTH), PassInfo(CPU)).loss_sum, last=True)
        strategy.update(1e-3, torch.zeros(1))
        began = time.monotonic()
        with anonymous_memory() as used:
            saver.save(1, EvaluationState(), final=True)
            saver.wait()
    return describe("Save", began, f"{(used.peak - used.start) >> 20} MiB more memory")


def resume(checkpoints, name, gib):
    sizes = []

    def read(folder, file, start, stop, real=Folder.read_exactly):
        sizes.append(stop - start)
        return real(folder, file, start, stop)

    with open_strategy(name, gib) as strategy, replaced(Folder, "read_exactly", read):
        began = time.monotonic()
        with anonymous_memory() as used:
            resuming.restore(strategy, checkpoints.open(1))
    reads = f"{sum(sizes) / 2**20:.1f} MiB in {len(sizes)} reads"
    return describe("Resume", began, f"{reads}, {(used.peak - used.start) >> 20} MiB more memory")


def describe(what, began, text):
    line = f"{what} on worker {group.rank()}: {time.monotonic() - began:.1f} s, {text}"
    return "\n".join(group.gather(line))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--gib", type=float, default=1.5)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--strategy", default="fsdp")
    options = parser.parse_args()
    checkpoints = Checkpoints(Folder.at(options.folder), "benchmark")
    for job in (save, resume):
        work = partial(job, checkpoints, options.strategy, options.gib)
        print(isotrain.launch(work, workers=options.workers, device="cpu", quiet=True).value)
    sizes = [entry["bytes"] for entry in checkpoints.open(1).files.values()]
    print(f"{sum(sizes) / 2**20:.1f} MiB in {len(sizes)} files")
    checkpoints.folder.remove("step-1")


if __name__ == "__main__":
    main()
