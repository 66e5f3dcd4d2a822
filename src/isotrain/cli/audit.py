"""The audit command: watch a training script, and print the findings."""

import sys

import click

from isotrain.checks.audit import messages, run
from isotrain.cli.flags import json_flag
from isotrain.progress.formatting import printable, strict_json
from isotrain.system.signals import stopping_on_signals


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--workers",
    type=int,
    default=run.WORKERS,
    metavar="N",
    help=f"The number of workers to compare with a single worker. Default: {run.WORKERS}.",
)
@click.option(
    "--timeout",
    type=float,
    default=run.TIMEOUT_SECONDS,
    metavar="SECONDS",
    help=f"The time limit for each run of the script. Default: {run.TIMEOUT_SECONDS:g}.",
)
@json_flag
@click.argument("script", metavar="SCRIPT.py")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def audit(
    workers: int, timeout: float, as_json: bool, script: str, arguments: tuple[str, ...]
) -> None:
    """Run an unmodified training script on 1 and on N workers, and report what goes wrong.

    Everything after SCRIPT.py is passed to the script. In those arguments, {workers} becomes the
    worker count, {32/workers} becomes 32 divided by it, and {scratch} becomes a temporary folder.

    Exits with 1 if a fault is found or the script fails.
    """
    with stopping_on_signals(""):  # On SIGTERM too, stop the workers and remove their files.
        report = run.audit(
            script,
            arguments,
            workers=workers,
            timeout_seconds=timeout,
            on_progress=lambda message: print(printable(message), file=sys.stderr),
        )
    print(
        strict_json(messages.as_record(report)) if as_json else printable(messages.as_text(report))
    )
    sys.exit(1 if report.faults else 0)
