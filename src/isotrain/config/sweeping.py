"""The options of `isotrain sweep`, and the grid of trials that they describe."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args, get_origin

from pydantic import create_model

from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.config.loading import load_options, read_config
from isotrain.config.mistakes import hint_for
from isotrain.config.options import Group, Options, flag, option
from isotrain.config.reading import Reading
from isotrain.config.recipe import CustomSettings, Recipe
from isotrain.credentials import public, redact, remember
from isotrain.errors import InputError

MOST_TRIALS = 256
_LONGEST_NAME = 120
_EXAMPLE = "--try learning_rate=1e-5,3e-5"
_RANKING = {"best_metric", "higher_is_better", "eval_data", "eval_split", "task"}
_Inherit = Callable[[Any, Mapping[str, Any]], dict[str, Any]]

# `try` is a keyword, so a class statement can't declare it.
_FIELDS: dict[str, Any] = {
    "try": (
        Any,
        option(
            None,
            "NAME=A,B,C: values to try for an option. Repeat it to try every combination. Put a "
            "value that has commas in [ ], and write none to leave the option out.",
            repeatable=True,
        ),
    ),
    "stop_poor_trials": (
        bool,
        option(
            False,
            "Stop the worse half of the trials after a quarter of their steps, and again after "
            "half. Default: only on Ray, where --no-stop-poor-trials turns it off.",
        ),
    ),
}
Sweeping = create_model("Sweeping", __base__=Options, __doc__="Sweep", **_FIELDS)


def _with_sweeping(kind: type[Options]) -> type[Options]:
    return cast(type[Options], create_model("SweepOptions", __base__=(kind, Sweeping)))


SweepOptions = _with_sweeping(TrainOptions)


@dataclass(frozen=True)
class Trial:
    name: str
    """The name of its folder."""
    settings: dict[str, Any]
    """The values that it tries, without credentials."""
    options: TrainOptions | CustomOptions


@dataclass(frozen=True)
class Grid:
    output_dir: str
    trials: list[Trial]
    stops_poor_trials: bool
    quiet: bool


def load_grid(
    kind: type[TrainOptions | CustomOptions],
    config: str | os.PathLike[str] | None,
    given: Mapping[str, Any],
    inherit: _Inherit,
) -> Grid:
    """Check the options of every trial. A tried value replaces the config file's own."""
    given = {name: value for name, value in given.items() if value is not None}
    shared = read_config(config, _with_sweeping(kind))
    shared |= given
    own = {name: shared.pop(name) for name in _FIELDS if name in shared}
    chosen = load_options(Sweeping, None, own).model_dump(exclude_unset=True, exclude={"try"})
    axes = _axes(own.get("try"), kind)
    for name, values in axes.items():
        _check_axis(name, values, kind, given)
    if (count := math.prod(map(len, axes.values()))) > MOST_TRIALS:
        sizes = " x ".join(str(len(values)) for values in axes.values())
        raise InputError(
            f"--try gives {sizes} = {count:,} trials, and a sweep has at most {MOST_TRIALS}. Try "
            "fewer values, or one or two options at a time."
        )
    if not isinstance(output := shared.get("output_dir"), str | os.PathLike) or not output:
        raise InputError("--output-dir is required: name a new folder for the sweep.")
    output_dir = os.fsdecode(output)

    trials: dict[str, Trial] = {}
    for combination in itertools.product(*axes.values()):
        tried = dict(zip(axes, combination, strict=True))
        # A name comes from the parsed values, so that 1e-4 and 0.0001 share a folder.
        parsed = _load_trial(kind, shared | {"output_dir": None}, tried, inherit)
        settings = {n: None if v is None else _plain(getattr(parsed, n)) for n, v in tried.items()}
        if (name := _folder_name(settings)) in trials:
            raise InputError(f"--try gives {describe(settings)} twice. Give each value once.")
        place = {"output_dir": f"{output_dir.rstrip('/')}/{name}"}
        trials[name] = Trial(name, settings, _load_trial(kind, shared | place, tried, inherit))
    first = next(iter(trials.values())).options
    stops = chosen.get("stop_poor_trials", first.uses_ray)
    return Grid(output_dir, [*trials.values()], stops, first.quiet)


