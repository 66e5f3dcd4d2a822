"""Turn a run's record back into the `isotrain train` command that resumes it.

A record may be anyone's. So only known options are taken from it, and each value stays one word.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from isotrain.config.options import flag
from isotrain.config.reading import Reading
from isotrain.config.recipe import Recipe
from isotrain.config.resolved import CustomRecipe
from isotrain.config.sources import short_names
from isotrain.credentials import MASK, lacks_credential, public
from isotrain.runs.branching import chosen_options, from_python
from isotrain.runs.record import RunRecord
from isotrain.runs.starts import KEPT_OPTIONS
from isotrain.runs.storage import Folder

SOURCE_NAME = re.compile(r"[^\W_][\w.-]*")
"""What --eval-data NAME=PATH takes as a name."""
_DATA = ("train_data", "eval_data")
_PLACES = ("model", "tokenizer", "chat_template", *_DATA, "mix", "branch_from")
_ORDER = list(dict.fromkeys([*_PLACES, *Recipe.model_fields, *Reading.model_fields, *KEPT_OPTIONS]))
_INVISIBLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)


@dataclass(frozen=True)
class Command:
    line: str | None
    """For a POSIX shell. None if only a Python program can do it."""
    notes: list[str]


def resume_command(folder: Folder, record: RunRecord) -> Command:
    if isinstance(record.recipe, CustomRecipe):
        return _in_python("It trains a model from your own code")
    options = recorded_options(record)
    for name, lost in from_python(options).items():
        return _in_python(f"Its {flag(name)} was {lost}")
    located = with_places(options, lambda _, location: record.locate(location))
    # Sources that share a name are called by their paths, also in metrics, so those must stay.
    renames = _source_names(located) != _source_names(options)
    options = located | {"mix": options["mix"]} if renames else located
    layout, notes = _layout(record)
    options |= layout | {"output_dir": str(folder)}
    places = [*places_of(options), *((n, options.get(n)) for n in ("address", "output_dir"))]
    if masked := dict.fromkeys(flag(n) for n, place in places if lacks_credential(str(place))):
        notes.append(f"Put the credential back in place of {MASK} in {' and '.join(masked)}.")
    if options.get("runtime_env"):
        notes.append(f"A run doesn't store its --runtime-env. Put it back in place of {MASK}.")
    if relative := [place for _, place in places_of(located) if record.is_relative(place)]:
        note = f"{relative[0]} is a relative path, so run this from the folder that has it."
        was = record.start and record.start.directory
        notes.append(f"{note} It is no longer in {was}." if was else note)
    if record.ran_model_code:
        notes.append("It ran the model's own code. If you trust that, add --trust-remote-code.")
    line = as_command(options)
    if renames and record.start and record.start.directory:
        line = f"(cd {shlex.quote(record.start.directory)} && {line})"
    return Command(line, notes)


def _source_names(options: Mapping[str, Any]) -> list[str]:
    return [*short_names([*options.get("mix", ())]).values()]


def recorded_options(record: RunRecord) -> dict[str, Any]:
    """The recipe's and the reading options that the user gave, with locations as they were."""
    options = chosen_options(record, {}, resumes=True)
    for name, listed in record.start.path_lists.items() if record.start else ():
        if name in _DATA and isinstance(named := options.get(name), dict):
            options[name] = {key: listed.get(key) or place for key, place in named.items()}
        elif name in _DATA:
            options[name] = listed
    if record.origin:  # Its run may have newer checkpoints by now.
        options["branch_from"] = public(record.origin.checkpoint)
    known = {*Recipe.model_fields, *Reading.model_fields, "eval_steps"}
    # A switch that is off needs saying only where a parent's would be inherited.
    return {n: v for n, v in options.items() if n in known and (v is not False or record.origin)}


def with_places(options: Mapping[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """Replace each location in `options` by `change(option, location)`."""

    def changed(name: str, value: Any) -> Any:
        if name == "mix":
            return {change(name, place): weight for place, weight in value.items()}
        if isinstance(value, dict):
            return {key: changed(name, each) for key, each in value.items()}
        if isinstance(value, list):
            return [changed(name, each) for each in value]
        is_text = name == "chat_template" and re.search(r"^(chatml|plain)$|\{[{%]", value)
        return value if is_text else change(name, value)

    return {n: changed(n, value) if n in _PLACES else value for n, value in options.items()}


def places_of(options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each location in `options`, after the name of its option."""
    found: list[tuple[str, str]] = []

    def note(name: str, location: str) -> str:
        found.append((name, location))
        return location

    with_places(in_order(options), note)
    return found


def in_order(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in [*_ORDER, "output_dir"] if name in options}


def as_command(options: Mapping[str, Any]) -> str:
    """One line. What a flag can't carry, such as a list of files, is piped in as a config."""
    words, config = [], {}
    for name, value in in_order(options).items():
        if (spelt := _as_words(name, value)) is None or _INVISIBLE.search("".join(spelt)):
            config[name] = value
        else:
            words += spelt
    if not config:
        return shlex.join(["isotrain", "train", *words])
    text = shlex.quote(visible(json.dumps(config, ensure_ascii=False)))
    return f"printf %s {text} | {shlex.join(['isotrain', 'train', '/dev/stdin', *words])}"


def visible(text: str) -> str:
    """Escape what would end a line, reorder it, or command a terminal. JSON and YAML undo this."""
    return _INVISIBLE.sub(lambda found: json.dumps(found[0])[1:-1].replace("\x7f", r"\u007f"), text)


def _as_words(name: str, value: Any) -> list[str] | None:
    if value is None:
        return []
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if name == "mix":
        texts = [f"{place}={weight}" for place, weight in value.items()]
    elif isinstance(value, dict):
        if not all(SOURCE_NAME.fullmatch(k) and isinstance(v, str) for k, v in value.items()):
            return None
        texts = [f"{key}={place}" for key, place in value.items()]
    elif isinstance(value, list | tuple):
        items = [str(item) for item in value]
        if name in _DATA or not all(
            item and item == item.strip() and "," not in item for item in items
        ):
            return None
        texts = [",".join(items)]
    else:
        texts = ["tab" if (name, value) == ("delimiter", "\t") else str(value)]
    return [
        word
        for text in texts
        for word in ([f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text])
    ]


def _layout(record: RunRecord) -> tuple[dict[str, Any], list[str]]:
    last, notes = record.layouts[-1] if record.layouts else None, []
    if record.start:
        options = {n: value for n, value in record.start.options.items() if n in KEPT_OPTIONS}
    else:
        options = {"strategy": last.strategy} if last else {}
        if last and last.launcher == "local":
            options["workers"] = last.workers
        notes.append(
            "An earlier release started it, and did not store options such as --save-steps or "
            "--address. Add those that you want: they don't change the model."
        )
    if last and last.launcher == "torchrun":
        notes.append("torchrun started it. To do so again, put torchrun, its options and -m first.")
    return options, notes


def _in_python(reason: str) -> Command:
    remedy = "Call isotrain.train again, with the same arguments."
    return Command(None, [f"{reason}, so no shell command resumes it. {remedy}"])
