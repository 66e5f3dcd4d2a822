"""`isotrain compare`: whether two runs are the same run, and if not, where and why they part."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

from isotrain.checks.bounds import BOUNDS, Bounds
from isotrain.commands.exact import weight_hashes
from isotrain.errors import InputError
from isotrain.runs.checkpoints import MANIFEST
from isotrain.runs.metrics import read_metrics
from isotrain.runs.record import MODEL, RunRecord, require_record
from isotrain.runs.storage import Folder

Verdict = Literal["identical", "equal within rounding", "different"]
Line = dict[str, Any]


@dataclass(frozen=True)
class Parting:
    step: int
    cause: Literal["setting", "data", "loss", "gradient", "weights"]
    detail: str


@dataclass
class Comparison:
    verdict: Verdict = "equal within rounding"
    steps: int = 0
    """How many were compared."""
    first_difference: Parting | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """What the recipes differ in, whether or not it made a difference."""
    loss: float = 0.0
    """The largest difference, as are the next two. That of `grad_norm` is relative."""
    grad_norm: float = 0.0
    weights: float | None = None
    sha256: dict[str, str] = field(default_factory=dict)
    """Of the files of weights, if they are identical."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Run:
    folder: Folder
    record: RunRecord
    lines: list[Line]

    @classmethod
    def open(cls, folder: Folder) -> "_Run":
        record = require_record(folder)
        lines = [line for line in read_metrics(folder) if "loss" in line]
        if not lines:
            raise InputError(f"The run in {folder} has logged no step. Let it train for longer.")
        if [line["step"] for line in lines] != list(range(1, len(lines) + 1)):
            raise InputError(f"{folder}/metrics.jsonl has steps missing or repeated. Restore it.")
        return cls(folder, record, lines)

    @property
    def exported(self) -> bool:
        return self.record.status == "finished" and bool((self.folder / MODEL).names())

    @property
    def saved_steps(self) -> set[int]:
        checkpoints = self.record.checkpoints(self.folder)
        return {step for step in checkpoints.steps() if checkpoints.folder_of(step).has(MANIFEST)}


def compare(first: Folder, second: Folder) -> Comparison:
    runs = _Run.open(first), _Run.open(second)
    found = Comparison(
        settings=runs[0].record.differences(runs[1].record, "{} is {} in A and {} in B")
    )
    found.steps = min(len(run.lines) for run in runs)
    bounds = BOUNDS["bf16" if all(r.record.recipe["precision"] == "bf16" for r in runs) else "fp32"]
    partings = [
        _compare_step(one, other, bounds.at(one["step"]), found)
        for one, other in zip(runs[0].lines, runs[1].lines, strict=False)
    ]
    finished = all(run.record.final_step for run in runs)
    lengths = [(finished and run.record.final_step) or run.record.total_steps for run in runs]
    if lengths[0] != lengths[1]:
        detail = f"A has {lengths[0]:,} steps and B has {lengths[1]:,}"
        partings.append(Parting(min(lengths) + 1, "setting", detail))
    steps = [run.record.exported_step or 0 for run in runs]
    if finished and steps[0] != steps[1]:
        detail = f"A's model is from step {steps[0]:,} and B's from step {steps[1]:,}"
        partings.append(Parting(min(steps) + 1, "weights", detail))
    partings.append(_compare_weights(runs, bounds, found))
    if parting := next(filter(None, partings), None):
        found.verdict, found.first_difference = "different", _blame(parting, found.settings)
        if parting.step > 20 and not found.settings and parting.cause in ("loss", "gradient"):
            found.notes.append(
                "The recipes are the same. An unstable run can magnify rounding this much; "
                "--exact removes it."
            )
    elif found.sha256:
        found.verdict = "identical"
    return found


def _compare_step(one: Line, other: Line, bounds: Bounds, found: Comparison) -> Parting | None:
    loss = abs(one["loss"] - other["loss"])
    larger_norm = max(one["grad_norm"], other["grad_norm"])
    norm = abs(one["grad_norm"] - other["grad_norm"]) / (larger_norm or 1)
    found.loss, found.grad_norm = max(found.loss, loss), max(found.grad_norm, norm)

    def both(name: str, what: str) -> str:
        return f"{what} {one[name]:.7g} in A and {other[name]:.7g} in B"

    if one["tokens"] != other["tokens"]:
        return Parting(one["step"], "data", both("tokens", "the count of tokens is"))
    # A float has a fixed number of digits, so a large loss rounds more coarsely.
    if loss > bounds.loss * max(1, abs(one["loss"]) / 10):
        return Parting(one["step"], "loss", both("loss", "the loss is"))
    if norm > bounds.grad_norm:
        return Parting(one["step"], "gradient", both("grad_norm", "the gradient norm is"))
    if not math.isclose(one["learning_rate"], other["learning_rate"]):
        return Parting(one["step"], "setting", both("learning_rate", "the learning rate is"))
    return None


def _compare_weights(runs: tuple[_Run, _Run], bounds: Bounds, found: Comparison) -> Parting | None:
    """The exported ones or, of unfinished runs, those of the latest checkpoint that both have."""
    exported = all(run.exported for run in runs)
    if exported and (hashes := weight_hashes(runs[0].folder)) == weight_hashes(runs[1].folder):
        found.sha256 = hashes
        if hashes:
            found.weights = 0.0
            return None
    from isotrain.checks import weights  # Only now, since it imports torch.

    with ExitStack() as cleanup:
        if exported:
            step = max(run.record.exported_step or 0 for run in runs)
            pair = [weights.exported(run.folder / MODEL, cleanup) for run in runs]
            if not all(pair):
                raise InputError(
                    f"{runs[bool(pair[0])].folder / MODEL} has no weights. Restore them."
                )
        elif step := max(runs[0].saved_steps & runs[1].saved_steps, default=0):
            found.notes.append(f"A run has no model yet, so the weights are those of step {step}.")
            pair = [weights.saved(run.record.checkpoints(run.folder).open(step)) for run in runs]
        else:
            found.notes.append(
                "The weights were not compared: a run has no model yet, and no step has a "
                "checkpoint in both."
            )
            return None
        optimizer = runs[0].record.recipe["optimizer"]
        distance = weights.distance(*pair, key_biases=optimizer.lower() == "sgd")
    found.weights, bounds = distance.largest, bounds.at(step)
    summed_rates = sum(line["learning_rate"] for line in runs[0].lines[:step])
    most = bounds.largest_weight_difference(optimizer, summed_rates)
    if math.isinf(distance.largest):
        return Parting(
            step, "weights", f"{distance.where} is missing, reshaped or not finite in one"
        )
    if distance.largest > most or distance.root_mean_square > bounds.weights:
        return Parting(step, "weights", f"{distance.where} differs by {distance.largest:.2g}")
    return None


def _blame(parting: Parting, settings: dict[str, str]) -> Parting:
    """What was seen, put down to what the recipes differ in, if that could have done it."""
    suspects = {name: line for name, line in settings.items() if name not in ("exact", "eval_data")}
    if not suspects:
        return parting
    # The fingerprint of the data covers its encoding, which settings change too.
    cause: Any = "data" if suspects.keys() == {"train_data"} else "setting"
    return Parting(parting.step, cause, f"{parting.detail}, as {'; '.join(suspects.values())}")