def describe(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={spell(value)}" for name, value in settings.items())


def spell(value: object) -> str:
    """A value as --try takes it."""
    if isinstance(value, Mapping):
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, float):
        return repr(value).replace("e+", "e")
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _axes(given: object, kind: type[Options]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for written, values in _pairs(given):
        name = written.strip().removeprefix("--").replace("-", "_")
        if name in axes:
            raise InputError(f"--try names {name} twice. Give all of its values in one --try.")
        if isinstance(values, str):
            values = _split(name, values)
        elif isinstance(values, Mapping | os.PathLike) or not hasattr(values, "__iter__"):
            values = [values]
        elif hasattr(values, "tolist"):
            values = values.tolist()  # NumPy's numbers are not Python's.
        remember(values := list(values))
        axes[name] = [None if _means_unset(kind, name, value) else value for value in values]
    if not axes:
        raise InputError(f"A sweep needs settings to try, such as {_EXAMPLE}.")
    return axes


def _pairs(given: object) -> Iterator[tuple[str, Any]]:
    for item in given if isinstance(given, list | tuple) else [given] * (given is not None):
        if isinstance(item, Mapping):
            yield from ((str(name), values) for name, values in item.items())
        elif isinstance(item, str) and (found := re.fullmatch(r"([\w -]+)=(.*)", item, re.DOTALL)):
            yield found[1], found[2]
        else:
            raise InputError(f"Give each --try as NAME=A,B,C, such as {_EXAMPLE}.")


def _split(name: str, text: str) -> list[Any]:
    """Split at the commas outside [ ]. Brackets inside a value stay, since a glob may have them."""
    values = [value.strip() for value in re.split(r",(?![^\[]*\])", text)]
    if text.count("[") != text.count("]") or not all(values):
        raise InputError(
            f"--try {name} has an empty value or an unmatched bracket. Separate the values with "
            "commas and no spaces, and write none to leave the option out."
        )
    values = [found[1] if (found := re.fullmatch(r"\[(.*)\]", v)) else v for v in values]
    return [value.split(",") for value in values] if name == "mix" else values


def _means_unset(kind: type[Options], name: str, value: object) -> bool:
    """For some options, such as --class-weights, "none" is one of the choices."""
    annotation = field.annotation if (field := kind.model_fields.get(name)) else None
    kinds = (annotation, *get_args(annotation))
    is_choice = any(get_origin(each) is Literal and "none" in get_args(each) for each in kinds)
    return isinstance(value, str) and value.lower() == "none" and not is_choice


def _check_axis(
    name: str, values: list[Any], kind: type[Options], given: Mapping[str, Any]
) -> None:
    recipe = Recipe.model_fields | Reading.model_fields
    recipe = recipe if kind is TrainOptions else CustomSettings.model_fields
    if name not in kind.model_fields and name not in _FIELDS:
        raise InputError(f"--try names {name!r}, which is not an option.{hint_for(name, kind)}")
    if name in _RANKING:
        raise InputError(
            f"--try can't vary {name}, because the trials are ranked by one metric on one task's "
            f"held-out rows. Give one {flag(name)}."
        )
    if name not in recipe:
        raise InputError(
            f"--try can't vary {name}: only the settings of the recipe, which decide the model, "
            f"can be tried. Give one {flag(name)} for all trials."
        )
    if name in given:
        raise InputError(f"{flag(name)} is given, and --try also varies it. Drop one of the two.")
    if not values:
        raise InputError(f"--try has no values for {name}.")
    if name == "train_data" and not all(isinstance(v, str | os.PathLike) for v in values):
        raise InputError("Give each train_data to try as one file, folder, glob or URL.")


def _load_trial(
    kind: type[Group], shared: dict[str, Any], tried: dict[str, Any], inherit: _Inherit
) -> Group:
    try:
        return load_options(kind, None, shared | tried, inherit)
    except InputError as error:
        commas = "adam_betas" in tried and "two numbers" in str(error)
        hint = " Put each pair in brackets: 'adam_betas=[0.9,0.95],[0.9,0.999]'." * commas
        raise InputError(f"In the trial with {describe(_plain(tried))}: {error}{hint}") from None


def _plain(value: Any) -> Any:
    """A value as JSON holds it, without credentials."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return redact(public(os.fsdecode(value))) if isinstance(value, str | os.PathLike) else value


def _folder_name(settings: Mapping[str, object]) -> str:
    """Such as "epochs=2,learning_rate=3e-05". Stored sweeps are found by these names."""
    name = ",".join(f"{name}={_safe(spell(settings[name]))}" for name in sorted(settings))
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}-{_hash(name)}"


def _safe(text: str) -> str:
    """Upper case takes a hash too, since some disks don't tell it from lower case."""
    if re.fullmatch(r"[a-z0-9_.-]{0,39}[a-z0-9]", text):
        return text
    end = text.partition("?")[0].rstrip("/").rpartition("/")[2]
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "-", end).strip("-.")[:30]
    return "-".join(filter(None, [readable, _hash(text)]))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
