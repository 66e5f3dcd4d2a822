"""Measure isotrain's start-up, scaling, saving, Ray overhead, --exact and load balance."""

import statistics
import subprocess
import sys
import time
from dataclasses import replace
from typing import Any

import numpy as np
import transformers

from benchmarks.speed.bench import Bench
from benchmarks.speed.figures import ratios, spread
from benchmarks.speed.running import OURS, PEERS, Measured, Program
from isotrain.engine.order import RowOrder
from isotrain.engine.plan import Budget, Sharing, plan_step

_PACKED = Sharing(free_cut=True, packed=True)


def start_up(bench: Bench) -> None:
    times = []
    for _ in range(9):
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "isotrain", "--help"], capture_output=True, check=True
        )
        times.append(time.perf_counter() - started)
    print(f"`isotrain --help`: {spread(times, '.2f', ' s')}")
    workers = min(2, bench.most_workers)
    request = bench.request(bench.works["banking"], 1) | {"steps_only": False}
    programs = [
        Program(OURS, request, [{"options": {"workers": workers}}], saves=False),
        Program(PEERS, request, processes=workers, saves=False),
    ]
    ours, theirs = (
        spread([measured.ends[0] for measured in own], ".1f", " s")
        for own in bench.compare(programs, 3)
    )
    print(f"**To the end of step 1 on {workers} workers: {ours}**, against {theirs} for Trainer")


def scaling(bench: Bench) -> None:
    """On a CPU, every worker has one thread. The batch stays the same."""
    workers = bench.most_workers
    one, many = _layouts(bench, "mixed", {"workers": 1}, {"workers": workers})
    print(f"{bench.works['mixed'].title}.")
    print(f"**{workers} workers against one: {ratios(many, one)}**")


def exact(bench: Bench) -> None:
    layout = {"workers": min(2, bench.most_workers)}
    for name in ("banking", "mixed"):
        plain, same_bytes = _layouts(bench, name, layout, layout | {"exact": True})
        print(f"**Time with --exact, {bench.works[name].title}: {ratios(plain, same_bytes)}**")


def noise(bench: Bench) -> None:
    """Compare isotrain with itself, to show what this machine lets the method resolve."""
    program = Program(OURS, bench.request(bench.works["banking"]), saves=False)
    print(f"**The same program against itself: {ratios(*bench.compare([program] * 2, 3))}**")


def ray(bench: Bench) -> None:
    """Ray's own processes keep time by the wall clock, so these runs are never suspended."""
    work, workers = bench.works["banking"], min(2, bench.most_workers)
    layout = {"workers": workers} | _threads(bench)
    trials = [{"options": layout}, {"options": layout | {"launcher": "ray"}}]
    request = bench.request(work) | {"steps_only": False}
    # One process for all the runs, to import the libraries once.
    program = Program(OURS, request, trials * (bench.rounds or 3), saves=False)
    [measured] = replace(bench, rounds=1).compare([program], 1)
    local, on_ray = measured[::2], measured[1::2]
    for name, own in (("local", local), ("Ray", on_ray)):
        steps = [1000 * statistics.mean(np.diff(m.ends[work.warm_up - 1 :])) for m in own]
        print(f"A step on {workers} {name} workers, {work.title}: {spread(steps, unit=' ms')}")
    print(f"**A step on Ray against local workers: {ratios(local, on_ray)}**")


def saving(bench: Bench) -> None:
    """Measure the time that saves add, including the writer thread's use of the cores."""
    work, saves = replace(bench.works["banking"], warm_up=1), {"options": {"save_steps": 6}}
    trials = [{}, saves, saves | {"blocking_saves": True}] * (bench.rounds or 3)
    program = Program(OURS, bench.request(work, 17), trials, saves=False)
    [measured] = replace(bench, rounds=1).compare([program], 1)
    # One row per run, with the seconds between the ends of its steps. Steps 6 and 12 are saved.
    gaps = np.diff([m.ends for m in measured])
    print(f"Seconds that saving {work.model.title} adds to the next step; and to the whole run:")
    for index, name in ((1, "In the background"), (2, "Blocking")):
        added = gaps[index::3] - gaps[::3]
        stalls, whole = added[:, [5, 11]].flatten().tolist(), (added[:, 5:].sum(1) / 2).tolist()
        print(f"**{name}: {spread(stalls, '.2f')}; {spread(whole, '.2f')}**")


def balance(bench: Bench) -> None:
    """Simulate the average worker's real tokens as a share of the busiest worker's."""
    work = bench.works["mixed"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model(work))
    texts = [row["text"] for row in bench.rows(work, 2048)]
    encoded = tokenizer(texts, truncation=True, max_length=work.max_length)
    lengths, counts = np.array(list(map(len, encoded["input_ids"]))), (2, 4, 8, 16, 32, 64)
    print(f"| Batch | {' | '.join(f'{n} workers' for n in counts)} |\n{'|--:' * 7}|")
    for batch in (32, 256, 2048):
        steps = np.random.default_rng(0).choice(lengths, (100, batch))
        draw, cells = RowOrder(batch, batch, seed=0).draw(1), []
        for workers in counts:
            busiest = 0
            for step in steps:
                # The size of a pass doesn't change a worker's share.
                shares = plan_step(draw, step, Budget(step.sum()), workers, _PACKED)
                busiest += max(sum(step[p.places].sum() for p in own) for own in shares)
            cells.append(f"{steps.sum() / workers / busiest:.0%}")
        print(f"| {batch} | {' | '.join(cells)} |")


def _layouts(bench: Bench, name: str, *layouts: dict[str, Any]) -> list[list[Measured]]:
    work = bench.works[name]
    trials = [{"options": _threads(bench) | layout} for layout in layouts]
    request = bench.request(work)
    return bench.compare([Program(OURS, request, [t], saves=False) for t in trials], work.rounds)


def _threads(bench: Bench) -> dict[str, int]:
    return {"threads_per_worker": 1} if bench.device == "cpu" else {}
