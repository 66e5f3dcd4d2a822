"""The base of all option groups."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Group = TypeVar("Group", bound="Options")


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    def only(self, group: type[Group]) -> Group:
        """The part of these options that belongs to one of the groups they inherit."""
        given = self.model_fields_set & group.model_fields.keys()
        values = {name: getattr(self, name) for name in group.model_fields}
        return group.model_construct(given, **values)


def option(default: Any, description: str, **limits: Any) -> Any:
    """Declare an option. `description` is its text in `--help`."""
    return Field(default, description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
