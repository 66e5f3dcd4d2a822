"""A run's recipe as it may be published: the same options, with nothing of where they ran."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from isotrain.config.resolved import CustomRecipe
from isotrain.config.sources import short_names
from isotrain.credentials import redact
from isotrain.runs.command import SOURCE_NAME, places_of, recorded_options, with_places
from isotrain.runs.record import RunRecord
from isotrain.runs.starts import cached_model, hub_model, run_around

# Another machine or release could choose these differently.
_PINNED = ("task", "precision", "global_batch_size", "epochs", "learning_rate", "decay_steps")
_CUT = ("micro_batch_tokens", "micro_batch_size", "min_micro_batches")
_MODELS = ("model", "tokenizer", "branch_from")
_HOME = re.compile(r"~[^/]*|/root|.*/(home\d*|Users)/[^/]+")
_CHAIN = re.compile(
    r"::(?![\da-fA-F:]*\])"
)  # As in zip://a.csv::b.zip, and not in an IPv6 address.
_URL = re.compile(r"(?P<host>\w[\w+.-]*://[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.DOTALL)
_HUB_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)")


@dataclass(frozen=True)
class PublicRecipe:
    options: dict[str, Any]
    """For `as_command`. Files are named as if they lay in the working directory."""
    hub_datasets: dict[str, str]
    """The id of each location in `options` that is a dataset on the hub."""
    source_names: dict[str, str]
    """The name in `options` of each named source of evaluation data, by its name in the run."""


def public_recipe(record: RunRecord) -> PublicRecipe:
    recipe, options = record.recipe, recorded_options(record)
    pinned = [*_PINNED, *["warmup_steps"] * ("warmup_ratio" not in options)]
    options |= {name: value for name in pinned if (value := getattr(recipe, name)) is not None}
    if not (record.has_fixed_cut or recipe.exact or isinstance(recipe, CustomRecipe)):
        options = {name: value for name, value in options.items() if name not in _CUT}
    elif not isinstance(recipe, CustomRecipe):
        options["micro_batch_tokens"] = recipe.micro_batch_limit
    if isinstance(recipe, CustomRecipe):
        options["optimizer"] = recipe.optimizer
    if record.origin and record.origin.as_planned and not recipe.best_metric:
        del options["branch_from"]  # The branch is the run that its options give from step 1.
        options = {name: value for name, value in options.items() if value is not False}
    names = _public_names(places_of(options), record)
    before, options = options, with_places(options, lambda _, place: names[place])
    if on_hub := hub_model(record):
        options["model"], options["revision"] = on_hub
    else:
        options.pop("revision", None)
    if "chat_template" in options:
        options["chat_template"] = redact(options["chat_template"])
    renamed = _source_names(before.get("eval_data"), names)
    if renamed:
        options["eval_data"] = {renamed[n]: place for n, place in options["eval_data"].items()}
    if best := options.get("best_metric"):
        source, metric = split_metric(best.removeprefix("eval_"), renamed)
        options["best_metric"] = "eval_" * source.startswith("eval_") + f"{source}_{metric}".lstrip(
            "_"
        )
    datasets = {
        names[place]: found[1] if found else place
        for option, place in places_of(before)
        if option not in _MODELS
        and ((found := _HUB_DATASET.match(place)) or record.is_on_hub(place))
    }
    return PublicRecipe(options, datasets, renamed)


def split_metric(name: str, source_names: Mapping[str, str]) -> tuple[str, str]:
    """The public name of a metric's source, or "" for all sources together, and the rest."""
    source = max((s for s in source_names if name.startswith(f"{s}_")), key=len, default=None)
    return ("", name) if source is None else (source_names[source], name[len(source) + 1 :])


def _public_names(places: list[tuple[str, str]], record: RunRecord) -> dict[str, str]:
    """Where two would share a name, or a pattern would match another, each gets a folder."""
    kept = {p: p for _, p in places if record.is_on_hub(p) or p.endswith(" from Python")}
    kept |= {p: p.partition("?")[0] for _, p in places if _HUB_DATASET.match(p)}
    kept |= {
        p: found[0] for option, p in places if option in _MODELS and (found := cached_model(p))
    }
    base = (record.start and record.start.directory) or ""
    parts = {place: _split(option, place, base) for option, place in places if place not in kept}
    numbers: dict[str, int] = {}
    for place, (archive, folder, name) in parts.items():
        others = [(its, other) for key, (_, its, other) in parts.items() if key != place]
        if any(
            its != folder and (name == other or fnmatchcase(other, name)) for its, other in others
        ):
            name = f"data-{numbers.setdefault(folder, len(numbers) + 1)}/{name}"
        # Without ./, a folder that is missing would be looked for on the hub.
        looks_like_file = re.search(r"\.[A-Za-z]\w*$", name) and not name.startswith(("~", "-"))
        kept[place] = redact(archive + (name if looks_like_file else f"./{name}"))
    return kept


def _split(option: str, location: str, working_directory: str) -> tuple[str, str, str]:
    """The part of a location that names a file in an archive, its folder, and its own name."""
    chain = _CHAIN.split(location) if "://" in location else [location]
    archive = "".join(f"{each}::" for each in chain[:-1] if re.match("(zip|tar)://", each))
    root, path = working_directory, chain[-1].removeprefix("file://")
    if url := _URL.match(path):
        root, path = url["host"] + url["query"], url["path"].lstrip("/")
    path = path.rstrip("/")
    if option in _MODELS and (run := run_around(path)) is not None:
        stand_in = "parent-run" if option == "branch_from" else "earlier-run"
        folder, name = run.url, f"{stand_in}/{path.removeprefix(run.url).lstrip('/')}"
    else:
        wildcard = None if option in _MODELS else re.search(r"[*?]", path)
        cut = path.rfind("/", 0, wildcard.start() if wildcard else len(path)) + 1
        folder, name = path[:cut], path[cut:]
    if not name.strip(".") or _HOME.fullmatch(path):
        folder, name = path, option if option in _MODELS else "data"
    return archive, posixpath.normpath(posixpath.join(root, folder)), name


def _source_names(eval_data: object, names: Mapping[str, str]) -> dict[str, str]:
    """A source that was given no name is called after its location, or by the whole of it."""
    renamed = {}
    for number, (name, place) in enumerate(
        eval_data.items() if isinstance(eval_data, dict) else (), 1
    ):
        after = (
            [short_names([p])[p] for p in (place, names[place])] if isinstance(place, str) else []
        )
        tells = after and name == after[0] != after[1]
        renamed[name] = name if SOURCE_NAME.fullmatch(name) and not tells else f"source-{number}"
    return renamed
