"""audit: watch a training script, and print the findings."""

import json
import signal
import sys

import click

from isotrain.checks.audit import run, wording
from isotrain.progress.wording import printable


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--workers",
    type=int,
    default=run.WORKERS,
    metavar="N",
    help=f"How many workers to compare with one. Default: {run.WORKERS}.",
)
@click.option(
    "--timeout",
    type=float,
    default=run.TIMEOUT_SECONDS,
    metavar="SECONDS",
    help=f"The longest that one pass over the script may take. Default: {run.TIMEOUT_SECONDS:g}.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as one JSON object.")
@click.argument("script", metavar="SCRIPT.py")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def audit(
    workers: int, timeout: float, as_json: bool, script: str, arguments: tuple[str, ...]
) -> None:
    """Run an unmodified training script on 1 and on N workers, and report what goes wrong.

    Everything after SCRIPT.py goes to the script. There, {workers} stands for the worker count,
    {32/workers} for one worker's share of 32, and {scratch} for a folder that is thrown away.

    Exits with 1 if a fault is found or the script fails.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it tidies up.
    report = run.audit(
        script,
        arguments,
        workers=workers,
        timeout_seconds=timeout,
        on_progress=lambda message: print(printable(message), file=sys.stderr),
    )
    print(json.dumps(wording.as_record(report)) if as_json else printable(wording.as_text(report)))
    sys.exit(1 if report.faults else 0)
