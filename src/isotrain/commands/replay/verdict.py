"""Compare replayed steps with a run's log, and say what could explain a difference."""

from collections.abc import Mapping
from typing import Any

from isotrain.commands.replay.recorded import layout_at
from isotrain.commands.replay.worker import Replayed, budget_of, is_finite
from isotrain.engine.bounds import BOUNDS, Bounds
from isotrain.engine.plan import Budget
from isotrain.engine.seeds import EXACT_NUMERICS_VERSION, NUMERICS_VERSION
from isotrain.engine.step import StepResult
from isotrain.errors import counted
from isotrain.results import ReplayedRow, ReplayResult, StepDifference
from isotrain.runs.record import LayoutUse, RunRecord
from isotrain.runs.resume import changed_settings

Line = dict[str, Any]

_STEPS_WITHOUT_DRIFT = 20
_HASH_DIGITS = 16
_THEN_AND_NOW = "{} was {} in the run, and is {} here"


def judge(
    record: RunRecord, log: Mapping[int, Line], replayed: Replayed, rows: list[ReplayedRow]
) -> ReplayResult:
    steps, last = replayed.steps, replayed.steps[-1]
    bounds = BOUNDS["fp32" if record.recipe.precision == "fp32" else "bf16"]
    # The replay starts from the run's own state, so rounding has had only these steps to grow.
    gaps = {
        each.step: _beyond_rounding(log[each.step], each, bounds.at(taken))
        for taken, each in enumerate(steps, 1)
        if each.step in log
    }
    hashes = {each.step: _other_hash(log[each.step], each) for each in steps if each.step in log}
    differing = next((step for step in gaps if gaps[step] or hashes[step]), None)
    layout = layout_at(record, differing or last.step)
    environment = _other_environment(record, layout, replayed)

    verdict: Any
    difference, notes = None, []
    if differing:
        detail = gaps[differing] or (
            f"{hashes[differing]}, though the loss and the gradient norm agree within rounding"
        )
        difference = StepDifference(differing, detail, _describe(layout))
        if reason := _why_masks_differ(record, log[differing], replayed):
            verdict = "not comparable"
            notes.append(
                f"{reason}, so dropout may have drawn other masks, and the difference is no sign "
                "of a fault. The rows are the step's, and their losses are this replay's."
            )
        else:
            verdict = "different"
            drifted = differing - steps[0].step >= _STEPS_WITHOUT_DRIFT and not hashes[differing]
            notes.append(_advice(environment, drifted=drifted))
    elif not is_finite(last):
        verdict = "diverged"
    elif last.step not in log:
        verdict = "not comparable"
        notes.append(
            f"The run failed without logging step {last.step:,}, which is finite here. If the run "
            f"said that it diverged by this step, that did not recur. "
            f"{_advice(environment, drifted=len(steps) > _STEPS_WITHOUT_DRIFT)}"
        )
    elif all(each.state_hash and "state_hash" in log.get(each.step, {}) for each in steps):
        verdict = "identical"
    else:
        verdict = "equal within rounding"
        if record.recipe.exact:
            notes.append("The run is exact, but logged no hash to compare for some of these steps.")
    return ReplayResult(
        matches=verdict not in ("different", "not comparable"),
        verdict=verdict,
        step=last.step,
        first_step=steps[0].step,
        loss=last.loss,
        grad_norm=last.grad_norm,
        state_hash=last.state_hash,
        logged=log.get(last.step),
        first_difference=difference,
        environment=environment,
        notes=notes,
        rows=rows,
    )


def _beyond_rounding(line: Line, result: StepResult, bounds: Bounds) -> str | None:
    both = "{} is {:.7g} in the run and {:.7g} here"
    if not bounds.allows_loss(line["loss"], result.loss):
        return both.format("the loss", line["loss"], result.loss)
    if not bounds.allows_norm(line["grad_norm"], result.grad_norm):
        return both.format("the gradient norm", line["grad_norm"], result.grad_norm)
    return None


def _other_hash(line: Line, result: StepResult) -> str | None:
    logged, found = line.get("state_hash"), result.state_hash
    if not logged or not found or logged == found:
        return None
    return f"the state's hash is {logged[:_HASH_DIGITS]} in the run and {found[:_HASH_DIGITS]} here"


def _numerics_version(record: RunRecord) -> int:
    return EXACT_NUMERICS_VERSION if record.recipe.exact else NUMERICS_VERSION


def _why_masks_differ(record: RunRecord, line: Line, now: Replayed) -> str | None:
    layout = layout_at(record, line["step"])
    # A resume renews the recipe's version, so an older step is also known by what it lacks.
    if (
        record.recipe.numerics_version != _numerics_version(record)
        or not (layout and layout.micro_batch_tokens)
        or layout.numerics_version not in (None, record.recipe.numerics_version)
        or (record.recipe.exact and "state_hash" not in line)
    ):
        return "Another version of isotrain took this step"
    if not record.recipe.exact and bool(record.fixed_cut) != bool(now.fixed_cut):
        return "The micro-batch sizes are part of the recipe in only one of the run and the replay"
    # The replay takes the step's own sizes, but only under --exact was the cut surely fixed then.
    latest = Budget(record.recipe.micro_batch_limit, record.recipe.min_micro_batches)
    if not record.recipe.exact and now.fixed_cut and budget_of(record, layout) != latest:
        return "The run was resumed with other micro-batch sizes after this step"
    if not now.keys_dropout and layout.device != now.device:
        return f"This model uses the device's own generator, and the run was on {layout.device}"
    return None


def _other_environment(record: RunRecord, layout: LayoutUse | None, now: Replayed) -> list[str]:
    """What decides how results round, and is not as it was."""
    before: dict[str, object] = {"the numerics version": record.recipe.numerics_version}
    if layout:
        before |= {"the device": layout.device} | layout.versions
        before |= {"the hardware": layout.hardware} if layout.hardware else {}
        if layout.device == "cpu" and record.recipe.exact:
            before["--threads-per-worker"] = layout.threads_per_worker
    current = {
        "the device": now.device,
        "the hardware": now.hardware,
        "--threads-per-worker": now.threads,
        "the numerics version": _numerics_version(record),
    }
    return list(changed_settings(before, current | now.versions, form=_THEN_AND_NOW).values())


def _describe(layout: LayoutUse | None) -> str:
    if layout is None:
        return "workers that it did not record"
    hardware = layout.hardware or layout.device
    return f"{counted(layout.workers, 'worker')} with {layout.strategy}, on {hardware}"


def _advice(environment: list[str], *, drifted: bool) -> str:
    if environment:
        return (
            "The environment differs from the run's, which can change the result by itself. Replay "
            "in the run's environment before you suspect a device."
        )
    if drifted:
        return (
            "Over this many steps, an unstable run can magnify rounding errors that much. Only a "
            "run with --exact rules them out."
        )
    return (
        "The kind of hardware and the libraries are the run's. Replay on another machine: if both "
        "replays agree, suspect the run's devices, and otherwise a replay's."
    )
