"""Measure isotrain's start-up, scaling, saving, Ray overhead, --exact and optimisations."""

import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.speed.against_peers import Bench
from benchmarks.speed.ours import SWITCHES
from benchmarks.speed.running import Measured, alternate, ratios, run, spread
from isotrain.engine.plan import Budget, assign_to_workers, make_micro_batches
from isotrain.workloads.recipe import MICRO_BATCH_TOKENS

_NOT_USED = {
    "classification": ["output layer in chunks"],
    "causal-lm": ["last layer for one token"],
}


def start_up(bench: Bench) -> None:
    times = []
    for _ in range(9):
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "isotrain", "--help"], capture_output=True, check=True
        )
        times.append(time.perf_counter() - started)
    print(f"\n`isotrain --help`: {spread(times, '.2f', ' s')}")
    request = bench.request(bench.works["banking"], 1)
    contenders = {
        "isotrain": partial(run, "ours", request, [{"options": {"workers": 2}}]),
        "torchrun with Trainer": partial(run, "peers", request, [{}], processes=2, saves=False),
    }
    for name, own in alternate(contenders, bench.rounds).items():
        waits = [measured.first_step_seconds for measured in own]
        print(f"To the end of step 1 on two workers, {name}: {spread(waits, '.1f', ' s')}")


def scaling(bench: Bench) -> None:
    one, two = _layouts(bench, "mixed", {"workers": 1}, {"workers": 2})
    print(f"\nTwo one-thread workers against one, mixed lengths: {ratios(two, one)}")


def exact(bench: Bench) -> None:
    print()
    for name in ("banking", "mixed"):
        plain, same_bytes = _layouts(bench, name, {"workers": 2}, {"workers": 2, "exact": True})
        title = bench.works[name].title
        print(f"Time with --exact on two workers, {title}: {ratios(plain, same_bytes)}")


def ray(bench: Bench) -> None:
    print()
    layouts = _layouts(bench, "banking", {"workers": 2}, {"workers": 2, "launcher": "ray"})
    for name, own in zip(("local", "Ray"), layouts, strict=True):
        steps = [1000 * statistics.median(np.diff([s["ended"] for s in m.steps])) for m in own]
        print(f"A step on two {name} workers, Banking77: {spread(steps, unit=' ms')}")


def saving(bench: Bench) -> None:
    """Measure the time that saves add, including the writer thread's use of the cores."""
    saves = {"options": {"save_steps": 6}}
    trials = [{}, saves, saves | {"blocking_saves": True}]
    measured = run("ours", bench.request(bench.works["banking"], 17), trials * bench.rounds)
    # One row per run, with the seconds between the ends of its steps. Steps 6 and 12 are saved.
    gaps = np.diff([[step["ended"] for step in m.steps] for m in measured])
    print("\nSeconds that saving MiniLM-L6 adds to the next step; and to the whole run:")
    for index, name in ((1, "in the background"), (2, "blocking")):
        added = gaps[index::3] - gaps[::3]
        stalls, whole = added[:, [5, 11]].flatten().tolist(), (added[:, 5:].sum(1) / 2).tolist()
        print(f"{name}: {spread(stalls, '.2f')}; {spread(whole, '.2f')}")


def optimisations(bench: Bench) -> None:
    """Turn on one more optimisation at a time, and compare each stage with having none."""
    print(
        "\nUnless this is an AMD processor with AVX-512, the last line of each list runs the same "
        "code as the line before it. The gap between the two is then the noise."
    )
    for name, steps in (("banking", 8), ("mixed", 1), ("blocks", 1)):
        work = bench.works[name]
        names = [switch for switch in SWITCHES if switch not in _NOT_USED[work.task]]
        trials = [{"without": names[added:]} for added in range(len(names) + 1)]
        measured = run("ours", bench.request(work, steps), trials * bench.rounds)
        print(f"\n{work.title}, relative to micro-batches that are only sorted by length:")
        for added, switch in enumerate(names, 1):
            gain = ratios(measured[added :: len(trials)], measured[:: len(trials)])
            print(f"+ {switch}: {gain}", flush=True)


def balance(bench: Bench) -> None:
    """Simulate the average worker's real tokens as a share of the busiest worker's."""
    import transformers

    work = bench.works["mixed"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    texts = [row["text"] for row in work.read(bench.data)]
    encoded = tokenizer(texts, truncation=True, max_length=work.max_length)
    lengths, counts = np.array(list(map(len, encoded["input_ids"]))), (2, 4, 8, 16, 32, 64)
    print(f"\n| Batch | --min-micro-batches | {' | '.join(map(str, counts))} |\n{'|---' * 8}|")
    for batch, least in ((32, 4), (256, 4), (256, 64), (2048, 4)):
        steps = np.random.default_rng(0).choice(lengths, (100, batch))
        cuts = [
            make_micro_batches(
                np.arange(batch), step, Budget(MICRO_BATCH_TOKENS[bench.device], least)
            )
            for step in steps
        ]
        cells = []
        for workers in counts:
            shared = (assign_to_workers(pieces, workers, packed=True) for pieces in cuts)
            busiest = sum(max(sum(p.tokens for p in own) for own in shares) for shares in shared)
            cells.append(f"{steps.sum() / workers / busiest:.0%}")
        print(f"| {batch} | {least} | {' | '.join(cells)} |")


def _layouts(bench: Bench, work: str, *layouts: dict[str, Any]) -> list[list[Measured]]:
    trials = [{"options": {"threads_per_worker": 1} | layout} for layout in layouts]
    measured = run(
        "ours",
        bench.request(bench.works[work], bench.works[work].sweep_steps),
        trials * bench.rounds,
    )
    return [measured[index :: len(trials)] for index in range(len(trials))]
