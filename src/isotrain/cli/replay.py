"""The replay command."""

import math
from dataclasses import asdict
from typing import Any

import click

from isotrain import api
from isotrain.cli.flags import command, json_flag
from isotrain.config.commands import ReplayOptions
from isotrain.errors import counted
from isotrain.progress import is_main_process
from isotrain.progress.formatting import printable, strict_json
from isotrain.results import ReplayedRow, ReplayResult

_EXIT_STATUSES = {"different": 1, "not comparable": 3}


@command(ReplayOptions, positional=["run"])
@click.argument("run", metavar="RUN")
@json_flag
@click.option("--config", metavar="FILE", help="A YAML file of these options.")
def replay(as_json: bool, **options: Any) -> None:
    """Take one step of a run again, and list its rows with each one's loss.

    The exit status is 1 if a step differs from the run's log, and 3 if they can't be compared.
    The run folder is only read.
    """
    result = api.replay(**options)
    if is_main_process():
        print(strict_json(asdict(result)) if as_json else printable(_describe(result)))
        # Only here, since torchrun would end this process if another had failed first.
        raise SystemExit(_EXIT_STATUSES.get(result.verdict, 0))


def _describe(result: ReplayResult) -> str:
    figures = f"loss {result.loss:.7g}, gradient norm {result.grad_norm:.7g}"
    figures += f", hash {result.state_hash}" if result.state_hash else ""
    heading = f"Step {result.step:,}, with {counted(len(result.rows), 'row')}: {figures}."
    return "\n".join([heading, "", *_tabulate(result.rows), "", *_conclude(result)])


def _tabulate(rows: list[ReplayedRow]) -> list[str]:
    total = sum(row.loss or 0 for row in rows)
    table = [("Share", "Loss", "Per target", "Tokens", "Place", "Excerpt")]
    for row in rows:
        share = f"{row.loss / total:.1%}" if row.loss is not None and 0 < total < math.inf else ""
        losses = ["" if loss is None else f"{loss:.4g}" for loss in (row.loss, row.loss_per_target)]
        table.append((share, losses[0], losses[1], f"{row.tokens:,}", _place(row), row.excerpt))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join([*map(str.rjust, line[:4], widths), line[4].ljust(widths[4]), line[5]])
        for line in table
    ]


def _place(row: ReplayedRow) -> str:
    place = row.place
    if row.last_place:
        file = place.rpartition(", ")[0]
        place += f" to {row.last_place.removeprefix(f'{file}, ')}"
    return place.replace("\n", "\\n")


def _conclude(result: ReplayResult) -> list[str]:
    first, last = result.first_step, result.step
    steps = f"Step {last:,} is" if first == last else f"Steps {first:,} to {last:,} are"
    if difference := result.first_difference:
        lines = [
            f"{result.verdict.capitalize()} from step {difference.step:,}: {difference.detail}.",
            f"The run took that step on {difference.layout}.",
            *(f"  {line}" for line in result.environment),
        ]
    elif result.verdict == "diverged":
        lines = [f"Step {last:,} diverges here, and the run failed without logging it."]
    elif result.matches:
        same = "identical to" if result.verdict == "identical" else "equal within rounding to"
        lines = [f"Matches. {steps} {same} the run's."]
    else:
        lines = ["Not comparable.", *(f"  {line}" for line in result.environment)]
    return lines + result.notes
