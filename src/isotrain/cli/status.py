"""The status command."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from isotrain.cli.flags import json_flag
from isotrain.errors import InputError
from isotrain.progress.formatting import duration, strict_json

if TYPE_CHECKING:
    from isotrain.commands.status import RunStatus

_RESUMABLE = ("dead", "stopped", "failed")
_EXPLAINED = {"dead": "dead: it was killed, or its machine went away"}


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@json_flag
def status(runs: tuple[str, ...], as_json: bool) -> None:
    """Show each run's state, step, time left and best metric, and the command that resumes it.

    A folder of runs, such as a sweep's, stands for all of them. Nothing is written. The exit status
    is 2 if a folder can't be read as a run.
    """
    from isotrain.commands.status import status as look_at
    from isotrain.runs.command import visible

    found = look_at(runs)
    readable = [run for run in found if run.error is None]
    if as_json:
        print(strict_json({"runs": [asdict(run) for run in found]}))
    elif readable:
        lines = _describe(found[0]) if len(found) == 1 else _tabulate(readable)
        print("\n".join(map(visible, lines)))
    if errors := [run.error for run in found if run.error is not None]:
        print("\n".join(f"Error: {visible(error)}" for error in errors), file=sys.stderr)
        raise SystemExit(InputError.exit_status)


def _describe(run: "RunStatus") -> list[str]:
    facts = {"Run": run.run} | _facts(run)
    facts["State"] = _EXPLAINED.get(facts["State"], facts["State"])
    if facts["Time left"] and run.state in _RESUMABLE:
        facts["Time left"] += ", once it is resumed"
    if scores := {n: v for n, v in run.metrics.items() if n != "step" and isinstance(v, float)}:
        listed = ", ".join(f"{name.removeprefix('eval_')} {v:.4f}" for name, v in scores.items())
        facts["Evaluation"] = f"{listed} at step {run.metrics['step']:,}"
    lines = [f"{name + ':':<12}{value}" for name, value in facts.items() if value]
    return lines + [""] * bool(details := _details(run)) + details


def _tabulate(runs: list["RunStatus"]) -> list[str]:
    rows = [{"Run": _short(run.run)} | _facts(run) for run in runs]
    table = [list(rows[0]), *([*row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    for run in runs:
        if run.state not in ("running", "finished"):
            lines += ["", f"{_short(run.run)}:", *_details(run)]
    return lines


def _facts(run: "RunStatus") -> dict[str, str]:
    best, saved = run.best, run.checkpoint_step
    return {
        "State": run.state or "",
        "Step": "" if run.step is None else f"{run.step:,} of {run.total_steps:,}",
        "Checkpoint": "" if run.step is None else f"step {saved:,}" if saved else "none",
        "Time left": ""
        if run.seconds_left is None or run.state == "finished"
        else duration(run.seconds_left),
        "Best": f"{best.metric} {best.value:.4f} at step {best.step:,}" if best else "",
    }


def _details(run: "RunStatus") -> list[str]:
    # The bar keeps a stored message from passing for a command of this page.
    lines = (
        ["It failed with:", *(f"  | {line}" for line in run.failure.split("\n"))]
        if run.failure
        else []
    )
    if run.resume_command:
        lead = {"running": "If it stops, resume it with:", "finished": "Its command was:"}
        state = "finished" if run.diverged else run.state or ""
        lines += [lead.get(state, "Resume it with:"), f"  {run.resume_command}"]
    return lines + run.notes


def _short(run: str) -> str:
    try:
        return str(Path(run).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return run
