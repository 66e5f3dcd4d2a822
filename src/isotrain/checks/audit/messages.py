"""The message for each finding, and the report as text or as a JSON record."""

import textwrap
from collections import Counter
from typing import Any

from isotrain.checks.audit.findings import Finding, Report

_WIDTH = 96
_SEED_BY_RANK = "Once the model is built, seed each worker with seed + rank."
_SHUFFLE = "Shuffle, and call set_epoch(epoch) on the sampler or the stream before each epoch."
_SHARD = (
    "Give worker r the rows range(r, len(data), workers) with drop_last=False, and add up sums "
    "and counts over the workers."
)

_FAULTS = {
    "same-rows": (
        "Of the first {rows} rows, {repeats} had already gone to another worker. With a single "
        "worker, {natural} were duplicates.",
        "Give each worker its own share: use DistributedSampler with one seed on all workers, "
        "pass the loader through accelerator.prepare, or split a stream by rank.",
    ),
    "same-order": (
        "Epoch 2 repeats the {batches} batches of epoch 1, in the same order.",
        _SHUFFLE,
    ),
    "same-steps": ("The rows of steps 1 and 2 are repeated from step {step} on.", _SHUFFLE),
    "evaluation-repeats": (
        "{workers} workers evaluate {evaluated} rows where one evaluates {rows}, and the audit "
        "saw nothing remove the repeated rows.",
        f"{_SHARD} Or cut gathered results to the data's length, as gather_for_metrics does.",
    ),
    "evaluation-drops": ("{workers} workers evaluate only {evaluated} of {rows} rows.", _SHARD),
    "evaluation-drops-last-batch": (
        "Even one worker evaluates only {evaluated} of {rows} rows.",
        "Give the evaluation loader drop_last=False.",
    ),
    "evaluation-not-combined": (
        "Worker 0 evaluates {evaluated} of {rows} rows, and never gets the others' results.",
        "Add up sums and counts with all_reduce. In Lightning, log with sync_dist=True.",
    ),
    "loader-processes-share-draws": (
        "Loader processes {processes[0]} and {processes[1]} drew the same numbers from "
        "{generator}.",
        "In worker_init_fn, seed it from torch.utils.data.get_worker_info().seed.",
    ),
    "workers-share-draws": (
        "Workers {ranks[0]} and {ranks[1]} drew the same numbers from {generator} while reading "
        "different rows.",
        f"{_SEED_BY_RANK} Do the same for any generator that the dataset or the loader holds.",
    ),
    "loop-shares-draws": (
        "In {shared} of {steps} steps, workers drew the same numbers from {generator} between "
        "reading a batch and calling the model.",
        _SEED_BY_RANK,
    ),
    "same-dropout": (
        "In {shared} of {steps} steps, workers drew their masks from the same generator state.",
        f"{_SEED_BY_RANK} Trainer resets the seed, so do it in a callback's on_train_begin.",
    ),
    "start-differs": (
        "Before step 1, {differing} of {parameters} parameters differ between workers 0 and "
        "{rank}. The norm of {name} is {norms[0]:.7g} on one and {norms[1]:.7g} on the other.",
        "Build the model from one seed on all workers, or broadcast worker 0's weights, as "
        "DistributedDataParallel does.",
    ),
    "replicas-drift": (
        "After {steps} steps, {differing} of {parameters} parameters differ between workers 0 and "
        "{rank}. The norm of {name} is {norms[0]:.7g} on one and {norms[1]:.7g} on the other.",
        "Synchronise every gradient before the step: call the wrapped model, not its .module, and "
        "exit no_sync before the last backward pass.",
    ),
    "gradient-factor": (
        "For the same weights and {rows} rows, the gradient on {workers} workers is {factor:.3f} "
        "times that on one, before clipping.",
        "Divide by the worker count exactly once: DistributedDataParallel averages, and "
        "all_reduce sums. Under Trainer, a model whose loss is a plain mean needs "
        "trainer.model_accepts_loss_kwargs = False.",
    ),
    "gradient-weighting": (
        "For the same weights and {rows} rows, the gradient on {workers} workers is "
        "{difference:.1%} away from that on one. A batch of worker {heavy_rank} counts "
        "{heavy:.2f} times as much as it should, and one of worker {light_rank} {light:.2f} "
        "times: means over uneven token counts are being averaged.",
        "Sum the loss, divide by the step's tokens on all workers together, and multiply by the "
        "worker count if gradients are averaged. Under Trainer, set "
        "average_tokens_across_devices=True.",
    ),
    "batch-changes": (
        "A step has {one} rows on one worker and {many} on {workers}.",
        "Divide the batch size by the worker count. If it is an argument of the script, audit "
        "with {{{many}/workers}} as its value.",
    ),
    "schedule-changes": (
        "At step {step}, the learning rate is {one:.8g} on one worker and {many:.8g} on {workers}.",
        "Keep the global batch fixed, and advance the schedule once a step. A scheduler that went "
        "through accelerator.prepare advances once for each worker: leave it out of prepare.",
    ),
}

