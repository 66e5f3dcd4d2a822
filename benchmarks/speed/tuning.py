"""Find the settings with which Trainer is fastest on this machine."""

import json
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from operator import itemgetter
from typing import Any

from benchmarks.speed.bench import Bench
from benchmarks.speed.running import PEERS, FailedError, Program, take_turns
from benchmarks.speed.works import Work

Trial = dict[str, Any]
Result = tuple[float, int, Trial]
"""Tokens per second, with this many processes and these settings."""
# The filter makes Trainer wait for the GPU in every pass.
_GPU_TUNING = {"cudnn_attention": False, "arguments": {"logging_nan_inf_filter": False}}
_CLOSE = 0.9


def tuned_trainer(bench: Bench, work: Work) -> Program:
    if work.title not in bench.tuned:
        bench.tuned[work.title] = _sweep(bench, work)
    processes, trial = bench.tuned[work.title]
    return Program(PEERS, bench.request(work), [trial], processes)


def _sweep(bench: Bench, work: Work) -> tuple[int, Trial]:
    """Return the number of processes and the settings with which Trainer is fastest.

    Try every sampler with every number of passes. On a GPU, then try the best with cuDNN's
    attention and with loader processes. On a CPU, try the best in two processes. For SFT on
    real data, also try the best with TRL's SFTTrainer.
    """
    program = Program(PEERS, bench.request(work, work.sweep_steps) | {"steps_only": True})
    # Trials that follow one another are at the mercy of drift, but only small ones fit at once.
    at_once = work.sweep_steps == work.steps
    rates: list[Result] = []
    winners: list[Result] = []

    def measure(processes: int, trials: list[Trial]) -> None:
        groups = [[trial] for trial in trials] if at_once else [trials]
        programs = [replace(program, trials=group, processes=processes) for group in groups]
        found = chain(*take_turns(programs, bench.deadline))
        results = [(m.rate, processes, trial) for m, trial in zip(found, trials, strict=True)]
        winners.append(max(results, key=itemgetter(0)))
        rates[:] = sorted(rates + results, key=itemgetter(0), reverse=True)

    base = _GPU_TUNING if bench.device == "cuda" else {}
    measure(1, [base | trial for count in work.passes for trial in _with_passes(work, count)])
    count = max(work.passes)
    while not rates[0][0]:
        if (count := 2 * count) > work.batch:
            raise FailedError("Trainer runs out of memory even with one row in a pass.")
        measure(1, [base | trial for trial in _with_passes(work, count)])

    best = rates[0][2]
    if bench.device == "cuda":
        reading = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
        loaders = {"arguments": best["arguments"] | reading}
        measure(1, [best | {"cudnn_attention": True}, best | loaders])
    elif divisible := [trial for _, _, trial in rates if trial["passes"] > 1 and bench.data]:
        measure(2, divisible[:1])
    if work.task == "sft" and bench.data and find_spec("trl"):
        _, processes, best = rates[0]
        measure(processes, [best | {"trl": {"activation_checkpointing": False}}])

    print("Trainer's settings, fastest first. `passes` counts a step's passes on all processes:")
    for rate, processes, trial in rates:
        speed = f"{rate:,.0f} tokens per second" if rate else "out of memory"
        print(f"- {speed}: {processes} process(es), {json.dumps(trial)}")
    close = [result for result in rates[:3] if result[0] > _CLOSE * rates[0][0]]
    leaders = [result[1:] for result in (winners if at_once else close)]
    return _play_off(bench, work, leaders) if leaders[1:] and bench.data else rates[0][1:]


def _play_off(bench: Bench, work: Work, settings: list[tuple[int, Trial]]) -> tuple[int, Trial]:
    """The leaders were timed at different moments, so let them take turns on the whole work."""
    request = bench.request(work) | {"steps_only": True}
    programs = [Program(PEERS, request, [trial], processes) for processes, trial in settings]
    rates = [measured.rate for [measured] in take_turns(programs, bench.deadline)]
    print(f"Taking turns, the {len(rates)} leaders reach", ", ".join(f"{r:,.0f}" for r in rates))
    return settings[rates.index(max(rates))]


def _with_passes(work: Work, count: int) -> list[Trial]:
    # With equal blocks, or with one row in a pass, there is no padding for a sampler to save.
    unpadded = work.task == "causal-lm" or count == work.batch
    rebalancing = ["batch_rebalance"] * (count > 1)  # It moves rows between a step's passes.
    samplers = ["random"] if unpadded else [*rebalancing, "group_by_length"]
    return [{"sampling": sampler, "passes": count} for sampler in samplers]
