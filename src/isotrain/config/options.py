"""The base of all option groups."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast, get_args, get_origin

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from isotrain.errors import InputError

Group = TypeVar("Group", bound="Options")
PathText = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    Field(min_length=1),
]


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )
    passed_over: ClassVar[frozenset[str]] = frozenset()
    """Keys that a config file may hold for another command."""

    def only(self, group: type[Group]) -> Group:
        """Extract the options of `group`, which is one of this class's bases."""
        given = self.model_fields_set & group.model_fields.keys()
        values = {name: getattr(self, name) for name in group.model_fields}
        return cast(Group, group.model_construct(given, **values))

    def check_task(self, task: str) -> None:
        """Refuse an option that was given and would have no effect on `task`."""
        for name, field in type(self).model_fields.items():
            for scope in field.metadata:
                foreign = isinstance(scope, _ForTasks) and task not in scope.names
                if foreign and getattr(self, name) != field.default:
                    raise InputError(
                        f"{flag(name)} is for {' and '.join(scope.names)}, and the task is {task}. "
                        "Drop the option, or change --task."
                    )


@dataclass(frozen=True)
class _ForTasks:
    names: Sequence[str]


class Repeatable:
    """Marks an option whose flag may be given several times."""


def option(
    default: Any,
    description: str,
    *,
    tasks: Sequence[str] = (),
    repeatable: bool = False,
    **limits: Any,
) -> Any:
    """Declare an option, with its text for `--help`. With `tasks`, all other tasks refuse it."""
    field = Field(default, description=description, **limits)
    field.metadata += [_ForTasks(tasks)] if tasks else []
    field.metadata += [Repeatable()] if repeatable else []
    return field


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choices(annotation: Any) -> tuple[str, ...]:
    """The words that an option of this type is limited to, if it is."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return next(filter(None, map(choices, get_args(annotation))), ())


def yaml_problem(error: Exception) -> str:
    """Say what is wrong with a YAML file, without quoting the line, which may hold a secret."""
    if not isinstance(error, yaml.MarkedYAMLError) or not (mark := error.problem_mark):
        return str(error)
    problem = ", ".join(filter(None, [error.context, error.problem]))
    # A value that starts with * or ! is quoted as an alias or a tag.
    problem = re.sub(r"\b(alias|anchor|tag|handle) ['\"].*", r"\1", problem)
    return f"line {mark.line + 1}, column {mark.column + 1}: {problem}"


def as_flags(changes: Mapping[str, object]) -> str:
    """Spell options as on the command line. One that is None is to be left out."""
    given = [
        flag(name) if value is True else f"{flag(name)} {value}"
        for name, value in changes.items()
        if value is not None
    ]
    dropped = [f"no {flag(name)}" for name, value in changes.items() if value is None]
    return " and ".join(filter(None, [" ".join(given), *dropped]))
