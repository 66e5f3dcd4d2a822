"""The compare, verify and report commands."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from isotrain.api import inherited_options
from isotrain.cli.flags import command, json_flag
from isotrain.config.commands import VerifyOptions
from isotrain.config.loading import load_options
from isotrain.errors import InputError
from isotrain.progress import watching
from isotrain.progress.formatting import printable, strict_json

if TYPE_CHECKING:
    from isotrain.checks.compare import Comparison
    from isotrain.checks.verify import Verification


@click.command()
@click.argument("first", metavar="RUN_A")
@click.argument("second", metavar="RUN_B")
@json_flag
def compare(first: str, second: str, as_json: bool) -> None:
    """Say whether two runs are identical, equal within rounding, or different (exit status 1)."""
    from isotrain.checks.compare import compare as compare_runs
    from isotrain.runs.storage import Folder

    found = compare_runs(Folder.at(first), Folder.at(second))
    print(strict_json(asdict(found)) if as_json else printable(_describe_comparison(found)))
    raise SystemExit(int(found.verdict == "different"))


@command(VerifyOptions)
@click.argument("config", required=False, metavar="[CONFIG.yaml]")
@json_flag
def verify(config: str | None, as_json: bool, **options: Any) -> None:
    """Check that the worker count, the strategy and an interruption don't change the model.

    Takes train's options, and trains a few steps each way. The trial runs are deleted, and
    --output-dir is not changed.
    """
    settings = load_options(VerifyOptions, config, options, inherited_options)
    with watching(quiet=settings.quiet) as emit:
        from isotrain.checks.verify import verify as verify_recipe

        found = verify_recipe(settings, emit)
    record = {"passed": found.passed} | asdict(found)
    print(strict_json(record) if as_json else printable(_tabulate(found)))
    raise SystemExit(int(not found.passed))


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "--output", metavar="FILE", help="Default: RUN/report.html, or ./report.html for several runs."
)
def report(runs: tuple[str, ...], output: str | None) -> None:
    """Write one HTML page of curves, scores and recipes. Several runs are drawn together."""
    from isotrain.runs.report import REPORT, write_report
    from isotrain.runs.storage import Folder

    folders = [Folder.at(run) for run in runs]
    if output is not None and not output.endswith((".html", ".htm")):
        raise InputError(f"--output {output} would be overwritten with HTML. Name an .html file.")
    page = folders[0] / REPORT if output is None and len(runs) == 1 else Folder.at(output or REPORT)
    write_report(folders, page)
    print(printable(f"The report is in {page}"))


def _describe_comparison(found: "Comparison") -> str:
    lines = [f"{found.verdict.capitalize()}, over {found.steps:,} steps."]
    if difference := found.first_difference:
        lines = [
            f"Different from step {difference.step:,} ({difference.cause}): {difference.detail}."
        ]
    else:
        lines += [f"This made no difference: {line}." for line in found.settings.values()]
    lines += [f"SHA-256 of {name} in both: {digest}" for name, digest in found.sha256.items()]
    if found.verdict != "identical":
        loss, norm, weights = _gaps(found)
        lines.append(f"Largest differences: loss {loss}, gradient norm {norm}, weights {weights}.")
    return "\n".join(lines + found.notes)


def _tabulate(found: "Verification") -> str:
    rows, remarks = [("Layout", "Loss", "Gradient norm", "Weights", "Result")], []
    for trial in found.trials:
        if trial.comparison is None:
            rows.append((trial.layout, "", "", "", "failed" if trial.tried else "not tried"))
            remarks.append(f"{trial.layout}: {trial.error}")
            continue
        rows.append((trial.layout, *_gaps(trial.comparison), trial.comparison.verdict))
        if difference := trial.comparison.first_difference:
            remarks.append(f"{trial.layout}: at step {difference.step}, {difference.detail}.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    heading = f"Largest differences from {found.reference}, over {found.steps} steps:"
    same = "the same bytes" if found.exact else "the same model"
    layouts = "layout" if all(trial.tried for trial in found.trials) else "layout that was tried"
    ending = f"{'Every' if found.passed else 'Not every'} {layouts} gave {same}."
    if not any(trial.tried for trial in found.trials):
        ending = "No other layout could be tried."
    return "\n".join([heading, "", *table, "", *remarks, ending])


def _gaps(found: "Comparison") -> tuple[str, str, str]:
    def show(gap: float | None) -> str:
        return "not compared" if gap is None else f"{gap:.1e}" if gap else "0"

    return show(found.loss), show(found.grad_norm), show(found.weights)
