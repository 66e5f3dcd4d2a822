"""Merge a YAML file and keywords into validated options, or raise an InputError that explains."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from isotrain.config.options import Group, flag, yaml_problem
from isotrain.config.recipe import Optimization
from isotrain.credentials import remember
from isotrain.errors import InputError, did_you_mean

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
    values = read_config(config, group)
    for name, value in given.items():
        if name not in group.model_fields:
            raise InputError(f"Unknown option {name!r}.{did_you_mean(name, group.model_fields)}")
        if value is not None:
            values[name] = value
    for name, value in values.items():
        if name in _SOURCES and isinstance(value, list | tuple):  # Rows are not options.
            remember([item for item in value[:10_000] if isinstance(item, os.PathLike)])
        elif isinstance(value, str | os.PathLike) and name not in ("text", "text_pair"):
            remember(value)
    trains = issubclass(group, Optimization)  # For a replay, it only says where the parent is.
    if inherit and trains and isinstance(values.get("branch_from") or None, str | os.PathLike):
        values = inherit(group, values) | values
    try:
        return group.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None


def read_config(config: str | os.PathLike[str] | None, group: type[Group]) -> dict[str, Any]:
    if config is None:
        return {}
    path = Path(config).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        loaded = yaml.safe_load(text)
    except OSError as error:
        raise InputError(f"Can't read the config file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid YAML: {yaml_problem(error)}.") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold `option: value` lines, such as `epochs: 3`.")

    values: dict[str, Any] = {}
    for key, node in root.value:
        name = str(key.value).replace("-", "_")
        place = f"{path}, line {key.start_mark.line + 1}"
        if name not in group.model_fields:
            hint = did_you_mean(name, group.model_fields) or " See --help for the options."
            raise InputError(f"{place}: unknown option {key.value!r}.{hint}")
        if name in values:
            raise InputError(f"{place}: {key.value!r} is set twice. Remove one of them.")
        value = loaded[key.value]
        if name in _SOURCES:
            value = _as_paths(value)
        # Keep a scalar as text, like a flag's value. YAML 1.1 reads 2:8 as 128 and `no` as False.
        is_scalar = isinstance(node, yaml.ScalarNode) and value is not None
        values[name] = node.value if is_scalar else value
        if name == "eval_data" and isinstance(value, dict):  # Each named source may list paths.
            values[name] = {str(its): _as_paths(source) for its, source in value.items()}
    return {name: value for name, value in values.items() if value is not None}


def _as_paths(source: object) -> object:
    if not isinstance(source, list):
        return source
    return [_Location(item) if isinstance(item, str) else item for item in source]


def _explain(problem: Mapping[str, Any]) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{reason[0].upper()}{reason[1:]}."
    name = flag(str(problem["loc"][0]))
    if problem["type"] == "missing":
        return f"{name} is required."
    if name in ("--runtime-env", "--mix", "--eval-data"):  # Any part may be a credential.
        return f"{name} can't be used: {reason[0].lower()}{reason[1:]}."
    return f"{name} can't be {problem['input']!r}: {reason[0].lower()}{reason[1:]}."
