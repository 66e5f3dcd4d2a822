"""The plan command."""

import json
from dataclasses import asdict
from typing import Any

import click

from isotrain import api
from isotrain.cli.flags import command, json_flag
from isotrain.config.commands import PlanOptions
from isotrain.config.options import as_flags
from isotrain.errors import counted, gibibytes
from isotrain.results import PlanResult


@command(PlanOptions)
@click.argument("config", required=False, metavar="[CONFIG.yaml]")
@json_flag
def plan(config: str | None, as_json: bool, **options: Any) -> None:
    """Estimate a worker's peak memory in a run, without fetching any weights.

    It takes the options of `isotrain train`. If the run doesn't fit, it names options that would.
    """
    result = api.plan(config, **options)
    print(json.dumps(asdict(result)) if as_json else _describe(result))


def _describe(result: PlanResult) -> str:
    lines = [
        f"{result.parameters:,} weights, of which {result.trained_parameters:,} are trained.",
        f"{counted(result.workers, 'worker')} on {result.device} with {result.strategy}, in "
        f"{result.precision}, with up to {result.pass_tokens:,} tokens in a pass.",
        "",
        *(f"  {name:<12}{gibibytes(size):>14}" for name, size in result.parts.items()),
        "",
        f"The run {'fits' if result.fits else 'does not fit'}: a worker needs about "
        f"{gibibytes(result.peak_bytes)}, and has {gibibytes(result.available_bytes)}.",
    ]
    for changes_model, title in ((False, "the same"), (True, "a different")):
        if found := [each for each in result.alternatives if each.changes_model == changes_model]:
            lines += ["", f"It fits, and gives {title} model, with:"]
            lines += [
                f"  {as_flags(each.options)}  ({gibibytes(each.peak_bytes)}, with "
                f"{each.pass_tokens:,} tokens in a pass)"
                for each in found
            ]
    if not result.fits and not result.alternatives:
        lines.append("Lower --max-length, or use a smaller model or devices with more memory.")
    return "\n".join([*lines, "", *result.notes]).rstrip()
