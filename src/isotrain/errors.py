"""The errors that isotrain raises on purpose. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable

from isotrain.credentials import redact


class IsotrainError(Exception):
    """The base class of isotrain's errors. `exit_status` is what the command line exits with."""

    exit_status = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(IsotrainError):
    """An option, a file or a folder can't be used as given."""

    exit_status = 2


class RunError(IsotrainError):
    """Work had started and could not be finished."""


class WorkerError(RunError):
    """A worker's code raised. The message holds that worker's traceback."""


class WorkerLostError(RunError):
    """A worker vanished without raising: it was killed, or its machine went away."""


class PassTooLargeError(RunError):
    """A worker ran out of memory, and all workers must start again with smaller passes."""

    def __init__(self, problem: str, smaller_tokens: int) -> None:
        super().__init__(problem, smaller_tokens)
        self.problem, self.smaller_tokens = problem, smaller_tokens

    def __str__(self) -> str:
        return (
            f"{self.problem} To resume with smaller passes, which give the same model, run the "
            f"same command with --micro-batch-tokens {self.smaller_tokens}."
        )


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


def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.{1 if size >= 10 * 2**30 else 2}f} GiB"
