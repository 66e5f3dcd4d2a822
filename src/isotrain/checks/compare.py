"""`isotrain compare`: say whether two runs are equal, or at which step they differ and why."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

from isotrain.engine.bounds import BOUNDS, Bounds
from isotrain.errors import InputError
from isotrain.runs.liveness import advice, describe_state, state_of
from isotrain.runs.metrics import read_metrics
from isotrain.runs.record import MODEL, RunRecord, require_record, weight_hashes
from isotrain.runs.storage import Folder

Verdict = Literal["identical", "equal within rounding", "different"]
Line = dict[str, Any]


@dataclass(frozen=True)
class Difference:
    step: int
    cause: Literal["setting", "data", "loss", "gradient", "weights"]
    detail: str


@dataclass
class Comparison:
    verdict: Verdict = "equal within rounding"
    steps: int = 0
    """The number of steps that were compared."""
    first_difference: Difference | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """The settings that differ between the two recipes, whether or not that changed the result."""
    loss: float = 0.0
    """`loss`, `grad_norm` (relative) and `weights` each hold the largest difference found."""
    grad_norm: float = 0.0
    weights: float | None = None
    sha256: dict[str, str] = field(default_factory=dict)
    """The hash of each weights file, if the two runs' files are identical."""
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
            raise InputError(f"The run in {folder} has logged no step. {advice(folder, record)}.")
        first = record.first_step
        if [line["step"] for line in lines] != list(range(first, first + len(lines))):
            raise InputError(f"{folder}/metrics.jsonl has steps missing or repeated. Restore it.")
        return cls(folder, record, lines)

    @property
    def exported(self) -> bool:
        return self.record.status == "finished" and bool((self.folder / MODEL).names())

    @property
    def saved_steps(self) -> set[int]:
        return set(self.record.checkpoints(self.folder).complete_steps())


def compare(first: Folder, second: Folder) -> Comparison:
    runs = _Run.open(first), _Run.open(second)
    found = Comparison(
        settings=runs[0].record.differences(runs[1].record, "{} is {} in A and {} in B")
    )
    start = max(run.record.first_step for run in runs)
    logs = [run.lines[start - run.record.first_step :] for run in runs]
    found.steps = min(map(len, logs))
    if start > 1:
        found.notes.append(f"A run is a branch, so the logs are compared from step {start:,}.")
    bounds = BOUNDS["fp32" if any(r.record.recipe.precision == "fp32" for r in runs) else "bf16"]
    differences = [
        _compare_step(one, other, bounds.at(one["step"]), found)
        for one, other in zip(*logs, strict=False)
    ]
    finished = all(run.record.final_step for run in runs)
    lengths = [(finished and run.record.final_step) or run.record.total_steps for run in runs]
    if lengths[0] != lengths[1]:
        detail = f"A has {lengths[0]:,} steps and B has {lengths[1]:,}"
        differences.append(Difference(min(lengths) + 1, "setting", detail))
    steps = [run.record.exported_step or 0 for run in runs]
    if finished and steps[0] != steps[1]:
        detail = f"A's model is from step {steps[0]:,} and B's from step {steps[1]:,}"
        differences.append(Difference(min(steps) + 1, "weights", detail))
    differences.append(_compare_weights(runs, bounds, found))
    if difference := next(filter(None, differences), None):
        found.verdict, found.first_difference = (
            "different",
            _attribute_to_settings(difference, found.settings),
        )
        if difference.step > 20 and not found.settings and difference.cause in ("loss", "gradient"):
            found.notes.append(
                "The recipes are the same. An unstable run can magnify rounding errors this much. "
                "Train with --exact to rule them out."
            )
    elif found.sha256:
        found.verdict = "identical"
    for name, run in zip("AB", runs, strict=True):
        if (state := state_of(run.folder, run.record)) != "finished":
            found.notes.append(f"{name} has not finished: it {describe_state(state)}.")
    return found


def _compare_step(one: Line, other: Line, bounds: Bounds, found: Comparison) -> Difference | None:
    loss = abs(one["loss"] - other["loss"])
    larger_norm = max(one["grad_norm"], other["grad_norm"])
    norm = abs(one["grad_norm"] - other["grad_norm"]) / (larger_norm or 1)
    found.loss, found.grad_norm = max(found.loss, loss), max(found.grad_norm, norm)

    def both(name: str, what: str) -> str:
        return f"{what} {one[name]:.7g} in A and {other[name]:.7g} in B"

    if one["tokens"] != other["tokens"]:
        return Difference(one["step"], "data", both("tokens", "the token count is"))
    if not bounds.allows_loss(one["loss"], other["loss"]):
        return Difference(one["step"], "loss", both("loss", "the loss is"))
    if not bounds.allows_norm(one["grad_norm"], other["grad_norm"]):
        return Difference(one["step"], "gradient", both("grad_norm", "the gradient norm is"))
    if not math.isclose(one["learning_rate"], other["learning_rate"]):
        return Difference(one["step"], "setting", both("learning_rate", "the learning rate is"))
    return None


def _compare_weights(
    runs: tuple[_Run, _Run], bounds: Bounds, found: Comparison
) -> Difference | None:
    """Compare the exported models or, if a run has none, the latest checkpoint that both have."""
    exported = all(run.exported for run in runs)
    if exported and (hashes := weight_hashes(runs[0].folder)) == weight_hashes(runs[1].folder):
        found.sha256 = hashes
        if hashes:
            found.weights = 0.0
            return None
    from isotrain.checks import weights  # Imported late, because it imports torch.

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
        optimizer = runs[0].record.recipe.optimizer
        distance = weights.distance(*pair, key_biases=optimizer.lower() == "sgd")
    found.weights, bounds = distance.largest, bounds.at(step)
    longer = min(runs, key=lambda run: run.record.first_step)
    summed_rates = sum(line["learning_rate"] for line in longer.lines if line["step"] <= step)
    most = bounds.largest_weight_difference(optimizer, summed_rates)
    if math.isinf(distance.largest):
        detail = f"{distance.where} is missing, reshaped or not finite in one of the runs"
        return Difference(step, "weights", detail)
    if distance.largest > most or distance.root_mean_square > bounds.weights:
        return Difference(step, "weights", f"{distance.where} differs by {distance.largest:.2g}")
    return None


def _attribute_to_settings(difference: Difference, settings: dict[str, str]) -> Difference:
    """If the recipes differ in a setting that affects training, name it as the cause."""
    innocent = ("exact", "eval_data", "branch_from")
    suspects = {name: line for name, line in settings.items() if name not in innocent}
    if not suspects:
        return difference
    # Settings also change the data's fingerprint, so name the data only if nothing else differs.
    cause: Any = "data" if suspects.keys() <= {"train_data", "mix"} else "setting"
    detail = f"{difference.detail}, because {'; '.join(suspects.values())}"
    return Difference(difference.step, cause, detail)
