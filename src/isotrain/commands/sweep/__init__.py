"""`isotrain sweep`: train an ordinary run for each trial of a grid, and rank the runs."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from operator import itemgetter
from pathlib import Path

from isotrain.commands.supervising import Interrupts
from isotrain.commands.sweep import running
from isotrain.commands.sweep.planning import Plan, PlannedTrial, check_options, make_plan
from isotrain.commands.sweep.standings import ROUNDS, Standing, badness, kept_after, poor_trials
from isotrain.commands.sweep.table import notes, ranking_rule, table
from isotrain.config.sweeping import Grid, Trial, describe
from isotrain.errors import DivergedError, InputError, IsotrainError, StoppedError, counted
from isotrain.events import Activity, Event, Listener, Notice, TrialEvent
from isotrain.results import SweepResult, TrialResult, TrialStatus
from isotrain.runs import lock
from isotrain.runs.metrics import as_strict_json
from isotrain.runs.publishing import log_folder
from isotrain.runs.record import RECORD
from isotrain.runs.report import REPORT, Ranking, write_report
from isotrain.runs.storage import Folder
from isotrain.runs.sweeps import SWEEP, Ending, SweepRecord, as_json, read_sweep
from isotrain.system import library_logs
from isotrain.system.leases import leases_extended
from isotrain.workers.launchers import under_torchrun

_CHANGED = (
    "The trials' scores can't be compared fairly: the data or the model changed while the sweep "
    "ran. Run it again with a new --output-dir."
)


def sweep(grid: Grid, emit: Listener) -> SweepResult:
    if under_torchrun():
        raise InputError("A sweep starts its own workers. Run it without torchrun, with --workers.")
    for trial in grid.trials:
        check_options(trial.options)
    folder, interrupts, notices = Folder.at(grid.output_dir), Interrupts(emit), _Notices(emit)
    read_sweep(folder)  # A folder that holds something else is refused before any slow work.

    def on_lost() -> None:
        emit(Notice(f"Another sweep has taken over {folder}, so this one stops."))
        interrupts.stop.set()

    shared = grid.trials[0].options
    # The leases keep the cache from being pruned between two trials.
    with interrupts.handled(), leases_extended(), running.connected(shared), ExitStack() as cleanup:
        hold = cache(lambda: cleanup.enter_context(lock.hold(folder, emit, on_lost)))
        if folder.has(SWEEP):  # A new folder is made only once the trials have passed their checks.
            hold()
        plan, token = make_plan(grid.trials, notices.while_planning, interrupts.stop), hold()
        logs = log_folder(folder, cleanup) if shared.uses_ray else None
        run = _Sweep(folder, token, plan, read_sweep(folder), interrupts, notices.afterwards, logs)
        return run.run(stops_poor_trials=grid.stops_poor_trials)


class _Notices:
    """Shows what is said of the data once, and not again for every trial."""

    def __init__(self, emit: Listener) -> None:
        self._emit, self._shown = emit, set[Notice]()

    def while_planning(self, event: Event) -> None:
        self.afterwards(event)
        if isinstance(event, Notice):
            self._shown.add(event)

    def afterwards(self, event: Event) -> None:
        inner = event.event if isinstance(event, TrialEvent) else event
        if not (isinstance(inner, Notice) and inner in self._shown):
            self._emit(event)


@dataclass
class _Sweep:
    folder: Folder
    token: str
    plan: Plan
    record: SweepRecord
    interrupts: Interrupts
    emit: Listener
    ray_logs: Path | None
    """None if the trials run on this machine."""
    failures: dict[str, str] = field(default_factory=dict)

    def run(self, *, stops_poor_trials: bool) -> SweepResult:
        self._begin(stops_poor_trials)
        for each in self._standings() if self.plan.trials[0].trial.options.report_to else ():
            if each.finished or each.planned.trial.name in self.record.stopped_early:
                running.catch_up_trackers(each.planned, self.emit)
        for number in range(len(ROUNDS)) if stops_poor_trials and not self.plan.warnings else ():
            self._judge_round(number)
        self._train([(each.planned, None) for each in self._standings() if self._goes_on(each)])
        result = self._with_report(self._result())
        self.record.result = as_json(result)
        self._save()
        return result

    def _begin(self, stops_poor_trials: bool) -> None:
        plan, record = self.plan, self.record
        for endings in (record.stopped_early, record.diverged):
            for each in plan.trials:
                ending = endings.get(each.trial.name)
                if ending and ending.fingerprint != each.record.fingerprint:
                    del endings[each.trial.name]
        for each in () if stops_poor_trials else plan.trials:
            record.stopped_early.pop(each.trial.name, None)
        record.trials = {each.trial.name: each.trial.settings for each in plan.trials}
        record.result = None
        self._save()

        done = sum(not self._goes_on(each) for each in self._standings())
        earlier = f" {done:,} of them ended earlier." if done else ""
        rule = ranking_rule(plan.metric, plan.higher_is_better)
        self.emit(Notice(f"{counted(len(plan.trials), 'trial')}, ranked by {rule}.{earlier}"))
        for warning in plan.warnings:
            consequence = " No trial will be stopped early." * stops_poor_trials
            self.emit(Notice(f"Warning: {warning}{consequence}"))

    def _judge_round(self, number: int) -> None:
        """Bring every trial to this round's evaluation, and then stop the poor ones."""
        standings = self._standings()
        remaining = sum(each.finished or self._goes_on(each) for each in standings)
        if remaining <= kept_after(number, self.plan):
            return
        behind = [s for s in standings if self._goes_on(s) and s.judged_step(number) is None]
        if behind:
            self.emit(Notice(f"Round {number + 1}: to the first evaluation after {ROUNDS[number]} "
                             "of each trial's steps."))  # fmt: skip
        self._train([(each.planned, each.round_step(number)) for each in behind])

        standings = self._standings()
        for each in filter(self._goes_on, poor_trials(standings, number, self.plan)):
            trial, fingerprint = each.planned.trial, each.planned.record.fingerprint
            self.record.stopped_early[trial.name] = Ending(
                fingerprint=fingerprint, round=number + 1
            )
            self.emit(Notice(f"Stopped early: {describe(trial.settings)}"))
        self._save()
        if behind and not number and not any(each.judged_step(0) for each in standings):
            self.emit(Notice("No trial had an evaluation between a quarter of its steps and its "
                             "last, so none was stopped early. Set --eval-steps."))  # fmt: skip

    def _train(self, wanted: list[tuple[PlannedTrial, int | None]]) -> None:
        work = [(p.trial, running.Stretch(p.trial.options, step)) for p, step in wanted]
        if work and self.ray_logs:
            running.side_by_side(work, self._ended, self.interrupts, self.emit, self.ray_logs)
        else:
            running.one_by_one(work, self._ended, self.interrupts, self.emit)
        if self.interrupts.stop.is_set():
            raise StoppedError("The sweep was stopped. Run the same command again to go on.")

    def _ended(self, trial: Trial, failure: IsotrainError | None) -> None:
        if failure is None or self.interrupts.stop.is_set():
            return
        self.emit(Notice(f"{describe(trial.settings)}: {failure}"))
        if not isinstance(failure, DivergedError):
            self.failures[trial.name] = _summary(failure)
            return
        run = next(each.record for each in self.plan.trials if each.trial.name == trial.name)
        reason = str(failure).partition(". ")[0] + "."
        self.record.diverged[trial.name] = Ending(fingerprint=run.fingerprint, reason=reason)
        self._save()

    def _standings(self) -> list[Standing]:
        return [*map(Standing.read, self.plan.trials)]

    def _goes_on(self, standing: Standing) -> bool:
        ended = (
            self.record.stopped_early.keys() | self.record.diverged.keys() | self.failures.keys()
        )
        return not standing.finished and standing.planned.trial.name not in ended

    def _save(self) -> None:
        lock.require_held(self.folder, self.token)
        self.record.save(self.folder)

    def _result(self) -> SweepResult:
        plan, standings = self.plan, self._standings()
        trials = [result for _, result in sorted(map(self._ranked, standings), key=itemgetter(0))]
        has_best = trials[0].status == "finished" and trials[0].score is not None
        best = trials[0].output_dir if has_best else None
        warnings = plan.warnings + [_CHANGED] * (not all(each.as_planned for each in standings))
        return SweepResult(
            self.folder.url, plan.metric, plan.higher_is_better, best, None, trials, warnings
        )

    def _ranked(self, standing: Standing) -> tuple[tuple[float, ...], TrialResult]:
        """The trial's result, and what it is sorted by."""
        planned, name, metric = standing.planned, standing.planned.trial.name, self.plan.metric
        status: TrialStatus
        rounds, reason = math.inf, None
        if standing.finished:
            status = "finished"
        elif name in self.record.stopped_early:
            status, rounds = "stopped early", self.record.stopped_early[name].round
        elif name in self.record.diverged:
            status, rounds, reason = "diverged", 0, self.record.diverged[name].reason
        else:
            status, rounds, reason = "failed", -1, self.failures[name]
        line = as_strict_json({} if reason else standing.counted(self.plan) or {})
        metrics = {key: value for key, value in line.items() if key.startswith("eval_")}
        if (score := metrics.get(metric)) is None and not reason:
            reason = f"Its {metric} is not a number."
        result = TrialResult(
            output_dir=planned.folder.url,
            settings=planned.trial.settings,
            status=status,
            score=score,
            step=line.get("step"),
            total_steps=planned.record.total_steps,
            metrics=metrics,
            reason=reason,
        )
        loss = metrics.get("eval_loss")  # Accuracies on a few hundred rows often tie.
        key = score is None, -rounds, badness(score, self.plan), math.inf if loss is None else loss
        return key, result

    def _with_report(self, result: SweepResult) -> SweepResult:
        self.emit(Activity("Writing the report"))
        folders = [Folder(trial.output_dir) for trial in result.trials]
        ranking = Ranking(table(result), [folder.name for folder in folders], notes(result))
        try:
            with library_logs.captured():
                write_report([f for f in folders if f.has(RECORD)], self.folder / REPORT, ranking)
        except IsotrainError as error:
            self.emit(Notice(f"The sweep's report could not be written. {error}"))
            return result
        return replace(result, report=(self.folder / REPORT).url)


def _summary(failure: IsotrainError) -> str:
    """One line. A traceback, which has been shown already, names its error at the end."""
    lines = str(failure).strip().splitlines() or [type(failure).__name__]
    return lines[-1] if "Traceback (most recent call last):" in lines else lines[0]
