"""Where each trial stands, as its run folder shows it. Nothing here depends on timing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from isotrain.commands.sweep.planning import Plan, PlannedTrial
from isotrain.runs.metrics import read_metrics
from isotrain.runs.record import read_record

ROUNDS = (Fraction(1, 4), Fraction(1, 2))
"""The shares of its steps after which a trial is judged. Each round keeps half as many."""

Evaluation = dict[str, Any]
"""A line of metrics.jsonl."""


@dataclass(frozen=True)
class Standing:
    planned: PlannedTrial
    evaluations: list[Evaluation]
    """Those up to the newest checkpoint. A crash may leave later ones, which will be redone."""
    exported_step: int | None
    """Set once the run has finished."""
    as_planned: bool = True
    """False if it was trained on other data or another model than the sweep had checked."""

    @classmethod
    def read(cls, planned: PlannedTrial) -> "Standing":
        folder = planned.folder
        if (record := read_record(folder)) is None:
            return cls(planned, [], None)
        finished = record.status == "finished"
        saved = (
            math.inf if finished else max(record.checkpoints(folder).complete_steps(), default=0)
        )
        lines = [line for line in read_metrics(folder) if "eval_loss" in line]
        if finished:  # The log may have been deleted.
            lines.append(record.metrics | {"step": record.exported_step})
        by_step = {line["step"]: line for line in lines if line["step"] <= saved}
        as_planned = not by_step or record.fingerprints == planned.record.fingerprints
        exported_step = record.exported_step if finished else None
        return cls(planned, [*by_step.values()], exported_step, as_planned)

    @property
    def finished(self) -> bool:
        return self.exported_step is not None

    def round_step(self, number: int) -> int:
        """A round judges the first evaluation at or after this step that no earlier one judged."""
        record = self.planned.record
        before = record.first_step - 1
        step = before + math.ceil((record.total_steps - before) * ROUNDS[number])
        earlier = self.judged_step(number - 1) if number else None
        return max(step, (earlier or 0) + 1)

    def judged_step(self, number: int) -> int | None:
        """None if the trial isn't there yet, or has no such evaluation before its last step."""
        steps = range(self.round_step(number), self.planned.record.total_steps)
        return min(
            (line["step"] for line in self.evaluations if line["step"] in steps), default=None
        )

    def counted(self, plan: Plan, until: float = math.inf) -> Evaluation | None:
        """The evaluation of the weights that the run would export, had it ended at `until`."""
        lines = [line for line in self.evaluations if line["step"] <= until]
        if self.finished and until == math.inf:
            return next(line for line in lines if line["step"] == self.exported_step)
        if self.planned.record.recipe.best_metric:
            return min(lines, key=lambda line: badness(line.get(plan.metric), plan), default=None)
        return lines[-1] if lines else None


def badness(score: float | None, plan: Plan) -> float:
    """Lower is better, and an undefined score is worst."""
    if score is None or not math.isfinite(score):
        return math.inf
    return -score if plan.higher_is_better else score


def kept_after(number: int, plan: Plan) -> int:
    return math.ceil(len(plan.trials) / (2 << number))


def poor_trials(standings: Iterable[Standing], number: int, plan: Plan) -> list[Standing]:
    """Those that lose a round of successive halving (Jamieson and Talwalkar, 2016).

    A trial loses only to trials that are known to be better. So a tie goes on, and a trial that
    failed can't cause another to be stopped.
    """
    scores = []
    for standing in standings:
        if (step := standing.judged_step(number)) and (line := standing.counted(plan, step)):
            scores.append((standing, badness(line.get(plan.metric), plan)))
    return [
        standing
        for standing, own in scores
        if not standing.finished
        and sum(other < own for _, other in scores) >= kept_after(number, plan)
    ]
