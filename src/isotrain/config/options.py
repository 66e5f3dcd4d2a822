"""The base of all option groups."""

import os
from typing import Annotated, Any, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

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

    def only(self, group: type[Group]) -> Group:
        """The part of these options that belongs to one of the groups they inherit."""
        given = self.model_fields_set & group.model_fields.keys()
        values = {name: getattr(self, name) for name in group.model_fields}
        return cast(Group, group.model_construct(given, **values))


def option(default: Any, description: str, **limits: Any) -> Any:
    """Declare an option. `description` is its text in `--help`."""
    return Field(default, description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
