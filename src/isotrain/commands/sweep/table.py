"""A sweep's result in words, for the terminal and for the report."""

from isotrain.config.sweeping import spell
from isotrain.results import SweepResult, TrialResult

_MOST_METRICS = 4
_CONSTANT = ("tokens", "rows", "majority_accuracy")


def ranking_rule(metric: str, higher_is_better: bool) -> str:
    return f"{metric}, {'highest' if higher_is_better else 'lowest'} first"


def table(result: SweepResult) -> list[list[str]]:
    """The heading, and a row for each trial."""
    found = (name for trial in result.trials for name in trial.metrics)
    metrics = [*dict.fromkeys([result.metric, *(n for n in found if not n.endswith(_CONSTANT))])]
    del metrics[_MOST_METRICS:]
    rows = [["rank", *result.trials[0].settings, *metrics, "step", "status"]]
    for rank, trial in enumerate(result.trials, 1):
        rows.append(
            [
                str(rank),
                *map(spell, trial.settings.values()),
                *(_figure(trial, name) for name in metrics),
                "-" if trial.step is None else f"{trial.step}/{trial.total_steps}",
                trial.status,
            ]
        )
    return rows


def notes(result: SweepResult) -> list[str]:
    lines = [f"Ranked by {ranking_rule(result.metric, result.higher_is_better)}."]
    scores = [trial.score for trial in result.trials if trial.status == "finished"]
    if result.best and (tied := scores.count(scores[0])) > 1:
        lines.append(f"The first {tied} have the same score, and are in the order of their loss.")
    if any(trial.status == "stopped early" for trial in result.trials):
        lines.append(
            "Trials that were stopped early come after those that finished. To train them to the "
            "end, run the same command with --no-stop-poor-trials."
        )
    lines += [f"Warning: {warning}" for warning in result.warnings]
    ranked = enumerate(result.trials, 1)
    return lines + [f"Rank {rank}: {trial.reason}" for rank, trial in ranked if trial.reason]


def _figure(trial: TrialResult, metric: str) -> str:
    if metric not in trial.metrics:
        return "-"
    if (value := trial.metrics[metric]) is None:
        return "undefined"
    return f"{value:.4f}" if 1e-2 <= abs(value) < 1e5 or not value else f"{value:.3e}"
