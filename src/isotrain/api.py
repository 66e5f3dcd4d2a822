"""The commands as Python functions. A flag such as --output-dir is the keyword `output_dir`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from isotrain.config import commands
from isotrain.config.layout import Placement
from isotrain.config.loading import load_options
from isotrain.config.preparing import load_prepare_options
from isotrain.config.sweeping import Grid, load_grid
from isotrain.errors import InputError
from isotrain.progress import watching
from isotrain.results import (
    LaunchResult,
    PlanResult,
    PrepareResult,
    ReplayResult,
    SweepResult,
    TrainResult,
)
from isotrain.system.imports import importing, imports_frozen
from isotrain.workers.machine import tokenizer_threads

if TYPE_CHECKING:
    from isotrain.user_loop.base import CurrentWorker

Location = str | os.PathLike[str]


def train(config: Location | None = None, **options: Any) -> TrainResult:
    """Train a model, or resume the run in `output_dir`. `config` is a YAML file of options.

    isotrain.train(model="bert-base-cased", train_data="rows.csv", output_dir="run", workers=2)

    For a model of your own, `model` is a function that builds an `nn.Module`, `train_data` a
    map-style dataset, and `loss` a function from (model, batch) to a sum and a count.
    """
    kind = commands.CustomOptions if _is_own_model(options) else commands.TrainOptions
    return cast(TrainResult, _run("train", kind, config, options))


def sweep(config: Location | None = None, *, try_: Any = None, **options: Any) -> SweepResult:
    """Train a run for each combination of the values in `try_`, and rank the runs.

    isotrain.sweep("recipe.yaml", try_={"learning_rate": [1e-5, 3e-5]}, output_dir="sweep").best

    The other keywords are those of `train`, and `stop_poor_trials`.
    """
    kind = commands.CustomOptions if _is_own_model(options) else commands.TrainOptions
    grid = load_grid(kind, config, {"try": try_} | options, inherited_options)
    return cast(SweepResult, _call("sweep", grid))


def dry_run(config: Location | None = None, **options: Any) -> str:
    """Describe what `train` would train on with the same arguments, and train nothing."""
    if _is_own_model(options):
        raise InputError("dry_run is for Hugging Face models. Try your own with max_steps=1.")
    return str(_run("dry_run", commands.TrainOptions, config, options))


def plan(config: Location | None = None, **options: Any) -> PlanResult:
    """Estimate a worker's peak memory in `train` with the same arguments, and fetch no weights.

    For a GPU that this machine lacks, add `device="cuda"` and `device_memory` in GiB.
    """
    if _is_own_model(options):
        raise InputError("plan is for Hugging Face models. Try your own with max_steps=2.")
    return cast(PlanResult, _run("plan", commands.PlanOptions, config, options))


def prepare(config: Location | None = None, **options: Any) -> PrepareResult:
    """Tokenise text into a corpus in `output`, or resume that. `config` may be a training run's.

    isotrain.prepare(model="gpt2", train_data="web/*.jsonl.zst", output="s3://bucket/web")
    """
    return cast(PrepareResult, _call("prepare", load_prepare_options(config, options)))


def evaluate(
    model: Location | None = None,
    data: Any = None,
    *,
    config: Location | None = None,
    **options: Any,
) -> dict[str, float]:
    """Score a run, a checkpoint or a model on labelled rows: `rows`, `loss` and its metrics."""
    given = {"model": model, "data": data} | options
    return dict(_run("evaluate", commands.EvaluateOptions, config, given))


def predict(
    model: Location | None = None,
    data: Any = None,
    *,
    config: Location | None = None,
    **options: Any,
) -> Any:
    """Add a prediction to every row, in order.

    With `output`, the rows are written there and `output` is returned. Otherwise a pandas frame,
    a `datasets.Dataset` or a Ray Dataset comes back as the same kind, `text=` gives one dict, and
    anything else gives a list of dicts.
    """
    given = {"model": model, "data": data} | options
    return _run("predict", commands.PredictOptions, config, given)


def export(checkpoint: Location, output: Location, **options: Any) -> str:
    """Write a run, a checkpoint or an adapter as a plain model folder. Returns its path.

    `dtype` is "bf16", "fp16" or "fp32". With `adapter_only=True`, the folder is a peft adapter.
    """
    given = {"checkpoint": checkpoint, "output": output} | options
    return str(_run("export", commands.ExportOptions, None, given))


def replay(
    run: Location, step: int | None = None, *, config: Location | None = None, **options: Any
) -> ReplayResult:
    """Take one step of a run again, list its rows by their loss, and compare it with the log.

    isotrain.replay("run", step=1840, workers=2).rows[0].place
    """
    given = {"run": run, "step": step} | options
    return cast(ReplayResult, _run("replay", commands.ReplayOptions, config, given))


def launch(
    function: Callable[..., Any],
    /,
    *arguments: Any,
    datasets: Mapping[str, Any] | None = None,
    output_dir: Location | None = None,
    max_failures: int = 0,
    keep_checkpoints: int | None = None,
    quiet: bool = False,
    **placement: Any,
) -> LaunchResult:
    """Run `function(*arguments)` on every worker, where it can call `current_worker()`.

    `placement` is `workers`, `launcher`, `address`, `runtime_env`, `device` and
    `threads_per_worker`, as for `train`. Under torchrun, the workers are torchrun's.
    """
    given = {
        "output_dir": output_dir,
        "max_failures": max_failures,
        "keep_checkpoints": keep_checkpoints,
        "quiet": quiet,
    }
    settings = load_options(commands.LaunchOptions, None, given | placement)
    from isotrain.user_loop.driver import launch as run_function

    # A progress bar would collide with the function's own prints and bars.
    with watching(quiet=settings.quiet, bar=False) as emit:
        named = {} if datasets is None else datasets
        return run_function(function, arguments, named, settings, emit)


@contextmanager
def connect_ray(
    address: str | None = None, *, workers: int = 1, runtime_env: Any = None
) -> Iterator[None]:
    """Join the Ray cluster at `address`, or start one on loopback with room for `workers`.

    Make and read Ray Datasets inside this block. With no Ray running, Ray Data would start one
    with Ray's defaults, which listens on every interface and queries cloud metadata addresses.
    """
    given = {"launcher": "ray", "address": address, "workers": workers, "runtime_env": runtime_env}
    settings = load_options(Placement, None, given)
    from isotrain.workers.ray.launcher import RayLauncher

    # Keep one CPU free. Ray Data would hang if the workers that read from it held them all.
    with RayLauncher(settings, spare_cpus=1) as launcher:
        launcher.connect()
        yield


def current_worker() -> "CurrentWorker":
    """Return the calling worker, which has its rank, device and datasets, and reports results."""
    from isotrain.user_loop.current import current_worker as find

    return find()


def _run(
    command: str, kind: type[commands.Display], config: Location | None, given: dict[str, Any]
) -> Any:
    """Check the options first, since importing a command's module takes seconds."""
    return _call(command, load_options(kind, config, given, inherited_options))


def _call(command: str, settings: commands.Display | Grid) -> Any:
    layout = settings.trials[0].options if isinstance(settings, Grid) else settings
    with watching(quiet=settings.quiet) as emit, imports_frozen(), tokenizer_threads(layout):
        with importing():
            function = resolve_name(f"isotrain.commands.{command}:{command}")
        return function(settings, emit)


def inherited_options(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    from isotrain.commands import branching

    return branching.inherited_options(kind, given)


def _is_own_model(options: Mapping[str, Any]) -> bool:
    return callable(options.get("model")) or options.get("loss") is not None
