"""Send exceptions and work between processes, and choose which worker's error to raise."""

import contextlib
import pickle
import traceback
from collections.abc import Iterator

import cloudpickle

from isotrain.errors import InputError, IsotrainError, StoppedError, WorkerError

# The other workers often hit the same error. After a stop, they may still be saving a checkpoint.
_GRACE_SECONDS = 2.0
_GRACE_SECONDS_AFTER_STOP = 600.0


def as_failure(error: BaseException, who: str) -> IsotrainError:
    """Return `error` if it is a picklable IsotrainError, or a WorkerError with its traceback."""
    if isinstance(error, IsotrainError):
        with contextlib.suppress(Exception):
            copy: IsotrainError = pickle.loads(cloudpickle.dumps(error))
            return copy
    return WorkerError(f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


@contextlib.contextmanager
def error_context(who: str) -> Iterator[None]:
    """Re-raise any exception but an IsotrainError as a WorkerError that names `who`."""
    try:
        yield
    except IsotrainError:
        raise
    except (Exception, SystemExit) as error:
        raise as_failure(error, who) from error


def grace_seconds(failure: IsotrainError) -> float:
    """How long the other workers get to end by themselves after `failure`."""
    return _GRACE_SECONDS_AFTER_STOP if isinstance(failure, StoppedError) else _GRACE_SECONDS


def first_cause(failures: list[IsotrainError]) -> IsotrainError:
    """The earliest failure. A requested stop is returned only if nothing else went wrong."""
    return next((f for f in failures if not isinstance(f, StoppedError)), failures[0])


def pickled(work: object) -> bytes:
    try:
        payload: bytes = cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"The work can't be sent to the workers: {error}. "
            "Create such objects inside the function that the workers run."
        ) from error
    return payload
