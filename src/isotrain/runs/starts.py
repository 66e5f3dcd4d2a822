"""Note in a run's record how it was started, so that its command can be given again."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain.config.commands import Bookkeeping, CustomOptions, TrainOptions
from isotrain.config.layout import Layout
from isotrain.config.resolved import TextRecipe
from isotrain.config.sources import named_sources
from isotrain.credentials import MASK, openable, public, redact
from isotrain.errors import IsotrainError
from isotrain.runs.liveness import this_machine
from isotrain.runs.record import ADAPTER, HUB_NAME, MODEL, RunRecord, Start, read_record
from isotrain.runs.storage import Folder

KEPT_OPTIONS = [
    name for name in Layout.model_fields | Bookkeeping.model_fields if name != "output_dir"
]
_SNAPSHOT = re.compile(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})$")


def note_start(record: RunRecord, options: TrainOptions | CustomOptions) -> None:
    given = {n: getattr(options, n) for n in KEPT_OPTIONS if n in options.model_fields_set}
    built_in = isinstance(options, TrainOptions)
    sources = {name: _paths(getattr(options, name)) for name in ("train_data", "eval_data")}
    record.start = Start(
        machine=this_machine(),
        directory=_working_directory(),
        options={name: _without_credentials(name, value) for name, value in given.items()},
        path_lists={name: paths for name, paths in sources.items() if built_in and _lists(paths)},
        hub_names=_hub_names(options) if isinstance(options, TrainOptions) else [],
    )
    record.base_model = _inherited_base(record)


def hub_model(record: RunRecord) -> tuple[str, str] | None:
    """The name and the commit of the run's --model, if it is on the hub or in the hub's cache."""
    recipe = record.recipe
    if not isinstance(recipe, TextRecipe):
        return None
    if recipe.revision and record.is_on_hub(recipe.model):
        return recipe.model, recipe.revision
    return cached_model(recipe.model)


def cached_model(path: str) -> tuple[str, str] | None:
    found = _SNAPSHOT.search(path)
    return found and (found[1].replace("--", "/"), found[2])


def base_model_of(record: RunRecord) -> str | None:
    """The model on the hub that a run's weights descend from, if that is known."""
    if getattr(record.recipe, "from_scratch", False):
        return None
    return direct[0] if (direct := hub_model(record)) else record.base_model


def run_around(location: str) -> Folder | None:
    """The run that a model, an adapter or a checkpoint would be in, going by its name."""
    folder = Folder(location.rstrip("/"))
    if folder.name in (MODEL, ADAPTER):
        return folder.parent
    return folder.parent.parent if folder.parent.name == "checkpoints" else None


def _inherited_base(record: RunRecord) -> str | None:
    if isinstance(record.recipe, TextRecipe) and (run := run_around(openable(record.recipe.model))):
        with suppress(IsotrainError):
            return base_model_of(parent) if (parent := read_record(run)) else None
    return None


def _hub_names(options: TrainOptions) -> list[str]:
    """These have all been opened, so one that is no path here came from the hub."""
    given = [options.tokenizer, *options.training_sources.values()]
    given += options.evaluation_sources.values()
    names = {each for each in given if isinstance(each, str) and HUB_NAME.fullmatch(each)}
    return sorted(name for name in names if not Path(name).exists())


def _working_directory() -> str | None:
    with suppress(OSError, UnicodeEncodeError):  # It may be gone, or have a name that isn't text.
        return str(Path.cwd()).encode().decode()
    return None


def _paths(source: object) -> Any:
    """`source` as JSON, with None for rows that came from Python."""
    if isinstance(source, str | os.PathLike):
        return public(os.fsdecode(source))
    if named := named_sources(source):
        return {name: _paths(each) for name, each in named.items()}
    if isinstance(source, list | tuple) and all(isinstance(s, os.PathLike) for s in source):
        return [_paths(each) for each in source]
    return None


def _lists(paths: object) -> bool:
    return any(map(_lists, paths.values())) if isinstance(paths, dict) else isinstance(paths, list)


def _without_credentials(name: str, value: object) -> object:
    if name == "runtime_env" and value is not None:  # Any part of it may be a credential.
        return MASK
    return redact(public(value)) if isinstance(value, str) else value
