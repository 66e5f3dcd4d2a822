"""Merge a YAML file and keywords into validated options, or raise an InputError that explains."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from isotrain.config.mistakes import FLAGS, KEYS, KEYWORDS, Given, mistakes_in
from isotrain.config.options import Group, Options, yaml_problem
from isotrain.config.recipe import Optimization
from isotrain.credentials import remember
from isotrain.errors import InputError

_SOURCES = ("train_data", "eval_data", "data")


class _Location(str):
    """Marks a string as a path or a URL, since a list of plain strings would be read as rows."""

    def __fspath__(self) -> str:
        return str(self)


def load_options(
    group: type[Group],
    config: str | os.PathLike[str] | None,
    given: Mapping[str, Any],
    inherit: Callable[[type[Group], Mapping[str, Any]], dict[str, Any]] | None = None,
) -> Group:
    """Keywords override the file. A keyword that is None counts as not given.

    With `branch_from`, `inherit` gives the options that the two leave out.
    """
    # A value that is wrong may have come from a flag, but a name that is wrong has not.
    spelling = FLAGS if given.keys() <= group.model_fields.keys() else KEYWORDS
    entries = read_entries(config) + [
        Given(name, value, spelling)
        for name, value in given.items()
        if value is not None or name not in group.model_fields
    ]
    values = checked_names(entries, group)
    trains = issubclass(group, Optimization)  # For a replay, it only says where the parent is.
    if inherit and trains and isinstance(values.get("branch_from") or None, str | os.PathLike):
        values = inherit(group, values) | values
    try:
        return group.model_validate(values)
    except ValidationError as error:
        raise mistakes_in(entries, group, error) from None


def read_config(config: str | os.PathLike[str] | None, group: type[Group]) -> dict[str, Any]:
    return checked_names(read_entries(config), group)


def checked_names(entries: list[Given], group: type[Options]) -> dict[str, Any]:
    """The last value of each option. If a name is wrong, the error lists every mistake."""
    for each in entries:
        if each.name in _SOURCES and isinstance(each.value, list | tuple):  # Rows are not options.
            remember([item for item in each.value[:10_000] if isinstance(item, os.PathLike)])
        elif isinstance(each.value, str | os.PathLike) and each.name not in ("text", "text_pair"):
            remember(each.value)
    keys = [each.name for each in entries if each.file]
    if len(set(keys)) < len(keys) or not all(each.is_in(group) for each in entries):
        raise mistakes_in(entries, group)
    return {each.name: each.value for each in entries if each.value is not None}


def read_entries(config: str | os.PathLike[str] | None) -> list[Given]:
    if config is None:
        return []
    path = Path(config).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        yaml.safe_load(text)  # Some faults, such as an unknown tag, show only in loading.
    except OSError as error:
        raise InputError(f"Can't read the config file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid YAML: {yaml_problem(error)}.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold `option: value` lines, such as `epochs: 3`.")

    entries = []
    for key, node in root.value:
        name, value = str(key.value).replace("-", "_"), yaml.SafeLoader("").construct_document(node)
        # Keep a scalar as text, like a flag's value. YAML 1.1 reads 2:8 as 128 and `no` as False.
        if isinstance(node, yaml.ScalarNode) and value is not None:
            value = node.value
        elif name == "eval_data" and isinstance(value, dict):  # Each named source may list paths.
            value = {str(its): as_paths(source) for its, source in value.items()}
        elif name in _SOURCES:
            value = as_paths(value)
        entries.append(Given(str(key.value), value, KEYS, str(path), key.start_mark.line + 1))
    return entries


def as_paths(source: object) -> object:
    """Mark the strings in a list as locations."""
    if not isinstance(source, list):
        return source
    return [_Location(item) if isinstance(item, str) else item for item in source]
