"""The train, evaluate, predict and export commands. Each calls its function in `isotrain.api`."""

import json
import shlex
import sys
from collections.abc import Iterator
from typing import Any

import click

from isotrain import api
from isotrain.cli.flags import command, json_flag
from isotrain.config.commands import EvaluateOptions, ExportOptions, PredictOptions, TrainOptions
from isotrain.config.loading import read_config
from isotrain.config.options import Options
from isotrain.credentials import public
from isotrain.errors import InputError, counted
from isotrain.progress import is_main_process
from isotrain.progress.formatting import describe_metrics, printable, strict_json
from isotrain.results import TrainResult

_config_flag = click.option("--config", metavar="FILE", help="A YAML file of these options.")


@command(TrainOptions)
@click.argument("config", required=False, metavar="[CONFIG.yaml]")
@click.option("--dry-run", is_flag=True, help="Show the data and settings, without training.")
def train(config: str | None, dry_run: bool, **options: Any) -> None:
    """Train a model. Run the same command again to resume.

    The keys of the config file are the flags' names. A flag overrides the file.
    """
    if dry_run:
        _print(api.dry_run(config, **options))
    else:
        _print(_last_message(api.train(config, **options)))


@command(EvaluateOptions, positional=["model"])
@click.argument("model", required=False, metavar="RUN_OR_MODEL")
@json_flag
@_config_flag
def evaluate(as_json: bool, config: str | None, **options: Any) -> None:
    """Score a run, a checkpoint or a model on labelled rows.

    Without --data, a run or its checkpoint is scored on the rows that the run held out.
    """
    given = _given(EvaluateOptions, config, options)
    if given.get("errors") == "-":
        raise InputError("The scores go to stdout, so --errors needs a file, such as errors.jsonl.")
    metrics = api.evaluate(**given)
    _print(strict_json(metrics) if as_json else describe_metrics(metrics))


@command(PredictOptions, positional=["model"])
@click.argument("model", required=False, metavar="RUN_OR_MODEL")
@_config_flag
def predict(config: str | None, **options: Any) -> None:
    """Write every input row, in order, with the model's prediction added."""
    given = _given(PredictOptions, config, options)
    if "output" in given:
        api.predict(**given)
    elif "text" not in given:
        api.predict(**given | {"output": "-"})
    elif "top_labels" in (answer := api.predict(**given) or {}):
        for label, score in zip(answer["top_labels"], answer["top_scores"], strict=True):
            _print(f"{score:.4f}\t{label if isinstance(label, str) else json.dumps(label)}")
    elif answer:
        prediction = answer["prediction" if "prediction" in answer else "embedding"]
        _print(prediction if isinstance(prediction, str) else json.dumps(prediction))
        if answer.get("score") is not None and not given.get("quiet"):
            print(f"score {answer['score']:.4f}", file=sys.stderr)


@command(ExportOptions, positional=["checkpoint"])
@click.argument("checkpoint", metavar="CHECKPOINT_OR_RUN")
def export(**options: Any) -> None:
    """Write a run, a checkpoint or an adapter as a plain Hugging Face model folder."""
    kind = "adapter" if options["adapter_only"] else "model"
    _print(f"The {kind} is in {public(api.export(**options))}")


def _given(group: type[Options], config: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The file's options and the flags, unparsed. The file may be a pipe, so it is read once."""
    flags = {name: value for name, value in options.items() if value is not None}
    return read_config(config, group) | flags


def _last_message(result: TrainResult) -> str:
    steps = counted(result.steps, "step")
    lines = [f"Finished after {steps}."]
    if not result.trained:
        lines = [f"This run had already finished, after {steps}. Nothing was trained."]
    if result.exported_step != result.steps:
        lines.append(f"The best was step {result.exported_step:,}, so its weights were exported.")
    lines += [f"SHA-256 of {name}: {digest}" for name, digest in result.sha256.items()]
    lines.append(f"The model is in {public(result.model_dir)}. Next:")
    return "\n".join([*lines, *(f"  isotrain {each}" for each in _next_commands(result))])


def _next_commands(result: TrainResult) -> Iterator[str]:
    from isotrain.runs.record import require_record
    from isotrain.runs.storage import Folder
    from isotrain.workloads.text.tasks.choosing import task_class

    record = require_record(Folder.at(result.output_dir))
    # A run with its own code gets this far only if the user has just permitted that.
    trust = " --trust-remote-code" * record.ran_model_code
    recipe, run = record.recipe, shlex.quote(public(result.output_dir)) + trust
    if task_class(recipe.task).reads_text:
        yield f'predict {run} --text "..."'
    yield f"predict {run} --data FILE --output predictions.csv"
    yield f"evaluate {run} --data FILE"
    if getattr(recipe, "evaluates", False):
        yield f"evaluate {run} --errors errors.csv"


def _print(text: str) -> None:
    if is_main_process():
        print(printable(text) if sys.stdout.isatty() else text)
