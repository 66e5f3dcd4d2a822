"""The errors that isotrain raises on purpose. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class IsotrainError(Exception):
    """The base class of isotrain's errors. `exit_status` is what the command line exits with."""

    exit_status = 1


class InputError(IsotrainError):
    """An option, a file or a folder can't be used as given."""

    exit_status = 2


class RunError(IsotrainError):
    """Work had started and could not be finished."""


class WorkerError(RunError):
    """A worker's code raised. The message holds that worker's traceback."""


class WorkerLostError(RunError):
    """A worker vanished without raising: it was killed, or its machine went away."""


class DivergedError(RunError):
    """The loss or the gradient stopped being finite."""


class StoppedError(RunError):
    """The work was stopped by SIGINT or SIGTERM."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" if a known name is close to `name`, or else ""."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
