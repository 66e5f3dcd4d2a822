"""Note in a run's record how it was started, so that its command can be given again."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain.config.commands import Bookkeeping, CustomOptions, TrainOptions
from isotrain.config.layout import Layout
from isotrain.config.resolved import ResolvedRecipe, TextRecipe
from isotrain.config.sources import named_sources
from isotrain.credentials import MASK, openable, public, redact
from isotrain.errors import IsotrainError
from isotrain.runs.liveness import this_machine
from isotrain.runs.record import ADAPTER, MODEL, RunRecord, Start, read_record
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
        ran_model_code=getattr(options, "trust_remote_code", False),
    )
    record.base_model = _hub_ancestor(record.recipe)


def hub_model(recipe: ResolvedRecipe) -> tuple[str, str] | None:
    """The name and the commit of the recipe's model, if it is on the hub or in the hub's cache."""
    if not isinstance(recipe, TextRecipe):
        return None
    if cached := _SNAPSHOT.search(recipe.model):
        return cached[1].replace("--", "/"), cached[2]
    if recipe.revision and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", recipe.model):
        return recipe.model, recipe.revision
    return None


def _hub_ancestor(recipe: ResolvedRecipe) -> str | None:
    if not isinstance(recipe, TextRecipe) or recipe.from_scratch:
        return None
    if found := hub_model(recipe):
        return found[0]
    model = Folder(openable(recipe.model))
    if model.name not in (MODEL, ADAPTER) and model.parent.name != "checkpoints":
        return None
    with suppress(IsotrainError):
        parent = read_record(
            model.parent if model.name in (MODEL, ADAPTER) else model.parent.parent
        )
        return parent and base_model_of(parent)
    return None


def base_model_of(record: RunRecord) -> str | None:
    """The model on the hub that a run's weights descend from, if that is known."""
    direct = None if getattr(record.recipe, "from_scratch", True) else hub_model(record.recipe)
    return direct[0] if direct else record.base_model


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
