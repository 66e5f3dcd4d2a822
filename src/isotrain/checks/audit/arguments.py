"""Placeholders in the script's arguments: {workers}, {32/workers} and {scratch}."""

import re
from collections.abc import Sequence
from pathlib import Path

from isotrain.errors import InputError

_PLACEHOLDER = re.compile(r"\{\s*(?:(?:(\d+)\s*/\s*)?workers|(scratch))\s*\}")


def filled_in(arguments: Sequence[str], workers: int, scratch: Path) -> list[str]:
    def value(match: re.Match[str]) -> str:
        if match[2]:
            return str(scratch)
        if match[1] is None:
            return str(workers)
        share, left = divmod(int(match[1]), workers)
        if left or not share:
            raise InputError(
                f"{match[0]} doesn't divide evenly among {workers} workers. Choose a multiple of "
                f"{workers}, or another --workers."
            )
        return str(share)

    return [_PLACEHOLDER.sub(value, argument) for argument in arguments]
