"""The sweep command."""

import json
import sys
from typing import Any

import click

from isotrain import api
from isotrain.cli.flags import command, json_flag
from isotrain.config.sweeping import SweepOptions
from isotrain.credentials import public
from isotrain.errors import RunError
from isotrain.progress.formatting import printable
from isotrain.results import SweepResult


@command(SweepOptions)
@click.argument("config", required=False, metavar="[CONFIG.yaml]")
@json_flag
def sweep(config: str | None, as_json: bool, **options: Any) -> None:
    """Train a run for every combination of the --try values, and rank the runs.

    It takes the options of `isotrain train`, and ranks by --best-metric, or else by the loss on
    the held-out rows. Run the same command again to resume.
    """
    result = api.sweep(config, **options)
    from isotrain.runs import sweeps

    if not options["quiet"]:
        print(file=sys.stderr)
    print(json.dumps(sweeps.as_json(result)) if as_json else _describe(result))
    if result.best is None:
        raise RunError("No trial finished with a score, so there is no best run.")


def _describe(result: SweepResult) -> str:
    from isotrain.commands.sweep.table import notes, table

    rows = [[*map(printable, row)] for row in table(result)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", *map(printable, notes(result))]
    lines += [f"The report is in {public(result.report)}"] if result.report else []
    lines += [f"The best run is in {public(result.best)}"] if result.best else []
    return "\n".join(lines)