_OTHERS = {
    "own-rows": "The first {rows} rows are split among the workers.",
    "new-order": "The second epoch has a new order.",
    "each-row-once": "Each of {rows} rows is evaluated once.",
    "whole-evaluation": "Each worker that evaluates uses all {rows} rows.",
    "padding-cut": "{rows} rows are padded with {extra} more, which are removed after gathering.",
    "own-draws": "Each worker and loader process draws different random numbers.",
    "no-draws": "Reading rows uses no global generator and none of the script's.",
    "own-dropout": "The workers drew different masks in all {steps} steps.",
    "no-dropout": "The model draws nothing from torch's generator.",
    "same-start": "All {parameters} parameters are identical.",
    "no-drift": "The weights are still identical after {steps} steps.",
    "same-gradient": "The gradient is within {tolerance:.1%} of one worker's, for the same rows.",
    "same-batch": "A step has {rows} rows on 1 and on {workers} workers.",
    "same-schedule": "The learning rates of the first {steps} steps agree.",
    "too-few-rows": "Too few different rows reached the model.",
    "rows-are-random": "Rows are augmented at random, and there are no indices to identify them.",
    "one-epoch": "No second epoch was seen in {steps} steps.",
    "no-evaluation": "At least one pass ended before the script evaluated the model.",
    "combined-unseen": "The audit could not see how the workers' results are combined.",
    "padding-unseen": "{rows} rows are padded with {extra} more, which may or may not count.",
    "draws-may-choose-rows": (
        "Workers draw the same numbers from {generator}. There is no DataLoader, so that may be "
        "how they agree on which rows to use."
    ),
    "too-few-steps": "The workers took too few steps together.",
    "sharded": "The weights are sharded.",
    "model-unseen": "On some workers, the audit saw no torch module called with a tensor.",
    "different-start": "The weights differ from the start.",
    "weights-never-moved": "The weights never changed.",
    "gradient-unseen": "The audit saw no gradient of the model reach the optimiser.",
    "gradient-degenerate": "The gradient is zero or not finite.",
    "weights-differ": "The audit could not give 1 and {workers} workers the same weights.",
    "rows-differ": "The audit could not give 1 and {workers} workers the same rows.",
    "gradient-not-shared": "The workers step with different gradients.",
    "random-forward": "The forward pass draws random numbers even without dropout.",
    "batch-not-fixed": (
        "The gradient is {factor:.3f} times one worker's, which is right if the loss is divided by "
        "a fixed batch size. Audit with a fixed global batch to find out."
    ),
    "gradient-unexplained": (
        "The gradient is {difference:.1%} away from one worker's, and no weighting of the rows "
        "explains it. The loss may mix the rows of a batch, as a contrastive loss does."
    ),
    "rows-unseen": "The first dimension of the model's input is not the batch size.",
    "batch-varies": "Steps vary in size: up to {one} rows on one worker, and {many} on {workers}.",
    "rate-unseen": "The optimiser has no learning rate to read.",
}


def as_text(report: Report) -> str:
    lines = [f"{report.script} on 1 and on {report.workers} workers", ""]
    for check, finding in report.findings.items():
        evidence, fix = _described(finding, report.workers)
        label = f"{'FAULT' if fix else finding.verdict:<13}{check:<18}"
        margin = " " * len(label)
        lines.append(_filled(evidence, label, margin))
        lines += [_filled(f"Fix: {fix}", margin, margin)] if fix else []
    counts = Counter(finding.verdict for finding in report.findings.values())
    faults = f"{counts['fault'] or 'No'} fault{'s' * (counts['fault'] != 1)}"
    summary = f"{faults}, {counts['passed']} passed, {counts['not checked']} not checked."
    return "\n".join([*lines, "", summary])


def as_record(report: Report) -> dict[str, Any]:
    checks = []
    for check, finding in report.findings.items():
        evidence, fix = _described(finding, report.workers)
        named = {"check": check, "verdict": finding.verdict, "reason": finding.reason}
        checks.append(named | {"evidence": evidence, "fix": fix, "facts": finding.facts})
    return {
        "script": report.script,
        "workers": report.workers,
        "faults": report.faults,
        "checks": checks,
    }


def _described(finding: Finding, workers: int) -> tuple[str, str | None]:
    facts = finding.facts | {"workers": workers}
    if finding.verdict != "fault":
        return _OTHERS[finding.reason].format(**facts), None
    evidence, fix = _FAULTS[finding.reason]
    return evidence.format(**facts), fix.format(**facts)


def _filled(text: str, label: str, margin: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=label, subsequent_indent=margin, break_on_hyphens=False
    )
