"""Compare isotrain with its peers: Trainer, SFTTrainer and pipeline."""

from dataclasses import replace
from pathlib import Path

import transformers

from benchmarks.speed.bench import Bench
from benchmarks.speed.figures import forward_flops, ratios, spread
from benchmarks.speed.running import OURS, PEERS, FailedError, Measured, Program, take_turns
from benchmarks.speed.tuning import tuned_trainer
from benchmarks.speed.works import Work

_BATCH_SIZES = {"cpu": (16, 32, 64, 128, 256), "cuda": (128, 512, 2048)}
_ROWS_TO_PREDICT = {"cpu": 100, "cuda": 1000}
"""In batches of the training benchmark."""


def training(bench: Bench, name: str) -> None:
    work = bench.works[name]
    print(f"{work.title}. A round times {work.steps} steps, after {work.warm_up} to warm up.")
    tuned = tuned_trainer(bench, work)
    peers = {"the tuned Trainer": tuned}
    if bench.all_peers:
        peers["the default Trainer"] = Program(PEERS, tuned.request)
    if bench.all_peers and work.task == "sft":
        peers["SFTTrainer"] = Program(PEERS, tuned.request, [{"trl": {}}])
    for title, peer in peers.items():
        _train_both(bench, work, Program(OURS, tuned.request), peer, title)


def compiled(bench: Bench) -> None:
    """Both sides compile as they warm up. The blocks are all of one shape, which suits that."""
    work = replace(bench.works["blocks"], rounds=1)
    print(f"{work.title}, with torch.compile on both sides.")
    tuned = tuned_trainer(bench, work)
    [trial] = tuned.trials
    arguments = trial.get("arguments", {}) | {"torch_compile": True}
    peer = replace(tuned, trials=[trial | {"arguments": arguments}])
    ours = Program(OURS, tuned.request, [{"options": {"compile": True}}])
    _train_both(bench, work, ours, peer, "the tuned and compiled Trainer")


def on_all_workers(bench: Bench) -> None:
    """Each worker gets the batch that one has in `blocks`, and Trainer keeps its tuned passes."""
    alone, workers = bench.works["blocks"], bench.most_workers
    work = replace(alone, batch=alone.batch * workers, rounds=1)
    print(f"{work.title}, on {workers} workers.")
    [trial], request = tuned_trainer(bench, alone).trials, bench.request(work)
    peer = Program(PEERS, request, [trial | {"passes": trial["passes"] * workers}], workers)
    ours = Program(OURS, request, [{"options": {"workers": workers}}])
    _train_both(bench, work, ours, peer, f"the tuned Trainer on {workers} workers", workers)


def prediction(bench: Bench) -> None:
    work = bench.works["banking"]
    rows = bench.rows(work, work.batch * _ROWS_TO_PREDICT[bench.device])
    print(f"Classifying {len(rows):,} rows of {work.corpus.title} with {work.model.title}.")
    model = _classifier(bench, work)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    options = {"model": str(model), "data": bench.write(rows)}
    request = {
        "options": options | {"device": bench.device, "precision": bench.precision},
        "tokens": sum(map(len, tokenizer([row["text"] for row in rows])["input_ids"])),
        "warm_up": 1,
        "steps_only": bench.steps_only,
    }
    sizes = _BATCH_SIZES[bench.device]
    trials = [{"batch_size": size} for size in sizes]
    [swept] = take_turns([Program(PEERS, request | {"steps_only": True}, trials)], bench.deadline)
    rates = {size: measured.rate for size, measured in zip(sizes, swept, strict=True)}
    print("pipeline's tokens per second:", ", ".join(f"{r:,.0f} at {n}" for n, r in rates.items()))
    peers = {"the sorted pipeline": {"batch_size": max(rates, key=rates.__getitem__)}}
    if bench.all_peers:
        peers["the default pipeline"] = {}
    for title, trial in peers.items():
        programs = [Program(OURS, request), Program(PEERS, request, [trial])]
        ours, theirs = bench.compare(programs, work.rounds)
        _report(bench, ours, theirs, title, forward_flops(options))
        print(f"**Against {title}: {ratios(ours, theirs)}**")


def _classifier(bench: Bench, work: Work) -> Path:
    source, folder = bench.model(work), bench.scratch / "classifier"
    auto_class = transformers.AutoModelForSequenceClassification
    auto_class.from_pretrained(source, num_labels=work.corpus.classes).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def _train_both(
    bench: Bench, work: Work, program: Program, peer: Program, title: str, workers: int = 1
) -> None:
    ours, theirs = bench.compare([program, peer], work.rounds)
    if not all(measured.rate for measured in theirs):
        raise FailedError(f"There is too little memory for {title}.")
    totals = {sum(measured.tokens[: work.steps]) for measured in ours + theirs}
    if max(totals) > 1.01 * min(totals):
        raise FailedError(f"The programs trained on different numbers of tokens: {totals}")
    flops = 3 * forward_flops(program.request["options"])
    _report(bench, ours, theirs, title, flops / (workers if bench.device == "cuda" else 1))
    lead = f"{ratios(ours, theirs)} in steps"
    if not bench.steps_only:
        seconds = [spread([m.epoch_seconds for m in own], ".1f", " s") for own in (ours, theirs)]
        print(f"The whole process takes {seconds[0]}, against {seconds[1]}.")
        lead += f", {ratios(theirs, ours, 'epoch_seconds')} for the whole process"
    print(f"**Against {title}: {lead}**")


def _report(
    bench: Bench, ours: list[Measured], theirs: list[Measured], title: str, flops_per_token: float
) -> None:
    best = bench.matmul_rate()
    share = f"Share of the matrix rate, {best / 1e9:,.0f} GFLOP/s"
    print(f"\n| Program | Tokens per second | {share} | Peak MiB |\n|---|--:|--:|--:|")
    for name, own in (("isotrain", ours), (title, theirs)):
        cells = [
            name,
            spread([measured.rate for measured in own]),
            spread([measured.rate * flops_per_token / best for measured in own], ".0%"),
            spread([measured.peak_mib for measured in own]),
        ]
        print(f"| {' | '.join(cells)} |")
    print()
