"""Temporary changes to global state. isotrain may run in the user's process, so each is undone."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables during the block. A value of None unsets the variable."""
    before = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(before)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an existing attribute of `owner` during the block."""
    before, attributes = getattr(owner, name), getattr(owner, "__dict__", {})
    inherited = name not in attributes
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
        if inherited and name in attributes:
            delattr(owner, name)  # A bound method left on an instance would be copied with it.


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
